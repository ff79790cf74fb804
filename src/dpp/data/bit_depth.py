"""Scaling samples of more than 8 bits. Sensors store 10 to 14 bits in 16-bit files, which do not say so."""

import heapq
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpp.data.dataset import parse_split_name

SERIES_SAMPLE_COUNT = 32
_OUTLIER_FRACTION = 0.001  # hot pixels do not count
_CHUNK_SIZE = 2**20


def _convert_to_levels(samples: NDArray[np.generic]) -> NDArray[np.float32]:
    return np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0).clip(min=0)


def measure_white_level(samples: NDArray[np.generic]) -> int:
    """Return the largest value of the bit depth that `samples` use, or 1 for floats from 0 to 1."""
    step = int((samples.size / _CHUNK_SIZE) ** 0.5) + 1
    peak = np.quantile(_convert_to_levels(samples[::step, ::step]), 1 - _OUTLIER_FRACTION, method="lower")
    return 1 if samples.dtype.kind == "f" and peak <= 1 else 2 ** max(int(peak).bit_length(), 8) - 1


def scale_to_8_bits(samples: NDArray[np.generic], white_level: int) -> NDArray[np.uint8]:
    scaled = np.empty(samples.shape, np.uint8)
    row_count = _CHUNK_SIZE // samples[0].size + 1  # in chunks, to avoid a float copy of a huge image
    for start in range(0, len(samples), row_count):
        rows = slice(start, start + row_count)
        scaled[rows] = (_convert_to_levels(samples[rows]) * (255 / white_level)).round().clip(max=255)
    return scaled


def sample_series(path: Path) -> tuple[Path, ...]:
    """Return files of the series that `path` belongs to: its directory, in every split of a data set."""
    directory = path.absolute().parent
    directories = [directory]
    for split in (directory, directory.parent):  # images/train, or train/images
        if parse_split_name(split.name):
            siblings = (item for item in sorted(split.parent.glob("*/")) if parse_split_name(item.name))
            directories = [sibling / directory.relative_to(split) for sibling in siblings]
            break
    versions = tuple((item, item.stat().st_mtime_ns) for item in directories if item.is_dir())
    return _sample_directories(versions, path.suffix.lower())


@lru_cache(maxsize=1024)
def _sample_directories(versions: tuple[tuple[Path, int], ...], suffix: str) -> tuple[Path, ...]:
    """Select by a hash of the name, so that the sample barely changes while a camera adds files."""
    paths = (path for directory, _ in versions for path in directory.glob("[!.]*"))
    candidates = (path for path in paths if path.suffix.lower() == suffix)
    return tuple(
        heapq.nsmallest(SERIES_SAMPLE_COUNT, candidates, key=lambda path: zlib.crc32(bytes(Path(path.name))))
    )
