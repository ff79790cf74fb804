"""All losses of a head's output, from one matching: the detector's, then the selectors'.

Shapes: O outputs (the initial proposals, then each stage's), K stages with a selector, B images, N proposals.
"""

import torch
from torch import Tensor

from dpp.routing.budget import interpolate_geometric
from dpp.routing.detector import DensePredictions, HeadOutput
from dpp.routing.loss import SelectionInput, ranking_loss, target_count
from dpp.routing.policy import Sampled
from dpp.routing.registry import SELECTION_LOSSES
from dpp.training.batches import Batch
from dpp.training.losses import compute_dense_loss, compute_refinement_loss, compute_stage_losses
from dpp.training.matcher import Matches, match_proposals
from dpp.training.recipe import Recipe


def compute_losses(
    output: HeadOutput,
    batch: Batch,
    object_count: float | Tensor,
    recipe: Recipe,
    selection_loss: str = "paper",
) -> dict[str, Tensor]:
    """Return the losses by name. `object_count` divides the sums over matched proposals."""
    matches = match_proposals([output.initial, *output.stages], batch.targets, batch.sizes)
    losses = {}
    if output.stages[-1].logits.requires_grad:  # false when selectors train on a frozen detector
        losses = _compute_detection_losses(output, matches, batch, object_count, recipe)
    if isinstance(output.policy, Sampled) and output.policy.choices:
        losses["selection"] = _compute_selection_loss(
            output, output.policy, matches, batch, recipe, selection_loss
        )
    return losses


def _compute_detection_losses(
    output: HeadOutput, matches: Matches, batch: Batch, object_count: float | Tensor, recipe: Recipe
) -> dict[str, Tensor]:
    # Initial proposals that do not come from the image are not supervised.
    start = 1 if output.dense_predictions is None else 0
    supervised = [output.initial, *output.stages][start:]
    logits = torch.stack([proposals.logits.float() for proposals in supervised])
    boxes = torch.stack([proposals.boxes for proposals in supervised])
    stage_losses = compute_stage_losses(
        logits, boxes, matches.objects[start:], batch.targets, batch.sizes, object_count, recipe.class_loss
    )
    losses = {"detection": stage_losses.compute_total()}
    if recipe.refinement_weight:
        losses["refinement"] = recipe.refinement_weight * compute_refinement_loss(
            boxes[1 - start :], matches.best_objects[1:], matches.best_ious[1:] > 0.5, batch.targets
        )
    if output.dense_predictions is not None:
        losses |= compute_cell_losses(output.dense_predictions, batch, recipe)
    return losses


def compute_cell_losses(dense: DensePredictions, batch: Batch, recipe: Recipe) -> dict[str, Tensor]:
    return {"proposal": recipe.cell_loss_weight * compute_dense_loss(dense, batch.targets)}


def _compute_selection_loss(
    output: HeadOutput, policy: Sampled, matches: Matches, batch: Batch, recipe: Recipe, name: str
) -> Tensor:
    stages = list(policy.choices)  # output k enters stage k
    ious = torch.stack([matches.best_ious[stage] for stage in stages])
    logits, choices = (torch.stack(list(part.values())) for part in (policy.logits, policy.choices))
    object_counts, proposal_count = (batch.targets.labels >= 0).sum(1).float(), ious.shape[2]
    target = target_count(object_counts, proposal_count, recipe.alpha, recipe.t_min)
    if recipe.taper_target:
        fractions = [(index + 1) / len(stages) for index in range(len(stages))]
        target = torch.stack([interpolate_geometric(target, proposal_count, value) for value in fractions])
    inputs = SelectionInput(logits, choices, ious, target, recipe.iou_loss_weight, recipe.lam)
    loss = SELECTION_LOSSES.get(name)(inputs)
    if not recipe.ranking_weight:
        return loss
    # What matters to AP: the proposals that are matched in the end, then any that score high.
    scores = [proposals.logits.detach().amax(-1).sigmoid() for proposals in (output.initial, *output.stages)]
    priorities = torch.stack([scores[stage] for stage in stages]).maximum(scores[-1])
    return loss + recipe.ranking_weight * ranking_loss(
        logits, priorities + (matches.objects[-1] >= 0), target
    )
