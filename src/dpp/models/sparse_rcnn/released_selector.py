"""The selector of the authors' released checkpoints, which differs from the paper's."""

import torch
from torch import Tensor, nn

from dpp.models.layers.attention import SelfAttention, compute_attention_macs
from dpp.routing.cost import linear_macs
from dpp.routing.operators import IDENTITY
from dpp.routing.selector import Selector, SelectorConfig

_FORCED_LOGIT = 1e4


class ReleasedSelector(Selector):
    """Attention, an MLP and two binary choices, "dynamic?" before "static?". Identity is final."""

    def __init__(self, config: SelectorConfig) -> None:
        super().__init__()
        width, hidden = config.width, config.hidden_width
        self.attention = SelfAttention(width, config.head_count)
        self.layers = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden // 2),
            nn.GELU(),
        )
        self.dynamic = nn.Linear(hidden // 2, 2)
        self.static = nn.Linear(hidden // 2, 2)

    def margins(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.layers(embeddings + self.attention(embeddings, embeddings))
        dynamic, static = self.dynamic(hidden).float(), self.static(hidden).float()
        return dynamic[..., 0] - dynamic[..., 1], static[..., 0] - static[..., 1]

    def forward(self, embeddings: Tensor, confidence: Tensor, previous: Tensor) -> Tensor:
        dynamic, static = self.margins(embeddings)
        # g0's logit exceeds the larger of the other two by exactly `dynamic`.
        return torch.stack([dynamic + static.relu(), static, (previous == IDENTITY) * _FORCED_LOGIT], dim=-1)

    def macs(self, proposals: int) -> int:
        query, keys = compute_attention_macs(self.attention.width, proposals)
        return int(keys + proposals * (query + linear_macs(self.layers, self.dynamic, self.static)))
