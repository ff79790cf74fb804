"""Whether eval's advice holds, and how it scales: python benchmarks/trust.py DATA_ROOT MODEL_ROOT

MODEL_ROOT/NAME is a training directory for the data set DATA_ROOT/NAME, which has val and test splits.
"""

import argparse
import shutil
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import print_header, print_row
from playwright.sync_api import sync_playwright

import dpp
from dpp.data.dataset import Annotation, Dataset
from dpp.data.discover import open_dataset
from dpp.data.frames import Frame
from dpp.evaluation.classes import create_class_mappings
from dpp.evaluation.metrics import compute_f1_curve
from dpp.evaluation.recommendations import EvaluationContext
from dpp.evaluation.report import write_report
from dpp.evaluation.scoring import Observation, score_observations
from dpp.inference.engines.base import Predictions
from dpp.spec import Category

REPORT_IMAGE_COUNT = 5000
DELETION_SEEDS = range(10)


class Run:
    """A model's detections on the validation and test splits of its data."""

    def __init__(self, data: Path, model: Path) -> None:
        self.name, self.dataset, self.detector = data.name, open_dataset(data), dpp.load(model)
        (self.mapping,) = create_class_mappings(self.dataset.classes, [self.detector.classes])
        predictor, self.observations = self.detector.create_predictor(0), {}
        for split in ("val", "test"):
            frames = (Frame.from_path(sample.path) for sample in self.dataset.split(split))
            self.observations[split] = list(map(Observation.from_detections, predictor.stream(frames)))

    def score_split(self, split: str, samples=None, repeat_count: int = 1):
        samples, observations = samples or self.dataset.split(split), self.observations[split]
        return score_observations(
            samples * repeat_count, observations * repeat_count, self.mapping, self.detector.threshold
        )


def measure_threshold(run: Run) -> None:
    matches = run.score_split("test").analysis.matches
    thresholds = np.unique(matches.detections.scores)  # every threshold that changes the result
    curve = compute_f1_curve(matches, thresholds)
    stored_f1, half_f1 = compute_f1_curve(matches, [run.detector.threshold, 0.5]).tolist()
    best = f"{thresholds[curve.argmax()]:.2f}"
    print_row(
        run.name,
        f"{run.detector.threshold:.2f}",
        stored_f1,
        best,
        curve.max(),
        curve.max() - stored_f1,
        half_f1,
    )


def count_recovered_boxes(run: Run, seed: int) -> int:
    """Delete a tenth of the validation boxes; count those among the first 20 likely label mistakes."""
    samples = run.dataset.split("val")
    counts = [len(sample.labels) for sample in samples]
    is_deleted = np.random.default_rng(seed).permutation(sum(counts)) < sum(counts) // 10
    masks = np.split(is_deleted, np.cumsum(counts)[:-1])

    def keep_boxes(sample, mask):
        fields = ("boxes", "labels", "crowd", "difficult", "areas")
        return replace(sample, **{name: getattr(sample, name)[mask] for name in fields})

    kept = [keep_boxes(sample, ~mask) for sample, mask in zip(samples, masks, strict=True)]
    rows = run.score_split("val", kept).analysis.find_unlabelled_detections()[:20]
    # The detection table does not depend on the labels, so rows and objects index the intact split too.
    objects = run.score_split("val").analysis.matches.matched_objects[rows]
    return int(is_deleted[objects[objects >= 0]].sum())


def measure_report(run: Run) -> None:
    """The validation split, repeated. Inference is left out."""
    start_time = time.perf_counter()
    scored = run.score_split("val", repeat_count=-(-REPORT_IMAGE_COUNT // len(run.observations["val"])))
    scored_time = time.perf_counter()
    context = EvaluationContext(run.name, run.name, "val", [], run.detector.spec.preprocessing, "auto", None)
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as driver:
        write_start_time = time.perf_counter()
        path = write_report(Path(directory), scored, context, {})
        write_seconds = time.perf_counter() - write_start_time
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        open_start_time = time.perf_counter()
        page.goto(path.as_uri())
        page.screenshot()  # waits until the page is painted
        open_seconds = time.perf_counter() - open_start_time
        megabytes = path.stat().st_size / 1e6
    print_row(run.name, len(scored.samples), scored_time - start_time, write_seconds, open_seconds, megabytes)


def measure_scaling(image_count: int, class_count: int) -> None:
    """Synthetic images with 7 objects and 100 detections each."""
    generator, dataset, observations = np.random.default_rng(0), Dataset(Path(), "synthetic"), []
    for index in range(image_count):
        corners, labels = generator.uniform(0, 400, (7, 2)), generator.integers(class_count, size=7)
        boxes = np.hstack([corners, corners + generator.uniform(30, 200, (7, 2))])
        dataset.add("val", Path(str(index)), (640, 640), map(Annotation, boxes, labels, strict=True))
        rows = generator.integers(7, size=100)
        detected = boxes[rows] + generator.uniform(-14, 14, (100, 4))
        predictions = Predictions(detected, generator.random(100), labels[rows], rows)
        observations.append(Observation(predictions, None, np.array([[100, 0, 0]]), 1.0, 1.0))
    classes = [Category(id=label, name=str(label)) for label in range(class_count)]
    arguments = dataset.split("val"), observations, *create_class_mappings(classes, [classes]), 0.5
    start_time = time.process_time()
    score_observations(*arguments)
    seconds = time.process_time() - start_time
    tracemalloc.start()
    score_observations(*arguments)
    print_row(image_count, class_count, f"{seconds:.2f}", tracemalloc.get_traced_memory()[1] / 1e6)
    tracemalloc.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("model_root", type=Path)
    arguments = parser.parse_args()
    models = sorted(path.parent for path in arguments.model_root.glob("*/model.safetensors"))
    runs = [
        Run(arguments.data_root / model.name, model)
        for model in models
        if (arguments.data_root / model.name).is_dir()
    ]
    if not runs:
        parser.error("MODEL_ROOT has no training directory named after a data set in DATA_ROOT")

    print_header(
        "data", "stored threshold", "its test F1", "best threshold", "its test F1", "gap", "F1 at 0.5"
    )
    for run in runs:
        measure_threshold(run)
    print_header(
        "data",
        f"deleted boxes in the first 20 likely mistakes, mean of {len(DELETION_SEEDS)} seeds",
        "lowest",
    )
    for run in runs:
        counts = [count_recovered_boxes(run, seed) for seed in DELETION_SEEDS]
        print_row(run.name, np.mean(counts), min(counts))
    print_header("report of", "images", "score, s", "write, s", "open, s", "MB")
    measure_report(runs[0])
    print_header("images", "classes", "score, CPU s", "peak MB")
    for sizes in ((500, 120), (5000, 120), (500, 1200), (5000, 1200)):
        measure_scaling(*sizes)
