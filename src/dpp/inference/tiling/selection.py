"""`tiles="auto"`: the tiles that are worth their cost, judged from the pass over the whole image."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpp.geometry import Boxes, compute_area, compute_coverage
from dpp.inference.engines.base import Predictions

_MIN_CANDIDATE_SCORE = 0.1
_CONTEXT_MARGIN = 0.1  # of a tile's side
_MIN_SUBJECT_SCORE = 0.25
# An image with a larger subject is an ordinary photo. Sizes are square roots of fractions of its area.
_MAX_SUBJECT_SIZE, _MAX_SUBJECT_SIZE_IF_LARGE, _MAX_SUBJECT_SIZE_IF_BLANK = 0.08, 0.2, 0.3
_LARGE_IMAGE_PIXELS = 14_000_000  # more than a phone's usual photo
_MAX_CHUNK_ELEMENTS = 100_000
_CELL_SIDE = 8  # input pixels
_MIN_CONTRAST = 24  # of 255
_MIN_BLANK_FRACTION = 0.8  # of the cells
_MAX_SPARSE_FRACTION = 1 / 3  # of the tiles: texture in more of them is background
_CELL_WEIGHT = 0.01  # against a detection's score
_DETAIL_FACTOR, _DETAIL_WINDOW, _DETAIL_SAMPLE_COUNT = 4, 128, 8


def select_tiles(
    grid: Boxes, coarse: Predictions, pixels: NDArray[np.uint8], read_original: Callable[[], Image.Image]
) -> list[int]:
    """Return indices into `grid`, most useful first. `pixels` is the input that gave `coarse`."""
    image_size = grid[-1, 2:]
    sizes = np.sqrt(compute_area(coarse.boxes) / image_size.prod())
    is_subject = coarse.scores >= max(_MIN_SUBJECT_SCORE, 0.6 * float(coarse.scores.max(initial=0)))
    # A model that sees nothing tends to give the whole background a weak label.
    is_subject &= (sizes**2 < 0.5) | (coarse.scores >= 0.5)
    subject_size = sizes[is_subject].max(initial=0)
    if subject_size > _MAX_SUBJECT_SIZE_IF_BLANK:
        return []
    is_candidate = (coarse.scores >= _MIN_CANDIDATE_SCORE) & (sizes <= _MAX_SUBJECT_SIZE_IF_BLANK)
    # Objects that the coarse pass missed tend to lie near those that it detected.
    margin = _CONTEXT_MARGIN * (grid[0, 2:] - grid[0, :2]).min() * np.array([-1, -1, 1, 1])
    boxes = np.vstack([coarse.boxes[is_candidate], coarse.boxes[is_candidate] + margin])
    weights = np.tile(coarse.scores[is_candidate], 2)
    limit = _MAX_SUBJECT_SIZE_IF_LARGE if image_size.prod() > _LARGE_IMAGE_PIXELS else _MAX_SUBJECT_SIZE
    selected = cover_boxes(grid, boxes, weights) if 0 < subject_size <= limit else []

    cells, blank_fraction = _find_textured_cells(pixels, image_size)
    if blank_fraction >= _MIN_BLANK_FRACTION:
        # On a blank background, any texture can be an object too small for the coarse pass.
        boxes, weights = np.vstack([boxes, cells]), np.append(weights, np.full(len(cells), _CELL_WEIGHT))
        covering = cover_boxes(grid, boxes, weights)
        if subject_size <= _MAX_SUBJECT_SIZE or len(covering) <= _MAX_SPARSE_FRACTION * len(grid):
            selected = covering
    samples = boxes[:: len(boxes) // _DETAIL_SAMPLE_COUNT + 1]
    return selected if selected and any(_has_fine_detail(read_original(), box) for box in samples) else []


def _find_textured_cells(pixels: NDArray[np.uint8], image_size: Boxes) -> tuple[Boxes, float]:
    """Return the boxes of the cells that have contrast, and the fraction of cells that have none."""
    height, width = pixels.shape[:2]
    rows, columns = np.arange(0, height, _CELL_SIDE), np.arange(0, width, _CELL_SIDE)
    highest, lowest = (
        function.reduceat(function.reduceat(pixels, rows, axis=0), columns, axis=1)
        for function in (np.maximum, np.minimum)
    )
    is_textured = (highest - lowest).max(-1) >= _MIN_CONTRAST
    corners = np.argwhere(is_textured)[:, ::-1] * _CELL_SIDE
    cells = np.hstack([corners, np.minimum(corners + _CELL_SIDE, (width, height))])
    return cells * np.tile(image_size / (width, height), 2), 1 - float(is_textured.mean())


def _has_fine_detail(image: Image.Image, box: Boxes) -> bool:
    """Whether downscaling loses detail at the center of `box`: false in an enlarged or blurred image."""
    center = (box[:2] + box[2:]) / 2
    left, top = np.maximum(center - _DETAIL_WINDOW / 2, 0).astype(int).tolist()
    window = image.crop(
        (left, top, min(left + _DETAIL_WINDOW, image.width), min(top + _DETAIL_WINDOW, image.height))
    )
    reduced = window.resize(
        [math.ceil(side / _DETAIL_FACTOR) for side in window.size], Image.Resampling.LANCZOS
    )
    restored = reduced.resize(window.size, Image.Resampling.LANCZOS)
    return bool(np.abs(np.asarray(window, dtype=np.int16) - np.asarray(restored)).max() >= _MIN_CONTRAST)


def cover_boxes(grid: Boxes, boxes: Boxes, weights: NDArray[np.floating]) -> list[int]:
    """Greedy set cover: return few tiles that show each box as fully as any tile does."""
    shows = np.zeros((len(boxes), len(grid)), dtype=bool)
    chunk_size = _MAX_CHUNK_ELEMENTS // len(grid)  # a whole matrix of floats is too large at the pixel limit
    for start in range(0, len(boxes), chunk_size):
        coverage = compute_coverage(boxes[start : start + chunk_size], grid)
        shows[start : start + chunk_size] = coverage >= 0.99 * coverage.max(1, keepdims=True)
    box_indices, tile_indices = shows.nonzero()
    selected = []
    while len(box_indices):
        selected.append(int(np.bincount(tile_indices, weights[box_indices]).argmax()))
        is_remaining = ~shows[box_indices, selected[-1]]
        box_indices, tile_indices = box_indices[is_remaining], tile_indices[is_remaining]
    return selected
