"""COCO's greedy matching of detections to objects, for a whole split in one pass.

AP, thresholds, error kinds and bootstraps all read its result. Only boxes of one image and class are
paired, so time and memory grow with the boxes and not with images × classes.

Shapes: D detections, G objects, P pairs, A area ranges, T IoU thresholds.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpp.data.dataset import Sample
from dpp.geometry import Array, compute_area, intersect_boxes
from dpp.inference.engines.base import Predictions

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Values = NDArray[np.float64]

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # all, small, medium, large
COCO_MAX_DETECTIONS = 100
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
_PAIRS_PER_CHUNK = 2**17


class ObjectTable(NamedTuple):
    """The labelled boxes of a split, in image order."""

    images: Indices
    labels: Indices
    boxes: Values
    areas: Values
    is_crowd: Mask
    is_counted: Mask  # neither a crowd nor marked as difficult


class DetectionTable(NamedTuple):
    """The detections of a split, ordered by label, then by descending score, then by image."""

    images: Indices
    labels: Indices
    boxes: Values
    scores: Values


class Matches(NamedTuple):
    objects: ObjectTable
    detections: DetectionTable
    image_count: int
    class_count: int
    is_object_counted: Mask  # [G, A]
    outcomes: NDArray[np.int8]  # [D, A, T] FALSE_POSITIVE, TRUE_POSITIVE or IGNORED
    matched_objects: Indices  # [D] at IoU 0.5 over all areas; -1 for a false positive
    has_overlap: Mask  # [D] its IoU with an object of its class is at least 0.5


def match_detections(
    samples: Sequence[Sample], predictions: Sequence[Predictions], class_count: int
) -> Matches:
    """Match as pycocotools does. `predictions` has one entry per sample, with the samples' labels."""
    objects = ObjectTable(
        np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples]),
        *(
            np.concatenate([getattr(sample, name) for sample in samples])
            for name in ("labels", "boxes", "areas", "crowd", "counted")
        ),
    )
    object_groups = objects.images * class_count + objects.labels
    # COCO's cap is per image and class; a set with more objects than that could never score 100.
    max_objects = np.unique_counts(object_groups[objects.is_counted]).counts.max(initial=0)
    max_detections = COCO_MAX_DETECTIONS if max_objects <= COCO_MAX_DETECTIONS else 3 * int(max_objects)
    detections = _create_detection_table(predictions, class_count, max_detections)
    detection_groups = detections.images * class_count + detections.labels

    is_counted = objects.is_counted[:, None] & _is_in_area_range(objects.areas)
    outcomes = np.empty((len(detections.scores), len(AREA_RANGES), len(IOU_THRESHOLDS)), np.int8)
    outcomes[:] = np.where(_is_in_area_range(compute_area(detections.boxes)), FALSE_POSITIVE, IGNORED)[
        ..., None
    ]
    matched_objects = np.full(len(outcomes), -1)
    is_taken = np.zeros((len(objects.labels), *outcomes.shape[1:]), bool)

    rows, columns, ious = find_overlaps(
        detections.boxes, detection_groups, objects, object_groups, IOU_THRESHOLDS[0]
    )
    # Round r matches the r-th best overlapping detection of every image and class at once.
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    rounds = _compute_ranks_in_groups(detection_groups[unique_rows])[inverse]
    order = np.lexsort((columns, ious, rows, rounds))
    for start, stop in pairwise(np.searchsorted(rounds[order], np.arange(rounds.max(initial=-1) + 2))):
        pairs = order[start:stop]
        pair_count, pair_columns = len(pairs), columns[pairs]
        is_eligible = ~is_taken[pair_columns] & (ious[pairs, None] >= IOU_THRESHOLDS)[:, None]
        # A counted object outranks any ignored one; after that, pairs are in ascending order of IoU.
        priorities = (np.arange(pair_count)[:, None] + pair_count * is_counted[pair_columns]).astype(np.int32)
        first_pairs = np.flatnonzero(np.diff(rows[pairs], prepend=-1))
        best = np.maximum.reduceat(np.where(is_eligible, priorities[..., None], -1), first_pairs)
        round_rows, chosen = rows[pairs][first_pairs], pair_columns[best % pair_count]
        is_matched = best >= 0
        outcomes[round_rows] = np.where(
            is_matched, np.where(best >= pair_count, TRUE_POSITIVE, IGNORED), outcomes[round_rows]
        )
        matched_objects[round_rows] = np.where(is_matched[:, 0, 0], chosen[:, 0, 0], -1)
        is_consumed = is_matched & ~objects.is_crowd[chosen]
        is_taken[chosen[is_consumed], *np.nonzero(is_consumed)[1:]] = True
    has_overlap = np.bincount(unique_rows, minlength=len(outcomes)) > 0
    return Matches(
        objects, detections, len(samples), class_count, is_counted, outcomes, matched_objects, has_overlap
    )


def find_overlaps(
    boxes: Values, groups: Indices, objects: ObjectTable, object_groups: Indices, min_iou: float
) -> tuple[Indices, Indices, Values]:
    """[P] box indices, object indices and IoUs of the pairs in one group whose IoU is at least `min_iou`."""
    overlaps = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for rows, columns in _iterate_pairs(groups, object_groups):
        first, second = boxes[rows], objects.boxes[columns]
        intersections, areas = compute_area(intersect_boxes(first, second)), compute_area(first)
        # For a crowd, COCO divides by the detection's own area.
        unions = np.where(objects.is_crowd[columns], areas, areas + compute_area(second) - intersections)
        ious = np.divide(intersections, unions, out=np.zeros_like(unions), where=intersections > 0)
        is_kept = ious >= min_iou
        overlaps.append((rows[is_kept], columns[is_kept], ious[is_kept]))
    rows, columns, ious = map(np.concatenate, zip(*overlaps, strict=True))
    return rows, columns, ious


def _is_in_area_range(areas: Array) -> Mask:
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _create_detection_table(
    predictions: Sequence[Predictions], class_count: int, max_detections: int
) -> DetectionTable:
    images = np.repeat(np.arange(len(predictions)), [len(item.scores) for item in predictions])
    labels = np.concatenate([item.labels for item in predictions])
    boxes = np.concatenate([item.boxes for item in predictions])
    scores = np.concatenate([item.scores for item in predictions])
    order = np.lexsort((-scores, labels))  # stable, so equal scores stay in image order, as in pycocotools
    order = order[_compute_ranks_in_groups((images * class_count + labels)[order]) < max_detections]
    return DetectionTable(
        images[order], labels[order], boxes[order].astype(float), scores[order].astype(float)
    )


def _compute_ranks_in_groups(groups: Indices) -> Indices:
    """For each element, the number of earlier elements of the same group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _iterate_pairs(row_groups: Indices, column_groups: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Every (row, column) of equal group, in chunks that bound the memory for crowded images."""
    order = np.argsort(column_groups, kind="stable")
    starts, stops = (np.searchsorted(column_groups[order], row_groups, side) for side in ("left", "right"))
    counts = stops - starts
    boundaries = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_PER_CHUNK)) + 1
    for chunk in np.split(np.arange(len(counts)), boundaries):
        rows = np.repeat(chunk, counts[chunk])
        offsets = np.arange(len(rows)) - np.searchsorted(rows, rows)
        yield rows, order[starts[rows] + offsets]
