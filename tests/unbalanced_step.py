"""Run under torchrun by test_distributed.py: rank 1 sees no object and routes nothing to g0."""

import sys
from pathlib import Path

import torch
from test_learner import create_batch, create_learner

from dpp.cluster import join_cluster

cluster = join_cluster("cpu")
learner, row_counts = create_learner(cluster=cluster, budget_share=0), []
for selector in learner.model.selectors.values():
    selector.register_forward_hook(lambda _, __, logits: logits + torch.tensor([5.0, 0, 100 * cluster.rank]))
for stage in learner.model.stages:
    stage.dynamic.register_forward_hook(lambda _, __, rows: row_counts.append(len(rows)))


def flatten_weights():
    return torch.cat([parameter.detach().flatten() for parameter in learner.model.parameters()])


report = {"before": flatten_weights(), "dynamic": 0, "applied": []}
for step in range(3):
    batch = create_batch(0, 0) if cluster.rank else create_batch(3, 2)
    if step == 1 and cluster.rank:  # one rank's NaN must make both skip the step
        batch.pixels[0] = torch.nan
    row_counts.clear()
    report["applied"].append(bool(learner.step([batch], 0.9)))
    report["dynamic"] += sum(row_counts) * (step != 1)
torch.save({**report, "after": flatten_weights()}, Path(sys.argv[1]) / f"{cluster.rank}.pt")
