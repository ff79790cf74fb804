"""A detector of red, green and blue rectangles, whose expected detections are known without training."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from dpp.inference.detector import Detector
from dpp.inference.engines.base import Engine, EngineOutput
from dpp.spec import Category, ModelSpec, Preprocessing

COLORS = ("red", "lime", "blue")
PROPOSAL_COUNT = 64


class RectangleEngine(Engine):
    """Scores a rectangle 0.9, or 0.3 if it is under 6 input pixels wide or high."""

    def __init__(self):
        self.inputs = []

    def __call__(self, images, budget, **options):
        self.inputs.append((images.shape, options))
        return EngineOutput(*map(np.stack, zip(*map(self.detect, images), strict=True)))

    def detect(self, image):
        boxes, scores = np.zeros((PROPOSAL_COUNT, 4), np.float32), np.zeros((PROPOSAL_COUNT, 3), np.float32)
        regions = [
            (label, region)
            for label in range(3)
            for region in ndimage.find_objects(ndimage.label(image[..., label] > 127)[0])
        ]
        for row, (label, (rows, columns)) in enumerate(regions[:PROPOSAL_COUNT]):
            boxes[row] = columns.start, rows.start, columns.stop, rows.stop
            scores[row, label] = 0.9 if (boxes[row, 2:] - boxes[row, :2]).min() >= 6 else 0.3
        boxes /= image.shape[1::-1] * 2
        return boxes, scores, np.zeros((1, PROPOSAL_COUNT), np.int64), boxes[None], 1.0, 2.0, 0.0


def create_detector(size=128, training_image_side=128, **preprocessing):
    spec = ModelSpec(
        architecture={"family": "rectangles"},
        preprocessing=Preprocessing(
            **{"short_side": size, "long_side": size, "reducing_gap": 1} | preprocessing
        ),
        classes=tuple(Category(id=10 * label + 5, name=name) for label, name in enumerate(COLORS)),
        training_image_side=training_image_side,
    )
    return Detector(spec, RectangleEngine())


def draw_rectangles(size, boxes, background=None):
    """Box number i has the color of label i % 3."""
    image = background or Image.new("RGB", size)
    for index, (left, top, right, bottom) in enumerate(boxes):
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), COLORS[index % 3])
    return image
