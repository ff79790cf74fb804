"""RoIAlign as weighted sums of pyramid cells; equal to torchvision's with `aligned=True`.

Shapes: R boxes, P bins a side, T = 2·samples taps of one bin along one axis, C channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dpp.models.layers.ops import create_constant, sum_weighted_rows
from dpp.models.sparse_rcnn.fpn import DenseLevel, Level
from dpp.routing.operators import get_nonzero_indices
from dpp.routing.shapes import requires_fixed_shapes

type _Reader = Callable[[Tensor, Tensor, Tensor], Tensor]  # level indices, cells and weights -> features


@dataclass(frozen=True)
class MultiScaleRoIAlign:
    levels: Sequence[int]
    bins: int
    samples: int
    level4_box_side: float

    def assign_levels(self, boxes: Tensor) -> Tensor:
        """Return the level of each box: floor(4 + log2(side / level4_box_side)), within the pyramid."""
        return self.levels[0] + self._compute_level_indices(boxes)

    def bind(self, pyramid: Sequence[Level]) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function from `boxes` [R, 4] and their `image_indices` [R] to features [R, P², C]."""
        device, shape = pyramid[0].table.device, (-1, self.bins**2, 4 * self.samples**2)
        sizes = create_constant([side for level in pyramid for side in (level.width, level.height)], device)
        scales = create_constant([2.0**-level for level in self.levels], device)
        # On a CPU, copying level 2 into a joint table costs more than sorting the boxes by level.
        is_joint = all(isinstance(level, DenseLevel) for level in pyramid) and (
            requires_fixed_shapes(device) or self.levels[0] > 2
        )
        read = _create_joint_reader(pyramid) if is_joint else _create_per_level_reader(pyramid)

        def extract_rois(boxes: Tensor, image_indices: Tensor) -> Tensor:
            level_indices = self._compute_level_indices(boxes)
            size, scale = (
                sizes.view(-1, 2).index_select(0, level_indices),
                scales.index_select(0, level_indices),
            )
            cells, weights = self._compute_bilinear_weights(boxes * scale[:, None] - 0.5, size)
            rows = (cells[:, 1] + (image_indices * size[:, 1])[:, None, None]) * size[:, 0, None, None]
            cells = rows[:, :, None, :, None] + cells[:, 0, None, :, None, :]
            weights = weights[:, 1, :, None, :, None] * weights[:, 0, None, :, None, :]
            return read(level_indices, cells.view(shape), weights.view(shape))

        return extract_rois

    def _compute_level_indices(self, boxes: Tensor) -> Tensor:
        bounds = [(self.level4_box_side * 2.0 ** (level - 4)) ** 2 for level in self.levels[1:]]
        sides = boxes[..., 2:] - boxes[..., :2]
        return (sides[..., :1] * sides[..., 1:] >= create_constant(bounds, boxes.device)).long().sum(-1)

    def _compute_bilinear_weights(self, boxes: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """[R, 2, P, T] cell coordinates and weights along x and y, from boxes in cell units."""
        count = self.bins * self.samples
        fractions = create_constant([(index + 0.5) / count for index in range(count)], boxes.device)
        points = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[..., None] * fractions
        side = size[..., None].to(points.dtype)
        is_inside, last = (points >= -1) & (points <= side), side - 1
        # A diverged model's NaN boxes count as outside too, and never become an index.
        points = torch.minimum(torch.where(is_inside, points, 0.0).relu(), last)
        low = points.floor()
        cells, offsets = torch.stack([low, torch.minimum(low + 1, last)], dim=-1).long(), points - low
        weights = torch.stack([1 - offsets, offsets], dim=-1) * (is_inside[..., None] / self.samples)
        shape = (-1, 2, self.bins, 2 * self.samples)
        return cells.view(shape), weights.view(shape)


def _create_joint_reader(pyramid: Sequence[Level]) -> _Reader:
    """Concatenate all levels into one table, so that no shape depends on the boxes' levels."""
    table = torch.cat([level.table for level in pyramid])
    lengths = [level.table.shape[0] for level in pyramid]
    starts = create_constant([sum(lengths[:index]) for index in range(len(lengths))], table.device)

    def read(level_indices: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
        index = cells + starts.index_select(0, level_indices)[:, None, None]
        return _group_by_box(sum_weighted_rows(table, _flatten_bins(index), _flatten_bins(weights)), cells)

    return read


def _create_per_level_reader(pyramid: Sequence[Level]) -> _Reader:
    def read(level_indices: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
        level_rows = [get_nonzero_indices(level_indices == index) for index in range(len(pyramid))]
        parts = [
            level.read(_flatten_bins(cells[rows]), _flatten_bins(weights[rows]))
            for level, rows in zip(pyramid, level_rows, strict=True)
        ]
        order = torch.cat(level_rows)
        inverse = order.scatter(0, order, torch.arange(order.shape[0], device=order.device))
        return _group_by_box(torch.cat(parts), cells).index_select(0, inverse)

    return read


def _flatten_bins(values: Tensor) -> Tensor:
    return values.view(-1, int(values.shape[2]))


def _group_by_box(bins: Tensor, cells: Tensor) -> Tensor:
    return bins.view(-1, int(cells.shape[1]), int(bins.shape[1]))
