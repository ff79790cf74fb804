"""Recognizing the images that a training run held out, so that its training images are never scored."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dpp.data.dataset import Dataset, Sample

_HASHED_BYTE_COUNT = 2**16


def compute_image_keys(samples: Iterable[Sample]) -> tuple[str, ...]:
    """Opaque keys for `ModelSpec.holdout`, which reveal no file name."""
    return tuple(sorted({key for sample in samples for key in _compute_keys(sample)}))


def _compute_keys(sample: Sample) -> list[str]:
    """One key survives moving and relabelling the image, and the other survives re-encoding it.

    A name alone would also match the images of another data set that numbers its files alike.
    """
    identities = [bytes(Path(sample.name)) + sample.boxes.round().tobytes()] if len(sample.boxes) else []
    with suppress(OSError), sample.path.open("rb") as file:
        size = sample.path.stat().st_size
        identities.append(bytes(Path(sample.path.name)) + size.to_bytes(8) + file.read(_HASHED_BYTE_COUNT))
    return [hashlib.sha256(identity).hexdigest()[:16] for identity in identities]


def find_holdout(dataset: Dataset, keys: Sequence[str], model_path: Path | None) -> list[Sample]:
    """The members of the training split that the model's run held out, if it is known."""
    if key_set := set(keys):
        return [sample for sample in dataset.split("train") if not key_set.isdisjoint(_compute_keys(sample))]
    return _find_permuted_holdout(dataset, model_path.with_name("run.json")) if model_path else []


def _find_permuted_holdout(dataset: Dataset, run_path: Path) -> list[Sample]:
    """Training directories of formats 1 and 2 store only a permutation's seed and a digest of the data."""
    try:
        run = json.loads(run_path.read_bytes())
        splits, expected_digest = dataset.with_held_out(run["plan"]["recipe"]["seed"]).splits, run["data"]
    except OSError, ValueError, KeyError, TypeError:
        return []
    digest = hashlib.sha256()
    for sample in (*splits["train"], *splits["val"]):
        digest.update(bytes(Path(sample.path.name)) + sample.boxes.tobytes() + sample.labels.tobytes())
    return splits["val"] if digest.hexdigest() == expected_digest else []
