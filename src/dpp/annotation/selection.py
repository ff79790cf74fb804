"""Choosing the images most worth correcting: uncertain ones that differ from each other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpp.annotation.journal import FrameResult

_THUMBNAIL_SIZE = (8, 8)
_UNCERTAIN_DETECTION_COUNT = 3  # more would favor crowded images
_BASE_WEIGHT = 0.1  # lets a confident but unusual image be chosen


def create_thumbnail(image: Image.Image) -> bytes:
    return image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX).tobytes()


def compute_uncertainty(scores: NDArray[np.floating], threshold: float) -> float:
    """Return 0 if every score is near 0 or 1, and 1 if several are at `threshold`."""
    closeness = np.interp(scores, [0, threshold, 1], [0, 1, 0])
    return float(np.sort(closeness)[-_UNCERTAIN_DETECTION_COUNT:].sum()) / _UNCERTAIN_DETECTION_COUNT


def select_frames(results: Sequence[FrameResult], count: int) -> list[FrameResult]:
    """Return `count` results in their order, by farthest-point sampling weighted by uncertainty."""
    if len(results) <= count:
        return list(results)
    weights = np.array([_BASE_WEIGHT + result.uncertainty for result in results])
    features = np.array([np.frombuffer(result.thumbnail, np.uint8) for result in results], np.float32)
    squared_norms = np.square(features).sum(1)
    sources = np.unique([result.key.source_id for result in results], return_inverse=True)[1]
    rows, even_gap = np.arange(len(results)), len(results) / count
    distances, selected = np.full(len(results), np.inf), [int(weights.argmax())]
    while len(selected) < count:
        last = selected[-1]
        squared_distances = squared_norms + squared_norms[last] - 2 * (features @ features[last])
        # Frames of one video that are close in time count as similar, even under flicker or fast motion.
        time_factors = np.where(sources == sources[last], np.minimum(abs(rows - last) / even_gap, 1), 1)
        distances = np.minimum(distances, np.sqrt(squared_distances.clip(min=1)) * time_factors)
        selected.append(int((distances * weights).argmax()))
    return [results[row] for row in sorted(selected)]
