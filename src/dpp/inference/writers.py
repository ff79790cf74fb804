"""What `dpp detect --out` writes: annotated images and videos, and the results in several formats."""

import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Self

from dpp.data.live_sources import LiveSource
from dpp.data.outputs import is_detect_output
from dpp.data.video import is_video, probe_video, require_video_extra
from dpp.data.video_writer import VideoWriter
from dpp.files import save_image
from dpp.inference import result_formats
from dpp.inference.detections import Detections
from dpp.inference.output_directory import AppendOnlyFile, OutputDirectory
from dpp.inference.output_names import OutputNames
from dpp.visualization.drawing import TrailDrawer

type Format = Literal["explain", "coco", "yolo", "csv", "mot"]

# Drawings have these suffixes, so that they never replace a user's own images.
_DETECTED, _EXPLAINED = ".detected", ".explained"
_MAX_JPEG_SIDE = 65500
_MAX_PENDING_COUNT = 4
_LIVE_FRAME_RATE = Fraction(30)  # nominal: each frame is stored with its own timestamp


def get_sequence_path(detections: Detections) -> Path:
    """Return the multi-page file of a still image's result, or else its directory."""
    path = Path(detections.source or "image")
    return path.parent if detections.page is None else path


def is_same_sequence(previous: Detections | None, current: Detections) -> bool:
    """Whether two consecutive results come from one video, multi-page file or directory of images."""
    if previous is None or (previous.frame is None) != (current.frame is None):
        return False
    if previous.frame is None or current.frame is None:
        return get_sequence_path(previous) == get_sequence_path(current)
    return previous.source == current.source and previous.frame < current.frame


