"""The interface between routing and a query-based detector. Subclass `RoutedDetector` to plug one in.

Shapes: B images, N proposals, L live rows, A dense cells, D embedding width, S stages, K classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpp.errors import DppError
from dpp.routing.budget import BudgetTable
from dpp.routing.cost import Prices
from dpp.routing.operators import FixedRoute, Route
from dpp.routing.policy import Adaptive, Policy, PolicyInput
from dpp.routing.selector import Selector


class Proposals(NamedTuple):
    embeddings: Tensor  # [B, N, D]
    boxes: Tensor  # [B, N, 4] x1, y1, x2, y2 in pixels of the input
    logits: Tensor  # [B, N, K] whose sigmoid is the score
    state: tuple[Tensor, ...] = ()  # each [B, N, ...]: whatever else the detector carries per proposal

    def updated(self, route: Route, live: Proposals) -> Proposals:
        """Take the live rows from `live`, whose tensors are [L, ...], and carry the others forward."""
        return Proposals(
            route.put_live(self.embeddings, live.embeddings),
            route.put_live(self.boxes, live.boxes),
            route.put_live(self.logits, live.logits),
            tuple(route.put_live(old, new) for old, new in zip(self.state, live.state, strict=True)),
        )


class DensePredictions(NamedTuple):
    """One prediction per feature map cell, from which proposals are chosen. Training supervises them all."""

    boxes: Tensor  # [B, A, 4]
    logits: Tensor  # [B, A, K]
    levels: tuple[tuple[int, int, int], ...]  # the stride, height and width of each map, in the cells' order


class ClassifierIndices(NamedTuple):
    """The meaning of a classification layer's output rows."""

    classes: Sequence[int]  # the row of each class
    others: Sequence[int] = ()  # rows that belong to no class, such as "no object"
    is_residual: bool = False  # the layer adds to earlier logits, so its bias holds no class prior


@dataclass
class HeadOutput:
    """The head's results for a batch. Costs are computed on first access, so training does not pay."""

    initial: Proposals
    stages: list[Proposals]
    routes: list[Route]
    dense_predictions: DensePredictions | None
    budget_table: BudgetTable
    policy: Policy

    @cached_property
    def operators(self) -> Tensor:
        """[B, S, N]"""
        return torch.stack([route.operators for route in self.routes], dim=1)

    @cached_property
    def dense_macs(self) -> Tensor:
        """[B] float32"""
        return self._broadcast(self.budget_table.dense_macs)

    @cached_property
    def macs(self) -> Tensor:
        """[B] float32"""
        table = self.budget_table
        # As a difference from the dense cost, which a dense route then equals without rounding error.
        difference: Any = table.selector_macs * self.policy.includes_selector_cost()
        for prices, route in zip(table.prices, self.routes, strict=True):
            dynamic_count, static_count = route.count_operators()
            difference = difference + 1.0 * prices.dynamic * (dynamic_count - table.proposal_count)
            difference = difference + 1.0 * prices.static * static_count
        return (self.dense_macs + difference).float()

    @property
    def min_budget(self) -> Tensor:
        """[B] the smallest budget that the model can meet."""
        return self._broadcast(self.budget_table.min_budget).clamp(max=1)

    def _broadcast(self, value: float | Tensor) -> Tensor:
        return (torch.zeros_like(self.initial.boxes[:, 0, 0], dtype=torch.float32) + 1.0 * value).float()


