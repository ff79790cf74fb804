"""Frame differences: whether anything moved, whether the scene changed, and whether an object appeared."""

import cv2
import numpy as np

from dpp.geometry import Array, scale_boxes
from dpp.tracking.flow import IDENTITY
from dpp.tracking.reduced_frame import Pixels, ReducedFrame

MOTION_LEVEL = 12  # of 255; above sensor and compression noise
CHANGE_LEVEL = 30
MIN_OBJECT_SIDE = 3  # pixels of `ReducedFrame.thumbnail`
BOX_SCALE = 1.5  # limbs and shadows extend past a box


def _compute_change_mask(first: Pixels, second: Pixels, level: int) -> Pixels:
    return cv2.bitwise_not(cv2.inRange(cv2.absdiff(first, second), (0, 0, 0), (level, level, level)))


def _align_pixels(reference: Pixels, camera_motion: Array) -> Pixels:
    """Warp `reference` to the current view; what the camera uncovered is black."""
    if np.array_equal(camera_motion, IDENTITY):
        return reference
    return cv2.warpAffine(reference, camera_motion[:2] * [1, 1, 0.5], reference.shape[1::-1])


def has_motion(previous: ReducedFrame, current: ReducedFrame) -> bool:
    return cv2.countNonZero(_compute_change_mask(previous.thumbnail, current.thumbnail, MOTION_LEVEL)) > 1


def is_scene_change(previous: ReducedFrame, current: ReducedFrame, camera_motion: Array) -> bool:
    """Whether most pixels changed, and not just in brightness."""
    aligned = _align_pixels(previous.thumbnail, camera_motion)
    mask = _compute_change_mask(aligned, current.thumbnail, CHANGE_LEVEL)
    if cv2.countNonZero(mask) < 0.5 * mask.size:
        return False
    return cv2.matchTemplate(aligned, current.thumbnail, cv2.TM_CCOEFF_NORMED).item() < 0.5


def has_new_object(keyframe: ReducedFrame, current: ReducedFrame, camera_motion: Array, boxes: Array) -> bool:
    """Whether a region outside `boxes` differs from `keyframe`."""
    aligned = _align_pixels(keyframe.thumbnail, camera_motion)
    # Automatic exposure and white balance scale whole channels.
    samples = (current.thumbnail[::8, ::8] + 1.0) / (aligned[::8, ::8] + 1.0)
    gains = np.median(samples.reshape(-1, 3), axis=0).clip(0.8, 1.25)
    mask = _compute_change_mask(cv2.transform(aligned, np.diag(gains)), current.thumbnail, CHANGE_LEVEL)
    for left, top, right, bottom in (scale_boxes(boxes, BOX_SCALE) / 2).clip(min=0).astype(int).tolist():
        mask[top : bottom + 1, left : right + 1] = 0
    kernel = np.ones((MIN_OBJECT_SIDE, MIN_OBJECT_SIDE), np.uint8)
    return cv2.countNonZero(cv2.erode(mask, kernel, borderValue=0)) > 0
