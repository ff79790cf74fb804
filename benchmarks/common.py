"""Shared benchmark helpers: image sampling, interleaved timing and Markdown tables."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dpp.data.file_index import iterate_files
from dpp.data.images import is_image, read_image
from dpp.files import get_cache_directory

BENCHMARK_CACHE = get_cache_directory() / "benchmarks"


def sample_images(directory: Path, count: int) -> list[Image.Image]:
    """Return `count` images at evenly spaced indices, to avoid selection bias."""
    paths = [path for path in iterate_files(directory) if is_image(path)]
    return [read_image(path) for path in paths[:: max(1, len(paths) // count)][:count]]


def time_interleaved(
    candidates: Mapping[str, Callable], inputs: Sequence, rounds: int = 2
) -> dict[str, float]:
    """Return milliseconds per input, as the mean of the inputs' medians. Candidates alternate by rounds."""
    for run in candidates.values():
        run(inputs[0])
    seconds = np.zeros((rounds, len(inputs), len(candidates)))
    for round_index, (column, run) in product(range(rounds), enumerate(candidates.values())):
        time.sleep(0.3)  # the previous candidate's threads spin for a while, and would slow this one
        for row, item in enumerate(inputs):
            start_time = time.perf_counter()
            run(item)
            seconds[round_index, row, column] = time.perf_counter() - start_time
    return dict(zip(candidates, (1000 * np.median(seconds, axis=0).mean(0)).tolist(), strict=True))


def print_header(*columns: str) -> None:
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def format_speedup(baseline: float, milliseconds: float) -> str:
    return f"{milliseconds:.1f} ({baseline / milliseconds:.2f}×)"
