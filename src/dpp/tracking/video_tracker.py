"""Routing along time: a frame gets inference (a keyframe), optical flow, or nothing if nothing moved."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
from PIL import Image

from dpp.errors import DppError
from dpp.geometry import compute_sizes
from dpp.inference.detections import Detections
from dpp.tracking.association import Objects, compute_colors, find_candidates
from dpp.tracking.changes import has_motion, is_scene_change
from dpp.tracking.flow import estimate_box_motion, estimate_camera_motion
from dpp.tracking.keyframes import KeyframePolicy
from dpp.tracking.reduced_frame import ReducedFrame
from dpp.tracking.tracks import TrackSet, stack_boxes

LOW_SCORE_RATIO = 0.5  # a detection down to this fraction of the threshold continues a track, unreported
MIN_INSIDE_FRACTION = 0.25  # of a propagated box's area; with less, the object has left the frame
MAX_DETECTION_COUNT = 2000  # per frame: association takes memory in tracks × detections
_IDENTITY_OPERATOR = 2


class VideoTracker:
    """Tracks the objects of one source. `update` takes its frames in order."""

    _detections: Detections  # of the last keyframe
    _policy: KeyframePolicy

    def __init__(self, threshold: float, detect_interval: int | Literal["auto"] = "auto") -> None:
        if detect_interval != "auto" and not (isinstance(detect_interval, int) and detect_interval >= 1):
            raise DppError(f"detect_interval must be 'auto' or an integer >= 1, not {detect_interval!r}")
        self.threshold, self.detect_interval = threshold, detect_interval
        self._track_set = TrackSet()
        self._previous_frame: ReducedFrame | None = None  # the last one with motion
        self._timestamp, self._frame_count = 0.0, 0

    def update(
        self, image: Image.Image, timestamp: float, detect: Callable[[float], Detections]
    ) -> Detections:
        """Return the tracked objects in `image`. On a keyframe, `detect(min_score)` runs inference."""
        frame, period = ReducedFrame.from_image(image), max(timestamp - self._timestamp, 1e-3)
        is_same_scene = self._propagate_tracks(frame, period)
        if not is_same_scene:
            self._track_set.tracks.clear()
            self._previous_frame = frame
        if self.detect_interval == "auto":
            is_keyframe = not is_same_scene or self._policy.needs_keyframe(frame, timestamp, period)
        else:
            is_keyframe = self._frame_count % self.detect_interval == 0
        self._timestamp, self._frame_count = timestamp, self._frame_count + 1
        if is_keyframe:
            self._process_keyframe(frame, timestamp, detect(self.threshold * LOW_SCORE_RATIO))
        return self._create_result(frame, is_keyframe)

    def _process_keyframe(self, frame: ReducedFrame, timestamp: float, detections: Detections) -> None:
        if (detection_count := int((detections.scores >= self.threshold).sum())) > MAX_DETECTION_COUNT:
            raise DppError(
                f"A frame has {detection_count:,} detections at threshold={self.threshold:g}, above the "
                f"tracking limit of {MAX_DETECTION_COUNT:,}; raise --threshold or select --classes"
            )
        detections = detections[:MAX_DETECTION_COUNT]  # drops only the lowest scores
        previous_ids = self._get_reported_ids()
        boxes, is_confident = (
            detections.boxes.astype(float) / frame.factor,
            detections.scores >= self.threshold,
        )
        objects = Objects(boxes, detections.labels, compute_colors(frame, boxes), is_confident)
        self._track_set.correct(objects, timestamp)
        self._detections, self._previous_frame = detections, frame
        self._policy = KeyframePolicy(
            frame,
            timestamp,
            self._track_set.detected,
            has_missed_track=bool(previous_ids - self._get_reported_ids()),
            has_candidate=bool(find_candidates(objects).any()),
        )

    def _propagate_tracks(self, frame: ReducedFrame, period: float) -> bool:
        """Move the tracks to `frame`. Return False if it starts a new scene."""
        previous = self._previous_frame
        if previous is None or previous.source_size != frame.source_size:
            return False
        if not has_motion(previous, frame):
            for track in self._track_set.detected:
                track.update_velocity(np.zeros(2), period)
            return True
        boxes = stack_boxes(self._track_set.detected)
        camera_motion = estimate_camera_motion(previous.gray, frame.gray, boxes)
        if is_scene_change(previous, frame, camera_motion):
            return False
        motion = estimate_box_motion(previous, frame, boxes)
        self._track_set.propagate(motion, camera_motion, period, frame.gray.shape[::-1])
        self._policy.add_camera_motion(camera_motion)
        self._previous_frame = frame
        return True

    def _get_reported_ids(self) -> set[int]:
        tracks = self._track_set.detected
        return {
            track.id for track in tracks if self._detections.scores[track.detection_index] >= self.threshold
        }

    def _create_result(self, frame: ReducedFrame, is_keyframe: bool) -> Detections:
        tracks = sorted(self._track_set.detected, key=lambda track: track.detection_index or 0)
        detections = replace(
            self._detections[np.array([track.detection_index for track in tracks], np.int64)],
            track_ids=np.array([track.id for track in tracks], np.int64),
            is_keyframe=is_keyframe,
        )
        is_reported = detections.scores >= self.threshold
        if not is_keyframe:
            boxes = (stack_boxes(tracks) * frame.factor).astype(np.float32)
            clipped = boxes.clip(0, np.array(frame.source_size * 2, np.float32))
            is_reported &= compute_sizes(clipped).prod(-1) > MIN_INSIDE_FRACTION * compute_sizes(boxes).prod(
                -1
            )
            operators = np.full_like(detections.operators, _IDENTITY_OPERATOR)
            detections = replace(detections, boxes=clipped, operators=operators, head_gflops=0.0, tiles=None)
        return detections[is_reported]
