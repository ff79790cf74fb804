"""The selection loss L_s = L_iou + λ·L_c (Li et al., ECCV 2022).

Shapes: K stages with a selector, B images, N proposals. `choices` [K, B, N, 3] is the one-hot ε.
Each loss is the paper's for one image, averaged over the batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpp.routing.budget import select_top_k
from dpp.routing.operators import DYNAMIC, IDENTITY
from dpp.routing.selector import compute_dynamic_margin


class SelectionInput(NamedTuple):
    """The argument of a registered selection loss."""

    logits: Tensor  # [K, B, N, 3] the selectors' outputs
    choices: Tensor  # [K, B, N, 3] the sampled ε
    ious: Tensor  # [K, B, N] u
    target: Tensor  # [B] or [K, B] T
    iou_weight: float  # the setting `iou_loss_weight`
    lam: float  # λ


def target_count(objects: Tensor, proposals: int, alpha: float, t_min: float) -> Tensor:
    """T = clip(α·M, T_min, N)"""
    return (alpha * objects).clamp(min=t_min).clamp(max=proposals)


def iou_loss(choices: Tensor, ious: Tensor) -> Tensor:
    """L_iou = (1/N) Σ_k Σ_i Σ_{j∈{0,1}} (1 − u_ik)·ε_ikj + u_ik·(1 − ε_ikj), with `ious` [K, B, N] as u."""
    epsilon, u = choices[..., :IDENTITY], ious[..., None]
    return ((1 - u) * epsilon + u * (1 - epsilon)).sum((0, 3)).mean()


def complexity_loss(choices: Tensor, target: Tensor) -> Tensor:
    """L_c = (1/N) Σ_k |Σ_i ε_ik0 − T|, with `target` [B] or [K, B] as T."""
    return (choices[..., DYNAMIC].sum(2) - target).abs().sum(0).mean() / choices.shape[2]


def selection_loss(l_iou: Tensor, l_c: Tensor, lam: float) -> Tensor:
    """L_s = L_iou + λ·L_c"""
    return l_iou + lam * l_c


def compute_paper_loss(inputs: SelectionInput) -> Tensor:
    l_iou = inputs.iou_weight * iou_loss(inputs.choices, inputs.ious)
    return selection_loss(l_iou, complexity_loss(greedy_choices(inputs.logits), inputs.target), inputs.lam)


def ranking_loss(logits: Tensor, priority: Tensor, target: Tensor) -> Tensor:
    """L_r, not in the paper: g0 should go to the T proposals of highest `priority` [K, B, N].

    L_iou treats g0 and g1 alike and L_c only counts, so neither determines which proposals take g0.
    """
    is_top_k = select_top_k(priority, target[..., None].round()) == DYNAMIC
    margins = compute_dynamic_margin(logits.float())
    return (
        nn.functional.binary_cross_entropy_with_logits(margins, is_top_k.float(), reduction="none")
        .sum(0)
        .mean()
    )


def sampled_choices(logits: Tensor) -> Tensor:
    """ε as training draws it: one-hot going forward, the Gumbel-softmax's gradient going back."""
    return nn.functional.gumbel_softmax(logits.float(), hard=True)


def greedy_choices(logits: Tensor) -> Tensor:
    """ε as inference takes it: the arg max going forward, the softmax's gradient going back.

    L_c belongs on these. An undecided selector meets T with its samples and misses it with its arg max.
    """
    soft = logits.float().softmax(-1)
    return torch.zeros_like(soft).scatter(-1, logits.argmax(-1, keepdim=True), 1.0) + (soft - soft.detach())
