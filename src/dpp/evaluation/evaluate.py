"""`dpp.evaluate`, and the cheaper evaluation that validation uses."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dpp.checkpoints.resolver import DEFAULT_MODEL, ModelLike, resolve_model_path
from dpp.cluster import Cluster, join_cluster
from dpp.console import log_message
from dpp.data.dataset import Dataset, Sample, parse_split_name
from dpp.data.discover import open_dataset
from dpp.errors import DppError
from dpp.evaluation.classes import ClassMap, ClassMapping, create_class_mappings
from dpp.evaluation.coco_results import validate_results_path, write_coco_results
from dpp.evaluation.comparison import compare_splits
from dpp.evaluation.holdout import find_holdout
from dpp.evaluation.matching import Indices
from dpp.evaluation.recommendations import EvaluationContext, create_recommendations
from dpp.evaluation.report import measure_budget_curve, validate_report_directory, write_report
from dpp.evaluation.result import Evaluation
from dpp.evaluation.scoring import score_predictor
from dpp.inference.detector import Detector, load

_MAX_LISTED_CLASSES = 10


def evaluate(
    data: str | os.PathLike[str],
    model: ModelLike | Detector = None,
    split: str | None = None,
    budget: float | None = None,
    engine: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    half: bool = False,
    *,
    threshold: float | None = None,
    size: int | None = None,
    tiles: str = "auto",
    class_map: ClassMap | None = None,
    baseline: ModelLike | Detector = None,
    report: str | os.PathLike[str] | None = None,
    coco: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Score a model on a split: by default test, else val, else the images that its training held out.

    `class_map` maps a class name of the data to one or several of the model's. `baseline` is a second model
    to compare with. `report` is a directory for `index.html`, and `coco` a file for COCO results.
    Corrupt images are named, left out, and listed in `unreadable_images`.
    """
    if report is not None:
        validate_report_directory(Path(report))
    cluster, dataset = join_cluster(device), open_dataset(data)
    for problem, count in dataset.problem_counts().items():
        log_message(f"{dataset.root}: {count} × {problem}")
    models = [model] if baseline is None else [model, baseline]
    detectors = [
        item if isinstance(item, Detector) else load(item, engine, cluster.device, threads, half)
        for item in models
    ]
    holdouts = [
        (detector.spec.holdout, None if isinstance(item, Detector) else resolve_model_path(item))
        for item, detector in zip(models, detectors, strict=True)
    ]
    split_name, samples = select_split(dataset, split, holdouts)
    if coco is not None:
        validate_results_path(Path(coco), samples)
    mappings = create_class_mappings(dataset.classes, [item.classes for item in detectors], class_map)
    detector, mapping = detectors[0], mappings[0]
    threshold = detector.create_predictor(threshold).threshold
    predictor, *baseline_predictors = (
        item.create_predictor(0, budget, size=size, tiles=tiles, multi_label=item is detector)
        for item in detectors
    )

    scored = score_predictor(predictor, samples, mapping, threshold, "Evaluating", cluster)
    unreadable_images = log_dropped_images(dataset, split_name) | scored.evaluation.unreadable_images
    evaluation = replace(scored.evaluation, unreadable_images=unreadable_images)
    _log_unmatched_classes(evaluation, "model")
    readable = [sample for sample in samples if str(sample.path) not in evaluation.unreadable_images]
    for baseline_predictor in baseline_predictors:
        other = score_predictor(baseline_predictor, readable, mappings[1], threshold, "Baseline", cluster)
        _log_unmatched_classes(other.evaluation, "baseline")
        evaluation = replace(evaluation, comparison=compare_splits(scored, other))

    options = {"split": split, "budget": budget, "size": size, "tiles": None if tiles == "auto" else tiles}
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    for name, value in (class_map or {}).items():
        arguments += [
            f"--class-map={name}={target}" for target in ([value] if isinstance(value, str) else value)
        ]
    context = EvaluationContext(
        os.fspath(data),
        "MODEL" if isinstance(model, Detector) else os.fspath(model or DEFAULT_MODEL),
        split_name,
        arguments,
        predictor.preprocessing,
        tiles,
        _count_training_objects(dataset, detector, mapping),
    )
    evaluation = replace(evaluation, recommendations=create_recommendations(scored, context))
    if coco is not None and cluster.rank == 0:
        write_coco_results(Path(coco), scored, mapping, dataset.classes)
    if report is not None and cluster.rank == 0:
        create_predictor = partial(detector.create_predictor, 0, size=size, tiles=tiles)
        budget_curve = measure_budget_curve(create_predictor, readable, mapping)
        page = write_report(Path(report), scored._replace(evaluation=evaluation), context, budget_curve)
        log_message(f"Wrote {page}")
    return evaluation


