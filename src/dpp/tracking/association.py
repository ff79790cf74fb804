"""Matching a keyframe's detections to tracks, by overlap and color.

Shapes: T tracks, D detections.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from dpp.geometry import Array, compute_iou, scale_boxes
from dpp.tracking.reduced_frame import ReducedFrame

STRIPE_COUNT = 6
MIN_BUFFERED_IOU = 0.2
MIN_STRICT_IOU = 0.5
BUFFER_SCALE = 2
MAX_LOW_SCORE_OVERLAP = 0.1
COLOR_SCALE = 30.0  # the mean color difference, of 255, that divides a similarity by e
MAX_REIDENTIFICATION_DISTANCE = 20.0
MISSING_WEIGHT = 0.8  # the box of a missing track is only extrapolated
OTHER_CLASS_WEIGHT = 0.5


class Objects(NamedTuple):
    boxes: Array  # [n, 4]
    labels: NDArray[np.int64]  # [n]
    colors: Array  # [n, 3 · STRIPE_COUNT]
    is_confident: NDArray[np.bool_]  # [n] a detection at or above the threshold; a track that is not missing


def compute_colors(frame: ReducedFrame, boxes: Array) -> Array:
    """Return the mean color of each horizontal stripe through the middle of each box."""
    pixels = frame.thumbnail
    corners = scale_boxes(boxes / 2, (0.5, 0.9)).clip(0, np.array(pixels.shape[1::-1] * 2) - 1).astype(int)
    stripes = [
        cv2.resize(
            pixels[top : bottom + 1, left : right + 1], (1, STRIPE_COUNT), interpolation=cv2.INTER_AREA
        )
        for left, top, right, bottom in corners.tolist()
    ]
    return np.array(stripes, dtype=float).reshape(-1, 3 * STRIPE_COUNT)


def find_candidates(detections: Objects) -> NDArray[np.bool_]:
    """[D] the low-score detections, without those that overlap a confident one: they are its duplicates."""
    overlaps = compute_iou(detections.boxes, detections.boxes[detections.is_confident])
    return ~detections.is_confident & (overlaps.max(1, initial=0) <= MAX_LOW_SCORE_OVERLAP)


def match_objects(tracks: Objects, detections: Objects) -> dict[int, int]:
    """Return the track index of each matched detection index.

    Confident detections go first and low scores second, as in ByteTrack. The last round re-identifies
    an object that is far from its extrapolated box. Buffered boxes overlap even if an object moved far.
    """
    iou, buffered_iou, wide_iou = (
        compute_iou(scale_boxes(tracks.boxes, scale), scale_boxes(detections.boxes, scale))
        for scale in (1, BUFFER_SCALE, 5)
    )
    is_close = iou >= MIN_STRICT_IOU
    is_same_class = tracks.labels[:, None] == detections.labels
    color_distances = cdist(tracks.colors, detections.colors, "cityblock") / (3 * STRIPE_COUNT)
    weights = (
        np.exp(-color_distances / COLOR_SCALE)
        * np.where(tracks.is_confident, 1, MISSING_WEIGHT)[:, None]
        * np.where(is_same_class, 1, OTHER_CLASS_WEIGHT)
    )
    is_similar = is_same_class & (color_distances <= MAX_REIDENTIFICATION_DISTANCE)
    rounds = (
        # With `is_close`, a car that is classified as a truck for one frame keeps its id.
        (
            buffered_iou,
            detections.is_confident & (is_close | is_same_class & (buffered_iou >= MIN_BUFFERED_IOU)),
        ),
        (buffered_iou, tracks.is_confident[:, None] & find_candidates(detections) & is_close & is_same_class),
        (wide_iou, detections.is_confident & is_similar & (wide_iou >= MIN_BUFFERED_IOU)),
    )
    matches: dict[int, int] = {}
    for overlaps, is_allowed in rounds:
        is_allowed[list(matches.values())] = is_allowed[:, list(matches)] = False
        rows, columns = linear_sum_assignment(overlaps * weights * is_allowed, maximize=True)
        matches |= {
            int(column): int(row)
            for row, column in zip(rows, columns, strict=True)
            if is_allowed[row, column]
        }
    return matches
