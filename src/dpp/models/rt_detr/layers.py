"""Replacements for those of transformers' layers that cannot be routed, traced or captured.

Shapes: B images, A cells of all levels, G rows, D width, M heads, P sampling points per head.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpp.models.layers.ops import create_constant, sum_weighted_rows


class SamplingGrid(NamedTuple):
    """The feature map that each sampling point reads. Each field is [M·P], in floats."""

    widths: Tensor
    heights: Tensor
    starts: Tensor  # the index of the map's first cell


class DeformableSampler(nn.Module):
    """Multi-scale deformable attention (Zhu et al., 2021) as a weighted sum of table rows.

    Unlike `grid_sample`, it takes any subset of a batch's queries, and reads the maps without a transpose.
    """

    def __init__(
        self, head_count: int, point_counts: Sequence[int], offset_scale: float, is_discrete: bool
    ) -> None:
        super().__init__()
        self.head_count, self.point_count, self.is_discrete = head_count, sum(point_counts), is_discrete
        levels = [level for level, count in enumerate(point_counts) for _ in range(count)] * head_count
        self.levels = nn.Buffer(torch.tensor(levels), persistent=False)
        self.scales = nn.Buffer(offset_scale / torch.tensor(point_counts)[self.levels], persistent=False)
        self.heads = nn.Buffer(torch.arange(head_count)[:, None], persistent=False)

    def create_grid(self, maps: Sequence[Tensor]) -> SamplingGrid:
        heights, widths = (
            create_constant([item.shape[axis] for item in maps], maps[0].device).float() for axis in (2, 3)
        )
        starts = (heights * widths).cumsum(0) - heights * widths
        return SamplingGrid(*(values.index_select(0, self.levels) for values in (widths, heights, starts)))

    def forward(
        self,
        attention: Any,
        queries: Tensor,
        boxes: Tensor,
        images: Tensor,
        values: Tensor,
        grid: SamplingGrid,
    ) -> Tensor:
        """Return [G, D] from `values` [B, A, D], for queries [G, D] of the images `images` [G].

        `boxes` [G, 4] are the reference boxes: center and size, as fractions of the input.
        """
        head_shape, width = (-1, self.head_count, self.point_count), int(values.shape[2])
        offsets = (
            attention.sampling_offsets(queries).float().reshape(-1, self.head_count * self.point_count, 2)
        )
        x, y = (
            boxes[:, axis, None] + offsets[..., axis] * self.scales * boxes[:, axis + 2, None]
            for axis in (0, 1)
        )
        columns, rows = self._compute_taps(x, grid.widths), self._compute_taps(y, grid.heights)
        weights = attention.attention_weights(queries).float().reshape(head_shape).softmax(-1).flatten(1)
        rows = [(row * grid.widths + grid.starts, row_weight * weights) for row, row_weight in rows]
        cells = torch.cat(
            [(row + column).reshape(head_shape) for row, _ in rows for column, _ in columns], dim=2
        )
        weights = torch.cat(
            [(first * second).reshape(head_shape) for _, first in rows for _, second in columns], dim=2
        )
        indices = cells.long() * self.head_count + (
            (images * values.shape[1] * self.head_count)[:, None, None] + self.heads
        )
        if self.training:  # a NaN location must give a NaN loss, not an invalid index
            indices = indices.clamp(0, values.shape[0] * values.shape[1] * self.head_count - 1)
        table = values.reshape(-1, width // self.head_count)
        return sum_weighted_rows(table, indices.flatten(0, 1), weights.flatten(0, 1).to(table.dtype)).reshape(
            -1, width
        )

    def _compute_taps(self, locations: Tensor, sides: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the coordinates and weights to read along one axis. Outside the map, the weight is 0."""
        if self.is_discrete:
            nearest = (locations.detach() * sides + 0.5).floor().clamp(min=0).minimum(sides - 1)
            return [(nearest, torch.ones_like(sides))]
        coordinates = locations * sides - 0.5
        lower = coordinates.detach().floor()
        first, second = (tap.clamp(min=0).minimum(sides - 1) for tap in (lower, lower + 1))
        # Where both taps are clamped to one cell, the second must not count it again.
        return [
            (first, (1 - (coordinates - first).abs()).relu()),
            (second, (1 - (coordinates - second).abs()).relu() * (second - first)),
        ]


class SinePositionEmbedding(nn.Module):
    """Equal to transformers' module, but computed per row and column, on the device and without a cache."""

    def __init__(self, width: int, temperature: float) -> None:
        super().__init__()
        exponents = torch.arange(width // 4, dtype=torch.float64) / (width // 4)
        self.frequencies = nn.Buffer((temperature**-exponents).float(), persistent=False)

    def forward(self, width: int, height: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        angles = (torch.arange(side, device=device)[:, None] * self.frequencies for side in (height, width))
        rows, columns = (torch.cat([angle.sin(), angle.cos()], dim=1) for angle in angles)
        embeddings = torch.cat([rows[:, None].expand(-1, width, -1), columns.expand(height, -1, -1)], dim=2)
        return embeddings.flatten(0, 1)[None].to(dtype)


def create_anchors(maps: Sequence[Tensor]) -> Tensor:
    """Return one box per cell [A, 4]: center and size, as fractions of the input."""
    anchors = []
    for level, features in enumerate(maps):
        height, width = features.shape[2:]
        rows, columns = (
            (torch.arange(side, device=features.device) + 0.5) / side for side in (height, width)
        )
        y, x = rows[:, None].expand(-1, width), columns.expand(height, -1)
        side = torch.full_like(x, 0.05 * 2**level)
        anchors.append(torch.stack([x, y, side, side], dim=2).flatten(0, 1))
    return torch.cat(anchors)


def invert_sigmoid(values: Tensor) -> Tensor:
    return (values.clamp(1e-5, 1) / (1 - values).clamp(1e-5, 1)).log()


def merge_rep_vgg_block(block: Any) -> nn.Module:
    """Return one 3×3 convolution for the block's 3×3 and 1×1 branches, whose norms are already fused."""
    conv, pointwise = block.conv1.conv, block.conv2.conv
    conv.weight += nn.functional.pad(pointwise.weight, (1, 1, 1, 1))
    conv.bias += pointwise.bias
    return nn.Sequential(conv, block.activation)