def select_split(
    dataset: Dataset, split: str | None, holdouts: Sequence[tuple[Sequence[str], Path | None]]
) -> tuple[str, list[Sample]]:
    """A split's name and samples. `holdouts` has each model's stored keys and file path."""
    name = list(dataset.splits)[-1] if split is None else parse_split_name(split) or split
    needs_holdout = name == "train" if split is None else name == "val" and "val" not in dataset.splits
    if needs_holdout and "train" in dataset.splits:
        train = dataset.split("train")
        held_out = [{sample.path for sample in find_holdout(dataset, *holdout)} for holdout in holdouts]
        if known := [paths for paths in held_out if paths]:
            common = set.intersection(*known)
            if not common:
                raise DppError(
                    f"{dataset.root} has no image that both models held out; compare on a test split"
                )
            log_message(
                f"{dataset.root} has no val split; scoring the {len(common)} images held out of training."
            )
            return "val", [sample for sample in train if sample.path in common]
        if split is None:
            log_message(
                f"{dataset.root} has one split, and the model records no held-out image in it. Scoring all "
                f"{len(train)} images: if the model was trained on them, the figures are too high."
            )
    elif split is None and name != "test":
        log_message(f"{dataset.root} has no test split; scoring its {name} split.")
    return name, dataset.split(name)


def log_dropped_images(dataset: Dataset, split_name: str) -> dict[str, str]:
    """Name and return the split's images that failed when the data set was opened."""
    # A hold-out is part of the training split.
    dropped = dataset.unreadable_images.get(split_name if split_name in dataset.splits else "train", {})
    for message in dropped.values():
        log_message(f"Skipped: {message}")
    return dropped


def _log_unmatched_classes(evaluation: Evaluation, owner: str) -> None:
    unmatched = list(evaluation.unmatched_classes.items())
    for name, nearest in unmatched[:_MAX_LISTED_CLASSES]:
        hint = (
            f" The nearest are {', '.join(nearest)}; see --class-map DATA_NAME=MODEL_NAME." if nearest else ""
        )
        log_message(f"The {owner} has no class {name!r}, which scores 0 and lowers AP.{hint}")
    if len(unmatched) > _MAX_LISTED_CLASSES:
        log_message(f"It lacks {len(unmatched) - _MAX_LISTED_CLASSES} more; --json lists them.")


def _count_training_objects(dataset: Dataset, detector: Detector, mapping: ClassMapping) -> Indices | None:
    """None unless the model has exactly the data's classes, which suggests that it was trained on it."""
    if "train" not in dataset.splits or mapping.unmatched or len(detector.classes) != len(mapping.names):
        return None
    labels = np.concatenate([sample.labels for sample in dataset.split("train")])
    return np.bincount(mapping.data_labels[labels], minlength=len(mapping.names))


def evaluate_samples(
    detector: Detector,
    dataset: Dataset,
    samples: Sequence[Sample],
    budget: float | None,
    progress: bool = False,
    cluster: Cluster | None = None,
    *,
    tiles: str = "auto",
) -> Evaluation:
    """Score without `ap_multi_label` or recommendations. Only with `progress` are corrupt images logged."""
    (mapping,) = create_class_mappings(dataset.classes, [detector.classes])
    predictor, description = (
        detector.create_predictor(0, budget, tiles=tiles),
        "Evaluating" if progress else None,
    )
    return score_predictor(predictor, samples, mapping, detector.threshold, description, cluster).evaluation
