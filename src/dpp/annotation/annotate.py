"""`dpp.annotate`."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpp.annotation.coco_writer import CocoWriter
from dpp.annotation.journal import (
    SETTINGS_FILE,
    FrameKey,
    FrameResult,
    Journal,
    check_output_directory,
    open_journal,
)
from dpp.annotation.selection import compute_uncertainty, create_thumbnail, select_frames
from dpp.checkpoints.resolver import ModelLike, resolve_model_path
from dpp.console import iterate_with_progress, log_message
from dpp.data.frames import Frame
from dpp.data.sources import FrameOptions, expand_sources, iterate_frames
from dpp.errors import DppError, ErrorHandler, report_error
from dpp.inference.detections import ClassFilter, Detections
from dpp.inference.detector import Detector, load
from dpp.inference.predictor import Predictor

type PathLike = str | os.PathLike[str]

_MIN_UNCERTAIN_SCORE = 0.05  # detections from here to the threshold count toward uncertainty only


def annotate(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    model: ModelLike | Detector = None,
    *,
    classes: ClassFilter | None = None,
    frame_stride: int = 1,
    max_images: int | None = None,
    threshold: float | None = None,
    budget: float | None = None,
    size: int | None = None,
    tiles: str = "auto",
    engine: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    on_error: ErrorHandler = None,
) -> Path:
    """Write a model's detections as a model-labelled COCO data set, and return its directory.

    The same call resumes an interrupted run. Labels are never overwritten.

    Args:
        sources: Images, videos, directories or globs.
        out: A new or empty directory.
        model: Anything that `dpp.load` takes, or a loaded detector.
        classes: The class names or category ids to keep.
        frame_stride: Use only every Nth frame of a video.
        max_images: Keep this many images: uncertain ones that differ from each other.
        on_error: Receives the error of each unreadable file or frame, instead of the log.
    """
    if max_images is not None and max_images < 1:
        raise DppError(f"max_images must be 1 or more, not {max_images}")
    on_error = on_error or (lambda error: log_message(f"Error: {error}"))
    directory, options = Path(out), FrameOptions(frame_stride=frame_stride)
    check_output_directory(directory)
    source_ids = _identify_sources(sources, directory, on_error)
    detector = model if isinstance(model, Detector) else load(model, engine, device, threads)
    predictor = detector.create_predictor(threshold, budget, size=size, tiles=tiles, classes=classes)
    names = [category.name for category in detector.classes]
    selected_names = (
        None if predictor.labels is None else [names[label] for label in sorted(predictor.labels)]
    )
    settings = {
        "model": _hash_model(model, detector),
        "threshold": predictor.threshold,
        "classes": selected_names,
        "budget": budget,
        "size": size,
        "tiles": tiles,
    }
    with open_journal(directory, settings) as journal:
        results = _detect_frames(predictor, source_ids, options, journal, on_error)
        selected = select_frames(results, max_images or len(results))
        writer = _write_images(directory, selected, source_ids, options)
        if not writer.images:
            raise DppError("None of the sources has a readable image or frame")
        detected_names = [names[label] for label in sorted({key for item in selected for key in item.labels})]
        class_names = list(dict.fromkeys(selected_names or detected_names or names))
        description = (
            f"Model-labelled by dpp annotate at threshold {predictor.threshold:g}; not checked by a person"
        )
        box_count = writer.write_labels(
            names, class_names, {"description": description, "model_labelled": True}
        )
    log_message(
        f"Wrote {len(writer.images)} of {len(results)} images and {box_count} model-labelled boxes to {out}"
    )
    return directory


def _identify_sources(
    sources: PathLike | Iterable[PathLike], directory: Path, on_error: ErrorHandler
) -> dict[str, str]:
    """Map each source file to an id that changes when the file does."""
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    paths: dict[Path, Path] = {}
    for source in named:
        for path in expand_sources([source], on_error):
            if not isinstance(path, Path):
                raise DppError(
                    "annotate reads files; save a camera's or a stream's video, or the images, first"
                )
            # Earlier output inside a source directory is not a source.
            is_output = (path.parent / SETTINGS_FILE).exists() and Path(source) not in (path, path.parent)
            if not is_output and path.parent.resolve() != directory.resolve():
                paths.setdefault(path.resolve(), path)
    source_ids = {}
    for real_path, path in paths.items():
        try:
            status = path.stat()
        except OSError as error:
            report_error(DppError(f"{path}: {error.strerror}"), on_error)
            continue
        identity = ascii((str(real_path), status.st_size, status.st_mtime_ns))
        source_ids[str(path)] = hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not source_ids:
        raise DppError("There is no image or video to annotate")
    return source_ids


def _hash_model(model: ModelLike | Detector, detector: Detector) -> str:
    digest = hashlib.sha256(detector.spec.model_dump_json().encode())
    if not isinstance(model, Detector) and (path := resolve_model_path(model)).is_file():
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _get_key(source_ids: dict[str, str], source: str | None, index: int | None, page: int | None) -> FrameKey:
    return FrameKey(source_ids[source or ""], page if index is None else index)


def _detect_frames(
    predictor: Predictor,
    source_ids: dict[str, str],
    options: FrameOptions,
    journal: Journal,
    on_error: ErrorHandler,
) -> list[FrameResult]:
    """Return every readable frame's result, running only the frames that the journal lacks."""
    keys = []

    def iterate_new_frames() -> Iterator[Frame]:
        for frame in iterate_frames(map(Path, source_ids), on_error, options):
            keys.append(key := _get_key(source_ids, frame.source, frame.index, frame.page))
            if key not in journal.results:
                yield frame

    if journal.results:
        log_message(f"Resuming: {len(journal.results)} images are already labelled.")
    lenient_predictor = replace(predictor, threshold=min(predictor.threshold, _MIN_UNCERTAIN_SCORE))
    for item in iterate_with_progress(lenient_predictor.stream(iterate_new_frames(), on_error), "Labelling"):
        key = _get_key(source_ids, item.source, item.frame, item.page)
        journal.append(_create_result(key, item, predictor.threshold))
    return [journal.results[key] for key in keys if key in journal.results]


def _create_result(key: FrameKey, detections: Detections, threshold: float) -> FrameResult:
    boxes = detections.boxes.astype(np.float64).round(2)
    mask = (detections.scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    return FrameResult(
        key,
        (detections.width, detections.height),
        boxes[mask].tolist(),
        detections.scores[mask].astype(np.float64).round(4).tolist(),
        detections.labels[mask].tolist(),
        compute_uncertainty(detections.scores, threshold),
        create_thumbnail(detections.read_image()),
    )


def _write_images(
    directory: Path, results: Sequence[FrameResult], source_ids: dict[str, str], options: FrameOptions
) -> CocoWriter:
    """Read the sources again, which costs less than storing every frame until the selection is known."""
    writer, pending = CocoWriter(directory), {result.key: result for result in results}
    selected_ids = {key.source_id for key in pending}
    paths = [Path(source) for source, source_id in source_ids.items() if source_id in selected_ids]
    # The first pass has reported the corrupt frames.
    for frame in iterate_with_progress(iterate_frames(paths, lambda _: None, options), "Writing images"):
        if result := pending.pop(_get_key(source_ids, frame.source, frame.index, frame.page), None):
            writer.add_image(frame, result)
    if pending:
        raise DppError(
            f"{len(pending)} images became unreadable during the run; repeat the command to resume"
        )
    return writer
