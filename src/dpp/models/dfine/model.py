"""D-FINE (Peng et al., 2025): RT-DETR whose stages refine a distribution over each edge of a first box.

Shapes: L live rows, D width, E bins per edge.
"""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn
from transformers.models.d_fine.modeling_d_fine import (
    DFineFrozenBatchNorm2d,
    DFineRepVggBlock,
    weighting_function,
)
from transformers.models.hgnet_v2.modeling_hgnet_v2 import HGNetV2ConvLayer, HGNetV2LearnableAffineBlock

from dpp.models.layers.pretrained import convert_linear_layers
from dpp.models.rt_detr.layers import invert_sigmoid
from dpp.models.rt_detr.model import RtDetr, RtDetrContext, convert_to_pixels
from dpp.routing.detector import HeadOutput, Proposals, add_dynamic
from dpp.routing.operators import Route
from dpp.spec import Routing


class DFine(RtDetr):
    """Each query's extra state is its first box [4], and the logits of its edges' distributions [4·E]."""

    frozen_norm_classes = (DFineFrozenBatchNorm2d,)
    rep_vgg_classes = (DFineRepVggBlock,)

    def __init__(self, source: Any, proposal_count: int, routing: Routing) -> None:
        super().__init__(source, proposal_count, routing)
        decoder = source.model.decoder
        self.regress_first, self.estimate_quality = (
            decoder.pre_bbox_head,
            nn.ModuleList(layer.reg_conf for layer in decoder.lqe_layers[: self.stage_count]),
        )
        # Each bin's outward shift of an edge, as a fraction of the first box's side.
        shifts = (
            weighting_function(self.config.max_num_bins, decoder.up, decoder.reg_scale)
            / decoder.reg_scale.abs()
        )
        self.bin_shifts = nn.Buffer(shifts.detach())
        convert_linear_layers(self)

    @override
    def _get_stage_count(self, decoder: Any) -> int:
        return decoder.eval_idx + 1  # later layers only serve as teachers in the authors' training

    @override
    @torch.no_grad()
    def prepare_for_inference(self) -> None:
        super().prepare_for_inference()
        for layer in list(self.trunk.modules()):
            if (
                isinstance(layer, HGNetV2ConvLayer)
                and isinstance(layer.activation, nn.ReLU)
                and isinstance(layer.lab, HGNetV2LearnableAffineBlock)
            ):
                _fuse_affine_block(layer)

    @override
    def _project_values(self, cells: Tensor) -> Sequence[Tensor]:
        return [cells] * self.stage_count

    @override
    def create_queries(
        self, embeddings: Tensor, references: Tensor, logits: Tensor, logit_masks: Tensor, extent: Tensor
    ) -> Proposals:
        queries = super().create_queries(embeddings, references, logits, logit_masks, extent)
        edge_logits = torch.zeros_like(logit_masks).expand(-1, -1, 4 * len(self.bin_shifts))
        return queries._replace(state=(*queries.state, references.detach(), edge_logits))

    @override
    def _embed_references(self, references: Tensor) -> Tensor:
        return super()._embed_references(references).clamp(-10, 10)

    @override
    def _merge_samples(
        self, layer: Any, attended: Tensor, route: Route, sample_image: Callable[[Tensor], Tensor]
    ) -> Tensor:
        return layer.gateway(attended, add_dynamic(torch.zeros_like(attended), route, sample_image))

    @override
    def _predict(
        self,
        stage: int,
        embeddings: Tensor,
        previous: Tensor,
        references: Tensor,
        extra_state: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        first_boxes, edge_logits = extra_state
        if stage == 0:
            first_boxes = (self.regress_first(embeddings).float() + invert_sigmoid(references)).sigmoid()
        edge_logits = (
            edge_logits + self.regress[stage](embeddings + previous.detach() if stage else embeddings).float()
        )
        probabilities = edge_logits.reshape(-1, 4, self.config.max_num_bins + 1).softmax(-1)
        start_shifts, end_shifts = (probabilities * self.bin_shifts).sum(-1).chunk(2, dim=1)
        centers, sides = first_boxes.detach().chunk(2, dim=1)
        references = torch.cat(
            [centers + (end_shifts - start_shifts) * sides / 2, sides * (1 + start_shifts + end_shifts)],
            dim=1,
        )
        # A sharp distribution indicates an accurate box, which raises the score.
        peaks = probabilities.topk(self.config.top_prob_values).values
        quality = self.estimate_quality[stage](
            torch.cat([peaks, peaks.mean(-1, keepdim=True)], dim=2).flatten(1)
        )
        return references, self.classify[stage](embeddings).float() + quality, (first_boxes, edge_logits)

    @override
    def _get_row_modules(self, stage: int) -> tuple[list[nn.Module], list[nn.Module]]:
        return [
            self.layers[stage].gateway,
            self.estimate_quality[stage],
            *[self.regress_first] * (stage == 0),
        ], []

    @override
    def _get_auxiliary_outputs(self, output: HeadOutput, context: RtDetrContext) -> list[Proposals]:
        first_stage = output.stages[0]
        return [
            output.initial,
            first_stage._replace(boxes=convert_to_pixels(first_stage.state[-2], context.extent)),
        ]


class _Clamp(nn.Module):
    def __init__(self, minimum: Tensor, maximum: Tensor) -> None:
        super().__init__()
        self.minimum, self.maximum = nn.Buffer(minimum), nn.Buffer(maximum)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.clamp(self.minimum, self.maximum)


def _fuse_affine_block(layer: Any) -> None:
    """s·relu(y) + b is s·y + b clamped at b, which ONNX Runtime runs inside the convolution's kernel."""
    scale, bias, conv = layer.lab.scale[0], layer.lab.bias[0], layer.convolution
    conv.weight *= scale
    conv.bias.mul_(scale).add_(bias)
    layer.activation = _Clamp(
        torch.where(scale >= 0, bias, -torch.inf), torch.where(scale >= 0, torch.inf, bias)
    )
    layer.lab = nn.Identity()
