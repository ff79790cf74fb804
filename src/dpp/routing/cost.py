"""The head's cost in multiply-adds, which the paper calls FLOPs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


def linear_macs(*modules: nn.Module) -> int:
    """Multiply-adds for one row that passes once through every linear layer of `modules`."""
    layers = (layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear))
    return sum(layer.in_features * layer.out_features for layer in layers)


def count_macs(module: nn.Module, *row_shape: int) -> int:
    """Multiply-adds of the convolutions and matrix products of `module` for one input row of `row_shape`.

    It runs `module` on the meta device: call it once, in the constructor.
    """
    tensors = {
        name: value.to("meta") for name, value in (*module.named_parameters(), *module.named_buffers())
    }
    with FlopCounterMode(display=False) as counter:
        # Batch normalization in training mode rejects a single row.
        torch.func.functional_call(module, tensors, torch.empty(2, *row_shape, device="meta"))
    return counter.get_total_flops() // 4


@dataclass(frozen=True)
class Prices:
    """What one stage costs on one image. A price computed from a shape is a tensor during ONNX tracing."""

    dynamic: float | Tensor  # one proposal on g0
    static: float | Tensor  # one proposal on g1
    shared: float | Tensor  # independent of the routes, such as keys and values for all proposals

    def compute_macs_from_counts(self, dynamic_count: Any, static_count: Any = 0) -> Any:
        """The counts may be numbers, arrays or tensors."""
        return self.shared + dynamic_count * self.dynamic + static_count * self.static
