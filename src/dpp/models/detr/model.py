"""DETR (Carion et al., 2020) with a routed decoder: g0 is the whole layer, g1 lacks cross-attention.

Shapes: B images, N queries, A cells of the encoder's output, D width, L live rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, override

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import Tensor, nn
from transformers import DetrConfig, DetrForObjectDetection
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

from dpp.errors import DppError
from dpp.models.boxes import extent, from_centre
from dpp.models.detr.config import REVISION, DetrArchitecture
from dpp.models.layers.attention import compute_attention_macs
from dpp.models.layers.fusion import convert_frozen_norms
from dpp.models.layers.pretrained import apply_attention, suppress_load_report
from dpp.routing.cost import Prices, linear_macs
from dpp.routing.detector import ClassifierIndices, Proposals, RoutedDetector, add_dynamic
from dpp.routing.operators import Route
from dpp.routing.registry import create_selectors
from dpp.spec import Category, Routing

_STRIDE = 32


@dataclass
class DetrEncoderOutput:
    cells: Tensor  # [B, A, D]
    positions: Tensor  # [B, A, D]
    padding: Tensor | None  # [B, 1, 1, A] added to attention scores
    extent: Tensor  # [B, 1, 4]


class Detr(RoutedDetector[DetrEncoderOutput]):
    def __init__(self, detr: Any, routing: Routing, columns: Sequence[int], fine_tuned: bool) -> None:
        """`columns` holds the classifier's output index of each of this model's classes."""
        if 0 in routing.selector_stages:
            raise DppError(
                f"selector_stages={list(routing.selector_stages)} must not include 0: DETR's stage 0 has no "
                f"image features"
            )
        self.width, self.head_count = detr.config.d_model, detr.config.decoder_attention_heads
        selectors = create_selectors(routing, self.width, self.head_count)
        super().__init__(detr.config.decoder_layers, selectors, routing.budget_taper)
        self.trunk, self.project = detr.model.backbone.model, detr.model.input_projection
        self.locate, self.encoder = detr.model.position_embedding, detr.model.encoder.layers
        self.queries, self.layers = detr.model.query_position_embeddings, detr.model.decoder.layers
        self.norm, self.classify = detr.model.decoder.layernorm, detr.class_labels_classifier
        self.regress = detr.bbox_predictor
        self.columns, self.fine_tuned = nn.Buffer(torch.tensor(columns), persistent=False), fine_tuned
        convert_frozen_norms(self.trunk, DetrFrozenBatchNorm2d)

    @classmethod
    def from_spec(cls, architecture: DetrArchitecture, routing: Routing, classes: Sequence[Category]) -> Self:
        if architecture.fine_tuned:
            # transformers' default configuration is DETR-R50; the weights come from the model file.
            detr = DetrForObjectDetection(DetrConfig(id2label=dict(enumerate(item.name for item in classes))))
            return cls(detr, routing, range(len(classes)), fine_tuned=True)
        detr = _load_published_model(architecture.repository)
        return cls(detr, routing, [item.id for item in classes], fine_tuned=False)

    @override
    def get_stored_state(self) -> dict[str, Tensor]:
        return self.state_dict() if self.fine_tuned else self.selectors.state_dict(prefix="selectors.")

    @override
    def get_classifier_indices(self) -> dict[str, ClassifierIndices]:
        return {"classify": ClassifierIndices(self.columns.tolist(), others=[self.classify.out_features - 1])}

    @override
    def get_backbones(self) -> Sequence[nn.Module]:
        return [self.trunk]

    @override
    def encode(self, pixels: Tensor, sizes: Tensor) -> DetrEncoderOutput:
        features = self.project(self.trunk(pixels)[-1])
        mask, padding = torch.ones_like(features[:, 0], dtype=torch.float32), None
        if self.should_mask_padding:
            rows, columns = (
                torch.arange(side, device=pixels.device) * _STRIDE for side in features.shape[2:]
            )
            mask = mask * (rows[:, None] < sizes[:, :1, None]) * (columns < sizes[:, 1:, None])
            padding = mask.flatten(1).log()[:, None, None].to(features.dtype)
        positions = self.locate(features.shape, pixels.device, torch.float32, mask).flatten(2).transpose(1, 2)
        cells = features.flatten(2).transpose(1, 2)
        for layer in self.encoder:
            cells = layer(cells, padding, spatial_position_embeddings=positions)
        return DetrEncoderOutput(cells, positions, padding, extent(sizes))

    @override
    def propose(self, context: DetrEncoderOutput) -> Proposals:
        zeros = torch.zeros_like(self.queries.weight).expand(context.cells.shape[0], -1, -1)
        return Proposals(zeros, zeros[..., :4], zeros[..., :1].expand(-1, -1, self.columns.shape[0]))

    @override
    def refine(self, stage: int, proposals: Proposals, route: Route, context: DetrEncoderOutput) -> Proposals:
        layer, values = self.layers[stage], proposals.embeddings
        keys = values + self.queries.weight
        update = apply_attention(layer.self_attn, route.take_queries(keys), keys, values, self.head_count)
        attended = layer.self_attn_layer_norm(route.take_live(values) + route.drop_padding(update))
        cross_queries = route.put_live(values, attended) + self.queries.weight

        def attend_to_image(rows: Tensor) -> Tensor:
            subset, cells = route.select_rows(rows), context.cells
            queries = subset.take_queries(cross_queries)
            return subset.drop_padding(
                apply_attention(
                    layer.encoder_attn,
                    queries,
                    cells + context.positions,
                    cells,
                    self.head_count,
                    context.padding,
                )
            )

        embeddings = layer.encoder_attn_layer_norm(add_dynamic(attended, route, attend_to_image))
        embeddings = layer.final_layer_norm(embeddings + layer.mlp(embeddings))
        normalized = self.norm(embeddings)
        box = self.regress(normalized).float().sigmoid()
        boxes = from_centre(box[:, :2], box[:, 2:]) * route.take_live(
            context.extent.expand_as(proposals.boxes)
        )
        # As log odds, softmax scores share the losses and the ranking of sigmoid detectors.
        log_p = self.classify(normalized).float().log_softmax(-1).index_select(1, self.columns)
        logits = log_p - (1 - log_p.exp()).clamp(min=1e-7).log()
        return proposals.updated(route, Proposals(embeddings, boxes, logits))

    @override
    def prices(self, context: DetrEncoderOutput) -> list[Prices]:
        self_query, self_keys = compute_attention_macs(self.width, self.queries.num_embeddings)
        image_query, image_keys = compute_attention_macs(self.width, context.cells.shape[1])
        static = self_query + linear_macs(self.layers[0].mlp, self.classify, self.regress)
        return [Prices(static + image_query, static, self_keys + image_keys)] * self.stage_count


def _download_file(repository: str, name: str) -> Path:
    cached_path = try_to_load_from_cache(repository, name, revision=REVISION)
    return Path(
        cached_path if isinstance(cached_path, str) else hf_hub_download(repository, name, revision=REVISION)
    )


def _load_published_model(repository: str) -> Any:
    try:
        directory, _ = (
            _download_file(repository, name).parent for name in ("config.json", "model.safetensors")
        )
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        raise DppError(
            f"Cannot download {repository} from huggingface.co. Where there is a network, run `hf download "
            f"{repository} config.json model.safetensors --revision {REVISION} --cache-dir hub`; copy that "
            "directory here and set HF_HUB_CACHE to it."
        ) from error
    with suppress_load_report():
        return DetrForObjectDetection.from_pretrained(directory, use_safetensors=True)
