"""AP against cost (the paper's Tables 2 and 3), for the selector and for simple rules."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from dpp.errors import DppError
from dpp.evaluation.scoring import Observation
from dpp.inference.detections import Detections
from dpp.routing.operators import IDENTITY
from dpp.routing.policy import Adaptive, Budgeted, Dense, Policy
from dpp.studies.result import StudyResult, Table
from dpp.studies.rules import BestScoring, FewerProposals, FewerStages, RandomRouting
from dpp.studies.runner import EvaluatedModel, StudyRunner

_FRACTIONS_ABOVE_MIN_BUDGET = (0.1, 0.3, 0.6)
_NOTE = (
    "`difference` is in AP: for a rule at a budget, from the selector at that budget; otherwise, from the "
    "dense head. `margin` is its 95% bootstrap margin. Latency is the median of features and head in PyTorch."
)


class PolicyKey(NamedTuple):
    routing: str
    setting: float | None = None  # a budget, or a number of stages


_DENSE = PolicyKey("dense")


def run_tradeoff_study(
    model: EvaluatedModel, runner: StudyRunner, budgets: Sequence[float] | None
) -> StudyResult:
    policies = _create_policies(model, runner, budgets)
    observations, latencies = defaultdict(list), defaultdict(list)
    for _, outputs in runner.run_split(model, policies):
        for key, (detections, seconds) in outputs.items():
            observations[key].append(_create_observation(detections, policies[key]))
            latencies[key].append(seconds)

    results = {key: runner.score_observations(model, group) for key, group in observations.items()}
    table = []
    for key, result in results.items():
        selector_key = PolicyKey("selector", key.setting)
        reference = results[selector_key if key != selector_key and selector_key in results else _DENSE]
        evaluation = result.evaluation
        table.append(
            {
                **key._asdict(),
                "ap": evaluation.ap,
                "difference": evaluation.ap - reference.evaluation.ap,
                "margin": result.compute_margin(reference),
                "cost_share": evaluation.cost_share,
                "g0_share": float(np.sum(evaluation.operators, axis=0)[0] / np.sum(evaluation.operators)),
                "head_gflops": evaluation.head_gflops,
                "equivalent_proposals": evaluation.equivalent_proposals,
                "latency_ms": 1000 * float(np.median(latencies[key])),
            }
        )
    return StudyResult({"tradeoff": table}, _plot_tradeoff(table), _NOTE)


def _create_policies(
    model: EvaluatedModel, runner: StudyRunner, budgets: Sequence[float] | None
) -> dict[PolicyKey, Policy]:
    probes = {"idle": FewerProposals(0), "selector": Budgeted(0.5), "rule": BestScoring(0.5)}
    untiled = model._replace(predictor=replace(model.predictor, tiles="off"))
    probed = {
        name: run.detections for name, run in runner.run_sample(untiled, runner.samples[0], probes).items()
    }
    costs = {name: item.head_gflops / item.dense_head_gflops for name, item in probed.items()}
    (stage_count, proposal_count), min_budget = probed["idle"].operators.shape, model.engine.min_budget
    if (lowest := min(budgets or [1])) < min_budget:
        raise DppError(f"budget={lowest:g} is below this model's floor of {min_budget:.3f}")
    # A rule runs no selector, and may spend that cost on proposals.
    selector_cost = costs["selector"] - costs["rule"]
    default_budgets = [round(min_budget + part * (1 - min_budget), 2) for part in _FRACTIONS_ABOVE_MIN_BUDGET]
    policies: dict[PolicyKey, Policy] = {_DENSE: Dense(), PolicyKey("adaptive"): Adaptive()}
    for budget in budgets or default_budgets:
        kept_count = int(proposal_count * (budget - costs["idle"]) / (1 - costs["idle"]))
        policies |= {
            PolicyKey("selector", budget): Budgeted(budget),
            PolicyKey("best-scoring", budget): BestScoring(budget + selector_cost),
            PolicyKey("fewer proposals", budget): FewerProposals(kept_count),
            PolicyKey("random", budget): RandomRouting(budget + selector_cost),
        }
    return policies | {
        PolicyKey("fewer stages", count): FewerStages(count) for count in range(1, stage_count)
    }


def _create_observation(detections: Detections, policy: Policy) -> Observation:
    """A smaller head would neither cost the stages that it lacks, nor report the proposals that it lacks."""
    observation = Observation.from_detections(detections)
    if isinstance(policy, FewerStages):
        fraction = policy.stage_count / len(detections.operators)
        return observation._replace(head_gflops=fraction * detections.dense_head_gflops)
    if isinstance(policy, FewerProposals):
        return observation.keep_proposals(detections.operators[0] != IDENTITY)
    return observation


def _plot_tradeoff(table: Table) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, cost in zip(
        figure.subplots(1, 3), ("head_gflops", "equivalent_proposals", "latency_ms"), strict=True
    ):
        for routing in dict.fromkeys(row["routing"] for row in table):
            rows = [row for row in table if row["routing"] == routing]
            axes.plot([row[cost] for row in rows], [row["ap"] for row in rows], "o-", label=routing)
        axes.set(xlabel=cost.replace("_", " "), ylabel="AP")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure
