"""RT-DETR (Zhao et al., 2024) with a routed decoder: g0 is the whole layer, g1 does not sample the image.

Shapes: B images, N queries, A cells of all levels, L live rows, D width, K classes.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from transformers.models.rt_detr import modeling_rt_detr as v1
from transformers.models.rt_detr_v2 import modeling_rt_detr_v2 as v2

from dpp.models.boxes import from_centre
from dpp.models.layers.attention import compute_attention_macs
from dpp.models.layers.fusion import convert_frozen_norms, fuse_conv_bn, replace_modules
from dpp.models.layers.ops import create_constant
from dpp.models.layers.pretrained import apply_attention, convert_linear_layers
from dpp.models.rt_detr.layers import (
    DeformableSampler,
    SamplingGrid,
    SinePositionEmbedding,
    create_anchors,
    invert_sigmoid,
    merge_rep_vgg_block,
)
from dpp.routing.cost import Prices, linear_macs
from dpp.routing.detector import ClassifierIndices, HeadOutput, Proposals, RoutedDetector, add_dynamic
from dpp.routing.operators import Route
from dpp.routing.policy import Dense, Policy
from dpp.routing.registry import create_selectors
from dpp.spec import Routing

_MASKED_LOGIT = -1e4


@dataclass
class RtDetrContext:
    proposals: Proposals
    values: Sequence[Tensor]  # for each stage, [B, A, D]
    grid: SamplingGrid
    extent: Tensor  # [4] from fractions of the padded input to pixels
    sizes: Tensor  # [B, 2]
    attention_bias: Tensor | None = None  # [N, N] separates the groups of denoising queries


class QueryState(NamedTuple):
    """The first entries of `Proposals.state`."""

    references: Tensor  # [..., 4] center and size, as fractions of the padded input
    positions: Tensor  # [..., D] the embedding of `references`
    logit_masks: Tensor  # [..., 1] 0, or very negative for a query that only fills the set


class RtDetr(RoutedDetector[RtDetrContext]):
    frozen_norm_classes: tuple[type[nn.Module], ...] = (
        v1.RTDetrFrozenBatchNorm2d,
        v2.RTDetrV2FrozenBatchNorm2d,
    )
    rep_vgg_classes: tuple[type[nn.Module], ...] = (v1.RTDetrRepVggBlock, v2.RTDetrV2RepVggBlock)

    def __init__(self, source: Any, proposal_count: int, routing: Routing) -> None:
        """Take over the layers of `source`, one of transformers' object detection models."""
        self.config, model, decoder = source.config, source.model, source.model.decoder
        self.width, self.head_count = self.config.d_model, self.config.decoder_attention_heads
        stage_count = self._get_stage_count(decoder)
        super().__init__(
            stage_count, create_selectors(routing, self.width, self.head_count), routing.budget_taper
        )
        self.proposal_count = proposal_count
        self.trunk, self.encoder = model.backbone.model, model.encoder
        self.encoder_projections, self.decoder_projections = (
            model.encoder_input_proj,
            model.decoder_input_proj,
        )
        self.embed_cells, self.classify_cells, self.regress_cells = (
            model.enc_output,
            model.enc_score_head,
            model.enc_bbox_head,
        )
        self.layers, self.embed_position = decoder.layers[:stage_count], decoder.query_pos_head
        # transformers may tie these across the stages, and safetensors cannot store shared tensors.
        self.classify, self.regress = (
            nn.ModuleList(map(copy.deepcopy, heads[:stage_count]))
            for heads in (decoder.class_embed, decoder.bbox_embed)
        )
        self.embed_label = model.denoising_class_embed if self.config.num_denoising > 0 else None
        self.sampler = self._create_sampler()
        for layer in self.encoder.aifi:
            layer.position_embedding = SinePositionEmbedding(
                self.config.encoder_hidden_dim, self.config.positional_encoding_temperature
            )
        # Fine-tuning batches are too small to estimate statistics from.
        convert_frozen_norms(self, nn.BatchNorm2d, *self.frozen_norm_classes)
        convert_linear_layers(self)
        self.requires_grad_(True)

    def _get_stage_count(self, decoder: Any) -> int:
        return len(decoder.layers)

    def _create_sampler(self) -> DeformableSampler:
        config, point_counts = self.config, self.config.decoder_n_points
        if isinstance(point_counts, int):
            point_counts = [point_counts] * config.num_feature_levels
        if config.model_type == "rt_detr":  # v1 has neither option
            return DeformableSampler(self.head_count, point_counts, 0.5, is_discrete=False)
        return DeformableSampler(
            self.head_count, point_counts, config.decoder_offset_scale, config.decoder_method == "discrete"
        )

    @override
    def get_deciding_stages(self) -> Sequence[int]:
        return self.selector_stages or range(self.stage_count)

    @override
    def get_backbones(self) -> Sequence[nn.Module]:
        return [self.trunk]

    @override
    def get_classifier_indices(self) -> dict[str, ClassifierIndices]:
        classes = range(self.config.num_labels)
        names = ["classify_cells", *(f"classify.{stage}" for stage in range(self.stage_count))]
        return dict.fromkeys(names, ClassifierIndices(classes)) | {
            "embed_label": ClassifierIndices(classes, others=[len(classes)])
        }

    @override
    @torch.no_grad()
    def prepare_for_inference(self) -> None:
        fuse_conv_bn(self)
        blocks = [module for module in self.modules() if isinstance(module, self.rep_vgg_classes)]
        replace_modules(self, {block: merge_rep_vgg_block(block) for block in blocks})

    @override
    def encode(self, pixels: Tensor, sizes: Tensor) -> RtDetrContext:
        maps = self.trunk(pixels).feature_maps
        maps = self.encoder(
            [project(item) for project, item in zip(self.encoder_projections, maps, strict=True)]
        ).last_hidden_state
        # A level beyond the encoder's is a strided projection of its last map.
        maps = [
            project(maps[min(level, len(maps) - 1)]) for level, project in enumerate(self.decoder_projections)
        ]
        cells = torch.cat([item.permute(0, 2, 3, 1).flatten(1, 2) for item in maps], dim=1)
        extent = create_constant([pixels.shape[3], pixels.shape[2]] * 2, pixels.device).float()
        proposals = self._select_queries(cells, create_anchors(maps), extent, sizes)
        return RtDetrContext(
            proposals, self._project_values(cells), self.sampler.create_grid(maps), extent, sizes
        )

    def _project_values(self, cells: Tensor) -> Sequence[Tensor]:
        """No query or route changes the values, so they count as the encoder's work, not the head's."""
        return [layer.encoder_attn.value_proj(cells) for layer in self.layers]

    def _select_queries(self, cells: Tensor, anchors: Tensor, extent: Tensor, sizes: Tensor) -> Proposals:
        is_valid = ((anchors > 0.01) & (anchors < 0.99)).all(1, keepdim=True)
        embeddings = self.embed_cells(cells * is_valid.to(cells.dtype))
        logits = self.classify_cells(embeddings).float()
        scores = logits.detach().amax(-1)
        if self.should_mask_padding:
            is_padding = (anchors[:, 0] * extent[0] > sizes[:, 1:]) | (
                anchors[:, 1] * extent[1] > sizes[:, :1]
            )
            scores = scores.masked_fill(is_padding, _MASKED_LOGIT)
        # A small input has fewer cells than queries. The remaining queries repeat cells, and are masked.
        scores, indices = nn.functional.pad(scores, (0, self.proposal_count), value=_MASKED_LOGIT).topk(
            self.proposal_count
        )
        indices, logit_masks = (
            indices % cells.shape[1],
            (scores == _MASKED_LOGIT).float()[..., None] * _MASKED_LOGIT,
        )
        embeddings, logits = (
            values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
            for values in (embeddings, logits)
        )
        # transformers regresses a box for every cell, but only these are used.
        references = (self.regress_cells(embeddings).float() + invert_sigmoid(anchors[indices])).sigmoid()
        references = torch.where(is_valid[indices], references, 1.0)
        return self.create_queries(embeddings.detach(), references, logits + logit_masks, logit_masks, extent)

    def create_queries(
        self, embeddings: Tensor, references: Tensor, logits: Tensor, logit_masks: Tensor, extent: Tensor
    ) -> Proposals:
        state = QueryState(references.detach(), self._embed_references(references), logit_masks)
        return Proposals(embeddings, convert_to_pixels(references, extent), logits, tuple(state))

    def _embed_references(self, references: Tensor) -> Tensor:
        return self.embed_position(references.detach())

    @override
    def propose(self, context: RtDetrContext) -> Proposals:
        return context.proposals

    @override
    def refine(self, stage: int, proposals: Proposals, route: Route, context: RtDetrContext) -> Proposals:
        layer, values = self.layers[stage], proposals.embeddings
        live_state = tuple(map(route.take_live, proposals.state))
        state, previous = QueryState(*live_state[:3]), route.take_live(values)
        keys = values + QueryState(*proposals.state[:3]).positions
        update = apply_attention(
            layer.self_attn, route.take_queries(keys), keys, values, self.head_count, context.attention_bias
        )
        attended = layer.self_attn_layer_norm(previous + route.drop_padding(update))
        inputs = attended + state.positions, state.references, route.live // int(values.shape[1])

        def sample_image(rows: Tensor) -> Tensor:
            selected = (item.index_select(0, rows) for item in inputs)
            return self.sampler(layer.encoder_attn, *selected, context.values[stage], context.grid)

        embeddings = self._merge_samples(layer, attended, route, sample_image)
        embeddings = layer.final_layer_norm(embeddings + layer.mlp(embeddings))
        references, logits, extra_state = self._predict(
            stage, embeddings, previous, state.references, live_state[3:]
        )
        positions = self._embed_references(references) if stage + 1 < self.stage_count else state.positions
        new_state = (references.detach(), positions, state.logit_masks, *extra_state)
        boxes = convert_to_pixels(references, context.extent)
        return proposals.updated(route, Proposals(embeddings, boxes, logits + state.logit_masks, new_state))

    def _merge_samples(
        self, layer: Any, attended: Tensor, route: Route, sample_image: Callable[[Tensor], Tensor]
    ) -> Tensor:
        merged = add_dynamic(attended, route, lambda rows: layer.encoder_attn.output_proj(sample_image(rows)))
        return layer.encoder_attn_layer_norm(merged)

    def _predict(
        self,
        stage: int,
        embeddings: Tensor,
        previous: Tensor,
        references: Tensor,
        extra_state: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """Return the live rows' reference boxes, logits and extra state. `previous` entered the stage."""
        references = (self.regress[stage](embeddings).float() + invert_sigmoid(references)).sigmoid()
        return references, self.classify[stage](embeddings).float(), extra_state

    @override
    def prices(self, context: RtDetrContext) -> list[Prices]:
        query_macs, key_macs = compute_attention_macs(self.width, self.proposal_count)
        prices = []
        for stage, layer in enumerate(self.layers):
            static_modules, dynamic_modules = self._get_row_modules(stage)
            static = query_macs + linear_macs(
                layer.mlp, self.classify[stage], self.regress[stage], *static_modules
            )
            static += linear_macs(self.embed_position) * (stage + 1 < self.stage_count)
            sampling = linear_macs(
                layer.encoder_attn.sampling_offsets, layer.encoder_attn.attention_weights, *dynamic_modules
            )
            prices.append(Prices(static + sampling, static, key_macs))
        return prices

    def _get_row_modules(self, stage: int) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return this architecture's further modules that run on each live row, and on each g0 row."""
        return [], [self.layers[stage].encoder_attn.output_proj]

    @override
    def compute_losses(
        self,
        context: RtDetrContext,
        policy: Policy,
        targets: Any,
        criterion: Callable[[HeadOutput], dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        from dpp.models.rt_detr.denoising import compute_denoising_loss

        output = self.run_head(context, policy)
        losses = criterion(output)
        if not output.initial.logits.requires_grad:  # only the selectors train
            return losses
        auxiliary = replace(output, stages=self._get_auxiliary_outputs(output, context), policy=Dense())
        losses["proposal"] = criterion(auxiliary)["detection"]
        if self.embed_label is not None:
            losses["denoising"] = compute_denoising_loss(self, self.embed_label, context, targets)
        return losses

    def _get_auxiliary_outputs(self, output: HeadOutput, context: RtDetrContext) -> list[Proposals]:
        """Return the predictions that are detached before the stages use them, and so need their own loss."""
        return [output.initial]


def convert_to_pixels(references: Tensor, extent: Tensor) -> Tensor:
    return from_centre(references[..., :2], references[..., 2:]) * extent
