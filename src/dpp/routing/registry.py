"""Selectors and selection losses by name."""

from collections.abc import Callable

from torch import Tensor

from dpp.registry import Registry
from dpp.routing.loss import SelectionInput
from dpp.routing.selector import Selector, SelectorConfig
from dpp.spec import Routing

SELECTORS = Registry[Callable[[SelectorConfig], Selector]](
    "dpp.selectors",
    {
        "mlp": "dpp.routing.selector:create_mlp_selector",
        "released": "dpp.models.sparse_rcnn.released_selector:ReleasedSelector",
    },
    "selector",
)
SELECTION_LOSSES = Registry[Callable[[SelectionInput], Tensor]](
    "dpp.selection_losses", {"paper": "dpp.routing.loss:compute_paper_loss"}, "selection loss"
)


def create_selectors(routing: Routing, width: int, head_count: int) -> dict[int, Selector]:
    """Return a selector for each of `routing.selector_stages`, for embeddings of `width`."""
    config = SelectorConfig(width, routing.selector_width, head_count, routing.selector_cues)
    return {stage: SELECTORS.get(routing.selector)(config) for stage in routing.selector_stages}
