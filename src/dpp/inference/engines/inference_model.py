"""The computation from resized images to outputs. PyTorch runs it directly, and export traces it."""

from typing import Any

import torch
from torch import Tensor, nn

from dpp.models.boxes import extent
from dpp.models.factory import Model, normalize_images
from dpp.models.layers.ops import create_constant
from dpp.routing.policy import Policy
from dpp.spec import Preprocessing


class InferenceModel(nn.Module):
    def __init__(self, model: Model, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.preprocessing = model, preprocessing

    def run(
        self, images: Tensor, policy: Policy, sizes: Tensor | None = None, source_images: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return the fields of `EngineOutput` for uint8 `images` [B, H, W, 3]."""
        return self.head(*self.encode(images, sizes, source_images), policy)

    def encode(
        self, images: Tensor, sizes: Tensor | None = None, source_images: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """`sizes` [B, 2] (h, w) is the top-left region of `images` that is not padding; by default all."""
        pixels = normalize_images(images, self.preprocessing)
        if sizes is None:
            sizes = create_constant(list(images.shape[1:3]), images.device).expand(images.shape[0], 2)
        else:
            rows, columns = (torch.arange(side, device=images.device) for side in pixels.shape[2:])
            is_valid = (rows[:, None] < sizes[:, :1, None]).float() * (columns < sizes[:, 1:, None]).float()
            pixels = pixels * is_valid[:, None]
        context = self.model.encode(pixels, sizes)
        if self.model.needs_source_images:
            assert source_images is not None, "the model requires Preprocessing.source_scale"
            context = self.model.attach_source_images(context, source_images)
        return context, sizes

    def head(self, context: Any, sizes: Tensor, policy: Policy) -> tuple[Tensor, ...]:
        output = self.model.run_head(context, policy)
        boxes = torch.stack([stage.boxes for stage in output.stages], dim=1) / extent(sizes)[:, None]
        return (
            boxes[:, -1],
            output.stages[-1].logits.float().sigmoid(),
            output.operators,
            boxes,
            output.macs / 1e9,
            output.dense_macs / 1e9,
            output.min_budget,
        )
