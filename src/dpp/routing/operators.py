"""The three operators, and the rows of a batch that each must process.

Shapes: B images, N proposals, Q the most live proposals in one image, L live rows, G dynamic rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dpp.routing.shapes import requires_fixed_shapes

DYNAMIC, STATIC, IDENTITY = 0, 1, 2  # g0, g1, g2
_MIN_SAMPLED_STATIC_ROWS = 32


def get_nonzero_indices(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0]


@dataclass
class Route:
    """One stage's choice of operator for every proposal. *Live* means dynamic or static.

    L and G depend on the values of `operators`. `FixedRoute` has the same interface with static shapes.
    """

    operators: Tensor  # [B, N]
    gate: Tensor | None = None  # [B, N] ε_0 with its gradient; in sampled routes only

    @cached_property
    def queries(self) -> Tensor:
        """[B, Q] each image's live proposals, padded with others, for batched attention."""
        is_idle = (self.operators == IDENTITY).long()
        proposal_count = is_idle.shape[1]
        order = (torch.arange(proposal_count, device=is_idle.device) + proposal_count * is_idle).argsort(
            dim=1
        )
        return order[:, : (proposal_count - is_idle.sum(1).min()).clamp(min=1)]

    @cached_property
    def live_in_queries(self) -> Tensor:
        """[L] indices into the flattened `queries` that are not padding."""
        return get_nonzero_indices(self.operators.gather(1, self.queries) != IDENTITY)

    @cached_property
    def live(self) -> Tensor:
        """[L] indices into the flattened batch."""
        return get_nonzero_indices(self.operators != IDENTITY)

    @cached_property
    def dynamic_in_live(self) -> Tensor:
        """[G] indices into `live`."""
        return get_nonzero_indices(self.take_live(self.operators) == DYNAMIC)

    def take_queries(self, values: Tensor) -> Tensor:
        """[B, N, C] -> [B, Q, C]"""
        return values.gather(1, self.queries[..., None].expand(-1, -1, values.shape[2]))

    def drop_padding(self, values: Tensor) -> Tensor:
        """[B, Q, C] -> [L, C]"""
        return values.flatten(0, 1).index_select(0, self.live_in_queries)

    def take_live(self, values: Tensor) -> Tensor:
        """[B, N, ...] -> [L, ...]"""
        return values.flatten(0, 1).index_select(0, self.live)

    def put_live(self, carried: Tensor, updated: Tensor) -> Tensor:
        """Replace the live rows of `carried` [B, N, ...] by `updated` [L, ...]; the other rows are g2."""
        return carried.flatten(0, 1).index_put((self.live,), updated.to(carried.dtype)).view_as(carried)

    def select_rows(self, rows: Tensor) -> Route:
        """Return the route whose live rows are the `rows` that `add_dynamic` passed, in that order."""
        operators = torch.full_like(self.operators, IDENTITY).flatten().scatter(0, self.live[rows], DYNAMIC)
        return Route(operators.view_as(self.operators))

    def count_operators(self) -> tuple[Tensor | int, Tensor | int]:
        """Return the number of g0 and of g1 proposals per image."""
        return (self.operators == DYNAMIC).sum(1), (self.operators == STATIC).sum(1)

    def add_dynamic(self, base: Tensor, compute_term: Callable[[Tensor], Tensor]) -> Tensor:
        rows = self.dynamic_in_live
        term = compute_term(rows).to(base.dtype)
        if self.gate is None:
            return base.index_put((rows,), base.index_select(0, rows) + term)
        # A static row's gate is 0, but the gate's gradient needs the value of the skipped term.
        static_rows = get_nonzero_indices(self.take_live(self.operators) != DYNAMIC)
        # Every k-th row from a random start, weighted by k, is an unbiased estimate at a bounded cost.
        stride = max(1, len(static_rows) // max(len(rows), _MIN_SAMPLED_STATIC_ROWS))
        if stride > 1:
            static_rows = static_rows[int(torch.randint(stride, ())) :: stride]
        with torch.no_grad():
            skipped_term = stride * compute_term(static_rows).to(base.dtype)
        terms = torch.zeros_like(base).index_put((rows,), term).index_put((static_rows,), skipped_term)
        return base + self.take_live(self.gate)[:, None].to(base.dtype) * terms


@dataclass(kw_only=True)
class FixedRoute(Route):
    """A route that computes the same number of rows for every image, so that L = B·Q.

    Rows that are computed although their operator does not require it are masked out of the result.
    """

    selected: Tensor | None = None  # [B, Q] the computed proposals, g0's first; None for all, in order
    dynamic_capacity: int | None = None  # g0 runs on this many of `selected`; None for all
    is_exact: bool = False  # every selected proposal takes g0, so nothing needs a mask

    @classmethod
    def create_dense(cls, like: Tensor) -> Self:
        """Send every proposal to g0. `like` is any [B, N] tensor on the target device."""
        return cls(torch.full_like(like, DYNAMIC, dtype=torch.long), is_exact=True)

    @classmethod
    def from_top_k(cls, priority: Tensor, count: int) -> Self:
        """Send each image's `count` highest priorities [B, N] to g0, and the rest to g2."""
        if count >= priority.shape[1]:
            return cls.create_dense(priority)
        selected = priority.argsort(dim=1, descending=True)[:, :count]
        operators = torch.full_like(priority, IDENTITY, dtype=torch.long).scatter(1, selected, DYNAMIC)
        return cls(operators, selected=selected, is_exact=True)

    @classmethod
    def from_capacities(cls, operators: Tensor, dynamic_capacity: int, live_capacity: int) -> Self:
        """Equal to `Route(operators)` unless an image has more g0 or live proposals than the capacities."""
        if dynamic_capacity >= operators.shape[1]:
            return cls(operators)
        selected = operators.argsort(dim=1)[:, :live_capacity]
        return cls(operators, selected=selected, dynamic_capacity=dynamic_capacity)

    @cached_property
    def queries(self) -> Tensor:
        if self.selected is not None:
            return self.selected
        return torch.arange(self.operators.shape[1], device=self.operators.device).expand_as(self.operators)

    @cached_property
    def live_in_queries(self) -> Tensor:
        rows = self.operators if self.selected is None else self.selected
        return torch.arange(rows.shape[0] * rows.shape[1], device=rows.device)

    @cached_property
    def live(self) -> Tensor:
        if self.selected is None:
            return self.live_in_queries
        image_count, proposal_count = self.operators.shape
        starts = torch.arange(0, image_count * proposal_count, proposal_count, device=self.selected.device)
        return (self.selected + starts[:, None]).flatten()

    @cached_property
    def dynamic_in_live(self) -> Tensor:
        if self.dynamic_capacity is None:
            return self.live_in_queries
        return self.live_in_queries.view_as(self.queries)[:, : self.dynamic_capacity].flatten()

    @cached_property
    def _is_live(self) -> Tensor:
        return self.take_live(self.operators) != IDENTITY

    def take_queries(self, values: Tensor) -> Tensor:
        return values if self.selected is None else super().take_queries(values)

    def drop_padding(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1)

    def take_live(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1) if self.selected is None else super().take_live(values)

    def put_live(self, carried: Tensor, updated: Tensor) -> Tensor:
        updated = updated.to(carried.dtype)
        if not self.is_exact:
            is_live = self._is_live.view(-1, *[1] * (updated.dim() - 1))
            updated = torch.where(is_live, updated, self.take_live(carried))
        return updated.reshape(carried.shape) if self.selected is None else super().put_live(carried, updated)

    def select_rows(self, rows: Tensor) -> Route:
        if self.dynamic_capacity is None:
            return self
        return FixedRoute(self.operators, selected=self.queries[:, : self.dynamic_capacity])

    def count_operators(self) -> tuple[Tensor | int, Tensor | int]:
        if not self.is_exact:
            return super().count_operators()
        return int((self.operators if self.selected is None else self.selected).shape[1]), 0

    def add_dynamic(self, base: Tensor, compute_term: Callable[[Tensor], Tensor]) -> Tensor:
        term = compute_term(self.dynamic_in_live).to(base.dtype)
        if self.is_exact:
            return base + term
        if self.dynamic_capacity is not None:
            term = torch.zeros_like(base).index_put((self.dynamic_in_live,), term)
        if self.gate is not None:
            return base + self.take_live(self.gate)[:, None].to(base.dtype) * term
        return torch.where(self.take_live(self.operators)[:, None] == DYNAMIC, base + term, base)


def create_route(operators: Tensor, gate: Tensor | None = None) -> Route:
    """Return a route that skips rows on a CPU, and computes and masks all rows on an accelerator."""
    return (FixedRoute if requires_fixed_shapes(operators.device) else Route)(operators, gate)
