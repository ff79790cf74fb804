"""Helpers for the families that wrap transformers' models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.utils import logging

from dpp.models.layers.attention import compute_attention
from dpp.models.layers.fusion import replace_modules
from dpp.models.layers.ops import Linear


def convert_linear_layers(root: nn.Module) -> None:
    """Replace each nn.Linear by this project's, which has the same keys and selects the fastest kernel."""
    replacements: dict[nn.Module, nn.Module] = {}
    for module in root.modules():
        if type(module) is nn.Linear:
            replacements[module] = linear = Linear(module.in_features, module.out_features, device="meta")
            linear.weight, linear.bias = module.weight, module.bias
    replace_modules(root, replacements)


def apply_attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, head_count: int, bias: Tensor | None = None
) -> Tensor:
    """Run one of transformers' attention modules with separate queries [B, Q, D] and keys [B, N, D]."""
    projections = module.q_proj(queries), module.k_proj(keys), module.v_proj(values)
    return module.o_proj(compute_attention(*projections, head_count, bias))


@contextmanager
def suppress_load_report() -> Iterator[None]:
    """The report lists the batch norm counters that frozen norms rightly ignore."""
    logger = logging.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    previous_hook = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logger.setLevel(level)
        logging.set_tqdm_hook(previous_hook)
