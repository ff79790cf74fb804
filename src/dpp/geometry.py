"""Box geometry in NumPy. Boxes are x1, y1, x2, y2."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
Boxes = Array  # [..., 4]


def compute_sizes(boxes: Boxes) -> Array:
    return boxes[..., 2:] - boxes[..., :2]


def compute_centers(boxes: Boxes) -> Array:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def create_boxes(centers: Array, sizes: Array) -> Boxes:
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)


def scale_boxes(boxes: Boxes, factor: float | tuple[float, float]) -> Boxes:
    """Scale each box about its center."""
    return create_boxes(compute_centers(boxes), compute_sizes(boxes) * factor)


def transform_boxes(boxes: Boxes, transform: Array) -> Boxes:
    """Move and scale boxes by a [3, 3] similarity transform; they stay axis-aligned."""
    centers = compute_centers(boxes) @ transform[:2, :2].T + transform[:2, 2]
    return create_boxes(centers, compute_sizes(boxes) * np.hypot(*transform[0, :2]))


def compute_area(boxes: Boxes) -> Array:
    """0 for an inverted box, such as the intersection of two that do not overlap."""
    return (boxes[..., 2] - boxes[..., 0]).clip(min=0) * (boxes[..., 3] - boxes[..., 1]).clip(min=0)


def intersect_boxes(first: Boxes, second: Boxes) -> Boxes:
    return np.concatenate(
        [np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])], axis=-1
    )


def compute_coverage(boxes: Boxes, regions: Boxes) -> Array:
    """[A, 4], [B, 4] -> [A, B] the fraction of each box's area that lies in each region."""
    intersections = compute_area(intersect_boxes(boxes[:, None], regions))
    return intersections / compute_area(boxes)[:, None].clip(min=1e-9)


def compute_iou(first: Boxes, second: Boxes) -> Array:
    """[A, 4], [B, 4] -> [A, B]"""
    intersections = compute_area(intersect_boxes(first[:, None], second))
    unions = compute_area(first)[:, None] + compute_area(second) - intersections
    return intersections / unions.clip(min=1e-9)
