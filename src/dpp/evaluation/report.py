"""`dpp eval --report`: one self-contained page, so that it can be moved or sent as a file."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from dpp.data.dataset import Sample
from dpp.data.outputs import mark_output_directory
from dpp.errors import DppError
from dpp.evaluation.classes import ClassMapping
from dpp.evaluation.gallery import create_gallery, create_mistake_crops
from dpp.evaluation.metrics import (
    CANDIDATE_THRESHOLDS,
    RECALL_LEVELS,
    compute_f1_curve,
    iterate_precision_curves,
)
from dpp.evaluation.recommendations import EvaluationContext
from dpp.evaluation.result import Evaluation
from dpp.evaluation.scoring import ScoredSplit, score_predictor
from dpp.files import write_atomically
from dpp.inference.predictor import Predictor

PAGE_NAME = "index.html"
_SIGNATURE = b'<meta name="generator" content="dpp eval">'
_BUDGETS = (1.0, 0.7, 0.5, 0.3, 0.15)
_MAX_BUDGET_IMAGES = 100  # each budget is another inference on each of them
_MAX_CURVES, _MAX_MATRIX_CLASSES = 8, 20


class Series(NamedTuple):
    name: str
    points: list[tuple[float, float]]  # x and y from 0 to 100


def validate_report_directory(directory: Path) -> None:
    """Refuse to replace anything but an earlier report."""
    if directory.exists() and not directory.is_dir():
        raise DppError(f"--report {directory} is a file; pass a directory")
    if (path := directory / PAGE_NAME).exists():
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(512):
                raise DppError(
                    f"{path} exists and is not a report of dpp eval; choose another --report directory"
                )


def measure_budget_curve(
    create_predictor: Callable[[float], Predictor], samples: Sequence[Sample], mapping: ClassMapping
) -> dict[float, Evaluation]:
    """Evaluate at each budget that the model accepts, on a seeded subset of the labelled images."""
    labelled = [sample for sample in samples if sample.counted.any()]
    indices = np.random.default_rng(0).permutation(len(labelled))[:_MAX_BUDGET_IMAGES]
    subset = [labelled[index] for index in np.sort(indices)]
    curve = {}
    for budget in _BUDGETS:
        with suppress(DppError):  # below the model's floor, or not the budget of a fixed export
            scored = score_predictor(create_predictor(budget), subset, mapping, 0.5, f"Budget {budget:g}")
            curve[budget] = scored.evaluation
    return curve


def write_report(
    directory: Path, scored: ScoredSplit, context: EvaluationContext, budget_curve: dict[float, Evaluation]
) -> Path:
    environment = Environment(
        loader=PackageLoader("dpp.evaluation", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    gallery, confusions = create_gallery(scored), scored.analysis.count_confusions()
    f1 = compute_f1_curve(scored.analysis.matches, CANDIDATE_THRESHOLDS)
    gallery_labels = {
        label
        for picture in gallery
        for shape in picture.shapes
        if shape.kind not in ("correct", "label")
        for label in shape.labels
    }
    page = environment.get_template("report.html").render(
        evaluation=scored.evaluation,
        context=context,
        names=scored.class_names,
        precision_curves=_create_precision_curves(scored),
        f1_curve=Series("F1", list(zip(100 * CANDIDATE_THRESHOLDS, f1, strict=True))),
        budget_curve=budget_curve,
        budget_series=Series("AP", [(100 * budget, item.ap) for budget, item in budget_curve.items()]),
        confusions=confusions,
        matrix_labels=_select_matrix_labels(confusions),
        mistakes=create_mistake_crops(scored),
        mistake_count=len(scored.analysis.find_unlabelled_detections()),
        gallery=gallery,
        gallery_labels=sorted(gallery_labels),
    )
    validate_report_directory(directory)
    mark_output_directory(directory)
    with write_atomically(directory / PAGE_NAME) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return directory / PAGE_NAME


def _create_precision_curves(scored: ScoredSplit) -> list[Series]:
    """At IoU 0.5: the mean over all classes, then the classes with the most objects."""
    curves = {
        scored.class_names[label]: 100 * precision[0]
        for label, precision in iterate_precision_curves(scored.analysis.matches)
    }
    names = sorted(curves, key=lambda name: -scored.evaluation.class_metrics[name].objects)[:_MAX_CURVES]
    rows = [
        ("mean of all classes", np.mean(list(curves.values()), axis=0)),
        *((name, curves[name]) for name in names),
    ]
    return [Series(name, list(zip(100 * RECALL_LEVELS, precision, strict=True))) for name, precision in rows]


def _select_matrix_labels(confusions: Counter[tuple[int, int]]) -> list[int]:
    """The classes that are confused with each other most, then those with the most entries."""
    confused, totals = Counter[int](), Counter[int]()
    for pair, count in confusions.items():
        for label in set(pair) - {-1}:
            totals[label] += count
            confused[label] += count * (min(pair) >= 0 and pair[0] != pair[1])
    return sorted(sorted(totals, key=lambda label: (-confused[label], -totals[label]))[:_MAX_MATRIX_CLASSES])
