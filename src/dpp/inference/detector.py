"""The object that users call."""

import os
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

from dpp.checkpoints.resolver import ModelLike, resolve_model_path
from dpp.data.frames import StoredImage
from dpp.data.images import ImageLike
from dpp.data.live_sources import LiveSource
from dpp.data.preprocess import fit_to_shape, override_size
from dpp.data.sources import (
    FrameOptions,
    Source,
    create_frame,
    expand_sources,
    is_single_image,
    iterate_frames,
)
from dpp.errors import DppError, ErrorHandler, require_full_install
from dpp.inference.detections import ClassFilter, Detections, find_labels
from dpp.inference.engines.base import Engine
from dpp.inference.engines.factory import start_engine
from dpp.inference.predictor import Predictor
from dpp.inference.tiling.grid import get_training_image_side
from dpp.inference.tracked_stream import track_frames
from dpp.spec import Category, ModelSpec, Preprocessing

MAX_STORED_BYTES = 256 * 2**20  # of the images in a list of results


class _CallOptions(TypedDict, total=False):
    bgr: bool
    size: int | None
    tiles: str
    classes: ClassFilter | None


class Detector:
    """A loaded model: call it on images, or `stream` a video. `dpp.load` creates it.

    Threads can share one detector: a call keeps no state in it. Each `stream` belongs to one thread.
    """

    def __init__(self, spec: ModelSpec, engine: Engine) -> None:
        self.spec, self.engine = spec, engine

    @property
    def classes(self) -> tuple[Category, ...]:
        """The model's classes, each with its `id` and `name`."""
        return self.spec.classes

    @property
    def threshold(self) -> float:
        """The model's own score threshold, which applies when a call gives none."""
        return self.spec.threshold

    def create_predictor(
        self,
        threshold: float | None = None,
        budget: float | None = None,
        *,
        size: int | None = None,
        tiles: str = "auto",
        classes: ClassFilter | None = None,
        multi_label: bool = False,
    ) -> Predictor:
        """Validate the options of a call and bind them to the engine."""
        return Predictor(
            self.engine,
            self._get_preprocessing(size),
            self.classes,
            get_training_image_side(self.spec),
            self.threshold if threshold is None else threshold,
            budget,
            tiles,
            None if classes is None else find_labels(self.classes, classes),
            multi_label,
        )

    # `Any` stands for the list that a directory, a glob or a video gives, without making every caller check.
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        source: str | os.PathLike[str],
        threshold: float | None = ...,
        budget: float | None = ...,
        **options: Unpack[_CallOptions],
    ) -> Detections | Any: ...

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        source: ImageLike,
        threshold: float | None = ...,
        budget: float | None = ...,
        **options: Unpack[_CallOptions],
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        source: Iterable[ImageLike],
        threshold: float | None = ...,
        budget: float | None = ...,
        **options: Unpack[_CallOptions],
    ) -> list[Detections]: ...

    def __call__(
        self,
        source: ImageLike | Iterable[ImageLike],
        threshold: float | None = None,
        budget: float | None = None,
        *,
        bgr: bool = False,
        size: int | None = None,
        tiles: str = "auto",
        classes: ClassFilter | None = None,
    ) -> Detections | list[Detections]:
        """Detect objects in one image. A list, a directory, a glob or a video gives a list of results.

        Args:
            source: A path, encoded bytes, a binary file object, a Pillow image, a uint8 array
                [height, width, 3], or a uint8 tensor of that shape or [3, height, width].
            threshold: The lowest score to report; by default `self.threshold`.
            budget: The largest fraction of the dense head's cost to spend; by default the selector decides.
            bgr: Arrays and tensors are in OpenCV's channel order.
            size: The long side of the model's input in pixels; by default the model's own.
            tiles: Which tiles of a large image also run: "off", "auto" (those that need it) or "all".
            classes: The class names or category ids to keep.
        """
        predictor = self.create_predictor(threshold, budget, size=size, tiles=tiles, classes=classes)
        options = FrameOptions(bgr, self.engine.resizes_on_device)
        if is_single_image(source):
            return predictor.predict([create_frame(source, options)])[0]  # type: ignore[arg-type]
        frames = iterate_frames(_refuse_live_sources(expand_sources(source)), None, options)
        return list(_limit_stored_images(predictor.stream(frames)))

    def stream(
        self,
        source: Source | Iterable[Source],
        threshold: float | None = None,
        budget: float | None = None,
        on_error: ErrorHandler = None,
        *,
        bgr: bool = False,
        size: int | None = None,
        tiles: str = "auto",
        classes: ClassFilter | None = None,
        track: bool = False,
        detect_interval: int | Literal["auto"] = "auto",
        frame_stride: int = 1,
        fps: float | None = None,
    ) -> Generator[Detections]:
        """Yield one result per image or frame, in constant memory. `__call__` has the other options.

        Args:
            source: Anything that the detector takes, a camera's number as a string, or a stream's URL.
            on_error: Receives the error of each unreadable file or frame, which is then skipped.
            track: Give each object a track id. Ids start anew with each video or directory of frames.
            detect_interval: With `track`, run inference on every Nth frame, or where needed ("auto").
            frame_stride: Use only every Nth frame.
            fps: The frame rate of frames that come as images or arrays, which gives their timestamps.
        """
        predictor = self.create_predictor(threshold, budget, size=size, tiles=tiles, classes=classes)
        options = FrameOptions(
            bgr,
            self.engine.resizes_on_device,
            frame_stride,
            fps,
            is_sequence=track,
            is_live=not isinstance(source, Sized),
        )
        frames = iterate_frames(expand_sources(source, on_error), on_error, options)
        if track:
            results = track_frames(predictor, frames, detect_interval, frame_stride, on_error)
        elif detect_interval in ("auto", 1):
            results = predictor.stream(frames, on_error)
        else:
            raise DppError(
                f"detect_interval={detect_interval!r} needs --track; to skip frames, use --frame-stride"
            )

        def generate_results() -> Generator[Detections]:
            with closing(frames):  # releases a camera when the caller stops early
                yield from results

        return generate_results()

    def __repr__(self) -> str:
        names = ", ".join(item.name for item in self.classes[:3]) + ", …" * (len(self.classes) > 3)
        return (
            f"Detector({self.spec.architecture.family}, {len(self.classes)} classes ({names}), "
            f"size={self.spec.preprocessing.long_side}, threshold={self.threshold:g}, "
            f"{type(self.engine).__name__})"
        )

    def _get_preprocessing(self, size: int | None) -> Preprocessing:
        if (shape := self.engine.input_shape) is None:
            return override_size(self.spec.preprocessing, size)
        if size not in (None, max(shape)):
            raise DppError(
                f"size={size} cannot apply: the model was exported for {shape[0]}×{shape[1]} inputs"
            )
        return fit_to_shape(self.spec.preprocessing, *shape)


def _refuse_live_sources(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        if isinstance(source, LiveSource):
            raise DppError(f"{source} never ends: use `for detections in detector.stream(...)`")
        yield source


def _limit_stored_images(results: Iterable[Detections]) -> Iterator[Detections]:
    """Past `MAX_STORED_BYTES`, a result keeps its file's path and signature instead of its pixels."""
    byte_count = 0
    for result in results:
        if isinstance(image := result.read_image, StoredImage) and image.file_reader:
            byte_count += image.byte_count
            yield replace(result, read_image=image.file_reader) if byte_count > MAX_STORED_BYTES else result
        else:
            yield result


def load(
    model: ModelLike = None,
    engine: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    half: bool = False,
) -> Detector:
    """Open a model by name, training directory, file or hub repository; with none, the default one.

    `half` computes features in 16 bits, in PyTorch, which changes results slightly.
    """
    with require_full_install():
        return Detector(*start_engine(resolve_model_path(model), engine, device, threads, half))
