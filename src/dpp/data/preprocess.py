"""Resizing an image for a model. Normalizing and padding happen inside the model's graph."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpp.errors import DppError
from dpp.spec import Preprocessing

MIN_SIDE, MAX_SIDE = 32, 4096


class FixedShapePreprocessing(Preprocessing):
    """For a graph whose input is always `long_side` wide and `short_side` high. The engine pads to that."""


def fit_to_shape(preprocessing: Preprocessing, width: int, height: int) -> Preprocessing:
    return FixedShapePreprocessing(**{**preprocessing.model_dump(), "long_side": width, "short_side": height})


def has_fixed_shape(preprocessing: Preprocessing) -> bool:
    return preprocessing.resize == "stretch" or isinstance(preprocessing, FixedShapePreprocessing)


def override_size(preprocessing: Preprocessing, size: int | None) -> Preprocessing:
    """Return `preprocessing` scaled so that the long side of the input is `size`."""
    if size is None:
        return preprocessing
    if not isinstance(size, int | np.integer) or not MIN_SIDE <= size <= MAX_SIDE:
        raise DppError(f"size must be an integer from {MIN_SIDE} to {MAX_SIDE}, not {size!r}")
    short_side = size
    if preprocessing.resize == "stretch":
        short_side = round(size * preprocessing.short_side / preprocessing.long_side)
    return preprocessing.model_copy(update={"short_side": int(short_side), "long_side": int(size)})


def compute_input_size(width: int, height: int, preprocessing: Preprocessing) -> tuple[int, int]:
    """Return the resized width and height."""
    if preprocessing.resize == "stretch":
        return preprocessing.long_side, preprocessing.short_side
    if isinstance(preprocessing, FixedShapePreprocessing):
        scale = min(preprocessing.long_side / width, preprocessing.short_side / height)
        return max(math.floor(width * scale + 0.5), 1), max(math.floor(height * scale + 0.5), 1)
    short, long = sorted((width, height))
    scale = min(preprocessing.short_side / short, preprocessing.long_side / long)
    if preprocessing.resize == "pillow":
        new_short, new_long = math.floor(short * scale + 0.5), math.floor(long * scale + 0.5)
    else:
        # transformers rounds the short side and truncates the long one, in this order of operations.
        capped = long / short * preprocessing.short_side > preprocessing.long_side
        exact = preprocessing.long_side * short / long if capped else preprocessing.short_side
        new_short = round(exact)
        new_long = long if new_short == short else int(exact * long / short)
    new_short, new_long = max(new_short, 1), min(new_long, max(long, preprocessing.long_side))
    return (new_short, new_long) if width <= height else (new_long, new_short)


def compute_source_size(width: int, height: int, preprocessing: Preprocessing) -> tuple[int, int] | None:
    """Return the width and height of the high-resolution input, for a model that has one."""
    if (scale := preprocessing.source_scale) is None:
        return None
    max_width, max_height = (scale * side for side in compute_input_size(width, height, preprocessing))
    # A fixed-shape graph maps its two inputs to each other by `scale`, so there the image is also enlarged.
    if isinstance(preprocessing, FixedShapePreprocessing):
        return max_width, max_height
    return min(width, max_width), min(height, max_height)


def preprocess(
    image: Image.Image, preprocessing: Preprocessing, size: tuple[int, int] | None = None
) -> NDArray[np.uint8]:
    """Return [H, W, 3] RGB. `size` replaces the input size that `image` would get."""
    size = size or compute_input_size(*image.size, preprocessing)
    if size != image.size:
        image = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=preprocessing.reducing_gap)
    return np.asarray(image)
