"""The file that describes a YOLO data set: Ultralytics' data.yaml or Darknet's obj.data."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from dpp.data.dataset import parse_split_name
from dpp.data.file_index import iterate_files, normalize_name
from dpp.data.image_index import ImageIndex, get_directory_key
from dpp.data.images import is_image
from dpp.data.parsing import MAX_YAML_BYTES, parse_class_name, read_bytes, read_lines
from dpp.data.splits import SplitLists
from dpp.errors import DppError

_CONVENTIONAL_STEMS = ("data", "dataset")
_MAX_CLASSES = 100_000
_NULLS = ("", "null", "~", "None")


@dataclass
class YoloConfig:
    path: Path
    fields: dict[str, Any]  # strings, and lists and mappings of them

    def get_split_entries(self) -> list[tuple[str, str, Any]]:
        """Return (key, split, path) for each path under a key such as `train`."""
        return [
            (key, split, entry)
            for key, value in self.fields.items()
            if (split := parse_split_name(key))
            for entry in (value if isinstance(value, list) else [value])
            if entry not in _NULLS
        ]

    def get_class_count_text(self) -> str:
        return text if isinstance(text := self.fields.get("nc", self.fields.get("classes")), str) else ""

    def get_class_list_name(self) -> str | None:
        """Return the name of the file that `names` refers to, if it is not a list."""
        names = self.fields.get("names")
        is_file = isinstance(names, str) and names.endswith((".names", ".txt"))
        return PureWindowsPath(str(names)).name if is_file else None

    def read_class_count(self) -> int | None:
        if not (text := self.get_class_count_text()):
            return None
        if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= _MAX_CLASSES):
            raise DppError(f"{self.path}: the class count must be from 1 to {_MAX_CLASSES:,}, not {text!r}")
        return int(text)

    def read_class_names(self) -> dict[int, str] | None:
        if (names := self.fields.get("names", "")) == "" or self.get_class_list_name():
            return None
        pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
        is_valid = all(str(key).isdecimal() and isinstance(name, str) for key, name in pairs)
        if isinstance(names, str) or not pairs or not is_valid:
            raise DppError(
                f"{self.path}: `names` must be a list of class names, or a map from 0, 1, 2… to names"
            )
        return {int(key): parse_class_name(name, f"{self.path}, class {key}") for key, name in pairs}

    def read_keypoint_value_count(self) -> int:
        match self.fields.get("kpt_shape"):
            case None:
                return 0
            case [str(count), "2" | "3" as dimensions] if count.isdecimal():
                return int(count) * int(dimensions)
        raise DppError(f"{self.path}: `kpt_shape` must be [keypoints, 2] or [keypoints, 3]")


def find_config(files: Sequence[Path], is_explicit: bool) -> YoloConfig | None:
    """Return the one file that describes a data set. Other programs' configurations are skipped."""
    configs = []
    for path in files:
        is_expected = is_explicit or normalize_name(path.stem) in _CONVENTIONAL_STEMS
        try:
            config = YoloConfig(path, _parse_fields(path))
            if not config.fields:
                raise DppError(f"{path} has no keys; a YOLO data set's description needs `train` and `names`")
        except DppError:
            if is_expected:
                raise
            continue
        names, entries = config.fields.get("names"), config.get_split_entries()
        has_count = config.get_class_count_text().isdecimal()
        has_classes = (
            isinstance(names, list | dict) or (has_count and bool(entries)) or config.get_class_list_name()
        )
        has_paths = all(isinstance(entry, str) for _, _, entry in entries)
        if (has_classes and has_paths) or (is_expected and (has_classes or names)):
            configs.append(config)
    # A file that states splits is preferred to one with class names only, and YAML to Darknet's format.
    configs = [config for config in configs if config.get_split_entries()] or configs
    configs = [config for config in configs if config.path.suffix != ".data"] or configs
    if len(configs) > 1:
        raise DppError(f"{configs[0].path} and {configs[1].path} both describe a data set; pass one of them")
    return configs[0] if configs else None


def _parse_fields(path: Path) -> dict[str, Any]:
    if path.suffix == ".data":
        pairs = (text.partition("=") for _, text in read_lines(path))
        return {key.strip(): value.strip() for key, _, value in pairs}
    try:
        # The base loader keeps every value a string, so classes called "no" or "007" keep their names.
        fields = yaml.load(read_bytes(path, MAX_YAML_BYTES), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DppError(f"{path}: not valid YAML ({error})") from error
    return fields if isinstance(fields, dict) else {}


def read_config_splits(config: YoloConfig, index: ImageIndex) -> SplitLists:
    entries, lists = config.get_split_entries(), SplitLists()
    for key, _, entry in entries:
        if not isinstance(entry, str):
            raise DppError(f"{config.path}: `{key}` must be a path or a list of paths")
    base = _find_base_directory(config)
    owners: dict[Path, str] = {}
    for key, split, entry in sorted(entries, key=lambda item: item[1] != "train"):
        locations = list(dict.fromkeys(_iterate_locations(entry, base)))
        path, literal_locations = next(iter(locations), None), _get_literal_locations(entry, base)
        # Shortening must not turn one split's missing directory into another's.
        if path is None or (owners.setdefault(path, entry) != entry and path not in literal_locations):
            message = f"{config.path}: `{key}` names {entry!r}, which is not found from {base}"
            if split == "train":
                raise DppError(message)
            # Roboflow names val and test directories even when it exported none.
            lists.problems.append(("split path not found", message))
            continue
        if other := next((item for item in locations[1:] if item in literal_locations), None):
            lists.problems.append(
                ("split path with two meanings", f"{config.path}: read {path}, not {other}")
            )
        if path.is_dir():
            images = list(filter(is_image, iterate_files(path)))
        else:
            images = [path] if is_image(path) else lists.read_list(split, path, index)
        for image in images:
            index.add_image(image)
        lists.add_images(split, images)
    if base != config.path.parent:
        # `path` is the root: a directory named after a split elsewhere belongs to another data set.
        lists.by_image |= {
            image: []
            for image in index.images
            if image not in lists.by_image and not image.is_relative_to(base)
        }
    return lists


def _find_base_directory(config: YoloConfig) -> Path:
    """Return `path` if it holds any split. It often names a directory on another machine."""
    root = config.fields.get("path")
    for base in _iterate_locations(root, config.path.parent) if isinstance(root, str) and root else ():
        if any(any(_iterate_locations(entry, base)) for _, _, entry in config.get_split_entries()):
            return base
    return config.path.parent


def _get_literal_locations(entry: str, base: Path) -> list[Path]:
    parts = PureWindowsPath(entry).parts  # splits at either kind of slash
    # Roboflow writes "../train" for a directory beside data.yaml, so that meaning comes first.
    inside = base.joinpath(*(part for part in parts if part != ".."))
    return (
        [Path(entry)]
        if Path(entry).is_absolute()
        else [inside, Path(os.path.normpath(base.joinpath(*parts)))]
    )


def _iterate_locations(entry: str, base: Path) -> Iterator[Path]:
    """Yield the existing paths that `entry` can mean: as written, then without its leading directories."""
    parts = [part for part in PureWindowsPath(entry).parts if part != ".."]
    splits = [parse_split_name(get_directory_key(part.removesuffix(".txt"))) for part in parts]
    # "valid/images" is not "images".
    last_start = max((start for start, split in enumerate(splits) if split), default=len(parts) - 1)
    shortened = (base.joinpath(*parts[start:]) for start in range(1, last_start + 1))
    return filter(os.path.exists, (*_get_literal_locations(entry, base), *shortened))
