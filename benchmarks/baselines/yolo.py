"""Ultralytics' YOLO26n, fine-tuned with its own recipe but an update at every batch, and small batches."""

import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_map_only

from dpp.data.dataset import Dataset
from dpp.inference.engines.onnx_engine import start_session
from dpp.models.layers.ops import has_fast_bfloat16

os.environ["YOLO_OFFLINE"] = "1"
CANDIDATE_EPOCH_COUNT = 3  # like dpp, the peer keeps the checkpoint that scores best in validation


def compute_batch_size(size: int) -> int:
    """8 up to 448 px, and fewer above: a CPU would otherwise finish only a few dozen updates."""
    return int(np.clip(round(8 * (448 / size) ** 2), 2, 8))


def _write_dataset(dataset: Dataset, directory: Path) -> Path:
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (directory / split / kind).mkdir(parents=True)
        for sample in dataset.split(split):
            (directory / split / "images" / sample.path.name).symlink_to(sample.path)
            low, high = np.hsplit(sample.boxes / ([sample.width, sample.height] * 2), 2)
            rows = np.column_stack([sample.labels, (low + high) / 2, high - low])
            np.savetxt(directory / split / "labels" / f"{sample.path.stem}.txt", rows[sample.counted], "%g")
    names = [category.name for category in dataset.classes]
    path = directory / "data.yaml"
    path.write_text(json.dumps({"path": str(directory), "train": "train", "val": "val", "names": names}))
    return path


def _run_in_mixed_precision(function: Callable) -> Callable:
    """The peer gets the bfloat16 that dpp trains in, where the CPU has it."""

    def run(*arguments, **options):
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16(torch.device("cpu"))):
            return tree_map_only(torch.Tensor, torch.Tensor.float, function(*arguments, **options))

    return run


def train(
    dataset: Dataset, weights: Path, size: int, minutes: float, seed: int, directory: Path
) -> list[Path]:
    """Return the last checkpoints. The peer's clock excludes start-up and validation; dpp's does not."""
    from ultralytics import YOLO

    def prepare_trainer(trainer):
        torch.set_num_threads(1)
        trainer.model._predict_once = _run_in_mixed_precision(trainer.model._predict_once)
        # The caller validates the checkpoints, after the clock has stopped.
        trainer.validate, trainer.final_eval = lambda: ({}, time.time()), lambda: None

    model = YOLO(weights)
    model.add_callback("on_train_start", prepare_trainer)
    model.train(
        data=_write_dataset(dataset, directory / "data"),
        time=minutes / 60,
        imgsz=size,
        batch=compute_batch_size(size),
        nbs=compute_batch_size(size),
        seed=seed,
        device="cpu",
        cache="ram",
        val=False,
        plots=False,
        save_period=1,
        project=directory,
        name="run",
    )
    return sorted(directory.glob("run/weights/epoch*.pt"), key=os.path.getmtime)[-CANDIDATE_EPOCH_COUNT:]


def load_detector(checkpoint: Path, size: int) -> Callable:
    """Return a function from an image to its boxes, scores and labels, through Ultralytics' predictor."""
    from ultralytics import YOLO

    model = YOLO(checkpoint)

    def detect(image):
        [result] = model.predict(image, imgsz=size, conf=0.001, device="cpu", verbose=False)
        return result.boxes.xyxy.numpy(), result.boxes.conf.numpy(), result.boxes.cls.int().numpy()

    return detect


def export(checkpoint: Path, size: int, path: Path) -> None:
    from ultralytics import YOLO

    Path(YOLO(checkpoint).export(format="onnx", imgsz=size, dynamic=True, simplify=False)).rename(path)


def load_graph(path: Path, size: int, threads: int) -> Callable:
    """The bare graph with minimal padding and no NMS, which is faster than Ultralytics' predictor."""
    session = start_session(path, threads)

    def run(image):
        scale = size / max(image.size)
        shape = [math.ceil(side * scale) for side in image.size]
        resized = np.asarray(image.resize(shape, Image.Resampling.BILINEAR, reducing_gap=1))
        padded = np.pad(resized, [(0, -side % 32) for side in resized.shape[:2]] + [(0, 0)])
        return session.run(
            None, {"images": np.ascontiguousarray(padded.transpose(2, 0, 1)[None], np.float32) / 255}
        )

    return run
