"""A labelled data set in memory, whatever format it came from."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpp.errors import DppError
from dpp.spec import Category

SPLITS = ("train", "val", "test")
_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
HELD_OUT_FRACTION = 0.15
MAX_BOXES_PER_IMAGE = 10_000


def parse_split_name(word: str) -> str | None:
    """Return the split that a word such as "valid", "testset" or "train2017" names."""
    word = word.lower().rstrip("0123456789").removesuffix("set")
    return word if word in SPLITS else _SPLIT_ALIASES.get(word)


def get_relative_name(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, spelled the same on every operating system."""
    # Path.relative_to takes ten times as long.
    name = str(path).removeprefix(f"{root}{os.sep}")
    return unicodedata.normalize("NFC", name.replace(os.sep, "/"))


class Annotation(NamedTuple):
    box: Sequence[float]  # x1, y1, x2, y2 in pixels of the EXIF-transposed image
    label: int  # index into the data set's classes
    crowd: bool = False  # COCO: a region whose detections evaluation ignores
    difficult: bool = False  # VOC: an object that evaluation ignores
    area: float | None = None  # COCO: the mask's area, for AP by object size


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    width: int
    height: int
    boxes: NDArray[np.float64]  # [M, 4]
    labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    areas: NDArray[np.float64]
    image_id: int | str | None = None
    name: str = ""  # the path relative to the data set's root, with forward slashes

    @property
    def counted(self) -> NDArray[np.bool_]:
        """Which boxes a model is trained on and must find."""
        return ~(self.crowd | self.difficult)

    def remap_labels(self, label_map: NDArray[np.int64]) -> Sample:
        """Return a copy with each label replaced by `label_map[label]`; boxes that map to -1 are removed."""
        labels = label_map[self.labels]
        arrays = {name: getattr(self, name)[labels >= 0] for name in ("boxes", "crowd", "difficult", "areas")}
        return replace(self, labels=labels[labels >= 0], **arrays)


@dataclass
class Dataset:
    root: Path
    format: str
    classes: list[Category] = field(default_factory=list)
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    problems: list[tuple[str, str]] = field(default_factory=list)  # (kind, location)
    # split -> path -> error, for the images left out because they or their labels are corrupt
    unreadable_images: dict[str, dict[str, str]] = field(default_factory=dict)

    def add(
        self,
        split: str,
        path: Path,
        size: tuple[int, int],
        annotations: Iterable[tuple[Sequence[float], int, bool, bool, float | None]],
        image_id: int | str | None = None,
    ) -> None:
        """Add an image and its `Annotation`s. Boxes are clipped; empty and repeated ones are dropped."""
        # In plain Python: on one image's few boxes, NumPy's calls cost more than they save.
        (width, height), kept = size, {}
        for box, label, crowd, difficult, area in annotations:
            x1, y1, x2, y2 = box
            if x2 < x1 or y2 < y1:
                box = x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
                self.problems.append(("swapped box corners corrected", str(path)))
            if is_on_edge := x1 <= 0 or y1 <= 0 or x2 > width or y2 > height:
                x1, y1, x2, y2 = max(0, x1), max(0, y1), min(x2, width), min(y2, height)
            if x2 <= x1 or y2 <= y1:
                self.problems.append(("empty or outside box dropped", str(path)))
                continue
            if (key := (x1, y1, x2, y2, label, crowd)) in kept:
                self.problems.append(("duplicate box dropped", str(path)))
                continue
            # Exports round their numbers, so an overhang under a pixel is not worth a report.
            if is_on_edge and max(x1 - box[0], y1 - box[1], box[2] - x2, box[3] - y2) >= 1:
                self.problems.append(("box clipped to the image", str(path)))
            kept[key] = (x1, y1, x2, y2, label, crowd, difficult, area or (x2 - x1) * (y2 - y1))
        if len(kept) > MAX_BOXES_PER_IMAGE:
            raise DppError(
                f"{path} has {len(kept):,} boxes, above the limit of {MAX_BOXES_PER_IMAGE:,} per image; "
                "cut it into tiles"
            )
        rows = np.fromiter(chain.from_iterable(kept.values()), np.float64, 8 * len(kept)).reshape(-1, 8)
        labels, flags = rows[:, 4].astype(np.int64), rows[:, 5:7].T > 0
        name = get_relative_name(path, self.root)
        sample = Sample(
            path, width, height, rows[:, :4], labels, flags[0], flags[1], rows[:, 7], image_id, name
        )
        self.splits.setdefault(split, []).append(sample)

    def add_unreadable_image(self, splits: Iterable[str], path: Path, message: str) -> None:
        for split in splits:
            self.unreadable_images.setdefault(split, {})[str(path)] = message

    def split(self, name: str) -> list[Sample]:
        if not (samples := self.splits.get(parse_split_name(name) or name)):
            raise DppError(f"{self.root} has no {name!r} split; it has {', '.join(self.splits)}")
        return samples

    def problem_counts(self) -> dict[str, int]:
        return dict(Counter(kind for kind, _ in self.problems))

    def choose_validation_names(self, seed: int) -> list[str]:
        """Return the sorted `Sample.name`s to hold out of the training split.

        Membership depends on a hash of the name and `seed`, so adding images never moves a training image
        into validation. If that selects no object, the labelled image with the lowest hash is added.
        """
        samples = self.split("train")
        hashes = {sample.name: _hash_to_unit_interval(f"{seed}/{sample.name}") for sample in samples}
        labelled = {sample.name for sample in samples if sample.counted.any()}
        names = {name for name, value in hashes.items() if value < HELD_OUT_FRACTION}
        if labelled:
            names.add(min(labelled, key=hashes.__getitem__))
        if labelled <= names:
            raise DppError(
                f"{self.root}: {len(labelled)} labelled images are too few to train and to validate "
                f"with seed={seed}; add more"
            )
        return sorted(names)

    def split_off_validation(self, names: Iterable[str]) -> Dataset:
        """Return a copy whose validation split is the training samples with these `Sample.name`s."""
        samples, held_out = self.split("train"), set(names)
        train = [sample for sample in samples if sample.name not in held_out]
        val = [sample for sample in samples if sample.name in held_out]
        splits = {**self.splits, "train": train, "val": val}
        return replace(self, splits={name: splits[name] for name in SPLITS if splits.get(name)})

    def remap_classes(self, classes: Sequence[Category], label_map: NDArray[np.int64]) -> Dataset:
        """Return a copy labelled with `classes`; `label_map` gives each present class's new index, or -1."""
        splits = {
            name: [sample.remap_labels(label_map) for sample in samples]
            for name, samples in self.splits.items()
        }
        return replace(self, classes=list(classes), splits=splits)

    def with_held_out(self, seed: int) -> Dataset:
        """Return the validation split of training directory formats 1 and 2: a seeded permutation."""
        samples = self.split("train")
        if len(samples) < 2:
            raise DppError(f"{self.root}: one image is too few to train and to validate; add more")
        held = set(
            np.random.default_rng(seed).permutation(len(samples))[
                : max(1, round(len(samples) * HELD_OUT_FRACTION))
            ]
        )
        train = [sample for index, sample in enumerate(samples) if index not in held]
        val = [sample for index, sample in enumerate(samples) if index in held]
        return replace(self, splits={**self.splits, "train": train, "val": val})


def _hash_to_unit_interval(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8]) / 2**64
