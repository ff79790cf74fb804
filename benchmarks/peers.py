"""dpp's defaults beside a COCO-pretrained YOLO26n, trained for the same time on one core each.

    python benchmarks/peers.py DATA OUT --weights yolo26n.pt --minutes 10 --sizes 320 448

Needs `pip install ultralytics`. Every training has its own process, and is timed by that process's CPU
time. Finished ones in OUT are kept.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch
from baselines import yolo
from common import print_header, print_row, time_interleaved
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dpp
from dpp.data.dataset import Dataset
from dpp.data.discover import open_dataset
from dpp.data.images import read_image
from dpp.models.layers.ops import has_fast_bfloat16

# A run's schedule is fitted to its length, so half the time is a run of its own.
TIME_FRACTIONS = {"dpp": 1.0, "dpp-half-time": 0.5}


def create_record(image_id: int, box: np.ndarray, label: int, **fields: float) -> dict:
    size = box[2:] - box[:2]
    bbox = [*box[:2].tolist(), *size.tolist()]
    return {
        "image_id": image_id,
        "category_id": int(label),
        "bbox": bbox,
        "area": float(size.prod()),
        **fields,
    }


def compute_ap(detect: Callable, dataset: Dataset, split: str) -> float:
    """Score with pycocotools. `detect` maps an image to boxes, scores and labels."""
    samples, objects, detections = dataset.split(split), [], []
    for index, sample in enumerate(samples):
        rows = zip(sample.boxes, sample.labels, sample.counted, strict=True)
        objects += [
            create_record(index, box, label, iscrowd=int(not counted)) for box, label, counted in rows
        ]
        rows = zip(*detect(read_image(sample.path)), strict=True)
        detections += [create_record(index, box, label, score=float(score)) for box, score, label in rows]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = {
            "images": [{"id": index} for index in range(len(samples))],
            "categories": [{"id": label} for label in range(len(dataset.classes))],
            "annotations": [{"id": index, **record} for index, record in enumerate(objects, 1)],
        }
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * float(evaluation.stats[0])


def train_and_score(arguments: argparse.Namespace, name: str, seed: int, directory: Path) -> dict[str, float]:
    dataset = open_dataset(arguments.data)
    shutil.rmtree(directory, ignore_errors=True)  # an interrupted run's clock cannot be resumed fairly
    if name in TIME_FRACTIONS:
        minutes = TIME_FRACTIONS[name] * arguments.minutes
        detector = dpp.load(dpp.train(arguments.data, directory, minutes=minutes, seed=seed, device="cpu"))

        def detect(image):
            detections = detector(image, threshold=0)
            return detections.boxes, detections.scores, detections.labels

        return {split: compute_ap(detect, dataset, split) for split in ("val", "test")}
    size = get_peer_size(name)
    checkpoints = yolo.train(dataset, arguments.weights, size, arguments.minutes, seed, directory)
    val_ap, best = max(
        (compute_ap(yolo.load_detector(path, size), dataset, "val"), path) for path in checkpoints
    )
    yolo.export(best, size, directory / "model.onnx")
    return {"val": val_ap, "test": compute_ap(yolo.load_detector(best, size), dataset, "test")}


def get_peer_size(name: str) -> int:
    return int(name.removeprefix("yolo26n-"))


def print_report(arguments: argparse.Namespace, names: list[str]) -> None:
    detectors = {}
    for name in names:
        directory = arguments.out / f"{name}.{arguments.seeds[0]}"
        if name in TIME_FRACTIONS:
            detectors[name] = dpp.load(directory, device="cpu", threads=arguments.threads)
        else:
            detectors[name] = yolo.load_graph(
                directory / "model.onnx", get_peer_size(name), arguments.threads
            )
    images = [read_image(sample.path) for sample in open_dataset(arguments.data).split("test")[:24]]
    milliseconds = time_interleaved(detectors, images, rounds=5)
    print(f"bfloat16: {has_fast_bfloat16(torch.device('cpu'))}; mean of the seeds {arguments.seeds}")
    print_header("model", "val AP", "test AP", f"ms on {arguments.threads} threads")
    for name in names:
        results = [
            json.loads((arguments.out / f"{name}.{seed}.json").read_text()) for seed in arguments.seeds
        ]
        means = (np.mean([result[split] for result in results]).item() for split in ("val", "test"))
        print_row(name, *means, milliseconds[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--weights", type=Path, required=True, help="YOLO26n's COCO weights")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--sizes", type=int, nargs="+", default=[320, 448], help="the peer's input sizes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--half-time", action="store_true", help="also train dpp for half the time")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent trainings, at most one per core")
    parser.add_argument("--threads", type=int, default=2, help="of the timed inference")
    parser.add_argument("--run", metavar="NAME.SEED", help="train only this one, in this process")
    arguments = parser.parse_args()
    if arguments.run:
        torch.set_num_threads(1)
        # Both trainers then count their own CPU time, so that other load on the machine favors neither.
        time.time = time.monotonic = time.process_time
        name, seed = arguments.run.split(".")
        result = train_and_score(arguments, name, int(seed), arguments.out / arguments.run)
        (arguments.out / f"{arguments.run}.json").write_text(json.dumps(result))
        return
    names = [
        *list(TIME_FRACTIONS)[: 1 + arguments.half_time],
        *(f"yolo26n-{size}" for size in arguments.sizes),
    ]
    runs = [f"{name}.{seed}" for seed, name in product(arguments.seeds, names)]

    def start_run(run: str) -> None:
        if not (arguments.out / f"{run}.json").exists():
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run(
                [sys.executable, *sys.argv, "--run", run], env=environment, stdout=sys.stderr, check=True
            )

    with ThreadPoolExecutor(arguments.jobs) as executor:
        list(executor.map(start_run, runs))
    print_report(arguments, names)


if __name__ == "__main__":
    main()
