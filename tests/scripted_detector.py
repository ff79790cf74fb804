"""A data set and a detector whose detections a test states, behind the real predictor."""

import json

import numpy as np
from PIL import Image

from dpp.inference.detector import Detector
from dpp.inference.engines.base import Engine, EngineOutput
from dpp.spec import Category, ModelSpec, Preprocessing

SIDE = 200
PROPOSAL_COUNT = 40
MIN_BUDGET = 0.25


def write_dataset(root, names, images, split="test", file_name="{}.png"):
    """Write COCO data. `images` has a list of (box, label) per image; an image's color is its index."""
    (directory := root / split).mkdir(parents=True, exist_ok=True)
    records, annotations = [], []
    for index, objects in enumerate(images):
        name = file_name.format(index)
        Image.new("RGB", (SIDE, SIDE), (index % 256, index // 256, 128)).save(directory / name)
        records.append({"id": 1000 + 7 * index, "file_name": name, "width": SIDE, "height": SIDE})
        for (x1, y1, x2, y2), label in objects:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": records[-1]["id"],
                    "category_id": 10 + 3 * label,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": 10 + 3 * label, "name": name} for label, name in enumerate(names)]
    index = {"images": records, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(index))
    return root


class ScriptedEngine(Engine):
    """`images` has a list of (box, {label: score}) per image. A budget keeps that fraction of the list."""

    def __init__(self, images, class_count):
        self.images, self.class_count, self.input_shapes = images, class_count, []

    def __call__(self, pixels, budget):
        self.input_shapes.append(pixels.shape[1:3])
        detections = self.images[int(pixels[0, 0, 0, 0]) + 256 * int(pixels[0, 0, 0, 1])]
        boxes = np.zeros((PROPOSAL_COUNT, 4), np.float32)
        scores = np.zeros((PROPOSAL_COUNT, self.class_count), np.float32)
        for row, (box, class_scores) in enumerate(detections[: round(len(detections) * (budget or 1))]):
            boxes[row] = np.divide(box, SIDE)
            scores[row, list(class_scores)] = list(class_scores.values())
        operators = np.array([np.zeros(PROPOSAL_COUNT, int), np.arange(PROPOSAL_COUNT) % 3])
        costs = np.float32([budget or 0.6, 1, MIN_BUDGET])
        return EngineOutput(
            *(part[None] for part in (boxes, scores, operators, np.stack([boxes] * 2), *costs))
        )


def create_detector(names, images, **spec_fields):
    spec = ModelSpec.model_construct(
        classes=tuple(Category(id=label, name=name) for label, name in enumerate(names)),
        preprocessing=Preprocessing(short_side=SIDE, long_side=SIDE),
        **spec_fields,
    )
    return Detector(spec, ScriptedEngine(images, len(names)))


def detect_exactly(images, score=0.9):
    return [[(box, {label: score}) for box, label in objects] for objects in images]
