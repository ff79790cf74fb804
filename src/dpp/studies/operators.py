"""The paper's Table 1, and what each stage's operators are given."""

from collections import defaultdict

import numpy as np
import torch
from matplotlib.figure import Figure
from torchvision.ops import box_iou

from dpp.data.dataset import Sample
from dpp.evaluation.scoring import Observation, compute_correlation
from dpp.inference.detections import Detections
from dpp.routing.operators import DYNAMIC
from dpp.routing.policy import Adaptive
from dpp.studies.result import StudyResult, Table
from dpp.studies.runner import EvaluatedModel, StudyRunner
from dpp.visualization.drawing import OPERATOR_COLORS

_GROUPS = {"g0": [0], "g1": [1], "g2": [2], "g0 + g1": [0, 1], "all": [0, 1, 2]}
_NOTE = (
    "Groups go by the operator that a proposal took at the last stage. `margin` is the 95% bootstrap "
    "margin of the difference from `all`. An IoU is the mean of the proposals' best IoU with an object, "
    "after the stage."
)


def run_operator_study(model: EvaluatedModel, runner: StudyRunner) -> StudyResult:
    observations, routes, ious = defaultdict(list), [], []
    for sample, outputs in runner.run_split(model, {"adaptive": Adaptive()}):
        detections = outputs["adaptive"].detections
        routes.append(detections.operators)
        ious.append(_compute_best_ious(detections, sample))
        observation = Observation.from_detections(detections)
        for name, members in _GROUPS.items():
            observations[name].append(observation.keep_proposals(np.isin(detections.operators[-1], members)))
    results = {name: runner.score_observations(model, group) for name, group in observations.items()}
    groups = [
        {
            "group": name,
            "ap": result.evaluation.ap,
            "margin": result.compute_margin(results["all"]),
            "proposals": sum(result.evaluation.operators[-1][operator] for operator in _GROUPS[name]),
        }
        for name, result in results.items()
    ]
    object_counts = np.array([sample.counted.sum() for sample in runner.samples])
    dynamic_counts = np.array([(route == DYNAMIC).sum(1) for route in routes]).T  # [S, images]
    stages = [
        {
            "stage": stage,
            **_summarize_stage(*columns),
            "g0_objects_r": compute_correlation(counts, object_counts),
        }
        for stage, (counts, *columns) in enumerate(
            zip(dynamic_counts, np.hstack(routes), np.hstack(ious), strict=True)
        )
    ]
    figure = _plot_stages(stages, object_counts, dynamic_counts[-1])
    return StudyResult({"groups": groups, "stages": stages}, figure, _NOTE)


def _compute_best_ious(detections: Detections, sample: Sample) -> np.ndarray:
    """[S, N] each proposal's best IoU with an object, after each stage."""
    boxes = torch.tensor(detections.stage_boxes).flatten(0, 1).double()
    ious = box_iou(boxes, torch.tensor(sample.boxes[sample.counted])).nan_to_num().numpy()
    return ious.max(1, initial=0).reshape(detections.operators.shape)


def _summarize_stage(operators: np.ndarray, ious: np.ndarray) -> dict[str, float | None]:
    masks = {f"g{operator}": operators == operator for operator in range(3)}
    return {
        **{f"{name}_share": float(mask.mean()) for name, mask in masks.items()},
        **{f"{name}_iou": float(ious[mask].mean()) if mask.any() else None for name, mask in masks.items()},
    }


def _plot_stages(stages: Table, object_counts: np.ndarray, dynamic_counts: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    fraction_axes, iou_axes, count_axes = figure.subplots(1, 3)
    stage_names, bottoms = [str(row["stage"]) for row in stages], np.zeros(len(stages))
    for operator, color in enumerate(np.array(OPERATOR_COLORS) / 255):
        heights = [row[f"g{operator}_share"] for row in stages]
        fraction_axes.bar(stage_names, heights, bottom=bottoms, color=color, label=f"g{operator}")
        iou_axes.plot(
            stage_names, np.array([row[f"g{operator}_iou"] for row in stages], float), "o-", color=color
        )
        bottoms = bottoms + heights
    count_axes.scatter(object_counts, dynamic_counts, alpha=0.4)
    fraction_axes.legend()
    fraction_axes.set(title="Fraction of the proposals", xlabel="stage")
    iou_axes.set(title="Best IoU with an object", xlabel="stage", ylim=(0, 1))
    count_axes.set(title="g0 at the last stage", xlabel="objects in the image")
    return figure
