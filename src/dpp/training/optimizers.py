"""Parameter groups and their optimizers. The groups' order and `part` names are stored in checkpoints."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from dpp.models.factory import Model
from dpp.models.layers.backbone import Backbone
from dpp.training.muon import Muon
from dpp.training.recipe import Recipe

_MIN_MUON_SIDE = 16


def create_optimizers(model: Model, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Return AdamW and, if the recipe uses it and any parameter suits it, Muon."""
    parts = _get_parts(model)
    parameters_by_key: dict[tuple[bool, str, bool], list[Tensor]] = defaultdict(list)
    has_muon = recipe.optimiser == "muon"
    for parameter in filter(lambda item: item.requires_grad, model.parameters()):
        part, is_matrix = parts.get(parameter, "rest"), parameter.dim() > 1
        # Muon suits hidden matrices: not depthwise kernels, output layers or selectors.
        is_hidden = is_matrix and min(parameter.shape[:2]) >= _MIN_MUON_SIDE and part in ("trunk", "rest")
        # The paper decays every parameter; with Muon's larger weight_decay, norms and biases are exempt.
        parameters_by_key[has_muon and is_hidden, part, is_matrix or not has_muon].append(parameter)
    adamw_groups: list[dict[str, Any]] = []
    muon_groups: list[dict[str, Any]] = []
    for (uses_muon, part, has_decay), parameters in parameters_by_key.items():
        group = {"params": parameters, "part": part, "weight_decay": recipe.weight_decay * has_decay}
        (muon_groups if uses_muon else adamw_groups).append(group)
    return [torch.optim.AdamW(adamw_groups, fused=True), *([Muon(muon_groups)] if muon_groups else [])]


def _get_parts(model: Model) -> dict[Tensor, str]:
    classifier_names = model.get_classifier_indices()
    modules_by_part = {
        "trunk": model.get_backbones(),
        "selectors": [model.selectors],
        "classifiers": [module for name, module in model.named_modules() if name in classifier_names],
    }
    return {
        parameter: part
        for part, modules in modules_by_part.items()
        for module in modules
        for parameter in module.parameters()
    }


def get_timm_backbones(model: Model) -> list[Backbone]:
    """Return the backbones that support `frozen_stride` and `trunk_rate_limit`."""
    return [backbone for backbone in model.get_backbones() if isinstance(backbone, Backbone)]


def compute_backbone_lr_factor(model: Model, recipe: Recipe) -> float:
    """Adam's and Muon's updates ignore the weights' scale, and would overwrite small pretrained ones."""
    if not (recipe.trunk_rate_limit and recipe.pretrained):
        return recipe.trunk_rate_factor
    scales = [backbone.compute_median_weight_rms() for backbone in get_timm_backbones(model)]
    limits = [recipe.trunk_rate_limit * scale / recipe.learning_rate for scale in scales]
    return min([recipe.trunk_rate_factor, *limits])


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Also check each group's part and each tensor's shape, which PyTorch does not."""
    parts = [group["part"] for group in optimizer.param_groups]
    if parts != (stored_parts := [group["part"] for group in state["param_groups"]]):
        raise ValueError(f"the optimizer's groups are {stored_parts}, but the model requires {parts}")
    optimizer.load_state_dict(state)
    for parameter, tensors in optimizer.state.items():
        for name, tensor in tensors.items():
            if name != "step" and tensor.shape != parameter.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(parameter.shape)}")
