"""Finding the image that a label refers to, wherever the exporting tool put it.

One rule serves every format: among the images of that name, take the one whose directory agrees most with
the stated directory and the label file's. A directory of labels has one best match, so the namesake of a
missing image in another directory is never taken for it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dpp.data.dataset import parse_split_name
from dpp.data.file_index import normalize_name
from dpp.data.images import IMAGE_SUFFIXES

_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages"})
# Words that say what kind of file a directory holds, not which part of the data set.
_ROLE_WORDS = _IMAGE_WORDS | {
    *("label", "labels", "annotation", "annotations", "ann", "anno", "txt", "xml", "xmls", "json"),
    *("obj", "data", "set"),
}
_MAX_AMBIGUOUS_IMAGES = 8
# These name a split only beside another split's directory.
_VALIDATION_DIRECTORY_NAMES = ("eval", "evaluation", "dev")


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", normalize_name(name))


def get_directory_key(name: str) -> str:
    """Return "val" for "valid", "val2017" and "obj_valid_data", "cam 1" for "cam_1", and "" for "labels"."""
    key = " ".join(word for word in split_words(name) if word not in _ROLE_WORDS)
    return parse_split_name(key.replace(" ", "")) or key


def _find_sibling_splits(directories: Iterable[str]) -> dict[tuple[str, ...], str]:
    """Return the split of each directory (by its parts) whose sibling names another: fish_train, fish_val."""
    groups: dict[Hashable, dict[tuple[str, ...], str]] = defaultdict(dict)
    ancestors = {
        parts[:end]
        for parts in (Path(name).parts for name in directories)
        for end in range(2, len(parts) + 1)
    }
    for parts in ancestors:
        key = get_directory_key(parts[-1])
        words = ["val"] if key in _VALIDATION_DIRECTORY_NAMES else key.split()
        while words:
            if split := parse_split_name(words.pop()):
                groups[parts[:-1], *words][parts] = split
                break
    return {
        parts: split
        for group in groups.values()
        if len(set(group.values())) > 1
        for parts, split in group.items()
    }


class Directory(NamedTuple):
    parts: tuple[str, ...]  # normalized, from the file system's root
    keys: tuple[str, ...]  # of the parts below the data set's root
    split: str | None


class ImageReference(NamedTuple):
    name: str  # a path, perhaps from another machine, or a stem
    label_file: Path
    split: str | None = None


def _count_common(first: Iterable[str], second: Iterable[str]) -> int:
    return len(os.path.commonprefix([tuple(first), tuple(second)]))  # noqa: RUF071 (of parts, not characters)


def _split_extension(name: str) -> tuple[str, str]:
    stem, dot, extension = name.rpartition(".")
    return (stem, extension.lower()) if dot + extension.lower() in IMAGE_SUFFIXES else (name, "")


def _get_parent(path: Path) -> str:
    return str(path).rpartition(os.sep)[0]  # several times faster than Path.parent


class ImageIndex:
    def __init__(self, root: Path, images: Iterable[Path]) -> None:
        self.root = root
        self.images: dict[Path, None] = {}  # an ordered set
        self.external_images: list[Path] = []  # named by a label file, outside the walked directories
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_feature: dict[str, dict[Hashable, set[Path]]] = {}
        self._describe = cache(self._describe_directory)
        for image in images:
            self.add_image(image)
        self.external_images.clear()
        self._local_stems = set(self._by_stem)
        self._sibling_splits = _find_sibling_splits(set(map(_get_parent, self.images)))

    def add_image(self, image: Path) -> None:
        if image not in self.images:
            self.external_images.append(image)
            self.images[image] = None
            self._by_stem[stem := normalize_name(image.stem)].append(image)
            self._by_feature.pop(stem, None)

    def get_directory(self, file: Path) -> Directory:
        return self._describe(_get_parent(file))

    def has_name(self, name: str) -> bool:
        return normalize_name(self._parse_name(re.split(r"[\\/]", name)[-1])[0]) in self._by_stem

    def _parse_name(self, name: str) -> tuple[str, str]:
        """Return the stem and the extension. "a.png" is all stem if the only such image is a.png.jpg."""
        stem, extension = _split_extension(name)
        is_stem = normalize_name(stem) not in self._by_stem and normalize_name(name) in self._by_stem
        return (name, "") if is_stem else (stem, extension)

    def _describe_directory(self, name: str) -> Directory:
        parts = Path(name).parts
        root_depth = _count_common(parts, self.root.parts)
        keys, split = tuple(map(get_directory_key, parts[root_depth:])), None
        for depth, key in enumerate(keys, root_depth + 1):
            # The innermost split wins, but val/train beside val/bus is named after a class.
            own_split = None if split and key == "train" else parse_split_name(key)
            split = self._sibling_splits.get(parts[:depth]) or own_split or split
        return Directory(tuple(map(normalize_name, parts)), tuple(filter(None, keys)), split)

    def resolve_references(self, references: Sequence[ImageReference]) -> list[list[Path]]:
        """Return each reference's images: none if it is missing, several if it is ambiguous."""
        matches = [self._match_reference(reference) for reference in references]
        # (label file, stated directory, split, image directory) -> (matching depth, proximity)
        scores = {}
        for reference, (stated, images) in zip(references, matches, strict=True):
            for image in images:
                if (key := (reference.label_file, stated, reference.split, _get_parent(image))) not in scores:
                    actual, own = self._describe(key[3]), self.get_directory(reference.label_file)
                    depth = _count_common(reversed(stated), reversed(actual.parts))
                    is_other_split = reference.split is not None and actual.split not in (
                        None,
                        reference.split,
                    )
                    scores[key] = depth, (_count_common(own.parts, actual.parts), not is_other_split)
        best_scores: dict[Hashable, tuple[int, tuple[int, bool]]] = {}
        best_depths: dict[str, int] = defaultdict(int)
        for key, score in scores.items():
            best_scores[key[:3]] = max(score, best_scores.get(key[:3], score))
            best_depths[key[3]] = max(score[0], best_depths[key[3]])
        accepted = {
            key
            for key, score in scores.items()
            # "cam2/1.jpg" is not in cam1 if other references call that directory "cam1".
            if score == best_scores[key[:3]] and score[0] >= min(len(key[1]), best_depths[key[3]])
        }
        return [
            [image for image in images if (label_file, stated, split, _get_parent(image)) in accepted]
            for (_, label_file, split), (stated, images) in zip(references, matches, strict=True)
        ]

    def _match_reference(self, reference: ImageReference) -> tuple[tuple[str, ...], list[Path]]:
        path = reference.name.strip().replace("\\", "/")
        if "%" in path and not self.has_name(path):
            path = unquote(path)
        directory, _, name = path.rpartition("/")
        stated, (stem, extension) = _parse_directory(directory), self._parse_name(name)
        # A copied data set keeps its absolute paths, so its own images come first.
        if directory.startswith("..") or normalize_name(stem) not in self._local_stems:
            self._add_external_image(Path(os.path.normpath(reference.label_file.parent / path)))
        if len(images := self._by_stem.get(normalize_name(stem), [])) < 2:
            return stated, images
        own = self.get_directory(reference.label_file)
        exact = os.path.normpath(Path(_get_parent(reference.label_file), directory))
        keys = [get_directory_key(reference.label_file.stem), *reversed(own.keys), reference.split]
        preferences: list[Sequence[Hashable]] = [
            _get_suffixes(stated),
            [("extension", extension)],
            [("parts", self._describe(exact).parts)],
            _get_prefixes(own),
            *([("key", key)] for key in keys),
            [("parts", self._describe(str(self.root / directory)).parts), "is_image_directory"],
        ]
        return stated, self._select_images(stem, preferences)

    def _add_external_image(self, path: Path) -> None:
        if not path.is_relative_to(self.root) and _split_extension(path.name)[1] and os.path.isfile(path):  # noqa: PTH113 (never raises)
            self.add_image(path)

    def pair_sidecars(self, sidecars: Sequence[ImageReference]) -> list[list[Path]]:
        """Like `resolve_references`, for label files that are named after their images."""
        matches = [self._match_sidecar(sidecar) for sidecar in sidecars]
        pairs = {
            (self.get_directory(sidecar.label_file), self.get_directory(image))
            for sidecar, images in zip(sidecars, matches, strict=True)
            for image in images
        }
        # Directories such as cam1/labels and cam2/images conflict: each has a key that the other lacks.
        distances = {}
        for labels, images in pairs:
            label_keys, image_keys = set(labels.keys), set(images.keys)
            is_conflict = bool(label_keys - image_keys and image_keys - label_keys)
            distances[labels, images] = is_conflict, len(label_keys ^ image_keys)
        min_distances: dict[Directory, tuple[bool, int]] = {}
        for (_, images), distance in distances.items():
            min_distances[images] = min(distance, min_distances.get(images, distance))
        matched = {labels for (labels, _), (is_conflict, _) in distances.items() if not is_conflict}
        accepted = {
            (labels, images)
            for (labels, images), distance in distances.items()
            if distance == min_distances[images] and not (distance[0] and labels in matched)
        }
        return [
            [image for image in images if (self.get_directory(file), self.get_directory(image)) in accepted]
            for (_, file, _), images in zip(sidecars, matches, strict=True)
        ]

    def _match_sidecar(self, sidecar: ImageReference) -> list[Path]:
        stem, extension = sidecar.label_file.stem, _split_extension(sidecar.name)[1]
        if normalize_name(stem) not in self._by_stem:  # as in a.jpg.txt
            stem, extension = _split_extension(stem)
        if len(images := self._by_stem.get(normalize_name(stem), [])) < 2:
            return images
        own = self.get_directory(sidecar.label_file)
        preferences: list[Sequence[Hashable]] = [
            [("parts", own.parts), ("keys", own.keys)],
            _get_prefixes(own),
            *([("key", key)] for key in reversed(own.keys)),
            [("extension", extension)],
            _get_suffixes(_parse_directory(sidecar.name.replace("\\", "/").rpartition("/")[0])),
            ["is_image_directory"],
        ]
        return self._select_images(stem, preferences)

    def _select_images(self, stem: str, preferences: Iterable[Sequence[Hashable]]) -> list[Path]:
        """Narrow the images named `stem` by the first feature of each preference that any of them has."""
        key = normalize_name(stem)
        # An inverted index keeps the cost independent of how many directories repeat the name.
        if key not in self._by_feature:
            self._by_feature[key] = defaultdict(set)
            for image in self._by_stem[key]:
                for feature in self._iterate_features(image):
                    self._by_feature[key][feature].add(image)
        index = self._by_feature[key]
        selected = all_images = index["any"]
        for features in (*preferences, [("stem", stem)]):
            for feature in features:
                if len(images := index.get(feature, set())) == len(all_images):
                    break
                if images := images if selected is all_images else selected & images:
                    selected = images
                    break
            if len(selected) == 1:
                break
        # So many equal candidates are the namesakes of a missing image.
        return sorted(selected) if len(selected) <= _MAX_AMBIGUOUS_IMAGES else []

    def _iterate_features(self, image: Path) -> Iterator[Hashable]:
        directory = self.get_directory(image)
        parts = directory.parts
        yield from ("any", ("stem", image.stem), ("extension", image.suffix[1:].lower()))
        yield from (("parts", parts), ("keys", directory.keys), *_get_prefixes(directory))
        yield from _get_suffixes(parts)
        yield from (("key", key) for key in directory.keys)
        if _IMAGE_WORDS.intersection(parts[max(len(self.root.parts), len(parts) - 1) :]):
            yield "is_image_directory"


def _parse_directory(directory: str) -> tuple[str, ...]:
    return tuple(normalize_name(part) for part in directory.split("/") if part not in ("", ".", ".."))


def _get_suffixes(parts: tuple[str, ...]) -> list[Hashable]:
    return [("suffix", parts[start:]) for start in range(len(parts))]


def _get_prefixes(directory: Directory) -> list[Hashable]:
    return [("prefix", directory.parts[:end]) for end in range(len(directory.parts), 0, -1)]


def format_ambiguity(label_file: Path, images: Sequence[Path]) -> str:
    return f"{label_file}: the image could be {images[0]} or {images[1]}; rename one of them"
