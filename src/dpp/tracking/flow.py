"""The light operator: moving boxes by sparse Lucas–Kanade optical flow.

Shapes: T tracks, P points per box. Coordinates are pixels of `ReducedFrame.gray`.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dpp.geometry import Array, compute_centers, compute_sizes
from dpp.tracking.reduced_frame import Pixels, ReducedFrame

IDENTITY = np.eye(3)
WINDOW_SIDE = 11
MAX_ROUND_TRIP_ERROR = 1.0  # pixels
MIN_POINT_COUNT = 4
MIN_TEMPLATE_CORRELATION = 0.7
_TEMPLATE_ERROR = 0.1  # as a fraction of the shift
_TEMPLATE_MARGINS = np.array([[2], [32]])  # pixels around a box: the template, and the searched region
_MIN_EIGENVALUE = 1e-3  # of a window's gradients; below it, flow follows compression noise
_MIN_CAMERA_POINT_COUNT = 8
_MIN_CAMERA_SHIFT = 0.15  # pixels; less is noise, which would accumulate


def _create_grid(column_count: int, row_count: int, width: float, height: float) -> Array:
    """[P, 2] points around the origin."""
    xs, ys = np.linspace(-width / 2, width / 2, column_count), np.linspace(-height / 2, height / 2, row_count)
    return np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)


BOX_GRID = _create_grid(3, 6, 0.35, 0.6)  # the margins of a box are mostly background
_CAMERA_GRID = _create_grid(10, 8, 0.9, 0.9) + 0.5


class BoxMotion(NamedTuple):
    shifts: Array  # [T, 2]
    errors: Array  # [T] the median residual of the points, as a fraction of the box's size
    is_valid: NDArray[np.bool_]  # [T] whether the box was followed
    is_occluded: NDArray[np.bool_]  # [T] whether other boxes cover most of its points


def _follow_points(previous: Pixels, current: Pixels, points: Array) -> tuple[Array, NDArray[np.bool_]]:
    """Return where `points` [..., 2] moved, and which of them flow back to their origin."""
    origins = points.reshape(-1, 2).astype(np.float32)
    if not len(origins):
        return points, np.zeros(points.shape[:-1], bool)
    options: dict[str, Any] = {
        "winSize": (WINDOW_SIDE, WINDOW_SIDE),
        "maxLevel": 3,
        "minEigThreshold": _MIN_EIGENVALUE,
    }
    targets, has_target, _ = cv2.calcOpticalFlowPyrLK(previous, current, origins, None, **options)
    returns, has_return, _ = cv2.calcOpticalFlowPyrLK(current, previous, targets, None, **options)
    is_consistent = np.hypot(*(returns - origins).T) < MAX_ROUND_TRIP_ERROR
    is_valid = np.logical_and(has_target, has_return).ravel() & is_consistent
    return np.asarray(targets, np.float32).reshape(points.shape), is_valid.reshape(points.shape[:-1])


def _is_inside(points: Array, boxes: Array) -> NDArray[np.bool_]:
    """[..., 2], [T, 4] -> [..., T]"""
    x, y = points[..., :1], points[..., 1:]
    return (x >= boxes[:, 0]) & (y >= boxes[:, 1]) & (x <= boxes[:, 2]) & (y <= boxes[:, 3])


def _compute_medians(values: Array, mask: NDArray[np.bool_]) -> Array:
    """[T, P] -> [T] the median of each row's selected values, or 0 if it has none."""
    ordered, counts = np.sort(np.where(mask, values, np.inf)), mask.sum(1)
    rows = np.arange(len(values))
    return np.where(counts > 0, (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2, 0)


def estimate_camera_motion(previous: Pixels, current: Pixels, boxes: Array) -> Array:
    """Return the [3, 3] similarity transform of the background, which is what lies outside `boxes`."""
    size = np.array(current.shape[::-1])
    points = _CAMERA_GRID * size
    points = points[~_is_inside(points, boxes).any(1)]
    if len(points) < _MIN_CAMERA_POINT_COUNT:
        return IDENTITY
    targets, is_valid = _follow_points(previous, current, points)
    points, targets = points[is_valid], targets[is_valid]
    if (
        len(points) < _MIN_CAMERA_POINT_COUNT
        or np.median(np.hypot(*(targets - points).T)) < _MIN_CAMERA_SHIFT
    ):
        return IDENTITY
    matrix, is_inlier = cv2.estimateAffinePartial2D(points, targets, ransacReprojThreshold=1)
    if matrix is None or is_inlier.sum() < max(_MIN_CAMERA_POINT_COUNT, len(points) / 2):
        return IDENTITY
    return np.vstack([matrix, [0, 0, 1]])


def estimate_box_motion(previous: ReducedFrame, current: ReducedFrame, boxes: Array) -> BoxMotion:
    """Return the median flow of a grid in each box, without the points that are occluded."""
    sizes = compute_sizes(boxes).clip(min=1)
    points = compute_centers(boxes)[:, None] + BOX_GRID * sizes[:, None]
    targets, is_valid = _follow_points(previous.gray, current.gray, points)
    # Objects stand on the ground, so the box with the lower bottom edge is in front.
    is_in_front = boxes[None, :, 3] > boxes[:, None, 3]
    is_occluded = (_is_inside(points, boxes) & is_in_front[:, None]).any(-1)
    is_valid &= ~is_occluded
    flow = targets - points
    shifts = np.stack([_compute_medians(flow[..., axis], is_valid) for axis in (0, 1)], -1)
    errors = _compute_medians(np.linalg.norm((flow - shifts[:, None]) / sizes[:, None], axis=-1), is_valid)
    is_followed, is_box_occluded = is_valid.sum(1) >= MIN_POINT_COUNT, is_occluded.mean(1) > 0.5
    for index in np.flatnonzero(~is_followed & ~is_box_occluded):
        if (shift := _match_template(previous.color, current.color, boxes[index])) is not None:
            shifts[index], is_followed[index] = shift, True
            errors[index] = _TEMPLATE_ERROR * np.hypot(*(shift / sizes[index]))
    return BoxMotion(shifts, errors, is_followed, is_box_occluded)


def _match_template(previous: Pixels, current: Pixels, box: Array) -> Array | None:
    """Return the shift of a box with no texture inside, from its outline; None if it is not found."""
    corners = box.round() + _TEMPLATE_MARGINS * (-1, -1, 1, 1)
    inner, outer = corners.clip(0, current.shape[1::-1] * 2).astype(int)
    template = previous[inner[1] : inner[3], inner[0] : inner[2]]
    if not template.size or template.std((0, 1)).max() < 2:
        return None
    region = current[outer[1] : outer[3], outer[0] : outer[2]]
    _, correlation, _, location = cv2.minMaxLoc(cv2.matchTemplate(region, template, cv2.TM_CCOEFF_NORMED))
    return (
        (outer[:2] + location - inner[:2]).astype(float) if correlation >= MIN_TEMPLATE_CORRELATION else None
    )
