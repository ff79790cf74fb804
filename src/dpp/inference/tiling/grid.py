"""Deciding whether and where an image is tiled."""

import math

import numpy as np

from dpp.checkpoints.coco_classes import COCO_CLASSES
from dpp.data.preprocess import has_fixed_shape
from dpp.errors import DppError
from dpp.geometry import Boxes
from dpp.spec import ModelSpec, Preprocessing

TILE_MODES = ("off", "auto", "all")
MAX_TILE_COUNT = 10_000
_MIN_OVERLAP = 0.2  # of a tile's side
_COCO_IMAGE_SIDE = 640
# `auto` needs more pixels than Full HD video has, and tiles that enlarge objects this many times.
_MIN_AUTO_PIXELS, _MIN_AUTO_ZOOM = 2_500_000, 2.5
# A model that does not state `training_image_side` may have been trained on images up to this long side.
_MAX_UNKNOWN_TRAINING_SIDE = 4096


def get_training_image_side(spec: ModelSpec) -> int | None:
    if spec.training_image_side is None and len(spec.classes) >= len(COCO_CLASSES):
        # Copies of COCO spell a few names differently, such as "sofa" for "couch".
        common_names = {item.name for item in spec.classes} & {item.name for item in COCO_CLASSES}
        return _COCO_IMAGE_SIDE if len(common_names) > 0.75 * len(COCO_CLASSES) else None
    return spec.training_image_side


def plan_tiles(
    mode: str, image_size: tuple[int, int], preprocessing: Preprocessing, training_image_side: int | None
) -> Boxes | None:
    """Return the grid to consider, or None if the image is not tiled."""
    image_side, input_side = max(image_size), max(preprocessing.long_side, preprocessing.short_side)
    # A tile as large as a training image shows objects at the scale that the model has learned.
    tile_side = max(input_side, training_image_side or 0)
    if mode == "all":
        tile_side = tile_side if tile_side < image_side else input_side
    elif (
        mode == "off"
        or math.prod(image_size) < _MIN_AUTO_PIXELS
        or image_side < _MIN_AUTO_ZOOM * tile_side
        or (training_image_side is None and image_side <= _MAX_UNKNOWN_TRAINING_SIDE)
    ):
        return None
    tile_size = _compute_tile_size(image_size, preprocessing, tile_side)
    tile_count = math.prod(_count_tiles(image_size, tile_size))
    if tile_count > MAX_TILE_COUNT and mode == "all":
        raise DppError(
            f"{image_size[0]}×{image_size[1]} pixels need {tile_count:,} tiles, past the limit of "
            f"{MAX_TILE_COUNT:,}; pass a larger --size"
        )
    return _create_grid(image_size, tile_size) if 1 < tile_count <= MAX_TILE_COUNT else None


def _compute_tile_size(
    image_size: tuple[int, int], preprocessing: Preprocessing, long_side: int
) -> tuple[int, int]:
    """Return the width and height of a tile that has the input's aspect ratio and this `long_side`."""
    width, height = preprocessing.long_side, preprocessing.short_side
    if not has_fixed_shape(preprocessing):
        height = min(width, height)
        if image_size[1] > image_size[0]:
            width, height = height, width
    scale = long_side / max(width, height)
    return min(round(width * scale), image_size[0]), min(round(height * scale), image_size[1])


def _count_tiles(image_size: tuple[int, int], tile_size: tuple[int, int]) -> list[int]:
    """Return the number of columns and of rows."""
    return [
        1 + math.ceil((side - tile) / (tile * (1 - _MIN_OVERLAP)))
        for side, tile in zip(image_size, tile_size, strict=True)
    ]


def _create_grid(image_size: tuple[int, int], tile_size: tuple[int, int]) -> Boxes:
    """Return [T, 4] evenly spaced tiles of one size that cover the image."""
    axes = zip(image_size, tile_size, _count_tiles(image_size, tile_size), strict=True)
    starts = [np.linspace(0, side - tile, count).round() for side, tile, count in axes]
    corners = np.stack(np.meshgrid(*starts), axis=-1).reshape(-1, 2)
    return np.hstack([corners, corners + tile_size])
