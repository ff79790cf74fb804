"""Process-wide settings that training changes, and restores for the calling program."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpp.inference.engines.base import validate_thread_count

# oneDNN and PyTorch each cache 1,024 kernels by shape, and routing brings new row counts at every step.
# Full caches take a gigabyte. Both read their capacity once, at the process's first convolution.
_KERNEL_CACHE_CAPACITIES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "1"}
# cuDNN's attention compiles a graph for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MAX_DYNAMIC_MMAP_THRESHOLD = 32 * 2**20


@contextmanager
def configure_host(device: torch.device, thread_count: int | None) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    if thread_count is None and accelerators:
        thread_count = 1  # or each loader thread starts its own OpenMP team
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        if thread_count is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(validate_thread_count(thread_count))
        for name in _KERNEL_CACHE_CAPACITIES.keys() - os.environ.keys():
            stack.callback(os.environ.pop, name, None)
            os.environ[name] = _KERNEL_CACHE_CAPACITIES[name]
        if platform.libc_ver()[0] == "glibc":
            stack.enter_context(_retain_freed_memory())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
        yield


@contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Otherwise glibc returns a step's activations to the kernel, and the next step page-faults on them."""
    libc = ctypes.CDLL(None)
    for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        libc.mallopt(parameter, 2**30)
    try:
        yield
    finally:
        # The thresholds cannot be read. glibc itself raises them to these values as large blocks are freed.
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_DYNAMIC_MMAP_THRESHOLD)
        libc.malloc_trim(0)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed by step, so that a resumed run draws the same numbers as an uninterrupted one."""
    # Hashed, because the CPU generator uses only a seed's low 32 bits.
    step_seed = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(step_seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(step_seed)
