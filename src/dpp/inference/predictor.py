"""The one path from images to detections. `predict` is synchronous; prefetching and tracking wrap it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpp.data.frames import Frame, LoadedImage, StoredImage, load_decoded_image
from dpp.data.images import ImageLike
from dpp.data.preprocess import preprocess
from dpp.errors import DppError, ErrorHandler, report_error
from dpp.geometry import Boxes
from dpp.inference.detections import Detections, TileCount
from dpp.inference.engines.base import Engine, EngineOutput, Floats, Predictions, postprocess_detections
from dpp.inference.tiling.grid import TILE_MODES, plan_tiles
from dpp.inference.tiling.merge import merge_views
from dpp.inference.tiling.selection import select_tiles
from dpp.spec import Category, Preprocessing

_DECODER_COUNT = 2
_MAX_PREFETCH_PIXELS = 50_000_000  # larger images are decoded one at a time
_MIN_TILE_SCORE = 0.05  # fixed, so that merging gives the same result at every threshold
_MIN_RELIABLE_SIDE = 16  # input pixels


class _LoadedFrame(NamedTuple):
    frame: Frame
    image: LoadedImage


class _View(NamedTuple):
    """The result of one pass, over the whole image or a tile, in pixels of the whole image."""

    rankings: list[Predictions]  # one label per proposal; then, if requested, several
    operators: NDArray[np.int64]
    stage_boxes: Floats
    head_gflops: float
    dense_head_gflops: float


def _stack_arrays(arrays: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)  # one array needs no copy


@dataclass(frozen=True)
class Predictor:
    """An engine with the options of one call. `Detector.create_predictor` builds it."""

    engine: Engine
    preprocessing: Preprocessing
    classes: tuple[Category, ...]
    training_image_side: int | None
    threshold: float
    budget: float | None
    tiles: str
    labels: tuple[int, ...] | None  # the class indices to keep
    multi_label: bool

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise DppError(f"threshold must lie between 0 and 1, not {self.threshold}")
        if self.budget is not None and not 0 <= self.budget <= 1:
            raise DppError(
                "budget is a fraction of the dense head's cost, from the model's floor to 1, "
                f"not {self.budget}"
            )
        if self.tiles not in TILE_MODES:
            raise DppError(f"tiles must be one of {', '.join(TILE_MODES)}, not {self.tiles!r}")

    def predict(self, batch: Sequence[Frame | ImageLike]) -> list[Detections]:
        """Return one result per image, using only the calling thread."""
        frames = (item if isinstance(item, Frame) else Frame.from_image(item) for item in batch)
        return list(self._detect(map(self._load_frame, frames)))

    def stream(self, frames: Iterable[Frame], on_error: ErrorHandler = None) -> Iterator[Detections]:
        """Yield results in order, decoding ahead. An unreadable frame goes to `on_error` and is skipped."""
        for is_live, group in groupby(frames, lambda frame: frame.is_live):
            if is_live:
                for item in self._load_frames(group, on_error):
                    yield from self._detect([item])
            else:
                yield from self._detect(self._load_frames(self._prefetch_frames(group), on_error))

    def _load_frame(self, frame: Frame) -> _LoadedFrame:
        return _LoadedFrame(frame, frame.load(self.preprocessing, resize=not self.engine.resizes_on_device))

    def _prefetch_frames(self, frames: Iterable[Frame]) -> Iterator[_LoadedFrame | Frame | DppError]:
        def try_load(frame: Frame) -> _LoadedFrame | Frame | DppError:
            try:
                return frame if frame.count_pixels() > _MAX_PREFETCH_PIXELS else self._load_frame(frame)
            except DppError as error:
                return error

        with ThreadPoolExecutor(_DECODER_COUNT) as pool:
            yield from pool.map(try_load, frames, buffersize=_DECODER_COUNT)

    def _load_frames(
        self, items: Iterable[_LoadedFrame | Frame | DppError], on_error: ErrorHandler
    ) -> Iterator[_LoadedFrame]:
        for item in items:
            try:
                if isinstance(item, DppError):
                    raise item
                loaded = self._load_frame(item) if isinstance(item, Frame) else item
            except DppError as error:
                report_error(error, on_error)
            else:
                yield loaded

    def _detect(self, items: Iterable[_LoadedFrame]) -> Iterator[Detections]:
        def get_batch_key(item: _LoadedFrame) -> tuple[object, ...]:
            """Only inputs of one shape share a batch: padding to another's would change the result."""
            pixels, source_pixels, input_size, size, _ = item.image
            source_shape = None if source_pixels is None else source_pixels.shape
            return math.prod(size) > _MAX_PREFETCH_PIXELS, pixels.shape, source_shape, input_size

        for (is_huge, *_), group in groupby(items, get_batch_key):
            for batch in batched(group, 1 if is_huge else self.engine.batch_size, strict=False):
                outputs = self._run_engine([item.image for item in batch])
                for item, output in zip(batch, outputs, strict=True):
                    yield self._create_detections(*item, output)

    def _run_engine(self, images: Sequence[LoadedImage]) -> list[EngineOutput]:
        pixels = _stack_arrays([image.pixels for image in images])
        options: dict[str, Any] = {}
        if pixels.shape[2:0:-1] != images[0].input_size:
            options["size"] = images[0].input_size
        if sources := [image.source_pixels for image in images if image.source_pixels is not None]:
            options["source_images"] = _stack_arrays(sources)
        outputs = self.engine(pixels, self.budget, **options)
        # Checked on the outputs because DETR's floor depends on the input's shape.
        if self.budget is not None and self.budget < (floor := float(outputs.budget_floor[0])):
            raise DppError(
                f"budget={self.budget:g} is below this model's floor of {np.ceil(floor * 1000) / 1000:g}"
            )
        return outputs.per_image()

    def _create_view(self, output: EngineOutput, region: Sequence[int], index: int = 0) -> _View:
        left, top, right, bottom = region
        size, offset = (right - left, bottom - top), np.array([left, top] * 2, dtype=np.float32)
        rankings = [
            postprocess_detections(output, *size, several)
            for several in (False, True)[: 1 + self.multi_label]
        ]
        if index:  # a tile, whose proposals are numbered after those of the earlier views
            rankings = [
                Predictions(boxes + offset, scores, labels, proposals + index * len(output.scores)).where(
                    scores >= _MIN_TILE_SCORE
                )
                for boxes, scores, labels, proposals in rankings
            ]
        stage_boxes = output.stage_boxes * np.array(size * 2, dtype=np.float32) + offset
        return _View(
            rankings,
            output.operators,
            stage_boxes,
            float(output.head_gflops),
            float(output.dense_head_gflops),
        )

    def _add_tiles(self, image: LoadedImage, coarse: _View, grid: Boxes) -> tuple[_View, TileCount]:
        read_original = cache(image.original)
        tiles = grid
        if self.tiles == "auto":
            is_resized = image.pixels.shape[1::-1] == image.input_size
            pixels = image.pixels if is_resized else preprocess(read_original(), self.preprocessing)
            selected = select_tiles(grid, coarse.rankings[0], pixels, read_original)
            tiles = grid[selected[: None if self.budget is None else int(self.budget * len(grid))]]
        if not len(tiles):
            return coarse, TileCount(0, len(grid))
        views = [coarse]
        for batch in batched(tiles.astype(int).tolist(), self.engine.batch_size, strict=False):
            crops = (StoredImage(read_original().crop(tile)) for tile in batch)
            outputs = self._run_engine([load_decoded_image(crop, self.preprocessing) for crop in crops])
            for tile, output in zip(batch, outputs, strict=True):
                views.append(self._create_view(output, tile, len(views)))
        rankings, operators, stage_boxes, costs, dense_costs = zip(*views, strict=True)
        regions = np.vstack([(0, 0, *image.size), tiles])
        min_coarse_side = _MIN_RELIABLE_SIDE * max(image.size) / max(image.input_size)
        merged = [
            merge_views(column, regions, min_coarse_side, multi_label=index == 1)
            for index, column in enumerate(zip(*rankings, strict=True))
        ]
        view = _View(merged, np.hstack(operators), np.hstack(stage_boxes), sum(costs), sum(dense_costs))
        return view, TileCount(len(tiles), len(grid))

    def _filter_predictions(self, predictions: Predictions) -> Predictions:
        mask = predictions.scores >= self.threshold
        if self.labels is not None:
            mask &= np.isin(predictions.labels, self.labels)
        return predictions.where(mask)

    def _create_detections(self, frame: Frame, image: LoadedImage, output: EngineOutput) -> Detections:
        view, tile_count = self._create_view(output, (0, 0, *image.size)), None
        grid = plan_tiles(self.tiles, image.size, self.preprocessing, self.training_image_side)
        if grid is not None:
            view, tile_count = self._add_tiles(image, view, grid)
        predictions, *multi_label = map(self._filter_predictions, view.rankings)
        return Detections(
            *predictions,
            classes=self.classes,
            width=image.size[0],
            height=image.size[1],
            operators=view.operators,
            stage_boxes=view.stage_boxes,
            head_gflops=view.head_gflops,
            dense_head_gflops=view.dense_head_gflops,
            source=frame.source,
            frame=frame.index,
            read_image=image.original,
            timestamp=frame.timestamp,
            is_keyframe=None if frame.index is None else True,
            tiles=tile_count,
            page=frame.page,
            multi_label=multi_label[0] if multi_label else None,
        )
