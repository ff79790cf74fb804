"""Augmentation. All randomness comes from the generator passed in, so runs are reproducible."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpp.data.preprocess import compute_input_size
from dpp.spec import Preprocessing

type Region = tuple[int, int, int, int]
_FILL_COLOR = (124, 116, 104)  # about zero once normalized
_LUMA = np.array([0.299, 0.587, 0.114])
_BACKGROUND_PROBABILITY, _BACKGROUND_CANDIDATES = 0.2, 3
# Inference's sharpness depends on the scale factor: it is bilinear, or sharper where blocks are averaged or
# nothing is resized. A model that saw one sharpness misjudges small boxes at another.
_MOSAIC_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.BICUBIC)


class Example(NamedTuple):
    image: Image.Image
    boxes: NDArray[np.float64]  # [M, 4]
    labels: NDArray[np.int64]  # [M]


def resize_example(
    example: Example, size: tuple[int, int], resampling: Image.Resampling = Image.Resampling.BILINEAR
) -> Example:
    scale = np.tile(np.divide(size, example.image.size), 2)
    return Example(example.image.resize(size, resampling), example.boxes * scale, example.labels)


def flip_randomly(example: Example, random: np.random.Generator) -> Example:
    if random.random() < 0.5:
        return example
    boxes = example.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [example.image.width, 0] * 2
    return Example(example.image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), boxes, example.labels)


def crop_and_resize(
    example: Example,
    view: Sequence[float],
    size: tuple[int, int],
    min_visible: float,
    resampling: Image.Resampling = Image.Resampling.BILINEAR,
) -> Example:
    """Resize the region `view` to `size`, dropping boxes whose visible fraction is below `min_visible`."""
    left, top, right, bottom = view
    shifted = (example.boxes - [left, top] * 2) * ([size[0] / (right - left), size[1] / (bottom - top)] * 2)
    boxes = shifted.clip(0, size * 2)
    sides, full_sides = boxes[:, 2:] - boxes[:, :2], shifted[:, 2:] - shifted[:, :2]
    is_visible = (sides > 1e-5).all(1) & (sides.prod(1) >= min_visible * full_sides.prod(1))
    image = example.image.resize(size, resampling, box=(left, top, right, bottom))
    return Example(image, boxes[is_visible], example.labels[is_visible])


def apply_paper_augmentation(
    example: Example, preprocessing: Preprocessing, random: np.random.Generator
) -> Example:
    """Flip, crop and rescale as the authors do, with their sizes in proportion to `short_side`."""
    unit = preprocessing.short_side / 800
    example = flip_randomly(example, random)
    if random.random() < 0.5:
        scale = random.choice([400, 500, 600]) / min(example.image.size)
        scaled_size = np.array(example.image.size) * scale
        crop = random.uniform(np.minimum(scaled_size, 384), np.minimum(scaled_size, 600))
        corner = random.uniform(0, scaled_size - crop)
        view = (np.concatenate([corner, corner + crop]) / scale).clip(0, example.image.size * 2)
    else:
        view = np.array([0, 0, *example.image.size])
    short_side = max(round(random.choice(np.arange(480, 801, 32)) * unit), 32)
    width, height = np.ceil(view[2:] - view[:2]).astype(int).tolist()
    sides = {"short_side": short_side}
    if preprocessing.resize == "stretch":
        sides["long_side"] = round(preprocessing.long_side * short_side / preprocessing.short_side)
    size = compute_input_size(width, height, preprocessing.model_copy(update=sides))
    return crop_and_resize(example, view.tolist(), size, min_visible=0)


def create_mosaic(
    examples: Sequence[Example],
    canvas_size: tuple[int, int],
    long_side: int,
    zoom: float,
    random: np.random.Generator,
    class_weights: NDArray[np.float64] | None = None,
    color_jitter: float = 0,
) -> Example:
    """Paste one example, or four around a random point, each scaled to about `long_side` and cropped.

    With `class_weights`, most crops contain an object, drawn by the weight of its class.
    """
    width, height = canvas_size
    regions: list[Region] = [(0, 0, width, height)]
    if len(examples) == 4:
        x, y = (round(side * random.uniform(0.3, 0.7)) for side in canvas_size)
        regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    canvas = Image.new("RGB", canvas_size, _FILL_COLOR)
    boxes, labels = [], []
    for example, region in zip(examples, regions, strict=True):
        stretch = np.exp(random.uniform(-zoom, zoom) + random.uniform(-zoom, zoom, 2) / 4)
        scale = long_side / max(example.image.size) * stretch
        region_size, image_size = np.subtract(region[2:], region[:2]), np.array(example.image.size)
        size = np.minimum(region_size, image_size * scale).astype(int).clip(min=1)
        view = _choose_view(example, np.minimum(size / scale, image_size), random, class_weights)
        resampling = _MOSAIC_FILTERS[random.integers(len(_MOSAIC_FILTERS))]
        crop = crop_and_resize(example, view, tuple(size.tolist()), min_visible=0.3, resampling=resampling)
        crop = flip_randomly(crop, random)
        offset = (region[:2] + random.integers(0, region_size - size + 1)).tolist()
        canvas.paste(crop.image, tuple(offset))
        boxes.append(crop.boxes + offset * 2)
        labels.append(crop.labels)
    return Example(_jitter_color(canvas, color_jitter, random), np.concatenate(boxes), np.concatenate(labels))


def _choose_view(
    example: Example, size: np.ndarray, random: np.random.Generator, class_weights: NDArray[np.float64] | None
) -> list[float]:
    """Return a region of the image with the width and height `size`."""
    max_corner = example.image.size - size

    def create_view(corner: np.ndarray) -> list[float]:
        corner = corner.clip(0, max_corner)
        return np.concatenate([corner, np.minimum(corner + size, example.image.size)]).tolist()

    if class_weights is None:
        return create_view(random.uniform(0, max_corner))
    if len(example.labels) and random.random() >= _BACKGROUND_PROBABILITY:
        weights = class_weights[example.labels]
        box = example.boxes[random.choice(len(weights), p=weights / weights.sum())]
        # Anywhere between the view that starts with the box and the one that ends with it.
        return create_view(box[:2] + random.random(2) * (box[2:] - size - box[:2]))
    # False positives arise in clutter, so the background of the highest contrast is the hardest.
    views = [create_view(random.uniform(0, max_corner)) for _ in range(_BACKGROUND_CANDIDATES)]
    return max(views, key=lambda view: _measure_contrast(example.image, view))


def _measure_contrast(image: Image.Image, view: Sequence[float]) -> float:
    left, top, right, bottom = view
    samples = image.resize((24, 24), Image.Resampling.NEAREST, box=(left, top, right, bottom))
    return float(np.abs(np.diff(np.asarray(samples, dtype=np.int16), axis=0)).mean())


def _jitter_color(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    """With `strength` 0, hues do not change."""
    ranges = np.array([0.25 + 0.05 * strength, 0.25 + 0.25 * strength])
    brightness, saturation = random.uniform(1 - ranges, 1 + ranges)
    mixing = np.eye(3) + random.normal(0, 0.15 * strength, (3, 3))
    mixing += (1 - mixing.sum(1, keepdims=True)) * _LUMA  # so that gray stays gray
    white_balance = random.uniform(1 - 0.08 * strength, 1 + 0.08 * strength, (3, 1))
    matrix = brightness * white_balance * (saturation * mixing + (1 - saturation) * _LUMA)
    return image.convert("RGB", tuple(np.column_stack([matrix, np.zeros(3)]).ravel().tolist()))
