"""The feature pyramid. With learned proposals on a CPU, its largest levels are computed per cell, on demand.

Shapes: B images, C channels, R rows to return, T cells that one row mixes.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from dpp.models.layers.ops import linear, sum_weighted_rows
from dpp.routing.operators import get_nonzero_indices

# Coarser levels are small and mostly read, so a dense convolution is cheaper there.
_COARSEST_LAZY_LEVEL = 3


class Level(Protocol):
    height: int
    width: int
    table: Tensor  # [cells, C] the cells computed so far

    def read(self, cells: Tensor, weights: Tensor) -> Tensor:
        """[R, C] weighted sums of `cells` [R, T], which index the batch in row-major order."""


def _flatten_cells(features: Tensor) -> Tensor:
    """[B, C, H, W] -> [B·H·W, C]; free for channels-last maps."""
    return features.permute(0, 2, 3, 1).reshape(-1, int(features.shape[1]))


class DenseLevel:
    def __init__(self, features: Tensor) -> None:
        # In float32, since CUDA's embedding_bag has no bfloat16 gradient.
        self.features, self.table = features, _flatten_cells(features).float()
        self.height, self.width = features.shape[2:]

    def read(self, cells: Tensor, weights: Tensor) -> Tensor:
        return sum_weighted_rows(self.table, cells, weights)


class LazyLevel:
    """A 3×3 convolution of `merged`, computed for a cell when that cell is first read."""

    def __init__(self, merged: Tensor, conv: nn.Conv2d) -> None:
        self.height, self.width = merged.shape[2:]
        self.inputs = _flatten_cells(merged)
        self.kernel, self.bias = conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias
        self.table = self.inputs[:0].float()
        self.slots = torch.full((self.inputs.shape[0],), -1, dtype=torch.long, device=merged.device)

    def read(self, cells: Tensor, weights: Tensor) -> Tensor:
        flat = cells.flatten()
        is_requested = torch.zeros_like(self.slots).scatter(0, flat, torch.ones_like(flat))
        missing = get_nonzero_indices(is_requested * self.slots < 0)
        new_slots = self.table.shape[0] + torch.arange(missing.shape[0], device=missing.device)
        self.slots = self.slots.scatter(0, missing, new_slots)
        self.table = torch.cat([self.table, self._convolve(missing)])
        return sum_weighted_rows(self.table, self.slots[cells], weights)

    def _convolve(self, cells: Tensor) -> Tensor:
        steps = torch.arange(9, device=cells.device)
        row_offset, column_offset = steps // 3 - 1, steps % 3 - 1
        row, column = (
            (cells // self.width % self.height)[:, None] + row_offset,
            (cells % self.width)[:, None] + column_offset,
        )
        outside = (row < 0) | (row >= self.height) | (column < 0) | (column >= self.width)
        neighbors = torch.where(
            outside, 0, cells[:, None] + row_offset * self.width + column_offset
        ).flatten()
        # Zeroing the few taps beyond the border is far cheaper than padding or masking the whole map.
        taps = self.inputs.index_select(0, neighbors)
        outside_taps = get_nonzero_indices(outside)
        taps[outside_taps] = taps.new_zeros(outside_taps.shape[0], taps.shape[1])
        return linear(taps.view(-1, int(self.kernel.shape[1])), self.kernel, self.bias).float()


def create_conv_norm(inputs: int, outputs: int, kernel: int, activate: bool = True) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True) if activate else nn.Identity())


class FeaturePyramidNetwork(nn.Module):
    def __init__(self, channels: Sequence[int], levels: Sequence[int], width: int, style: str) -> None:
        super().__init__()
        self.levels = levels
        self.laterals, self.outputs = nn.ModuleList(), nn.ModuleList()
        for inputs in channels:
            if style in ("normalised", "lateral"):
                self.laterals.append(create_conv_norm(inputs, width, 1, activate=False))
                self.outputs.append(create_conv_norm(width, width, 3) if style == "normalised" else nn.ReLU())
                continue
            self.laterals.append(nn.Conv2d(inputs, width, 1))
            conv = nn.Conv2d(width, width, 3, padding=1, groups=1 if style == "plain" else width)
            self.outputs.append(conv if style == "plain" else nn.Sequential(conv, nn.Conv2d(width, width, 1)))

    def forward(self, features: Sequence[Tensor], lazy: bool) -> list[Level]:
        levels: list[Level] = []
        merged = None
        for index in reversed(range(len(features))):
            lateral, output = self.laterals[index](features[index]), self.outputs[index]
            merged = (
                lateral if merged is None else lateral + nn.functional.interpolate(merged, scale_factor=2.0)
            )
            if lazy and isinstance(output, nn.Conv2d) and self.levels[index] <= _COARSEST_LAZY_LEVEL:
                levels.append(LazyLevel(merged, output))
            else:
                levels.append(DenseLevel(output(merged)))
        return levels[::-1]
