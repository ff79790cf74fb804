"""Inferring nano's input size, training windows and proposal count from the data."""

import math
from collections.abc import Sequence

import numpy as np

from dpp.data.dataset import Sample

_SMALL_OBJECT_QUANTILE, _SMALL_OBJECT_PIXELS = 0.2, 18  # about two cells of the finest level
_SIZE_RANGE = (320, 2048)
_MIN_WINDOW_SIZE = 256
_MAX_STEP_SIZE = 640  # an inferred size keeps the window, or else the whole input, within this side
_PROPOSAL_RANGE = (100, 600)
_MAX_WINDOW_FRACTION = 0.8  # of the size; a larger window saves too little
_LARGE_OBJECT_QUANTILE, _LARGE_OBJECT_FRACTION = 0.8, 0.25
# A window has few objects, so steps that refine every proposal would spend most of their time on background.
_WINDOW_RECIPE = {"early_scale": 1, "dense_share": 0.05, "budget_share": 0.1}


def infer_settings(
    samples: Sequence[Sample], size: int | None = None, allows_windows: bool = True
) -> dict[str, float]:
    """Return the settings for `size`, by default the smallest that resolves most objects."""
    long_sides = [max(sample.width, sample.height) for sample in samples]
    boxes = [sample.boxes[sample.counted] / side for sample, side in zip(samples, long_sides, strict=True)]
    box_sizes = np.concatenate([rows[:, 2:] - rows[:, :2] for rows in boxes])  # as fractions of the long side
    box_sides = np.sqrt(box_sizes.prod(1))
    window_fraction = 2 * np.quantile(box_sizes.max(1), 0.9)  # a window holds large objects with context
    best_size = min(
        np.clip(_SMALL_OBJECT_PIXELS / np.quantile(box_sides, _SMALL_OBJECT_QUANTILE), *_SIZE_RANGE),
        _MAX_STEP_SIZE / min(window_fraction, 1),
        max(np.median(long_sides), 128),  # enlarging adds no detail
    )
    max_object_count = np.quantile([len(rows) for rows in boxes], 0.99)
    settings: dict[str, float] = {}
    if size is None:
        settings["size"] = size = 32 * round(float(best_size) / 32)
    settings |= {
        "proposals": int(np.clip(50 * math.ceil(2 * max_object_count / 50), *_PROPOSAL_RANGE)),
        # A mosaic consists of quarters, which would show a large object only in pieces.
        "mosaic_share": 0.5 if np.quantile(box_sides, _LARGE_OBJECT_QUANTILE) > _LARGE_OBJECT_FRACTION else 1,
    }
    window_size = max(32 * round(window_fraction * size / 32), _MIN_WINDOW_SIZE)
    if allows_windows and window_size <= _MAX_WINDOW_FRACTION * size:
        settings |= {"window_size": window_size, **_WINDOW_RECIPE}
    return settings
