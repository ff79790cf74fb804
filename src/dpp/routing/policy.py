"""Policies: how a stage's route follows from its selector, in inference and in training."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from dpp.routing.budget import BudgetTable, select_top_k
from dpp.routing.loss import sampled_choices
from dpp.routing.operators import DYNAMIC, FixedRoute, Route, create_route
from dpp.routing.selector import Selector, compute_dynamic_margin


@dataclass(frozen=True)
class PolicyInput:
    """What a policy may read before a stage runs."""

    stage: int
    embeddings: Tensor  # [B, N, D]
    class_logits: Tensor  # [B, N, K]
    previous: Route
    selector: Selector | None
    budget_table: BudgetTable

    @property
    def decides(self) -> bool:
        """Whether a budget may change the route at this stage."""
        return self.stage in self.budget_table.deciding_stages

    @cached_property
    def confidence(self) -> Tensor:
        """[B, N] each proposal's best class score."""
        return self.class_logits.amax(-1).float().sigmoid()

    def compute_logits(self, detach: bool = False) -> Tensor | None:
        """[B, N, 3] the selector's output, or None at a stage without a selector."""
        if self.selector is None:
            return None
        embeddings = self.embeddings.detach() if detach else self.embeddings
        return self.selector(embeddings, self.confidence, self.previous.operators)


class Policy(ABC):
    @abstractmethod
    def __call__(self, inputs: PolicyInput, /) -> Route:
        """Return the route of one stage. Returning `inputs.previous` repeats the last choice."""

    def includes_selector_cost(self) -> Tensor | bool:
        return False


class Dense(Policy):
    """Every proposal takes g0."""

    def __call__(self, inputs: PolicyInput) -> Route:
        return inputs.previous


@dataclass
class Adaptive(Policy):
    """The selector's arg max, so that the cost follows the scene.

    `capacities` maps a selector's stage to the g0 and live rows to compute per image. The caller must
    check that the returned operators fit them.
    """

    capacities: Mapping[int, tuple[int, int]] | None = None

    def __call__(self, inputs: PolicyInput) -> Route:
        if (logits := inputs.compute_logits()) is None:
            return inputs.previous
        if self.capacities is None:
            return create_route(logits.argmax(-1))
        return FixedRoute.from_capacities(logits.argmax(-1), *self.capacities[inputs.stage])

    def includes_selector_cost(self) -> bool:
        return True


@dataclass
class Budgeted(Policy):
    """At most the fraction `budget` of the dense cost. Without a selector, the best scores take g0.

    A float gives routes of fixed count. A tensor is never read on the host, so it can be the input of a
    graph; its value 0 means adaptive, so that one exported graph does both.
    """

    budget: float | Tensor
    _counts: tuple[BudgetTable, list[Tensor]] | None = field(default=None, init=False, repr=False)

    def __call__(self, inputs: PolicyInput) -> Route:
        if not inputs.decides or (not isinstance(self.budget, Tensor) and self.budget >= 1):
            return inputs.previous
        logits, table = inputs.compute_logits(), inputs.budget_table
        priority = self.compute_priority(inputs, logits)
        if not isinstance(self.budget, Tensor):
            return FixedRoute.from_top_k(priority, table.get_counts(self.budget)[inputs.stage])
        if (cached := self._counts) is None or cached[0] is not table:  # once per forward pass
            self._counts = cached = table, table.get_tensor_counts(self.budget)
        adaptive = inputs.previous.operators if logits is None else logits.argmax(-1)
        return create_route(
            torch.where(self.budget > 0, select_top_k(priority, cached[1][inputs.stage]), adaptive)
        )

    def compute_priority(self, inputs: PolicyInput, logits: Tensor | None) -> Tensor:
        """[B, N] the highest values take g0. Override it to rank by another rule."""
        return inputs.confidence if logits is None else compute_dynamic_margin(logits.float())

    def includes_selector_cost(self) -> Tensor | bool:
        return self.budget < 1


@dataclass
class Fixed(Policy):
    """Routes given in advance, for tests and experiments."""

    operators: Tensor  # [B, S, N]

    def __call__(self, inputs: PolicyInput) -> Route:
        return create_route(self.operators[:, inputs.stage])


@dataclass
class Sampled(Policy):
    """Training: draw ε with Gumbel-softmax and record what the selection loss needs.

    With `follow`, that policy routes, and the selectors learn from the selection loss alone.
    """

    detach: bool = False
    follow: Policy | None = None
    logits: dict[int, Tensor] = field(default_factory=dict)
    choices: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, inputs: PolicyInput) -> Route:
        if (logits := inputs.compute_logits(self.detach)) is not None:
            choices = sampled_choices(logits)
            self.logits[inputs.stage], self.choices[inputs.stage] = logits, choices
            if self.follow is None:
                return create_route(choices.argmax(-1), gate=choices[..., DYNAMIC])
        if self.follow is None:
            return inputs.previous
        with torch.no_grad():
            return self.follow(inputs)

    def includes_selector_cost(self) -> bool:
        return True
