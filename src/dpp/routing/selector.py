"""Selectors: small networks that score the three operators for every proposal."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpp.routing.cost import linear_macs
from dpp.routing.operators import DYNAMIC, IDENTITY, STATIC

CUE_COUNT = 3


class SelectorConfig(NamedTuple):
    """The argument of a registered selector's factory."""

    width: int  # of the embeddings
    hidden_width: int  # the setting `selector_width`
    head_count: int  # of the detector's attention
    uses_cues: bool  # the setting `selector_cues`


class Selector(nn.Module, ABC):
    @abstractmethod
    def forward(self, embeddings: Tensor, confidence: Tensor, previous: Tensor) -> Tensor:
        """Score the operators: [B, N, 3] logits, of which inference takes the largest.

        `embeddings` [B, N, D] enter the stage, `confidence` [B, N] is each proposal's best class
        score so far, and `previous` [B, N] holds the operators of the stage before.
        """

    @abstractmethod
    def macs(self, proposals: int) -> int:
        """Multiply-adds for one image."""


class MlpSelector(Selector):
    """The paper's three-layer MLP, optionally given `compute_confidence_cues` beside the embedding."""

    def __init__(self, width: int, hidden: int, cues: bool = False) -> None:
        super().__init__()
        self.cues = cues
        self.layers = nn.Sequential(
            nn.Linear(width + CUE_COUNT * cues, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden // 2),
            nn.GELU(),
            nn.Linear(hidden // 2, 3),
        )
        self.shortcut = nn.Linear(CUE_COUNT, 3, bias=False) if cues else None
        if self.shortcut is not None:
            # Initial rule: g0 for the highest scores, and for more proposals in an image with more objects.
            self.shortcut.weight.data = torch.tensor([[0.5, -0.5, 0.4], [0.0, 0.0, 0.0], [0.0, 0.0, 0.0]])

    def forward(self, embeddings: Tensor, confidence: Tensor, previous: Tensor) -> Tensor:
        if self.shortcut is None:
            return self.layers(embeddings)
        cues = compute_confidence_cues(confidence).to(embeddings.dtype)
        return self.layers(torch.cat([embeddings, cues], dim=-1)) + self.shortcut(cues)

    def macs(self, proposals: int) -> int:
        return proposals * linear_macs(self)


def create_mlp_selector(config: SelectorConfig) -> Selector:
    return MlpSelector(config.width, config.hidden_width, config.uses_cues)


def compute_confidence_cues(confidence: Tensor) -> Tensor:
    """[B, N, 3] a proposal's log odds, its log rank, and the log of the image's expected object count.

    An MLP sees one proposal at a time. With these, "the best α·M proposals" is a linear rule.
    """
    confidence = confidence.detach().float().clamp(1e-5, 1 - 1e-5)
    rank = (confidence[:, None, :] > confidence[:, :, None]).float().sum(-1)
    count = confidence.square().sum(1, keepdim=True).expand_as(confidence)
    odds = confidence / (1 - confidence)
    return torch.stack([odds.log(), 4 * ((rank + 1).log() - 3), 4 * ((count + 0.2).log() - 1)], dim=-1)


def compute_dynamic_margin(logits: Tensor) -> Tensor:
    """[B, N] g0's logit minus the larger of the others. A budget selects the largest margins."""
    return logits[..., DYNAMIC] - torch.maximum(logits[..., STATIC], logits[..., IDENTITY])
