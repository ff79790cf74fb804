"""Muon (Jordan et al., 2024): momentum with an orthogonalized update, for convolutions and hidden matrices.

PyTorch's implementation rejects convolutions and computes in bfloat16, which most laptops only emulate.

Shapes: G matrices in a batch, R the smaller of a matrix's two dimensions.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5
_ADAMW_RMS = 0.2  # updates with this RMS suit AdamW's learning rate (Liu et al., 2025)


class _Bucket(NamedTuple):
    """The parameters of one group and shape, as views of the optimizer's buffers."""

    group_index: int
    parameters: list[Tensor]
    directions: Tensor  # [G, rows, columns]
    transposed_directions: Tensor  # [G, columns, rows]
    updates: Tensor  # [G, rows, columns]


def _compute_orthogonalizer(gram: Tensor) -> Tensor:
    """Return P [G, R, R] such that P·X has singular values near 1, given `gram` = X·Xᵀ.

    Each Newton–Schulz step multiplies X by a polynomial of its Gram matrix, so X itself is not needed.
    """
    a, b, c = _QUINTIC_COEFFICIENTS
    diagonal = torch.eye(gram.shape[1], device=gram.device) * a
    inverse_norm = (gram.diagonal(dim1=1, dim2=2).sum(1) + 1e-14).rsqrt().view(-1, 1, 1)
    gram = gram * inverse_norm.square()
    product = factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(diagonal)
    for _ in range(_ITERATION_COUNT - 1):
        gram = factor.bmm(gram).bmm(factor)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(diagonal)
        product = factor.bmm(product)
    return product.mul_(inverse_norm)


class Muon(torch.optim.Optimizer):
    """Works in two flat buffers, so that the operator count depends on the distinct shapes only.

    As in fused AdamW, a step changes nothing if `found_inf`, a scalar on the device, is 1.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        parameters_by_key: dict[tuple[int, torch.Size], list[Tensor]] = defaultdict(list)
        for group_index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                parameters_by_key[group_index, parameter.flatten(1).shape].append(parameter)
        sizes = [len(parameters) * shape.numel() for (_, shape), parameters in parameters_by_key.items()]
        self.directions, updates = self.param_groups[0]["params"][0].new_zeros(2, sum(sizes))
        self.found_inf = self.directions.new_zeros(())
        self.direction_views: dict[Tensor, Tensor] = {}
        self.update_views: dict[Tensor, Tensor] = {}
        self.buckets_by_rank: dict[int, list[_Bucket]] = defaultdict(list)
        chunks = zip(self.directions.split(sizes), updates.split(sizes), strict=True)
        for ((group_index, shape), parameters), pair in zip(parameters_by_key.items(), chunks, strict=True):
            directions, updates = (chunk.view(-1, *shape) for chunk in pair)
            bucket = _Bucket(group_index, parameters, directions, directions.mT, updates)
            self.buckets_by_rank[min(shape)].append(bucket)
            for parameter, direction, update in zip(parameters, directions, updates, strict=True):
                self.direction_views[parameter] = _view_like(direction, parameter)
                self.update_views[parameter] = _view_like(update, parameter)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = [[item for item in group["params"] if item.grad is not None] for group in self.param_groups]
        if not (parameters := [parameter for group in groups for parameter in group]):
            return
        is_applied = 1 - self.found_inf
        self._compute_directions(parameters, is_applied)
        for buckets in self.buckets_by_rank.values():
            if active := [item for item in buckets if any(p.grad is not None for p in item.parameters)]:
                self._compute_updates(active, is_applied)
        for group, group_parameters in zip(self.param_groups, groups, strict=True):
            if group_parameters:
                torch._foreach_mul_(group_parameters, 1 - group["lr"] * group["weight_decay"] * is_applied)
        torch._foreach_sub_(parameters, [self.update_views[parameter] for parameter in parameters])

    def _compute_directions(self, parameters: list[Tensor], is_applied: Tensor) -> None:
        """Update the momentum, and write the Nesterov direction to `self.directions`."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        directions = [self.direction_views[parameter] for parameter in parameters]
        torch._foreach_copy_(directions, [item.grad for item in parameters if item.grad is not None])
        self.directions.nan_to_num_().mul_(is_applied)
        torch._foreach_mul_(momenta, 1 - (1 - _MOMENTUM) * is_applied)
        torch._foreach_add_(momenta, directions, alpha=1 - _MOMENTUM)
        torch._foreach_lerp_(directions, momenta, _MOMENTUM)

    def _compute_updates(self, buckets: list[_Bucket], is_applied: Tensor) -> None:
        """Orthogonalize buckets whose Gram matrices have the same size, in one batch."""
        grams = [
            transposed.bmm(x) if x.shape[1] > x.shape[2] else x.bmm(transposed)
            for *_, x, transposed, _ in buckets
        ]
        products = _compute_orthogonalizer(torch.cat(grams)).mul_(is_applied).split(list(map(len, grams)))
        for (group_index, _, x, _, updates), product in zip(buckets, products, strict=True):
            rate = self.param_groups[group_index]["lr"] * _ADAMW_RMS * max(x.shape[1:]) ** 0.5
            operands = (x, product.mT) if x.shape[1] > x.shape[2] else (product, x)
            updates.baddbmm_(*operands, beta=0, alpha=rate)


def _view_like(matrix: Tensor, parameter: Tensor) -> Tensor:
    """View `matrix` with the shape and memory format of `parameter`, as fused foreach kernels require.

    Channels-last permutes the matrix's columns, which commutes with orthogonalization.
    """
    if parameter.dim() == 4 and parameter.is_contiguous(memory_format=torch.channels_last):
        return matrix.as_strided(parameter.shape, parameter.stride())
    return matrix.view(parameter.shape)
