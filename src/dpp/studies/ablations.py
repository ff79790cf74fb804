"""The paper's ablations: the routed phase, repeated with other losses or targets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpp.evaluation.scoring import Observation
from dpp.routing.policy import Adaptive, Dense, Policy
from dpp.studies.result import StudyResult, Table
from dpp.studies.runner import StudyRunner
from dpp.studies.training_runs import TrainingRuns

Sweep = Mapping[str, Mapping[str, Any]]

SWEEPS: dict[str, Sweep] = {
    "losses": {
        "L_iou alone": {"ranking_weight": 0, "lam": 0},
        "L_c alone": {"ranking_weight": 0, "iou_loss_weight": 0},
        **{f"both, λ = {lam}": {"ranking_weight": 0, "lam": lam} for lam in (1, 10, 100, 300)},
    },
    "targets": {
        **{f"α = {alpha}": {"alpha": alpha} for alpha in (1, 4)},
        **{f"T_min = {t_min}": {"t_min": t_min} for t_min in (20, 50)},
    },
}
_NOTE = (
    "`difference` is in AP, from the preset's own settings. `margin` is its 95% bootstrap margin; "
    "it leaves out the spread between trainings, which another --seed and --out show."
)


def run_ablation(sweep: Sweep, runs: TrainingRuns, runner: StudyRunner) -> StudyResult:
    models: dict[str, tuple[Path, Policy]] = {"preset": (runs.train_routed({}), Adaptive())}
    models |= {name: (runs.train_routed(variant), Adaptive()) for name, variant in sweep.items()}
    models["dense start"] = runs.train_dense(), Dense()
    results = {}
    for name, (path, policy) in models.items():
        model = runner.load_model(path)
        observations = [
            Observation.from_detections(outputs[name].detections)
            for _, outputs in runner.run_split(model, {name: policy})
        ]
        results[name] = runner.score_observations(model, observations)
    table = [
        {
            "variant": name,
            "ap": result.evaluation.ap,
            "difference": result.evaluation.ap - results["preset"].evaluation.ap,
            "margin": result.compute_margin(results["preset"]),
            "cost_share": result.evaluation.cost_share,
            "last_g0": result.evaluation.operators[-1][0],
            "last_g1": result.evaluation.operators[-1][1],
            "g0_objects_r": result.evaluation.dynamic_object_correlation,
        }
        for name, result in results.items()
    ]
    return StudyResult({"variants": table}, _plot_variants(table), _NOTE)


def _plot_variants(table: Table) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for row in table:
        axes.errorbar(row["cost_share"], row["ap"], row["margin"], fmt="o", label=row["variant"])
    axes.set(xlabel="fraction of the dense head's cost", ylabel="AP")
    figure.legend(loc="outside right center")
    return figure
