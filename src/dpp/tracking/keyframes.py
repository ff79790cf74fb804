"""Deciding which frames get inference."""

import numpy as np

from dpp.geometry import Array, compute_sizes
from dpp.tracking.association import compute_colors
from dpp.tracking.changes import has_new_object
from dpp.tracking.flow import IDENTITY
from dpp.tracking.reduced_frame import ReducedFrame
from dpp.tracking.tracks import Track, stack_boxes

MIN_INTERVAL_SECONDS = 0.25
MAX_INTERVAL_SECONDS = 10.0
NEW_OBJECT_SECONDS = 0.5  # the longest delay before a new object gets inference
MAX_DRIFT = 0.4  # summed over the tracks, in box sizes
COLOR_DRIFT = 0.005  # per level, of 255, by which a box's colors have changed
MAX_COLOR_CHANGE = 45  # levels; past it, the object may have left its box
LEAVING_FRACTION = 0.25  # of a box's size
# A track is stationary below both of these.
MIN_SHIFT = 0.25  # pixels
MIN_DEFORMATION = 0.005  # of drift


class KeyframePolicy:
    """The state of `detect_interval="auto"` since one keyframe.

    Args:
        tracks: The tracks that the keyframe matched, which flow moves in place.
        has_missed_track: The keyframe did not report a track that the one before it did.
        has_candidate: It had an isolated detection below the threshold, which the next one may confirm.
    """

    def __init__(
        self,
        keyframe: ReducedFrame,
        timestamp: float,
        tracks: list[Track],
        has_missed_track: bool,
        has_candidate: bool,
    ) -> None:
        self._keyframe, self._keyframe_time = keyframe, timestamp
        self._tracks, self._colors = tracks, compute_colors(keyframe, stack_boxes(tracks))
        self._needs_recheck = has_missed_track or any(_is_leaving(track, keyframe) for track in tracks)
        self._has_candidate = has_candidate
        self._camera_motion = IDENTITY

    def add_camera_motion(self, camera_motion: Array) -> None:
        self._camera_motion = camera_motion @ self._camera_motion

    def needs_keyframe(self, frame: ReducedFrame, timestamp: float, period: float) -> bool:
        """`period` is the time since the previous frame."""
        interval = timestamp - self._keyframe_time
        if interval < MIN_INTERVAL_SECONDS:
            return False
        # Flow has no error on a box that is stuck on the background, but the box's colors change.
        color_changes = np.abs(compute_colors(frame, stack_boxes(self._tracks)) - self._colors).mean(1)
        drift = sum(track.drift for track in self._tracks) + COLOR_DRIFT * color_changes.sum()
        if drift > MAX_DRIFT or interval >= MAX_INTERVAL_SECONDS:
            return True
        if interval + period <= NEW_OBJECT_SECONDS + 1e-3 and not self._has_candidate:
            return False  # the next frame still meets the deadline
        if self._needs_recheck or (color_changes > MAX_COLOR_CHANGE).any():
            return True
        # A moving object explains the changes where it is and where it was. A stationary one explains
        # none: a cup may appear on a table.
        boxes = np.array([(track.box, track.keyframe_box) for track in self._tracks]).reshape(-1, 2, 4)
        is_moving = np.abs(boxes[:, 0] - boxes[:, 1]).max(1) >= MIN_SHIFT
        is_moving |= np.array([track.drift for track in self._tracks]) >= MIN_DEFORMATION
        return has_new_object(self._keyframe, frame, self._camera_motion, boxes[is_moving].reshape(-1, 4))


def _is_leaving(track: Track, frame: ReducedFrame) -> bool:
    """Whether `track` is about to leave `frame`, where flow would lose it and leave its box behind."""
    box = track.box + np.tile(track.velocity * NEW_OBJECT_SECONDS, 2)
    overshoot = np.maximum(-box[:2], box[2:] - frame.gray.shape[::-1])
    return bool((overshoot > LEAVING_FRACTION * compute_sizes(box)).any())