class RoutedDetector[Context](nn.Module, ABC):
    # Whether `attach_source_images` is called.
    needs_source_images = False
    # Set by a fixed-shape export, which pads every image to one input shape.
    has_padded_input = False

    def __init__(self, stages: int, selectors: Mapping[int, Selector], taper: bool = True) -> None:
        super().__init__()
        if any(stage >= stages for stage in selectors):
            raise DppError(f"selector_stages must lie between 0 and {stages - 1}, not {sorted(selectors)}")
        self.stage_count = stages
        self.selector_stages = sorted(selectors)
        self.selectors = nn.ModuleDict({str(stage): selectors[stage] for stage in self.selector_stages})
        self.taper = taper

    @abstractmethod
    def encode(self, pixels: Tensor, sizes: Tensor) -> Context:
        """Compute the image features from `pixels` [B, 3, H, W] and unpadded `sizes` [B, 2] (h, w).

        The input may be stretched: results are mapped back to the image separately along each axis.
        """

    @abstractmethod
    def propose(self, context: Context) -> Proposals:
        """Return the proposals that enter the first stage."""

    @abstractmethod
    def refine(self, stage: int, proposals: Proposals, route: Route, context: Context) -> Proposals:
        """Run one stage, computing for each proposal only what its operator requires."""

    @abstractmethod
    def prices(self, context: Context) -> Sequence[Prices]:
        """Return the cost of each stage."""

    @property
    def should_mask_padding(self) -> bool:
        """Whether `pixels` may extend beyond `sizes` by more than the rounding to the stride."""
        return self.training or self.has_padded_input

    def attach_source_images(self, context: Context, images: Tensor) -> Context:
        """Add the full-resolution uint8 `images` [B, H', W', 3].

        They show the area of `sizes` or, if `should_mask_padding`, that of the padded `pixels`.
        """
        return context

    def get_dense_predictions(self, context: Context) -> DensePredictions | None:
        return None

    def get_deciding_stages(self) -> Sequence[int]:
        """The stages at which a budget selects proposals: the selectors', or else all that have scores."""
        return self.selector_stages or range(1, self.stage_count)

    def get_stored_state(self) -> dict[str, Tensor]:
        """The tensors that a model file must hold."""
        return self.state_dict()

    def get_classifier_indices(self) -> dict[str, ClassifierIndices]:
        """The classification layers by name, for fine-tuning on other classes."""
        return {}

    def get_backbones(self) -> Sequence[nn.Module]:
        """Return the pretrained submodules, to which the backbone's freezing and learning rate apply."""
        return ()

    def prepare_for_inference(self) -> None:
        """Called once, on the final device with final weights: precompute what no image changes."""

    def compute_losses(
        self,
        context: Context,
        policy: Policy,
        targets: Any,
        criterion: Callable[[HeadOutput], dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        """Return a training batch's losses by name. `criterion` gives the standard ones.

        Override it to add a loss, or to use `targets` before the head runs, as denoising does.
        """
        return criterion(self.run_head(context, policy))

    def forward(self, pixels: Tensor, sizes: Tensor, policy: Policy | None = None) -> HeadOutput:
        return self.run_head(self.encode(pixels, sizes), policy or Adaptive())

    def run_head(self, context: Context, policy: Policy) -> HeadOutput:
        proposals = initial = self.propose(context)
        count = int(initial.boxes.shape[1])
        selectors = {int(key): value for key, value in self.selectors.items() if isinstance(value, Selector)}
        selector_macs = sum(selector.macs(count) for selector in selectors.values())
        table = BudgetTable(
            self.prices(context), count, self.get_deciding_stages(), selector_macs, self.taper
        )

        route: Route = FixedRoute.create_dense(initial.boxes[..., 0])
        outputs, routes = [], []
        for stage in range(self.stage_count):
            route = policy(
                PolicyInput(stage, proposals.embeddings, proposals.logits, route, selectors.get(stage), table)
            )
            proposals = self.refine(stage, proposals, route, context)
            outputs.append(proposals)
            routes.append(route)
        return HeadOutput(initial, outputs, routes, self.get_dense_predictions(context), table, policy)


def add_dynamic(base: Tensor, route: Route, dynamic: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `base` [L, D] plus, on g0's rows only, `dynamic(rows)`, where `rows` index the live rows.

    In training, the detection losses reach a selector through the gate on this term.
    """
    return route.add_dynamic(base, dynamic)
