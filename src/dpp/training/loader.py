"""Prefetching batches in threads.

Decoding and resizing release the GIL. Unlike worker processes, threads need no main guard and no shared
memory, share one image cache, and cannot outlive a killed run.
"""

import os
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from dpp.training.batches import Batch, Batches, Order

_MAX_DEFAULT_WORKERS = 8  # more threads mostly compete with the training loop for the GIL


def get_default_worker_count(device: torch.device) -> int:
    if device.type == "cpu":  # the model uses every core
        return 0
    cores_per_device = (os.process_cpu_count() or 1) // max(torch.cuda.device_count(), 1)
    return max(1, min(_MAX_DEFAULT_WORKERS, cores_per_device - 1))


def load_batches(
    batches: Batches, orders: Iterable[Order], device: torch.device, worker_count: int | None = None
) -> Generator[list[Batch]]:
    """Yield the micro-batches of each order, in order. Closing the generator joins its threads."""

    def load_step(order: Order) -> list[Batch]:
        if device.type != "cuda":
            return batches[order]
        # The current device is thread-local, and pinning would otherwise create a context on cuda:0.
        with torch.cuda.device(device):
            return [batch.pin_memory() for batch in batches[order]]

    if worker_count is None:
        worker_count = get_default_worker_count(device)
    if worker_count == 0:
        yield from map(load_step, orders)
        return
    with ThreadPoolExecutor(worker_count, thread_name_prefix="dpp-loader") as executor:
        yield from executor.map(load_step, orders, buffersize=worker_count + 1)
