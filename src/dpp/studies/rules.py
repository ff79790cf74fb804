"""Simple rules that a learned selector has to beat."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpp.routing.operators import FixedRoute, Route
from dpp.routing.policy import Budgeted, Policy, PolicyInput


class BestScoring(Budgeted):
    """A budget's counts go to the best scores, as in a model that has no selector."""

    def __call__(self, inputs: PolicyInput) -> Route:
        return super().__call__(replace(inputs, selector=None))

    def includes_selector_cost(self) -> bool:
        return False


class RandomRouting(BestScoring):
    def compute_priority(self, inputs: PolicyInput, logits: Tensor | None) -> Tensor:
        return torch.rand_like(inputs.confidence)


@dataclass
class FewerProposals(Policy):
    """The dense head on the first `count` proposals, which are the best where the image proposes them."""

    count: int

    def __call__(self, inputs: PolicyInput) -> Route:
        return _route_first_proposals(inputs, self.count)


@dataclass
class FewerStages(Policy):
    stage_count: int

    def __call__(self, inputs: PolicyInput) -> Route:
        return inputs.previous if inputs.stage < self.stage_count else _route_first_proposals(inputs, 0)


def _route_first_proposals(inputs: PolicyInput, count: int) -> Route:
    positions = torch.ones_like(inputs.confidence).cumsum(1)
    return FixedRoute.from_top_k(-positions, count)
