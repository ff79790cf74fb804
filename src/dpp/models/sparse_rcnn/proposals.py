"""Where the first stage's proposals come from: learned constants, or the image.

Shapes: B images, N proposals, A cells of all pyramid levels, K classes, D embedding width.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpp.models.boxes import compute_pairwise_iou, extent, from_centre
from dpp.models.layers.ops import Linear, compute_nms_keep_mask
from dpp.models.sparse_rcnn.fpn import DenseLevel, Level, create_conv_norm
from dpp.routing.detector import DensePredictions, Proposals

PRIOR_LOGIT = -math.log(99)
# Cells up to this rounding of the image size exist in an unpadded input too, and are not masked.
_PAD_MULTIPLE = 32


class ProposalGeneratorOutput(NamedTuple):
    proposals: Proposals
    dense_predictions: DensePredictions | None = None
    overlaps: Tensor | None = None  # [B, N, N] IoUs of the proposals


class ProposalGenerator(nn.Module, ABC):
    reads_image: bool

    @abstractmethod
    def forward(
        self, pyramid: Sequence[Level], sizes: Tensor, is_padded: bool = False
    ) -> ProposalGeneratorOutput: ...


class LearnedProposals(ProposalGenerator):
    """Sparse R-CNN's: the same boxes and embeddings for every image."""

    reads_image = False

    def __init__(self, count: int, width: int, classes: int) -> None:
        super().__init__()
        self.class_count = classes
        self.boxes = nn.Parameter(torch.tensor([0.5, 0.5, 1.0, 1.0]).repeat(count, 1))
        self.embeddings = nn.Parameter(torch.randn(count, width))

    def forward(
        self, pyramid: Sequence[Level], sizes: Tensor, is_padded: bool = False
    ) -> ProposalGeneratorOutput:
        boxes = from_centre(self.boxes[:, :2], self.boxes[:, 2:]) * extent(sizes)
        logits = boxes.new_full((boxes.shape[0], boxes.shape[1], self.class_count), PRIOR_LOGIT)
        return ProposalGeneratorOutput(
            Proposals(self.embeddings.expand(boxes.shape[0], -1, -1), boxes, logits)
        )


class ImageProposals(ProposalGenerator):
    """A light dense layer predicts a box at every cell, and NMS selects the proposals."""

    reads_image = True
    CANDIDATES_PER_PROPOSAL = 6
    NMS_IOU = 0.65

    def __init__(self, count: int, width: int, classes: int, channels: int, levels: Sequence[int]) -> None:
        super().__init__()
        self.count, self.levels = count, levels
        self.towers = nn.ModuleList(create_conv_norm(channels, channels, 3) for _ in levels)
        self.predict = Linear(channels, 4 + classes)
        self.embed = nn.Sequential(Linear(channels + 6, width), nn.LayerNorm(width))
        self.rescore = nn.Sequential(Linear(2, 16), nn.GELU(), Linear(16, 1))
        nn.init.normal_(self.predict.weight, std=0.01)
        self.predict.bias.data = torch.tensor([0.0] * 4 + [PRIOR_LOGIT] * classes)

    def forward(
        self, pyramid: Sequence[Level], sizes: Tensor, is_padded: bool = False
    ) -> ProposalGeneratorOutput:
        maps = [level.features for level in pyramid if isinstance(level, DenseLevel)]
        towers = (tower(features) for tower, features in zip(self.towers, maps, strict=True))
        features = torch.cat([tower.permute(0, 2, 3, 1).flatten(1, 2) for tower in towers], dim=1)
        centers, strides = self._create_grid(maps)
        raw = self.predict(features)
        cell_logits = raw[..., 4:].detach().amax(-1).float()
        if is_padded:
            limits = (sizes.flip(1) / _PAD_MULTIPLE).ceil()[:, None] * _PAD_MULTIPLE
            cell_logits = cell_logits.masked_fill((centers > limits).any(-1), -torch.inf)

        # Only the candidates' boxes are decoded in inference. A tiny image has too few cells, so filler
        # entries with the lowest priority repeat cells.
        candidate_count = self.CANDIDATES_PER_PROPOSAL * self.count
        scores = nn.functional.pad(cell_logits.sigmoid(), (0, candidate_count), value=-1.0)
        scores, cells = scores.topk(candidate_count)
        cells = cells % cell_logits.shape[1]
        candidates = _gather_rows(raw.detach(), cells).float()
        boxes = _decode_boxes(
            candidates, nn.functional.embedding(cells, centers), nn.functional.embedding(cells, strides)
        )
        # One-to-one matching learns slowly among near-duplicates.
        is_kept = compute_nms_keep_mask(boxes, scores, self.count, self.NMS_IOU)
        priority, best = (scores + 4 * is_kept).topk(self.count)
        boxes, logits = _gather_rows(boxes, best), _gather_rows(candidates, best)[..., 4:]
        # A suppressed box only fills the set, and must not keep its score.
        logits = torch.where(priority[..., None] > 2, logits, 2 * PRIOR_LOGIT)

        overlaps, top_logit = compute_pairwise_iou(boxes), logits.amax(-1, keepdim=True)
        max_iou = 4 * overlaps.tril(-1).amax(-1, keepdim=True)  # with any higher-ranked proposal, scaled
        features = _gather_rows(features, cells.gather(1, best))
        embeddings = self.embed(torch.cat([features, boxes / extent(sizes), top_logit, max_iou], dim=-1))
        # Several cells are trained to score on one object. g2 may carry these scores to the output, so they
        # are calibrated to the stages' scale, on which one proposal per object scores.
        logits = logits + self.rescore(torch.cat([top_logit / 2, max_iou], dim=-1))
        dense = None
        if torch.is_grad_enabled():
            raw = raw.float()
            levels = tuple(
                (2**level, x.shape[2], x.shape[3]) for level, x in zip(self.levels, maps, strict=True)
            )
            dense = DensePredictions(_decode_boxes(raw, centers, strides), raw[..., 4:], levels)
        return ProposalGeneratorOutput(Proposals(embeddings, boxes, logits), dense, overlaps)

    def _create_grid(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the cells' centers [A, 2] and strides [A, 2] in pixels."""
        indices, strides = [], []
        for level, features in zip(self.levels, maps, strict=True):
            y, x = (
                torch.arange(side, dtype=torch.float32, device=features.device) for side in features.shape[2:]
            )
            indices.append(torch.stack(torch.meshgrid(y, x, indexing="ij")[::-1], dim=-1).flatten(0, 1))
            # For both axes: ONNX Runtime is slow to broadcast along a short one.
            strides.append(torch.full_like(indices[-1], 2**level))
        stride = torch.cat(strides)
        return (torch.cat(indices) + 0.5) * stride, stride


def _decode_boxes(raw: Tensor, centers: Tensor, strides: Tensor) -> Tensor:
    return from_centre(centers + raw[..., :2] * strides, 4 * strides * raw[..., 2:4].clamp(-6, 6).exp())


def _gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """[B, A, C], [B, R] -> [B, R, C]"""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))
