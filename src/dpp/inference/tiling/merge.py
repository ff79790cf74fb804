"""Merging the detections of overlapping views, which are the whole image (view 0) and its tiles.

Each view sees an object clipped to its own region. So two boxes are compared inside the region that both
views share, and a box that a tile's border cuts matches the whole object, or its other part.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpp.geometry import Boxes, compute_area, compute_coverage, intersect_boxes
from dpp.inference.engines.base import Predictions

_BORDER_MARGIN = 0.015  # of a tile's side: a box that ends nearer to an inner border is cut by it
_SAME_LABEL_IOU, _OTHER_LABEL_IOU = 0.5, 0.7
_MIN_RELATIVE_SCORE = 0.5  # weaker members of a cluster do not shape its box
_UNCONFIRMED_FACTOR = 0.5  # on the score of a box that a better view contradicts
_FRAGMENT_COVERAGE = 0.8
_SIDE_TOLERANCE = 0.15  # of a box's side
_OUTWARD = np.array([-1, -1, 1, 1])


def find_cut_sides(boxes: Boxes, regions: Boxes, image_region: Boxes) -> NDArray[np.bool_]:
    """Return [D, 4]: the sides at which each box reaches a border of its region that is inside the image."""
    margins = _BORDER_MARGIN * np.tile(regions[..., 2:] - regions[..., :2], 2)
    return (np.abs(boxes - regions) <= margins) & (regions != image_region)


def merge_views(
    views: Sequence[Predictions], regions: Boxes, min_coarse_side: float, multi_label: bool = False
) -> Predictions:
    """Return one detection per object, best first. Boxes of one view never suppress each other.

    A box of view 0 that is smaller than `min_coarse_side` is less reliable than the tile that contains it.
    """
    boxes, scores, labels, proposals = map(np.concatenate, zip(*views, strict=True))
    view_indices = np.repeat(np.arange(len(views)), [len(view.scores) for view in views])
    cut_sides = find_cut_sides(boxes, regions[view_indices], regions[0])
    is_cut = cut_sides.any(1)
    coarse_boxes = views[0].boxes
    is_superseded = (compute_area(coarse_boxes) < min_coarse_side**2) & (
        compute_coverage(coarse_boxes, regions[1:]) > 0.99
    ).any(1)
    scores[: len(coarse_boxes)][is_superseded] *= _UNCONFIRMED_FACTOR

    pairs = _match_boxes(
        Predictions(boxes, scores, labels, proposals), is_cut, view_indices, regions, multi_label
    )
    is_kept, is_fragment = np.zeros(len(boxes), dtype=bool), np.zeros(len(boxes), dtype=bool)
    for cluster in _cluster_pairs(pairs, view_indices.tolist()):
        members = cluster[np.argsort(-scores[cluster], kind="stable")]
        score = scores[members[0]]
        strong = members[scores[members] >= _MIN_RELATIVE_SCORE * score]
        if len(whole := strong[~is_cut[strong]]):
            best = whole[0]
        else:
            best = members[0]
            extents = boxes[members] * _OUTWARD
            boxes[best] = extents.max(0) * _OUTWARD
            # Each side of the union must be near a side that no border cuts.
            tolerance = _SIDE_TOLERANCE * np.tile(boxes[best, 2:] - boxes[best, :2], 2)
            is_confirmed = (extents >= extents.max(0) - tolerance) & ~cut_sides[members]
            is_fragment[best] = not is_confirmed.any(0).all()
        is_kept[best], scores[best] = True, score
    scores[is_fragment] *= _UNCONFIRMED_FACTOR
    _drop_parts(boxes, scores, labels, is_kept, is_cut)
    order = np.flatnonzero(is_kept)[np.argsort(-scores[is_kept], kind="stable")]
    return Predictions(boxes[order], scores[order], labels[order], proposals[order])


def _match_boxes(
    predictions: Predictions,
    is_cut: NDArray[np.bool_],
    view_indices: NDArray[np.int64],
    regions: Boxes,
    multi_label: bool,
) -> list[tuple[int, int]]:
    """Return the pairs of boxes from different views that show one object, best match first."""
    boxes, scores, labels, _ = predictions
    starts = np.searchsorted(view_indices, np.arange(len(regions) + 1))
    matches: list[tuple[float, int, int]] = []
    for view in range(1, len(regions)):
        own = np.arange(starts[view], starts[view + 1])[:, None]
        neighbors = np.flatnonzero(compute_area(intersect_boxes(regions[:view], regions[view])))
        others = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in neighbors])
        others = others[compute_area(intersect_boxes(boxes[others], regions[view])) > 0]
        shared = intersect_boxes(regions[view_indices[others]], regions[view])
        # Two whole boxes are compared whole: neighboring objects can coincide in a narrow shared region.
        shared = np.where((is_cut[own] | is_cut[others])[..., None], shared, regions[0])
        first, second = intersect_boxes(boxes[own], shared), intersect_boxes(boxes[others], shared)
        overlap = compute_area(intersect_boxes(first, second))
        iou = overlap / (compute_area(first) + compute_area(second) - overlap).clip(min=1e-9)
        is_same_label = labels[own] == labels[others]
        rows, columns = np.nonzero(
            np.where(is_same_label, iou > _SAME_LABEL_IOU, (iou > _OTHER_LABEL_IOU) & (not multi_label))
        )
        quality = iou * scores[own] * scores[others] * (1 + is_same_label)
        matches += zip(
            quality[rows, columns].tolist(), own[rows, 0].tolist(), others[columns].tolist(), strict=True
        )
    return [(first, second) for _, first, second in sorted(matches, reverse=True)]


def _cluster_pairs(pairs: Sequence[tuple[int, int]], view_indices: Sequence[int]) -> list[NDArray[np.int64]]:
    """Join matched boxes into clusters that hold at most one box of each view."""
    clusters = [{view: index} for index, view in enumerate(view_indices)]
    for first, second in pairs:
        smaller, larger = sorted((clusters[first], clusters[second]), key=len)
        if smaller.keys().isdisjoint(larger):
            larger.update(smaller)
            for index in smaller.values():
                clusters[index] = larger
    return [np.array(list(cluster.values())) for cluster in {id(item): item for item in clusters}.values()]


def _drop_parts(
    boxes: Boxes,
    scores: NDArray[np.float32],
    labels: NDArray[np.int64],
    is_kept: NDArray[np.bool_],
    is_cut: NDArray[np.bool_],
) -> None:
    """Clear `is_kept` for each cut box that lies inside a comparably confident box of its class."""
    for label in np.unique(labels[is_kept & is_cut]):
        indices = np.flatnonzero(is_kept & (labels == label))
        min_scores = scores[indices] / _MIN_RELATIVE_SCORE
        left, top, right, bottom = boxes[indices].T.copy()
        for index in indices[is_cut[indices]][::-1]:
            # A container holds the box's center, which is far cheaper to test than coverage.
            x, y = (boxes[index, :2] + boxes[index, 2:]) / 2
            is_near = (left <= x) & (x <= right) & (top <= y) & (y <= bottom)
            others = indices[is_near & (min_scores >= scores[index])]
            others = others[is_kept[others] & (others != index)]
            is_kept[index] = not (
                compute_coverage(boxes[None, index], boxes[others]) > _FRAGMENT_COVERAGE
            ).any()
