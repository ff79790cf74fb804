"""Running the predictor on the frames that a tracker asks for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Literal

from dpp.data.frames import Frame, StoredImage
from dpp.data.video import require_video_extra
from dpp.errors import DppError, ErrorHandler, report_error
from dpp.inference.detections import Detections
from dpp.inference.predictor import Predictor

_DEFAULT_FPS = 30  # for frames without timestamps


def track_frames(
    predictor: Predictor,
    frames: Iterable[Frame],
    detect_interval: int | Literal["auto"],
    frame_stride: int,
    on_error: ErrorHandler,
) -> Iterator[Detections]:
    """Validate the options now, and return the results with track ids. Each sequence has its own tracker."""
    require_video_extra("cv2", "scipy")
    from dpp.tracking.video_tracker import VideoTracker

    create_tracker = partial(VideoTracker, predictor.threshold, detect_interval)
    create_tracker()

    def detect(frame: Frame, min_score: float) -> Detections:
        return replace(predictor, threshold=min_score).predict([frame])[0]

    def generate_results() -> Iterator[Detections]:
        for _, sequence in groupby(frames, lambda frame: frame.sequence):
            tracker = create_tracker()
            for position, frame in enumerate(sequence):
                try:
                    image = frame.read()
                except DppError as error:
                    report_error(error, on_error)
                    continue
                stored = StoredImage(image)
                timestamp = (
                    position * frame_stride / _DEFAULT_FPS if frame.timestamp is None else frame.timestamp
                )
                yield replace(
                    tracker.update(image, timestamp, partial(detect, Frame(stored))),
                    source=frame.source,
                    frame=frame.index,
                    timestamp=frame.timestamp,
                    page=frame.page,
                    read_image=stored,
                )

    return generate_results()
