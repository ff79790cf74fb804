"""Running a detector on one split, and scoring its accuracy, errors, cost and routes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dpp.cluster import Cluster
from dpp.console import iterate_with_progress, log_message
from dpp.data.dataset import Sample
from dpp.data.frames import Frame
from dpp.errors import DppError
from dpp.evaluation.classes import ClassMapping
from dpp.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from dpp.evaluation.matching import Mask, Matches, match_detections
from dpp.evaluation.metrics import (
    compute_class_ap,
    compute_f1_curve,
    compute_mean,
    select_threshold,
    summarize_matches,
)
from dpp.evaluation.result import ClassMetrics, Evaluation
from dpp.inference.detections import Detections
from dpp.inference.engines.base import Predictions, count_operators
from dpp.inference.predictor import Predictor


class Observation(NamedTuple):
    """What scoring keeps of one image's detections. Labels are the model's."""

    predictions: Predictions
    multi_label: Predictions | None
    operator_counts: np.ndarray  # [S, 3]
    head_gflops: float
    dense_head_gflops: float

    @classmethod
    def from_detections(cls, detections: Detections) -> Observation:
        return cls(
            Predictions(detections.boxes, detections.scores, detections.labels, detections.proposals),
            detections.multi_label,
            count_operators(detections.operators),
            detections.head_gflops,
            detections.dense_head_gflops,
        )

    def keep_proposals(self, mask: Mask) -> Observation:
        return self._replace(
            predictions=self.predictions.where(mask[self.predictions.proposals]), multi_label=None
        )


class ScoredSplit(NamedTuple):
    """An evaluation with the detail behind it. Labels index `class_names`."""

    evaluation: Evaluation
    class_names: list[str]
    samples: list[Sample]
    analysis: ErrorAnalysis


def score_predictor(
    predictor: Predictor,
    samples: Sequence[Sample],
    mapping: ClassMapping,
    threshold: float,
    progress: str | None = None,
    cluster: Cluster | None = None,
) -> ScoredSplit:
    """Run `predictor`, whose own threshold must be 0. With `progress`, show that text and name bad images."""
    validate_samples(samples)
    cluster, errors = cluster or Cluster(), list[DppError]()
    indices = range(cluster.rank, len(samples), cluster.size)
    frames = (replace(Frame.from_path(samples[index].path), index=index) for index in indices)
    results = predictor.stream(frames, errors.append)
    if progress:
        results = iterate_with_progress(results, progress, len(indices))
    shard = {detections.frame: Observation.from_detections(detections) for detections in results}
    failed_paths = (str(samples[index].path) for index in indices if index not in shard)
    shard_errors = dict(zip(failed_paths, map(str, errors), strict=True))

    observations: dict[int | None, Observation] = {}
    unreadable_images: dict[str, str] = {}
    for other_shard, other_errors in cluster.gather((shard, shard_errors)):
        observations |= other_shard
        unreadable_images |= other_errors
    if progress:
        for message in unreadable_images.values():
            log_message(f"Skipped: {message}")
    readable = [index for index in range(len(samples)) if index in observations]
    return score_observations(
        [samples[index] for index in readable],
        [observations[index] for index in readable],
        mapping,
        threshold,
        unreadable_images,
    )


def validate_samples(samples: Sequence[Sample]) -> None:
    if not any(sample.counted.any() for sample in samples):
        raise DppError(
            "This split has no labelled object in a readable image, so it has no AP; "
            "choose another with --split"
        )


def score_observations(
    samples: Sequence[Sample],
    observations: Sequence[Observation],
    mapping: ClassMapping,
    threshold: float,
    unreadable_images: Mapping[str, str] | None = None,
) -> ScoredSplit:
    """`observations` has one entry per sample."""
    validate_samples(samples)
    samples = [replace(sample, labels=mapping.data_labels[sample.labels]) for sample in samples]

    def match(predictions: Sequence[Predictions]) -> Matches:
        mapped = (item._replace(labels=mapping.model_labels[item.labels]) for item in predictions)
        return match_detections(
            samples, [item.where(item.labels >= 0) for item in mapped], len(mapping.names)
        )

    predictions, multi_label, operator_counts, costs, dense_costs = zip(*observations, strict=True)
    has_multi_label = multi_label[0] is not None
    multi_label_ap = compute_mean(compute_class_ap(match(multi_label))) if has_multi_label else None
    matches = match(predictions)
    ap, analysis = summarize_matches(matches), analyze_errors(matches, threshold)
    class_counts = analysis.count_by_class()
    class_metrics = {
        name: _create_class_metrics(*counts)
        for name, counts in zip(mapping.names, class_counts.tolist(), strict=True)
    }
    overall = _create_class_metrics(*class_counts.sum(0).tolist())
    best_threshold = select_threshold(matches) or threshold
    object_counts = np.array([sample.counted.sum() for sample in samples])
    operators = np.mean(operator_counts, axis=0)
    cost, dense_cost = float(np.mean(costs)), float(np.mean(dense_costs))
    evaluation = Evaluation(
        ap=ap.ap or 0.0,
        ap50=ap.ap50 or 0.0,
        ap75=ap.ap75 or 0.0,
        ap_small=ap.ap_small,
        ap_medium=ap.ap_medium,
        ap_large=ap.ap_large,
        class_ap=dict(zip(mapping.names, ap.by_label, strict=True)),
        images=len(samples),
        head_gflops=cost,
        dense_head_gflops=dense_cost,
        # The head's cost over that of one proposal which takes g0 at every stage.
        equivalent_proposals=cost / dense_cost * float(operators[0].sum()),
        operators=operators.tolist(),
        objects=float(object_counts.mean()),
        dynamic_object_correlation=compute_correlation(np.array(operator_counts)[:, -1, 0], object_counts),
        ap_multi_label=multi_label_ap,
        threshold=threshold,
        precision=overall.precision or 0.0,
        recall=overall.recall or 0.0,
        f1=overall.f1 or 0.0,
        errors=analysis.count_errors(),
        class_metrics=class_metrics,
        best_threshold=best_threshold,
        best_f1=float(compute_f1_curve(matches, best_threshold)),
        unmatched_classes={
            name: nearest for name, nearest in mapping.unmatched.items() if class_metrics[name].objects
        },
        unreadable_images=dict(unreadable_images or {}),
    )
    return ScoredSplit(evaluation, mapping.names, samples, analysis)


def _create_class_metrics(true_count: int, false_count: int, missed_count: int) -> ClassMetrics:
    totals = (
        true_count + false_count,
        true_count + missed_count,
        true_count + (false_count + missed_count) / 2,
    )
    return ClassMetrics(
        true_count + missed_count, *(100 * true_count / total if total else None for total in totals)
    )


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else None
