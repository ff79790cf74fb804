"""The closing summary of each tracked sequence or live source."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dpp.console import log_message
from dpp.data.live_sources import LiveSource
from dpp.inference.detections import Detections
from dpp.inference.writers import get_sequence_path, is_same_sequence


@dataclass
class _Counts:
    frame_count: int = 0
    keyframe_count: int = 0
    max_track_id: int = 0  # ids increase, so a larger one is a new track
    track_counts: Counter[str] = field(default_factory=Counter)  # by the class that a track started with


class RunSummary:
    def __init__(self, sources: Iterable[Path | LiveSource], frame_stride: int) -> None:
        self._live_names = {str(source) for source in sources if isinstance(source, LiveSource)}
        self._frame_stride = frame_stride
        self._last: Detections | None = None
        self._counts = _Counts()

    @property
    def has_results(self) -> bool:
        return self._last is not None

    def add_result(self, detections: Detections) -> None:
        if not is_same_sequence(self._last, detections):
            self.log_sequence()
            self._counts = _Counts()
        self._last, counts = detections, self._counts
        counts.frame_count += 1
        counts.keyframe_count += bool(detections.is_keyframe)
        if detections.track_ids is not None:
            counts.track_counts.update(detections[detections.track_ids > counts.max_track_id].names)
            counts.max_track_id = int(detections.track_ids.max(initial=counts.max_track_id))

    def log_sequence(self) -> None:
        """Log the summary of the current sequence, if it is tracked or live."""
        if (last := self._last) is None:
            return
        counts, parts = self._counts, []
        if last.track_ids is not None:
            fraction = counts.keyframe_count / counts.frame_count
            by_class = ", ".join(f"{count} {name}" for name, count in counts.track_counts.most_common())
            parts += [f"{counts.keyframe_count} keyframes ({fraction:.0%})", f"tracks: {by_class or 'none'}"]
        if last.source in self._live_names and last.frame is not None:
            parts.insert(0, f"{last.frame // self._frame_stride + 1 - counts.frame_count} dropped")
        if parts:
            name = get_sequence_path(last) if last.frame is None else last.source
            log_message(f"{name}: {'; '.join([f'{counts.frame_count} frames', *parts])}")
