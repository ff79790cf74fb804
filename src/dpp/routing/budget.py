"""Converting a fraction of the dense head's cost into a count of g0 proposals for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpp.routing.cost import Prices
from dpp.routing.operators import DYNAMIC, IDENTITY


def interpolate_geometric[T: (Tensor, np.ndarray)](last_count: T, proposal_count: int, fraction: float) -> T:
    """Interpolate geometrically from `proposal_count` at `fraction` 0 to `last_count` at 1."""
    return proposal_count * (last_count / proposal_count) ** fraction


@dataclass(frozen=True)
class BudgetTable:
    """Entry i sends i + 1 proposals to g0 in the last stage, and the rest to g2. The last entry is dense."""

    prices: Sequence[Prices]
    proposal_count: int
    deciding_stages: Sequence[int]
    selector_macs: int
    taper: bool  # counts fall geometrically from stage to stage, as the released models' do

    def _compute_counts(self, last_counts: Any) -> list[Any]:
        counts = []
        for stage in range(len(self.prices)):
            decisions = sum(deciding <= stage for deciding in self.deciding_stages)
            exponent = decisions / max(len(self.deciding_stages), 1) if self.taper else min(decisions, 1)
            counts.append(interpolate_geometric(last_counts, self.proposal_count, exponent).round())
        return counts

    def _compute_macs(self, counts: Sequence[Any]) -> Any:
        return sum(
            prices.compute_macs_from_counts(count) for prices, count in zip(self.prices, counts, strict=True)
        )

    def _find_counts(self, last_counts: Any, budget: Any) -> list[Any]:
        """Works on a NumPy or a PyTorch range 1..N. Returns a scalar count per stage."""
        counts = self._compute_counts(last_counts)
        macs = self._compute_macs(counts)
        # The dense head makes no decision, so it runs no selector.
        fractions = (macs + self.selector_macs * (last_counts < self.proposal_count)) / macs[-1]
        return self._compute_counts((last_counts * (fractions <= budget)).max().clip(min=1))

    @property
    def dense_macs(self) -> float | Tensor:
        return self._compute_macs([self.proposal_count] * len(self.prices))

    @property
    def min_budget(self) -> float | Tensor:
        """The cost fraction of entry 0. It exceeds 1 if the selectors cost more than routing can save."""
        counts = [float(count) for count in self._compute_counts(np.float64(1))]
        return (self._compute_macs(counts) + self.selector_macs) / self.dense_macs

    def get_counts(self, budget: float) -> list[int]:
        """Return the g0 count per stage of the last entry with a cost fraction <= `budget`, or of entry 0."""
        prices = [Prices(float(item.dynamic), float(item.static), float(item.shared)) for item in self.prices]
        counts = replace(self, prices=prices)._find_counts(np.arange(1.0, self.proposal_count + 1), budget)
        return [int(count) for count in counts]

    def get_tensor_counts(self, budget: Tensor) -> list[Tensor]:
        """As `get_counts`, without reading `budget` on the host: it may be the input of a graph."""
        last_counts = torch.arange(1, self.proposal_count + 1, dtype=budget.dtype, device=budget.device)
        return [count.long() for count in self._find_counts(last_counts, budget)]


def select_top_k(priority: Tensor, count: Tensor | int) -> Tensor:
    """[..., N] operators: g0 for each image's `count` highest priorities, g2 for the rest."""
    rank = priority.argsort(dim=-1, descending=True).argsort(dim=-1)
    return torch.where(rank < count, DYNAMIC, IDENTITY)
