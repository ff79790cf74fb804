"""Average precision, its bootstrap, and F1 against the score threshold, all read from one matching.

Shapes: K classes, T IoU thresholds, R recall levels.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dpp.data.dataset import Sample
from dpp.evaluation.matching import (
    FALSE_POSITIVE,
    IGNORED,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    Indices,
    Matches,
    Values,
    match_detections,
)
from dpp.inference.engines.base import Predictions

RECALL_LEVELS = np.linspace(0, 1, 101)
# Candidate thresholds are evenly spaced in logits, since some models' scores crowd near 0 or 1.
_LOGIT_STEP, _LOGIT_SIGMA = 0.05, 0.3
CANDIDATE_THRESHOLDS = 1 / (1 + np.exp(-_LOGIT_STEP * np.arange(-92, 93)))  # 0.01 to 0.99


class AveragePrecision(NamedTuple):
    """From 0 to 100; None where there is no object to find."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    by_label: list[float | None]


def compute_average_precision(
    samples: Sequence[Sample], predictions: Sequence[Predictions], class_count: int
) -> AveragePrecision:
    return summarize_matches(match_detections(samples, predictions, class_count))


def summarize_matches(matches: Matches) -> AveragePrecision:
    overall, *by_area = (compute_class_ap(matches, area_index) for area_index in range(4))
    ap, ap50, ap75, small, medium, large = map(
        compute_mean, (overall, overall[:, 0], overall[:, 5], *by_area)
    )
    return AveragePrecision(ap, ap50, ap75, small, medium, large, list(map(compute_mean, overall)))


def compute_mean(values: Values) -> float | None:
    """The mean of the values that are not NaN, or None if there is none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def compute_class_ap(matches: Matches, area_index: int = 0, image_weights: Indices | None = None) -> Values:
    """[K, T] from 0 to 100; NaN for a class with no object."""
    class_ap = np.full((matches.class_count, len(IOU_THRESHOLDS)), np.nan)
    for label, precision in iterate_precision_curves(matches, area_index, image_weights):
        class_ap[label] = 100 * precision.mean(1)
    return class_ap


def iterate_precision_curves(
    matches: Matches, area_index: int = 0, image_weights: Indices | None = None
) -> Iterator[tuple[int, Values]]:
    """Each label that has objects, with COCO's interpolated precision [T, R].

    Image i counts `image_weights[i]` times, which resamples the split without matching it again.
    """
    objects, detections = matches.objects, matches.detections
    if image_weights is None:
        image_weights = np.ones(matches.image_count, np.int64)
    object_weights = image_weights[objects.images] * matches.is_object_counted[:, area_index]
    object_counts = np.bincount(objects.labels, object_weights, matches.class_count)
    # Most detections overlap no object, and so have one outcome at every IoU threshold. They cannot raise
    # the precision, so they enter only through one cumulative count.
    weights = image_weights[detections.images]
    is_unmatched_false = ~matches.has_overlap & (matches.outcomes[:, area_index, 0] == FALSE_POSITIVE)
    unmatched_counts = np.cumulative_sum(weights * is_unmatched_false, include_initial=True)
    class_starts = np.searchsorted(detections.labels, np.arange(matches.class_count + 1))
    for label, (start, stop) in enumerate(pairwise(class_starts)):
        if not object_counts[label]:
            continue
        rows = start + np.flatnonzero(matches.has_overlap[start:stop])
        outcomes = matches.outcomes[rows, area_index].T
        true_counts = np.cumsum((outcomes == TRUE_POSITIVE) * weights[rows], axis=1)
        totals = np.cumsum((outcomes != IGNORED) * weights[rows], axis=1)
        totals += unmatched_counts[rows] - unmatched_counts[start]
        precision = np.zeros((len(IOU_THRESHOLDS), len(rows) + 1))  # the last column: recall not reached
        precision[:, :-1] = true_counts / totals.clip(1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        columns = [np.searchsorted(recall, RECALL_LEVELS) for recall in true_counts / object_counts[label]]
        yield label, np.take_along_axis(envelope, np.array(columns), axis=1)


def resample_class_ap(matches: Matches, resample_count: int) -> Values:
    """[resamples, K] AP on bootstrap resamples of the images.

    Every call draws the same resamples, so differences between two results are paired.
    """
    generator, count = np.random.default_rng(0), matches.image_count
    draws = (
        np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(resample_count)
    )
    return np.array([compute_class_ap(matches, image_weights=weights).mean(1) for weights in draws])


def average_classes(class_ap: Values) -> Values:
    """[resamples, K] -> [resamples] the mean over the classes that each resample has."""
    return np.nansum(class_ap, axis=1) / (~np.isnan(class_ap)).sum(1).clip(1)


def compute_margin(differences: Values) -> float | None:
    """Half the width of a 95% interval, from bootstrap values; None if fewer than two are defined."""
    defined = differences[~np.isnan(differences)]
    return float(1.96 * defined.std(ddof=1)) if defined.size > 1 else None


def compute_f1_curve(matches: Matches, thresholds: ArrayLike) -> Values:
    """F1 over all classes at IoU 0.5, from 0 to 100, for each score threshold."""
    # In float32, as `detect` compares them: a score of float32(0.7) passes a threshold of 0.7.
    outcomes, thresholds = matches.outcomes[:, 0, 0], np.asarray(thresholds, np.float32)

    def count_passing(outcome: int) -> Indices:
        scores = np.sort(matches.detections.scores[outcomes == outcome])
        return len(scores) - np.searchsorted(scores, thresholds)

    true_counts, false_counts = count_passing(TRUE_POSITIVE), count_passing(FALSE_POSITIVE)
    return 200 * true_counts / np.maximum(true_counts + false_counts + matches.objects.is_counted.sum(), 1)


def select_threshold(matches: Matches) -> float | None:
    """The threshold with the best smoothed F1, or None if no detection is right.

    The raw curve's peak is noise on a small split; the middle of its plateau transfers to other images.
    """
    f1 = compute_f1_curve(matches, CANDIDATE_THRESHOLDS)
    if not f1.any():
        return None
    radius = round(3 * _LOGIT_SIGMA / _LOGIT_STEP)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) * _LOGIT_STEP / _LOGIT_SIGMA) ** 2)
    smoothed = np.convolve(np.pad(f1, radius, mode="edge"), kernel, mode="valid")
    plateau = np.flatnonzero(smoothed >= smoothed.max() * (1 - 1e-9))
    return round(float(CANDIDATE_THRESHOLDS[plateau[len(plateau) // 2]]), 2)
