"""D-FINE and RT-DETR beside transformers, from decoded image to detections.

Usage: python benchmarks/rt_detr.py PHOTOS

The weights are seeded, since at a given budget the time does not depend on them. Each side has its own
process, and the same number of threads. transformers gets the faster of its two memory formats.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import BENCHMARK_CACHE, format_speedup, print_header, print_row, sample_images
from int8_models import create_int8_file
from PIL import Image
from seeded_models import CONFIGS, save_seeded_model
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import dpp


def measure_milliseconds(run: Callable, images: list[Image.Image]) -> float:
    run(images[0])
    durations = []
    for image in images:
        start_time = time.perf_counter()
        run(image)
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


@torch.inference_mode()
def time_transformers(directory: Path, images: list[Image.Image], thread_count: int) -> float:
    torch.set_num_threads(thread_count)
    processor = AutoImageProcessor.from_pretrained(directory)
    model = AutoModelForObjectDetection.from_pretrained(directory).eval()

    def run(image: Image.Image) -> object:
        outputs = model(**processor(images=image, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, target_sizes=[image.size[::-1]])

    contiguous = measure_milliseconds(run, images)
    model.to(memory_format=torch.channels_last)
    return min(contiguous, measure_milliseconds(run, images))


def time_dpp(
    path: Path, images: list[Image.Image], thread_count: int, engine: str, *budgets: float
) -> list[float]:
    detector = dpp.load(path, engine=engine, device="cpu", threads=thread_count)
    return [measure_milliseconds(partial(detector, budget=budget, tiles="off"), images) for budget in budgets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=["dfine-n", "rtdetr-r18"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    images = sample_images(arguments.photos, arguments.count)
    print_header(
        "model",
        "transformers, ms",
        "dpp in PyTorch, ms",
        "dpp in ONNX Runtime, ms",
        "and at budget 0.5, ms",
        "int8 at budget 1, ms",
    )
    for name in arguments.models:
        directory = BENCHMARK_CACHE / name
        if not (directory / "preprocessor_config.json").exists():
            save_seeded_model(directory, CONFIGS[name])
        inputs = directory, images, arguments.threads
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
            baseline = executor.submit(time_transformers, *inputs).result()
            durations = executor.submit(time_dpp, *inputs, "torch", 1).result()
            durations += executor.submit(time_dpp, *inputs, "onnx", 1, 0.5).result()
            int8_path = executor.submit(
                create_int8_file, directory / "model.safetensors", images[:1]
            ).result()
            durations += executor.submit(time_dpp, int8_path, *inputs[1:], "onnx", 1).result()
        print_row(name, baseline, *(format_speedup(baseline, duration) for duration in durations))


if __name__ == "__main__":
    main()
