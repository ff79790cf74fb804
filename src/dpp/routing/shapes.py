"""When tensor shapes must not depend on tensor values."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_IS_FORCED = ContextVar("fixed_shapes", default=False)


def requires_fixed_shapes(device: torch.device) -> bool:
    """On an accelerator, a data-dependent shape synchronizes with the host and prevents graph capture."""
    return device.type != "cpu" or _IS_FORCED.get()


@contextmanager
def force_fixed_shapes() -> Iterator[None]:
    """Use the accelerator code path on the CPU too, in the current thread."""
    token = _IS_FORCED.set(True)
    try:
        yield
    finally:
        _IS_FORCED.reset(token)
