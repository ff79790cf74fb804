"""Growth of `data check` and `eval` with ten times the images or classes: python benchmarks/scaling.py

Time and memory must grow no faster than the boxes. The engine returns one fixed output, so that the model's
time hides nothing. File names repeat across directories, as they do in video data. Linux only.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from memory import measure_peak_mb
from PIL import Image

from dpp.data.check import check_dataset
from dpp.data.discover import open_dataset
from dpp.evaluation.evaluate import evaluate
from dpp.inference.detector import Detector
from dpp.inference.engines.base import Engine, EngineOutput
from dpp.spec import Category, ModelSpec, Preprocessing

SIDE, BOXES_PER_IMAGE, PROPOSAL_COUNT, FRAMES_PER_DIRECTORY = 64, 5, 100, 5
NOISE_FACTOR = 1.5  # the allowance for timing noise and for the model's wider output


class FixedEngine(Engine):
    def __init__(self, class_count: int) -> None:
        generator = np.random.default_rng(0)
        corners = generator.random((1, PROPOSAL_COUNT, 2), np.float32) / 2
        boxes = np.concatenate([corners, corners + 0.3], axis=2)
        scores = generator.random((1, PROPOSAL_COUNT, class_count), np.float32) ** class_count
        operators = np.zeros((1, 1, PROPOSAL_COUNT), np.int64)
        self.output = EngineOutput(boxes, scores, operators, boxes[None], *np.ones((3, 1), np.float32))

    def __call__(self, images, budget):
        return self.output


def write_dataset(root: Path, image_count: int, class_count: int) -> None:
    generator, images, annotations = np.random.default_rng(0), [], []
    for image_id in range(image_count):
        name = f"seq{image_id // FRAMES_PER_DIRECTORY:04}/{image_id % FRAMES_PER_DIRECTORY:06}.jpg"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(root / name)
        images.append({"id": image_id, "file_name": name, "width": SIDE, "height": SIDE})
        for x, y in generator.uniform(0, SIDE / 2, (BOXES_PER_IMAGE, 2)).tolist():
            category_id = len(annotations) % class_count
            annotations.append({"image_id": image_id, "category_id": category_id, "bbox": [x, y, 20, 20]})
    categories = [{"id": key, "name": f"class {key}"} for key in range(class_count)]
    (root / "test.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def run_check(root: Path, class_count: int) -> None:
    check_dataset(open_dataset(root))


def run_evaluation(root: Path, class_count: int) -> None:
    spec = ModelSpec(
        architecture={"family": "fixed"},
        preprocessing=Preprocessing(short_side=SIDE, long_side=SIDE),
        classes=tuple(Category(id=key, name=f"class {key}") for key in range(class_count)),
    )
    evaluate(root, Detector(spec, FixedEngine(class_count)), device="cpu")


def main(image_count: int, class_count: int, directory: Path) -> bool:
    sizes = [(image_count, class_count), (10 * image_count, class_count), (image_count, 10 * class_count)]
    for position, size in enumerate(sizes):
        write_dataset(directory / str(position), *size)
    print("| command | images | classes | boxes | seconds | peak MB |\n" + "|---" * 6 + "|")
    is_within_target = True
    for command, job in (("data check", run_check), ("eval", run_evaluation)):
        costs = [
            measure_peak_mb(job, directory / str(position), size[1]) for position, size in enumerate(sizes)
        ]
        for (images, classes), (megabytes, seconds) in zip(sizes, costs, strict=True):
            growth = max(megabytes / costs[0][0], seconds / costs[0][1])
            is_within_target &= growth <= NOISE_FACTOR * images / image_count
            boxes = images * BOXES_PER_IMAGE
            print(f"| `{command}` | {images} | {classes} | {boxes} | {seconds:.2f} | {megabytes} |")
    print(f"\nGrowth is {'within' if is_within_target else 'above'} {NOISE_FACTOR}× that of the boxes.")
    return is_within_target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--classes", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(not main(arguments.images, arguments.classes, Path(temporary_directory)))
