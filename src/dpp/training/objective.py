"""From a batch to its losses, as one module, which is what distributed training wraps."""

import torch
from torch import Tensor, nn

from dpp.models.factory import Model
from dpp.models.layers.ops import has_fast_bfloat16, keep_slow_kernels_in_float32
from dpp.routing.detector import HeadOutput
from dpp.routing.policy import Budgeted, Dense, Policy, Sampled
from dpp.routing.registry import SELECTION_LOSSES
from dpp.training.batches import Batch
from dpp.training.criterion import compute_cell_losses, compute_losses
from dpp.training.feature_cache import FeatureCache
from dpp.training.recipe import Recipe


class ModelWithLoss(nn.Module):
    def __init__(self, model: Model, recipe: Recipe, device: torch.device, selection_loss: str) -> None:
        super().__init__()
        self.model, self.recipe, self.device = model, recipe, device
        SELECTION_LOSSES.get(selection_loss)  # an unknown name is refused before the run begins
        self.selection_loss = selection_loss
        self.feature_cache = FeatureCache()
        # bfloat16 has float32's range, so nothing overflows and no loss scaling is needed.
        self.uses_bfloat16 = recipe.mixed_precision and has_fast_bfloat16(device)
        if self.uses_bfloat16 and device.type == "cpu":
            keep_slow_kernels_in_float32(model)

    def forward(
        self, batch: Batch, object_count: float, is_routed: bool, runs_head: bool = True
    ) -> dict[str, Tensor]:
        """`object_count`, the mean over this step's micro-batches, normalizes the losses."""
        policy = self._choose_policy(is_routed)

        def criterion(output: HeadOutput) -> dict[str, Tensor]:
            with torch.autocast(self.device.type, enabled=False):
                return compute_losses(output, batch, object_count, self.recipe, self.selection_loss)

        is_cacheable = (
            self.recipe.frozen_detector and self.recipe.augmentation == "none" and len(batch.indices) == 1
        )
        context = self.feature_cache.contexts.get(batch.indices[0]) if is_cacheable else None
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
            if context is None:
                context = self.model.encode(batch.pixels, batch.sizes)
                if self.model.needs_source_images:
                    assert batch.source_images is not None, "the model requires Preprocessing.source_scale"
                    context = self.model.attach_source_images(context, batch.source_images)
            if not runs_head and (dense := self.model.get_dense_predictions(context)):
                return compute_cell_losses(dense, batch, self.recipe)
            losses = self.model.compute_losses(context, policy, batch.targets, criterion)
        if is_cacheable:  # after the head has run, since it may add to the context
            self.feature_cache.add(batch.indices[0], context)
        return losses

    def _choose_policy(self, is_routed: bool) -> Policy:
        detach = self.recipe.detach_selectors
        if not is_routed:
            # Selectors whose gradients cannot reach the detector may learn while it is still dense.
            return Sampled(detach, follow=Dense()) if detach or self.recipe.frozen_detector else Dense()
        policy_draw, budget_draw = torch.rand(2).tolist()
        if policy_draw < self.recipe.budget_share:
            # Steps at random budgets let one set of weights serve every budget.
            return Sampled(
                detach, follow=Budgeted(torch.full((), 0.1 + 1.1 * budget_draw, device=self.device))
            )
        return Sampled(detach)
