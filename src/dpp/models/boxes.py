"""Box arithmetic that torchvision lacks or cannot export. Boxes are x1, y1, x2, y2."""

import torch
from torch import Tensor


def from_centre(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def extent(sizes: Tensor) -> Tensor:
    """[B, 2] heights and widths -> [B, 1, 4] factors from fractions of the image to pixels."""
    height, width = sizes.float().unbind(1)
    return torch.stack([width, height, width, height], dim=1)[:, None]


def apply_deltas(boxes: Tensor, deltas: Tensor, max_growth: float, max_shrink: float | None) -> Tensor:
    """Sparse R-CNN's box decoding; the limits are on the log of the change in size."""
    deltas, size = deltas.float(), boxes[..., 2:] - boxes[..., :2]
    growth = deltas[..., 2:].clamp(min=None if max_shrink is None else -max_shrink, max=max_growth)
    return from_centre(boxes[..., :2] + size / 2 + size * deltas[..., :2] / 2, size * growth.exp())


def compute_pairwise_intersection(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N, 4] -> intersection areas [B, N, N] and box areas [B, N]"""
    left, top, right, bottom = boxes.unbind(-1)

    def compute_overlap(low: Tensor, high: Tensor) -> Tensor:
        return (
            torch.minimum(high[:, None], high[..., None]) - torch.maximum(low[:, None], low[..., None])
        ).relu()

    return compute_overlap(left, right) * compute_overlap(top, bottom), (right - left) * (bottom - top)


def compute_pairwise_iou(boxes: Tensor) -> Tensor:
    """[B, N, 4] -> [B, N, N]"""
    intersection, area = compute_pairwise_intersection(boxes)
    return intersection / (area[:, None] + area[..., None] - intersection + 1e-6)