class ResultWriter:
    """Draws, encodes and writes in its own thread, which overlaps inference and is never interrupted."""

    def __init__(
        self,
        directory: Path,
        sources: Sequence[Path | LiveSource],
        formats: Collection[Format],
        frame_stride: int = 1,
    ) -> None:
        self._formats, self._frame_stride = formats, frame_stride
        paths = [source for source in sources if isinstance(source, Path)]
        self._source_paths = {str(path): path for path in paths}
        self._frame_indices = {  # of an image in its directory
            str(path): index
            for _, group in groupby(paths, lambda path: path.parent)
            for index, path in enumerate(path for path in group if not is_video(path))
        }
        # An input that an earlier run drew is never replaced.
        drawn_inputs = {path for path in map(Path.resolve, paths) if is_detect_output(path.name)}
        reserved_stems = [Path(path.stem).stem for path in drawn_inputs]
        self._names = OutputNames(paths, reserved_stems + ["classes"] * ("yolo" in formats))
        self._mot_names = OutputNames([], [])
        self._previous: Detections | None = None
        self._videos: dict[str, VideoWriter] = {}
        self._files: dict[str, AppendOnlyFile] = {}
        self._coco_separator = "\n"
        self._directory = OutputDirectory(directory)
        self._sequence_stack = ExitStack()
        self._executor = ThreadPoolExecutor(1, "dpp-writer")
        self._pending: deque[Future[None]] = deque()
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pending.append(self._executor.submit(self._close))
        self._executor.shutdown()
        if exception[0] in (None, KeyboardInterrupt):
            for future in self._pending:
                future.result()

    def save(self, detections: Detections) -> None:
        """Queue a result. An error in writing an earlier one is raised here."""
        self._pending.append(self._executor.submit(self._write_unless_failed, detections))
        while len(self._pending) > _MAX_PENDING_COUNT or (self._pending and self._pending[0].done()):
            self._pending.popleft().result()

    def _close(self) -> None:
        with self._directory:
            self._sequence_stack.close()

    def _write_unless_failed(self, detections: Detections) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._write_result(detections)
            self._has_failed = False

    def _write_result(self, detections: Detections) -> None:
        if self._previous is None:  # not earlier, so that a refused run changes nothing
            self._start_run(detections)
        if not is_same_sequence(self._previous, detections):
            self._start_sequence(detections)
        index = detections.page if detections.frame is None else detections.frame
        is_next_page = detections.page and self._previous and self._previous.source == detections.source
        if detections.frame is None and not is_next_page:
            self._stem = self._names.create_stem(Path(detections.source or "image").stem, index is not None)
        name = self._stem if index is None else f"{self._stem}_{index:06}"
        self._previous = detections
        self._write_drawings(detections, name)
        self._write_records(detections, name)

    def _start_run(self, detections: Detections) -> None:
        if detections.frame is not None:
            require_video_extra("cv2")
        self._directory.remove_earlier_results()
        self._open_file("jsonl", "results.jsonl")
        if "csv" in self._formats:
            self._open_file("csv", "results.csv").append(result_formats.CSV_HEADER)
        if "coco" in self._formats:
            self._open_file("coco", "results.coco.json", suffix="\n]\n").append("[")
        if "coco" in self._formats or "yolo" in self._formats:
            self._open_file("images", "results.images.jsonl")
        if "yolo" in self._formats:
            self._write_text("yolo-results/classes.txt", result_formats.format_yolo_names(detections))

    def _start_sequence(self, detections: Detections) -> None:
        self._sequence_stack.close()
        self._videos.clear()
        self._trails = TrailDrawer()
        source = detections.source or "image"
        if detections.frame is None:
            stem = Path(source).resolve().parent.name if detections.page is None else Path(source).stem
        else:
            path = self._source_paths.get(source)
            # A URL or a camera's name has characters that a file name cannot.
            stem = (
                path.stem
                if path
                else re.sub(r"[^\w.]+", "-", source.split("://")[-1]).strip("-.") or "stream"
            )
            stem = self._stem = self._names.create_stem(stem, has_frames=True)
        if "mot" in self._formats:
            path = self._directory.create_path(f"mot-results/{self._mot_names.create_stem(stem, False)}.txt")
            self._files["mot"] = self._sequence_stack.enter_context(closing(AppendOnlyFile(path)))

    def _open_file(self, key: str, name: str, suffix: str = "") -> AppendOnlyFile:
        file = AppendOnlyFile(self._directory.create_path(name), suffix)
        self._files[key] = self._directory.enter_context(closing(file))
        return file

    def _write_text(self, name: str, text: str) -> None:
        with closing(AppendOnlyFile(self._directory.create_path(name))) as file:
            file.append(text)

    def _write_records(self, detections: Detections, name: str) -> None:
        line = detections.to_dict()
        self._files["jsonl"].append(json.dumps(line) + "\n")
        image: dict[str, Any] = {
            key: line[key] for key in ("source", "page", "frame", "width", "height") if key in line
        }
        if "csv" in self._formats:
            self._files["csv"].append(result_formats.format_csv_rows(detections))
        if "yolo" in self._formats:
            image["label_file"] = f"yolo-results/{name}.txt"
            self._write_text(image["label_file"], result_formats.format_yolo_rows(detections))
        if "coco" in self._formats:
            image["image_id"] = self._names.get_image_id(name)
            if records := ",\n".join(result_formats.format_coco_records(detections, image["image_id"])):
                self._files["coco"].append(self._coco_separator + records)
                self._coco_separator = ",\n"
        if "images" in self._files:
            self._files["images"].append(json.dumps(image) + "\n")
        if "mot" in self._formats:
            frame_index = line.get("page", line.get("frame", self._frame_indices.get(line["source"], 0)))
            self._files["mot"].append(result_formats.format_mot_rows(detections, frame_index))

    def _write_drawings(self, detections: Detections, name: str) -> None:
        drawings = {_DETECTED: detections.draw()}
        if detections.track_ids is not None:
            self._trails.draw_trails(drawings[_DETECTED], detections.boxes, detections.track_ids)
        if "explain" in self._formats:
            drawings[_EXPLAINED] = detections.explain()
        for suffix, drawing in drawings.items():
            if detections.frame is None:
                extension = "png" if suffix == _EXPLAINED or max(drawing.size) > _MAX_JPEG_SIDE else "jpg"
                drawing.info.clear()  # the original's color profile and EXIF no longer apply
                path = self._directory.create_path(f"{name}{suffix}.{extension}")
                save_image(drawing, path, quality=90, compress_level=2)
                continue
            if suffix not in self._videos:
                self._videos[suffix] = self._sequence_stack.enter_context(
                    closing(self._open_video(detections, suffix))
                )
            self._videos[suffix].write(drawing, detections.timestamp)

    def _open_video(self, detections: Detections, suffix: str) -> VideoWriter:
        frame_rate, aspect_ratio = _LIVE_FRAME_RATE, Fraction(1)
        if path := self._source_paths.get(detections.source or ""):
            info = probe_video(path)
            frame_rate = info.frame_rate
            if suffix == _DETECTED:
                is_rotated = info.stored_size != (detections.width, detections.height)
                aspect_ratio = 1 / info.pixel_aspect_ratio if is_rotated else info.pixel_aspect_ratio
        output_path = self._directory.create_path(f"{self._stem}{suffix}.mp4")
        return VideoWriter(output_path, frame_rate / self._frame_stride, aspect_ratio)
