"""Encoder outputs of a frozen detector, which are the same in every epoch."""

import gc
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_BYTES = 4 * 2**30


class FeatureCache:
    """Keeps the first entries that fit: epochs visit images in random order, so eviction gains nothing."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self.contexts: dict[int, Any] = {}  # by sample index
        self.remaining_bytes = max_bytes

    def add(self, index: int, context: Any) -> None:
        if index not in self.contexts and (size := count_tensor_bytes(context)) <= self.remaining_bytes:
            self.contexts[index] = context
            self.remaining_bytes -= size


def count_tensor_bytes(root: object) -> int:
    """Sum the storages that `root` keeps alive, except through modules. A context may be any object."""
    pending, visited_ids, sizes_by_address = [root], set(), {}
    while pending:
        item = pending.pop()
        if id(item) in visited_ids or isinstance(item, nn.Module | ModuleType | type):
            continue
        visited_ids.add(id(item))
        if isinstance(item, Tensor):
            sizes_by_address[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, FunctionType):
            pending += item.__closure__ or ()  # not its globals
        else:
            pending += gc.get_referents(item)
    return sum(sizes_by_address.values())
