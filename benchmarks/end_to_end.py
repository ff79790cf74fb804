"""From image to detections, beside each model's baseline: python benchmarks/end_to_end.py COCO_DATA"""

import argparse
from functools import partial
from pathlib import Path

import baseline
import numpy as np
from common import BENCHMARK_CACHE, format_speedup, print_header, print_row, sample_images, time_interleaved
from formula_weights import TIMING_MODELS, timing_checkpoint
from int8_models import create_int8_file

import dpp
from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import resolve_model_path
from dpp.data.discover import open_dataset


def compare_model(name: str, data: Path, count: int, calibration: int) -> None:
    if name in TIMING_MODELS:
        path = timing_checkpoint(name, BENCHMARK_CACHE)
        spec, model = open_model(path)
        run_baseline = partial(baseline.detect, spec, baseline.with_plain_layers(model))
    else:
        path, run_baseline = resolve_model_path(name), baseline.transformers_detr()
    splits = open_dataset(data).splits
    int8 = create_int8_file(path, sample_images(splits["train"][0].path.parent, calibration))
    images, detector = sample_images(splits["val"][0].path.parent, count), dpp.load(path)

    detections = detector(images[0], threshold=0, budget=None if name in TIMING_MODELS else 1)
    np.testing.assert_allclose(detections.scores, run_baseline(images[0])[1][detections.proposals], atol=0.02)
    runners = {
        "baseline": run_baseline,
        "dense": partial(detector, budget=1),
        "routed": detector,
        "int8": dpp.load(int8),
    }
    ms = time_interleaved(runners, images, rounds=1)
    print_row(
        name,
        ms["baseline"],
        *(format_speedup(ms["baseline"], ms[key]) for key in ("dense", "routed", "int8")),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="int8 is calibrated on its train split; its val split is timed"
    )
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--calibration", type=int, default=4, help="images; speed does not depend on it")
    parser.add_argument("--models", nargs="+", default=[*TIMING_MODELS, "detr-r50"])
    arguments = parser.parse_args()
    print_header("model", "baseline, ms", "dpp at budget 1, ms", "dpp, ms", "dpp int8, ms")
    for model in arguments.models:
        compare_model(model, arguments.data, arguments.count, arguments.calibration)
