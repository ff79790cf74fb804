"""The tracks of one source: propagated by optical flow, and corrected on keyframes.

Boxes are in pixels of `ReducedFrame.gray`.
"""

import math
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from dpp.geometry import Array, compute_centers, compute_sizes, create_boxes, transform_boxes
from dpp.tracking.association import STRIPE_COUNT, Objects, match_objects
from dpp.tracking.flow import BoxMotion

MAX_MISSING_SECONDS = 1.5
# Time constants of moving averages.
VELOCITY_SECONDS = 0.6
BOX_SECONDS = 0.15
COLOR_SECONDS = 1.0
OCCLUDED_DRIFT = 0.3  # per second, for a box that is extrapolated behind another
_BORDER_FRACTION = 0.01


@dataclass
class Track:
    id: int
    box: Array
    label: int
    colors: Array
    keyframe_box: Array  # where it was last detected, moved with the camera
    detection_time: float
    detection_index: int | None  # among the last keyframe's detections; None while it is missing
    missing_time: float = math.inf  # the timestamp of the first keyframe that missed it
    velocity: Array = field(default_factory=lambda: np.zeros(2))  # pixels per second, without camera motion
    observed_seconds: float = 0.0  # the time that `velocity` averages over
    has_flow: bool = True  # whether flow followed it on each frame since its detection
    drift: float = 0.0  # the estimated error of `box`, as a fraction of its size

    def update_velocity(self, shift: Array, seconds: float) -> None:
        self.observed_seconds += seconds
        weight = max(1 - math.exp(-seconds / VELOCITY_SECONDS), seconds / self.observed_seconds)
        self.velocity = self.velocity + weight * (shift / seconds - self.velocity)

    def correct(self, box: Array, colors: Array, timestamp: float) -> None:
        seconds = timestamp - self.detection_time
        self.colors = colors + math.exp(-seconds / COLOR_SECONDS) * (self.colors - colors)
        if self.has_flow:  # averaging removes the detector's jitter, and a walker's stride
            self.box = box + math.exp(-seconds / BOX_SECONDS) * (self.box - box)
        else:
            self.box = box
            self.update_velocity(
                compute_centers(box) - compute_centers(self.keyframe_box), max(seconds, 1e-3)
            )
        self.keyframe_box, self.detection_time, self.missing_time = self.box, timestamp, math.inf
        self.has_flow, self.drift = True, 0.0


class TrackSet:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self._track_ids = count(1)

    @property
    def detected(self) -> list[Track]:
        """The tracks that the last keyframe matched. Flow follows these; the others keep their velocity."""
        return [track for track in self.tracks if track.detection_index is not None]

    def propagate(
        self, motion: BoxMotion, camera_motion: Array, seconds: float, size: tuple[int, int]
    ) -> None:
        """Advance by `seconds`. `motion` has a row for each of `detected`, in a frame of `size`."""
        for track in self.tracks:
            track.keyframe_box = transform_boxes(track.keyframe_box, camera_motion)
            if track.detection_index is None:
                track.box = _extrapolate_box(track, camera_motion, seconds)
        for track, shift, error, is_valid, is_occluded in zip(self.detected, *motion, strict=True):
            if is_valid:
                center, static_box = (
                    compute_centers(track.box) + shift,
                    transform_boxes(track.box, camera_motion),
                )
                box = create_boxes(center, compute_sizes(static_box))
                track.update_velocity(center - compute_centers(static_box), seconds)
                track.drift += error
            else:
                box = _extrapolate_box(track, camera_motion, seconds)
                track.drift += OCCLUDED_DRIFT * seconds if is_occluded else math.inf
                track.has_flow = False
            track.box = np.where(_find_entering_edges(track.box, box, size), track.box, box)

    def correct(self, detections: Objects, timestamp: float) -> None:
        """Match a keyframe's detections to the tracks. An unmatched, confident one starts a track."""
        self.tracks = [
            track for track in self.tracks if timestamp - track.missing_time <= MAX_MISSING_SECONDS
        ]
        tracks = Objects(
            stack_boxes(self.tracks),
            np.array([track.label for track in self.tracks], np.int64),
            np.array([track.colors for track in self.tracks]).reshape(-1, 3 * STRIPE_COUNT),
            np.array([track.detection_index is not None for track in self.tracks], bool),
        )
        matches = match_objects(tracks, detections)
        for track in self.tracks:
            track.detection_index, track.missing_time = None, min(track.missing_time, timestamp)
        for index, (box, label, colors, is_confident) in enumerate(zip(*detections, strict=True)):
            if index in matches:
                track = self.tracks[matches[index]]
                track.correct(box, colors, timestamp)
                track.detection_index, track.label = index, label
            elif is_confident:
                self.tracks.append(Track(next(self._track_ids), box, label, colors, box, timestamp, index))


def stack_boxes(tracks: list[Track]) -> Array:
    return np.array([track.box for track in tracks]).reshape(-1, 4)


def _extrapolate_box(track: Track, camera_motion: Array, seconds: float) -> Array:
    return transform_boxes(track.box, camera_motion) + np.tile(track.velocity * seconds, 2)


def _find_entering_edges(box: Array, next_box: Array, size: tuple[int, int]) -> NDArray[np.bool_]:
    """[4] the edges that lie on the frame's border and move inward: more of the object is behind them."""
    is_on_border = np.abs(box - (0, 0, *size)) < _BORDER_FRACTION * np.array(size * 2)
    return is_on_border & ((next_box - box) * (1, 1, -1, -1) > 0)
