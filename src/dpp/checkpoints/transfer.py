"""Copying a trained model's weights into a model with other classes or settings."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dpp.errors import DppError
from dpp.models.factory import Model
from dpp.routing.detector import ClassifierIndices


class TransferError(DppError):
    """The source's tensors do not fit the target."""


@torch.no_grad()
def transfer_weights(source: Model, target: Model, origins: Sequence[int]) -> list[str]:
    """Copy `source` into `target`, and return the modules other than selectors that `source` lacks.

    `origins` holds, for each of the target's classes, the source's label of the same name, or -1.
    """
    source_state, source_rows, target_rows = (
        source.state_dict(),
        source.get_classifier_indices(),
        target.get_classifier_indices(),
    )
    source_modules = dict(source.named_modules()).keys()
    # A backbone that both models have must match completely; one that only one has is added or dropped.
    backbones = tuple(
        f"{name}."
        for name, module in target.named_modules()
        if module in target.get_backbones() and name in source_modules
    )
    target_state = target.state_dict()
    new_modules: dict[str, None] = {}  # an ordered set
    if dropped := [name for name in source_state if name.startswith(backbones) and name not in target_state]:
        raise TransferError(f"The settings remove {dropped[0]} from the backbone.")
    for name, tensor in target_state.items():
        layer, _, kind = name.rpartition(".")
        source_tensor = source_state.get(name)
        if source_tensor is not None and layer in target_rows and tensor.shape[1:] == source_tensor.shape[1:]:
            _transfer_classifier(
                source_tensor, source_rows[layer], tensor, target_rows[layer], origins, kind == "bias"
            )
        elif source_tensor is not None and tensor.shape == source_tensor.shape:
            tensor.copy_(source_tensor)
        elif name.startswith("selectors."):
            continue
        elif source_tensor is not None:
            raise TransferError(
                f"Shape mismatch for {name}: the trained model has {list(source_tensor.shape)}, but the "
                f"settings require {list(tensor.shape)}."
            )
        elif name.startswith(backbones):
            raise TransferError(f"The settings require {name}, which the trained model's backbone lacks.")
        else:
            parts = name.split(".")
            prefixes = (".".join(parts[: length + 1]) for length in range(len(parts)))
            new_modules[next(prefix for prefix in prefixes if prefix not in source_modules)] = None
    return list(new_modules)


def _transfer_classifier(
    source: Tensor,
    source_rows: ClassifierIndices,
    target: Tensor,
    target_rows: ClassifierIndices,
    origins: Sequence[int],
    is_bias: bool,
) -> None:
    """Keep the rows of known classes. A new class gets the mean row, which responds to any object."""
    known_rows = source[list(source_rows.classes)]
    mean_row = known_rows.mean(0)
    if is_bias and not source_rows.is_residual:
        # Given an object, each class's prior is 1 / class count.
        mean_row += math.log(len(known_rows) / len(origins))
    target[list(target_rows.classes)] = torch.cat([known_rows, mean_row[None]])[list(origins)]
    target[list(target_rows.others)] = source[list(source_rows.others)]
