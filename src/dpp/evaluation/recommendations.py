"""What to do next. Each rule requires enough objects to rule out noise, and estimates its gain."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpp.data.preprocess import MAX_SIDE, compute_input_size
from dpp.evaluation.error_analysis import CORRECT, LOCALIZATION
from dpp.evaluation.matching import Indices
from dpp.evaluation.result import Recommendation
from dpp.evaluation.scoring import ScoredSplit
from dpp.geometry import compute_area
from dpp.spec import Preprocessing

MAX_RECOMMENDATIONS = 3
_MIN_ERROR_COUNT = 10
_SMALL_SIDE = 20  # pixels of the model's input
_FEW_TRAINING_OBJECTS = 200
_POOR_F1 = 30

# The number of errors that it could remove, the reason, and the arguments of `dpp`.
Candidate = tuple[float, str, list[str]]


@dataclass(frozen=True)
class EvaluationContext:
    """How the evaluation was run, which the recommended commands repeat."""

    data: str
    model: str
    split: str
    options: list[str]  # further arguments of `dpp eval`
    preprocessing: Preprocessing
    tiles: str
    training_counts: Indices | None  # objects per class in the training split, if the model trained on it

    def create_eval_arguments(self, *arguments: str) -> list[str]:
        return ["eval", self.data, "--model", self.model, *self.options, *arguments]


def create_recommendations(scored: ScoredSplit, context: EvaluationContext) -> list[Recommendation]:
    rules = (_map_classes, _move_threshold, _enlarge_input, _add_examples, _review_labels, _train_longer)
    candidates = [candidate for rule in rules for candidate in rule(scored, context)]
    candidates.sort(key=lambda candidate: -candidate[0])
    return [
        Recommendation(reason, shlex.join(["dpp", *arguments]))
        for _, reason, arguments in candidates[:MAX_RECOMMENDATIONS]
    ]


def _map_classes(scored: ScoredSplit, context: EvaluationContext) -> Iterator[Candidate]:
    evaluation = scored.evaluation
    if unmatched := evaluation.unmatched_classes:
        name = max(unmatched, key=lambda name: evaluation.class_metrics[name].objects)
        object_count = evaluation.class_metrics[name].objects
        reason = f"The model has no class {name!r}, so its {object_count} objects are missed. "
        if unmatched[name]:
            reason += f"If it goes by another name (the nearest are {', '.join(unmatched[name])}), map it."
            yield np.inf, reason, context.create_eval_arguments("--class-map", f"{name}=MODEL_NAME")
        else:
            yield np.inf, reason + "Train on this data.", _create_train_arguments(context)


def _move_threshold(scored: ScoredSplit, context: EvaluationContext) -> Iterator[Candidate]:
    evaluation = scored.evaluation
    gain = evaluation.best_f1 - evaluation.f1
    object_count = evaluation.objects * evaluation.images
    if gain >= 3 and object_count >= 3 * _MIN_ERROR_COUNT:
        reason = (
            f"F1 is {evaluation.best_f1:.1f} at threshold {evaluation.best_threshold:g}, "
            f"against {evaluation.f1:.1f} at {evaluation.threshold:g}."
        )
        if context.split == "test":
            reason += " That value is fitted to the test split, so confirm it on other images."
        arguments = [
            "detect",
            "SOURCE",
            "--model",
            context.model,
            "--threshold",
            f"{evaluation.best_threshold:g}",
        ]
        yield 2 * object_count * gain / 100, reason, arguments


def _enlarge_input(scored: ScoredSplit, context: EvaluationContext) -> Iterator[Candidate]:
    objects, is_missed = scored.analysis.matches.objects, scored.analysis.is_missed
    scales = np.sqrt(
        [
            np.prod(compute_input_size(sample.width, sample.height, context.preprocessing))
            / (sample.width * sample.height)
            for sample in scored.samples
        ]
    )[objects.images]
    is_known = np.array([name not in scored.evaluation.unmatched_classes for name in scored.class_names])
    is_counted = objects.is_counted & is_known[objects.labels]
    is_small = is_counted & (np.sqrt(compute_area(objects.boxes)) * scales < _SMALL_SIDE)
    is_large = is_counted & ~is_small
    if is_missed[is_small].sum() < _MIN_ERROR_COUNT:
        return
    small_rate = is_missed[is_small].mean()
    # Where nearly every object is small, there is no rate to compare with.
    has_large = is_large.sum() >= _MIN_ERROR_COUNT
    large_rate = is_missed[is_large].mean() if has_large else 0.3
    if small_rate - large_rate < 0.2:
        return
    size = context.preprocessing.long_side
    reason = f"At input size {size}, {small_rate:.0%} of the {is_small.sum()} objects "
    reason += f"under {_SMALL_SIDE} px are missed"
    reason += f", against {large_rate:.0%} of the others." if has_large else "."
    if context.tiles != "all" and np.median(scales[is_small]) <= 0.5:
        advice, arguments = "Try tiles.", context.create_eval_arguments("--tiles", "all")
    else:
        advice, arguments = (
            "Try a larger input.",
            context.create_eval_arguments("--size", str(min(size * 3 // 2, MAX_SIDE))),
        )
    yield (small_rate - large_rate) * is_small.sum(), f"{reason} {advice}", arguments


def _add_examples(scored: ScoredSplit, context: EvaluationContext) -> Iterator[Candidate]:
    if (counts := context.training_counts) is None:
        return
    evaluation, weak_classes = scored.evaluation, []
    for name, count in zip(scored.class_names, counts.tolist(), strict=True):
        ap, metrics = evaluation.class_ap[name], evaluation.class_metrics[name]
        is_rare = count < min(_FEW_TRAINING_OBJECTS, counts.max() / 3)
        if is_rare and ap is not None and ap < 0.7 * evaluation.ap and metrics.objects >= _MIN_ERROR_COUNT:
            weak_classes.append((metrics.objects * (1 - (metrics.f1 or 0) / 100), name, count, ap))
    if weak_classes:
        error_count, name, count, ap = max(weak_classes)
        reason = (
            f"{name!r} has AP {ap:.1f}, against {evaluation.ap:.1f} overall, "
            f"and only {count} objects in the training split. "
            "Add images that show it, and correct their labels."
        )
        yield (
            error_count,
            reason,
            ["annotate", "SOURCE", "--model", context.model, "--out", "more-data", "--max-images", "100"],
        )


def _review_labels(scored: ScoredSplit, context: EvaluationContext) -> Iterator[Candidate]:
    analysis, names = scored.analysis, scored.class_names
    min_count = max(_MIN_ERROR_COUNT, 0.15 * sum(scored.evaluation.errors.values()))
    arguments = context.create_eval_arguments("--report", "report")
    scores = analysis.matches.detections.scores[analysis.find_unlabelled_detections()]
    # Only as confident as a typical correct detection suggests a missing label rather than a false alarm.
    correct_scores = analysis.matches.detections.scores[analysis.kinds == CORRECT]
    if len(scores) >= min_count and len(correct_scores):
        count = int((scores >= np.quantile(correct_scores, 0.25)).sum())
        if count >= _MIN_ERROR_COUNT:
            reason = f"{count} confident detections have no label. Check the report's likely label mistakes."
            yield count, reason, arguments
    for (true_label, label), count in analysis.count_confusions().items():
        is_confusion = true_label != label and min(true_label, label) >= 0
        if (
            is_confusion
            and count >= min_count
            and names[true_label] not in scored.evaluation.unmatched_classes
        ):
            reason = (
                f"{names[true_label]!r} is detected as {names[label]!r} {count} times. "
                "Check in the report's gallery that the two are labelled consistently."
            )
            yield count, reason, arguments


def _train_longer(scored: ScoredSplit, context: EvaluationContext) -> Iterator[Candidate]:
    evaluation, errors = scored.evaluation, scored.evaluation.errors
    false_count = sum(errors.values()) - errors["missed"]
    # The others overlap a neighbor that is already detected, and a better box would not help them.
    analysis = scored.analysis
    count = int(analysis.is_missed[analysis.nearest_objects[analysis.kinds == LOCALIZATION]].sum())
    if count >= max(_MIN_ERROR_COUNT, 0.3 * false_count):
        reason = (
            f"{count} of {false_count} false positives are on a missed object, with an IoU under 0.5. "
            "Train further."
        )
        yield count, reason, _create_train_arguments(context)
    elif (
        evaluation.best_f1 < _POOR_F1
        and errors["missed"] >= 3 * _MIN_ERROR_COUNT
        and not evaluation.unmatched_classes
    ):
        reason = (
            f"F1 is only {evaluation.best_f1:.1f} even at the best threshold. Train further on this data."
        )
        yield errors["missed"] / 2, reason, _create_train_arguments(context)


def _create_train_arguments(context: EvaluationContext) -> list[str]:
    start = [] if context.model.lower().endswith(".onnx") else ["--from", context.model]
    return ["train", context.data, *start, "--out", "runs/next"]
