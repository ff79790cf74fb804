"""One stage of Sparse R-CNN's head, computing for each proposal only what its operator requires.

Shapes: B images, N proposals, L live rows, G dynamic rows, D width, C pyramid channels, P bins a side.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpp.models.boxes import apply_deltas
from dpp.models.layers.attention import SelfAttention, compute_attention_macs
from dpp.models.layers.ops import Linear
from dpp.models.sparse_rcnn.config import SparseRcnnArchitecture
from dpp.models.sparse_rcnn.proposals import PRIOR_LOGIT
from dpp.routing.cost import Prices, linear_macs
from dpp.routing.detector import Proposals, add_dynamic
from dpp.routing.operators import Route


class DynamicConv(nn.Module):
    """Two 1×1 convolutions of a RoI, with kernels generated from the proposal's embedding."""

    def __init__(self, width: int, channels: int, inner: int, bins: int) -> None:
        super().__init__()
        self.channels, self.inner, self.bins = channels, inner, bins
        self.generator = Linear(width, 2 * channels * inner)
        self.inner_norm = nn.LayerNorm(inner)
        self.outer_norm = nn.LayerNorm(channels)
        self.out = Linear(bins**2 * channels, width)
        self.out_norm = nn.LayerNorm(width)

    def forward(self, kernels: Tensor, rois: Tensor) -> Tensor:
        """[G, D] from the generator's output and `rois` [G, P², C]."""
        half = self.channels * self.inner
        hidden = self.inner_norm(rois @ kernels[:, :half].view(-1, self.channels, self.inner)).relu_()
        hidden = self.outer_norm(hidden @ kernels[:, half:].view(-1, self.inner, self.channels)).relu_()
        return self.out_norm(self.out(hidden.view(-1, self.out.in_features))).relu()

    def count_macs(self) -> int:
        return linear_macs(self) + 2 * self.bins**2 * self.channels * self.inner


def _create_tower(width: int, depth: int) -> nn.Sequential:
    blocks = ((Linear(width, width, bias=False), nn.LayerNorm(width), nn.ReLU()) for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block))


class FirstStageCache(NamedTuple):
    """What a first stage computes from learned proposals, whatever the image."""

    attended: Tensor  # [N, D]
    kernels: Tensor  # [N, 2·C·inner]


class DynamicHeadStage(nn.Module):
    def __init__(self, architecture: SparseRcnnArchitecture, classes: int) -> None:
        super().__init__()
        self.architecture = architecture
        width, hidden = architecture.width, architecture.ffn_width
        self.attention = SelfAttention(width, architecture.heads)
        self.attention_norm = nn.LayerNorm(width)
        self.dynamic = DynamicConv(
            width, architecture.pyramid_width, architecture.dynamic_width, architecture.roi_size
        )
        self.dynamic_norm = nn.LayerNorm(width)
        self.ffn = nn.Sequential(Linear(width, hidden), nn.ReLU(), Linear(hidden, width))
        self.ffn_norm = nn.LayerNorm(width)
        self.class_tower = _create_tower(width, architecture.class_layers)
        self.box_tower = _create_tower(width, architecture.box_layers)
        self.classify = Linear(width, classes)
        self.regress = Linear(width, 4)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        nn.init.constant_(self.classify.bias, PRIOR_LOGIT)

        # Proposals from the image are good already: the stage starts as a no-op and learns corrections.
        self.is_residual = architecture.proposal_source == "image"
        if self.is_residual:
            self.overlap_bias = nn.Parameter(torch.linspace(0, 12, architecture.heads).view(-1, 1, 1))
            for parameter in (*self.classify.parameters(), *self.regress.parameters()):
                nn.init.zeros_(parameter)

    def create_cache(self, embeddings: Tensor) -> FirstStageCache:
        attended = self.attention_norm(embeddings + self.attention(embeddings[None], embeddings[None])[0])
        return FirstStageCache(attended, self.dynamic.generator(attended))

    def forward(
        self,
        proposals: Proposals,
        route: Route,
        extract_rois: Callable[[Tensor, Tensor], Tensor],
        overlaps: Tensor | None = None,
        cache: FirstStageCache | None = None,
    ) -> Proposals:
        """`extract_rois` takes boxes and image indices; the IoUs `overlaps` [B, N, N] bias attention."""
        count = proposals.boxes.shape[1]
        if cache is None:
            queries = route.take_queries(proposals.embeddings)
            bias = None if overlaps is None else route.take_queries(overlaps)[:, None] * self.overlap_bias
            attended = queries + self.attention(queries, proposals.embeddings, bias)
            attended = self.attention_norm(route.drop_padding(attended))
        else:
            attended = cache.attended.index_select(0, route.live % count)
        boxes = route.take_live(proposals.boxes)

        def compute_dynamic_term(rows: Tensor) -> Tensor:
            batch_rows = route.live.index_select(0, rows)
            if cache is None:
                kernels = self.dynamic.generator(attended.index_select(0, rows))
            else:
                kernels = cache.kernels.index_select(0, batch_rows % count)
            return self.dynamic(
                kernels, extract_rois(boxes.detach().index_select(0, rows), batch_rows // count)
            )

        embeddings = self.dynamic_norm(add_dynamic(attended, route, compute_dynamic_term))
        embeddings = self.ffn_norm(embeddings + self.ffn(embeddings))
        logits = self.classify(self.class_tower(embeddings))
        if self.is_residual:
            logits = logits + route.take_live(proposals.logits).detach()
        deltas = self.regress(self.box_tower(embeddings))
        boxes = apply_deltas(
            boxes, deltas, self.architecture.max_log_growth, self.architecture.max_log_shrink
        )
        return proposals.updated(route, Proposals(embeddings, boxes, logits))

    def compute_prices(self) -> Prices:
        query, keys = compute_attention_macs(self.architecture.width, self.architecture.proposals)
        static = query + linear_macs(self.ffn, self.class_tower, self.box_tower, self.classify, self.regress)
        return Prices(dynamic=static + self.dynamic.count_macs(), static=static, shared=keys)
