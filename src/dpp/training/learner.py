"""A model with its optimizers: one training step, and the state that resuming needs."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpp.checkpoints.safetensors_io import load_weights
from dpp.cluster import Cluster
from dpp.errors import DppError
from dpp.models.factory import Model
from dpp.models.layers.fusion import fuse_conv_bn
from dpp.training.batches import Batch
from dpp.training.objective import ModelWithLoss
from dpp.training.optimizers import (
    compute_backbone_lr_factor,
    create_optimizers,
    get_timm_backbones,
    load_optimizer_state,
)
from dpp.training.recipe import Recipe, compute_head_probability, compute_lr_factor


@dataclass(frozen=True)
class StepResult:
    """Scalars that stay on the device until they are logged. False if the step was skipped."""

    losses: dict[str, Tensor]
    is_finite: Tensor

    def __bool__(self) -> bool:
        return bool(self.is_finite)


def read_losses(results: Sequence[StepResult]) -> list[dict[str, float] | None]:
    """Copy the losses to the host in one transfer. A skipped step gives None."""
    scalars = [scalar for result in results for scalar in (result.is_finite.float(), *result.losses.values())]
    values = iter(torch.stack(scalars).tolist() if scalars else [])
    rows = ((result.losses, next(values), list(islice(values, len(result.losses)))) for result in results)
    return [dict(zip(names, row, strict=True)) if is_finite else None for names, is_finite, row in rows]


class Learner:
    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        device: torch.device,
        cluster: Cluster,
        *,
        selection_loss: str = "paper",
    ) -> None:
        self.model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.recipe, self.device, self.cluster = recipe, device, cluster
        self.dense_share = recipe.dense_share if model.selectors else 1.0
        self.ema_model = copy.deepcopy(model).eval().requires_grad_(False) if recipe.average_share else None
        self.frozen_modules = set(self._iterate_frozen_modules())
        for module in self.frozen_modules:
            module.requires_grad_(False)
        self._set_training_mode()
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Running statistics, which a forward pass changes. They are scalars or vectors.
        training_modules = (module for module in model.modules() if module.training)
        buffers = [item for module in training_modules for item in module.buffers(False) if item.dim() <= 1]
        self.statistics_by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in buffers:
            self.statistics_by_dtype[buffer.dtype].append(buffer.view(-1))
        self.ema_pairs = self._pair_with_ema({*self.parameters, *buffers})
        fuse_conv_bn(model, self.frozen_modules)
        self.objective = cluster.replicate(ModelWithLoss(model, recipe, device, selection_loss))
        self.optimizers = create_optimizers(model, recipe)
        self.backbone_lr_factor = compute_backbone_lr_factor(model, recipe)
        self.progress = 0.0  # of the last step

    def load_state_dict(self, state: dict[str, Any], path: Path) -> None:
        """Every tensor must match by name and shape. Errors name the checkpoint's `path`."""
        for model, tensors in ((self.model, state["model"]), (self.ema_model, state["average"])):
            if model is not None:
                # `load_weights` verifies the tensors, but leaves out the batch norms' step counters.
                load_weights(model, tensors, path).load_state_dict(tensors, strict=False)
        try:
            for optimizer, optimizer_state in zip(self.optimizers, state["optimisers"], strict=True):
                load_optimizer_state(optimizer, optimizer_state)
        except ValueError as error:
            raise DppError(f"{path} does not match the configuration in run.json: {error}") from error
        self.progress, self.backbone_lr_factor = state["progress"], state["trunk_rate_factor"]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.get_stored_state(),
            "average": self.ema_model.get_stored_state() if self.ema_model else None,
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizers],
            "progress": self.progress,
            "trunk_rate_factor": self.backbone_lr_factor,
        }

    @property
    def result(self) -> Model:
        """The weights to validate and to save."""
        return self.ema_model or self.model

    def is_routed(self, progress: float) -> bool:
        return bool(self.model.selectors) and progress >= self.dense_share

    def step(self, parts: Sequence[Batch], progress: float) -> StepResult:
        """Learn from this process's micro-batches. A non-finite loss or gradient changes nothing."""
        if not self.model.training:  # after fusion, or after a caller has run inference
            self._set_training_mode()
        self._set_learning_rates(progress)
        saved_statistics = [torch.cat(statistics) for statistics in self.statistics_by_dtype.values()]
        losses, total_loss = self._compute_gradients(parts, progress)
        with torch.no_grad():
            # Both terms are means over the ranks, so all ranks skip the same steps.
            is_finite = (self._clip_gradients() + self.cluster.mean(total_loss)).isfinite()
            for statistics, saved in zip(self.statistics_by_dtype.values(), saved_statistics, strict=True):
                values = torch.where(is_finite, torch.cat(statistics), saved)
                torch._foreach_copy_(statistics, values.split([item.numel() for item in statistics]))
            self._update_weights(is_finite)
            self._update_ema(progress)
        self.progress = progress
        return StepResult(losses, is_finite)

    def _compute_gradients(
        self, micro_batches: Sequence[Batch], progress: float
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return each loss's mean over the micro-batches, whose loss names may differ, and their sum."""
        count, is_routed = len(micro_batches), self.is_routed(progress)
        head_probability = compute_head_probability(self.recipe, progress)
        runs_head = head_probability == 1 or torch.rand(()).item() < head_probability
        [object_count] = self.cluster.average_scalars(
            sum(item.object_count for item in micro_batches) / count
        )
        for parameter in self.parameters:
            parameter.grad = None
        means: dict[str, Tensor] = {}
        for index, batch in enumerate(micro_batches, start=1):
            with nullcontext() if index == count else self.cluster.accumulating(self.objective):
                losses = self.objective(batch.to(self.device), object_count, is_routed, runs_head)
                terms = torch.stack(list(losses.values())).float() / count
                terms.sum().backward()
            for name, term in zip(losses, terms.detach(), strict=True):
                means[name] = means[name] + term if name in means else term
        return means, torch.stack(list(means.values())).sum()

    def _clip_gradients(self) -> Tensor:
        """Return the norm before clipping."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_mul_(gradients, (self.recipe.clip_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _update_weights(self, is_finite: Tensor) -> None:
        if self.device.type != "mps":
            found_inf = (~is_finite).float()
            for optimizer in self.optimizers:
                optimizer.found_inf = found_inf  # type: ignore[attr-defined]
        elif not is_finite:  # read on the host, since fused AdamW may not support found_inf there
            return
        for optimizer in self.optimizers:
            optimizer.step()

    def _update_ema(self, progress: float) -> None:
        """The average's horizon is the fraction `average_share` of the run so far, whatever its length."""
        if self.ema_model is not None:
            horizon = self.recipe.average_share * progress
            weight = min(1.0, (progress - self.progress) / horizon) if progress else 1.0
            torch._foreach_lerp_(*self.ema_pairs, weight)

    def _pair_with_ema(self, changing_tensors: set[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        averages, values = ([*model.parameters(), *model.buffers()] for model in (self.result, self.model))
        indices = [
            index
            for index, item in enumerate(values)
            if item in changing_tensors and item.is_floating_point()
        ]
        return [averages[index] for index in indices], [values[index] for index in indices]

    def _set_learning_rates(self, progress: float) -> None:
        recipe = self.recipe
        learning_rate = recipe.learning_rate * compute_lr_factor(recipe, progress, self.dense_share)
        detector_factor = recipe.routed_rate_factor if self.is_routed(progress) else 1.0
        factors = {
            "selectors": recipe.selector_rate_factor,
            "classifiers": detector_factor * recipe.classifier_rate_factor,
            "trunk": detector_factor * self.backbone_lr_factor,
            "rest": detector_factor,
        }
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * factors[group["part"]]

    def _set_training_mode(self) -> None:
        self.model.train()
        for module in self.frozen_modules:
            module.eval()

    def _iterate_frozen_modules(self) -> Iterator[nn.Module]:
        if self.recipe.frozen_detector:
            modules = self.model.named_modules()
            yield from (module for name, module in modules if name and not name.startswith("selectors"))
        if not self.recipe.pretrained:  # random weights must not stay frozen
            return
        for backbone in get_timm_backbones(self.model):
            yield from backbone.find_early_modules(self.recipe.frozen_stride)
        layers = [layer for backbone in self.model.get_backbones() for layer in backbone.modules()]
        if self.recipe.frozen_norms:
            yield from (layer for layer in layers if isinstance(layer, nn.BatchNorm2d))
        if self.recipe.frozen_depthwise:
            yield from (layer for layer in layers if isinstance(layer, nn.Conv2d) and layer.groups > 1)
