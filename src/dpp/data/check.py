"""A data set's report: its contents and its problems."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dpp.console import iterate_with_progress
from dpp.data.dataset import Dataset, Sample
from dpp.data.images import read_image
from dpp.data.sources import is_multi_page
from dpp.errors import DppError

_MAX_THREADS = 8  # each holds a decoded image


def check_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the report of `dpp data check --json`. This decodes every image, which opening does not."""
    names = [category.name for category in dataset.classes]
    splits = {split: _summarize_split(samples, names) for split, samples in dataset.splits.items()}
    problems = dataset.problems + _find_image_problems(dataset)
    if "train" in splits:
        box_counts = splits["train"]["class_boxes"]
        problems += [("class with no training box", name) for name in names if not box_counts[name]]
    return {
        "format": dataset.format,
        "classes": names,
        "splits": splits,
        "problems": [{"kind": kind, "where": location} for kind, location in problems],
    }


def _summarize_values(values: Sequence[float] | np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    return dict(
        zip(("min", "median", "max"), np.quantile(values, [0, 0.5, 1]).round(1).tolist(), strict=True)
    )


def _summarize_split(samples: Sequence[Sample], names: Sequence[str]) -> dict[str, Any]:
    masks = [sample.counted for sample in samples]
    is_counted = np.concatenate(masks)
    boxes = np.concatenate([sample.boxes for sample in samples])[is_counted]
    labels = np.concatenate([sample.labels for sample in samples])[is_counted]
    return {
        "images": len(samples),
        "boxes": len(boxes),
        "ignored_boxes": len(is_counted) - len(boxes),
        "objects_per_image": _summarize_values([int(mask.sum()) for mask in masks]),
        "box_side": _summarize_values(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))),
        "class_boxes": dict(zip(names, np.bincount(labels, minlength=len(names)).tolist(), strict=True)),
    }


def _inspect_image(path: Path) -> tuple[bytes, bool] | DppError:
    """Return a hash of the pixels, and whether the file has further pages."""
    try:
        return hashlib.sha256(read_image(path).tobytes()).digest(), is_multi_page(path)
    except DppError as error:
        return error


def _find_image_problems(dataset: Dataset) -> list[tuple[str, str]]:
    images = [(split, sample.path) for split, samples in dataset.splits.items() for sample in samples]
    problems, by_digest = [], defaultdict(list)
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        results = executor.map(_inspect_image, (path for _, path in images), buffersize=4 * thread_count)
        progress = iterate_with_progress(results, "Checking images", len(images))
        for image, result in zip(images, progress, strict=True):
            if isinstance(result, DppError):
                problems.append(("unreadable image", str(result)))
                continue
            digest, has_pages = result
            by_digest[digest].append(image)
            if has_pages:
                problems.append(("image with several pages, of which the first is used", str(image[1])))
    for copies in by_digest.values():
        if len(copies) > 1:
            is_leak = len({split for split, _ in copies}) > 1
            kind = "image shared between splits" if is_leak else "identical images in one split"
            problems.append((kind, ", ".join(f"{path} ({split})" for split, path in copies)))
    return problems
