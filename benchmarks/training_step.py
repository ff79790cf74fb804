"""The cost of a nano training step, alone and with its loader: python benchmarks/training_step.py DATA

On a GPU, add `--device cuda --batch-size 32 --steps 60`.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count, cycle
from pathlib import Path

import torch

from dpp.cluster import Cluster
from dpp.data.discover import open_dataset
from dpp.models.factory import create_model
from dpp.training.batches import Batch, Batches, Order
from dpp.training.host_state import configure_host, seed_step
from dpp.training.learner import Learner
from dpp.training.loader import load_batches
from dpp.training.presets import get_preset

SAMPLE_COUNT = 64  # few, so that the image cache is full after the warm-up, as it is in a run


def measure_steps(learner: Learner, loader: Iterator[list[Batch]], step_count: int) -> tuple[float, float]:
    """Return the elapsed and the CPU milliseconds per routed step."""
    for step in range(-2, step_count):
        if step == 0:
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
        seed_step(0, abs(step), 0, learner.device)
        result = learner.step(next(loader), progress=0.5)
        if step in (-1, step_count - 1) and not result:  # also waits for the device
            raise RuntimeError("The step's loss is not finite")
    scale = 1000 / step_count
    return (time.perf_counter() - start_time) * scale, (time.process_time() - start_cpu_time) * scale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", type=torch.device, default="cpu")
    for name, default in {"size": 448, "batch-size": 8, "steps": 10, "threads": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2, 4, 8])
    arguments = parser.parse_args()
    dataset, device = open_dataset(arguments.data), arguments.device
    config = get_preset("nano").with_model(classes=tuple(dataset.classes))
    config = config.with_settings(
        {"size": arguments.size, "batch_size": arguments.batch_size, "mosaic_share": 1}
    )
    with configure_host(device, arguments.threads):
        learner = Learner(create_model(config.model, pretrained=True), config.recipe, device, Cluster())
        batches = Batches(
            dataset.split("train")[:SAMPLE_COUNT], config.model.preprocessing, config.recipe, Cluster()
        )
        preloaded = list(load_batches(batches, [Order(step, mosaic=True) for step in range(8)], device))
        loaders = {"preloaded": (item for item in cycle(preloaded))} | {
            f"{workers} threads": load_batches(
                batches, (Order(step, True) for step in count()), device, workers
            )
            for workers in arguments.workers
        }
        print("| loader | ms per step | CPU ms per step | images per second |\n|---|---|---|---|")
        for name, loader in loaders.items():
            with closing(loader):
                elapsed_ms, cpu_ms = measure_steps(learner, loader, arguments.steps)
            rate = 1000 * arguments.batch_size / elapsed_ms
            print(f"| {name} | {elapsed_ms:.0f} | {cpu_ms:.0f} | {rate:.1f} |", flush=True)


if __name__ == "__main__":
    main()
