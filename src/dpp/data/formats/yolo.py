"""YOLO text labels: one file per image, with class names from a data.yaml or a class list."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np

from dpp.data.file_index import normalize_name
from dpp.data.formats.yolo_config import YoloConfig
from dpp.data.image_index import ImageIndex
from dpp.data.parsing import parse_class_name, parse_number, read_lines
from dpp.data.records import Corners, LabelledBox, LabelRecord, LabelSet, compute_envelope
from dpp.errors import DppError
from dpp.spec import Category

type ClassNames = dict[int, str]

# Boxes overhang a little; values far above 1 are pixels.
_MAX_FRACTION = 1.5
_LIKELY_CLASS_LIST = re.compile(r"(labels|names|(class|label)_?(names|list))\.txt", re.IGNORECASE)
_MIN_POSE_ROWS, _POSE_SAMPLE_SIZE = 5, 200
_ROW_PATTERN = re.compile(r"\S+[\s,;]+-?[\d.]+")


def is_class_list(path: Path) -> bool:
    return normalize_name(path.name) == "classes.txt" or path.suffix.lower() in (".names", ".labels")


def read_yolo(
    files: Sequence[Path], config: YoloConfig | None, index: ImageIndex, has_other_labels: bool
) -> LabelSet:
    """Read the label files and class lists among `files`. Without class names, indices serve as names."""
    list_paths = _find_class_lists(files, config, index)
    candidates = [path for path in files if not is_class_list(path) and path.suffix.lower() == ".txt"]
    labels = LabelSet("YOLO", is_sidecar=True, files={config.path} if config else set())
    candidates += _find_external_labels(index, set(candidates))
    candidates = [path for path in candidates if index.has_name(path.stem)]
    if not candidates or (has_other_labels and not (config or list_paths)):
        return labels
    class_lists = _read_class_lists(list_paths, config)
    keypoint_value_count = config.read_keypoint_value_count() if config else 0

    lists_below = defaultdict(list)
    for path in class_lists:
        for ancestor in path.parents:
            lists_below[ancestor].append(path)

    @cache
    def find_class_names(directory: Path) -> ClassNames | None:
        """Return the class list nearest to `directory`."""
        for ancestor in (directory, *directory.parents):
            if paths := lists_below.get(ancestor):
                paths = [path for path in paths if path.parent == ancestor] or paths
                _require_agreement({path: class_lists[path] for path in paths})
                return max((class_lists[path] for path in paths), key=len)
        return None

    polygons: list[list[float]] = []
    for path in candidates:
        record, names = LabelRecord(path, is_normalized=True), find_class_names(path.parent)
        with record.capture_error():
            rows = [(number, text) for number, text in read_lines(path) if not text.startswith("#")]
            is_caption = rows and not any(_ROW_PATTERN.match(text) for _, text in rows)
            if is_caption and (has_other_labels or not class_lists):
                continue
            for number, text in rows:
                location = f"{path}, line {number}"
                record.boxes.append(_read_row(text, names, keypoint_value_count, location))
                if not keypoint_value_count and len(polygons) < _POSE_SAMPLE_SIZE and len(text.split()) > 6:
                    polygons.append([parse_number(word, location) for word in text.split()[1:]])
        labels.records.append(record)
    _refuse_undeclared_poses(polygons, index.root)
    labels.files |= {*class_lists, *(record.label_file for record in labels.records)}
    if not class_lists:
        ids = {int(box.class_name) for record in labels.records for box in record.boxes}
        class_lists[index.root] = {key: str(key) for key in ids}
        labels.problems.append(("no data.yaml or classes.txt, so indices name the classes", str(index.root)))
    labels.class_lists = [
        [Category(id=key, name=name) for key, name in sorted(class_lists[path].items())]
        for path in sorted(
            class_lists, key=lambda path: index.get_directory(path).split not in (None, "train")
        )
    ]
    return labels


def _find_class_lists(files: Sequence[Path], config: YoloConfig | None, index: ImageIndex) -> list[Path]:
    """Return the list that `config` names, else those with a conventional name, else with a likely one."""
    stated_name = config.get_class_list_name() if config else None
    paths = [path for path in files if path.name == stated_name] or list(filter(is_class_list, files))
    if paths or (config and config.read_class_names()):
        return paths
    return [
        path for path in files if _LIKELY_CLASS_LIST.fullmatch(path.name) and not index.has_name(path.stem)
    ]


def _find_external_labels(index: ImageIndex, known: set[Path]) -> Iterator[Path]:
    """Yield the label files of images that a data.yaml lists outside the directory that was walked."""
    for image in index.external_images:
        parts = image.with_suffix(".txt").parts
        positions = [
            i for i, part in enumerate(parts[:-1]) if normalize_name(part) in ("images", "jpegimages")
        ]
        mirrored = [Path(*parts[:i], "labels", *parts[i + 1 :]) for i in positions[-1:]]
        yield from (path for path in (*mirrored, Path(*parts)) if path not in known and path.is_file())


def _read_class_lists(paths: Sequence[Path], config: YoloConfig | None) -> dict[Path, ClassNames]:
    class_lists = {path: _read_class_list(path) for path in paths}
    if config:
        if names := config.read_class_names():
            _require_agreement({config.path: names, **class_lists})
            class_lists = dict.fromkeys((config.path, *class_lists), names)
        count = config.read_class_count()
        if count and not class_lists:
            class_lists[config.path] = {key: str(key) for key in range(count)}
        for path, names in class_lists.items():
            if count and count != len(names):
                raise DppError(
                    f"{config.path} states {count} classes, but {path} names {len(names)}; correct one"
                )
    for path, names in class_lists.items():
        if not names:
            raise DppError(f"{path} is empty; it must have one class name per line")
        if len(set(names.values())) < len(names):
            raise DppError(f"{path}: two classes share a name; give each its own")
    return class_lists


def _read_class_list(path: Path) -> ClassNames:
    names = {}
    for key, (number, text) in enumerate(read_lines(path)):
        if number != key + 1:
            raise DppError(
                f"{path}, line {key + 1} is blank, so {text!r} could be class {key} or {number - 1}; "
                "delete the line or name its class"
            )
        names[key] = parse_class_name(text, f"{path}, line {number}")
    return names


def _require_agreement(class_lists: dict[Path, ClassNames]) -> None:
    """Lists may differ in length: LabelImg appends to its list as classes appear."""
    first_statements: dict[int, tuple[str, Path]] = {}
    for path, names in class_lists.items():
        for key, name in names.items():
            other_name, other_path = first_statements.setdefault(key, (name, path))
            if normalize_name(other_name) != normalize_name(name):
                raise DppError(
                    f"Class {key} is {other_name!r} in {other_path}, but {name!r} in {path}; "
                    "correct or remove one of them"
                )


def _refuse_undeclared_poses(polygons: Sequence[Sequence[float]], root: Path) -> None:
    """A box with x, y keypoints has a polygon's syntax, and would give a wrong box."""
    if len(polygons) < _MIN_POSE_ROWS or len(set(map(len, polygons))) > 1:
        return
    rows = np.array(polygons)
    centers, half_sizes = rows[:, None, :2], rows[:, None, 2:4] / 2
    points = rows[:, 4:].reshape(len(rows), -1, 2)
    is_in_box = (abs(points - centers) <= 1.2 * half_sizes).all(2) | (points == 0).all(2)  # 0, 0: unlabelled
    is_in_image = (abs(centers - 0.5) + half_sizes <= 0.51).all((1, 2))
    # Two adjacent vertices of a polygon are near each other, unlike a box's center and its size.
    is_far = abs(rows[:, :2] - rows[:, 2:4]).max(1) > np.ptp(np.hstack([centers, points]), axis=1).max(1)
    if (is_in_box.all(1) & is_in_image).mean() >= 0.9 and is_far.any():
        raise DppError(
            f"{root}: the YOLO rows look like boxes with {points.shape[1]} keypoints, not like polygons; "
            f"add `kpt_shape: [{points.shape[1]}, 2]` to data.yaml"
        )


def _read_row(text: str, names: ClassNames | None, keypoint_value_count: int, location: str) -> LabelledBox:
    words = text.split()
    key, *values = (parse_number(word, location) for word in words)
    if names is None and not (key.is_integer() and key >= 0):
        raise DppError(f"{location}: class {key:g} is not an index from 0")
    if names is not None and key not in names:
        raise DppError(f"{location}: class {key:g} is not among the {len(names)} named classes")
    # CVAT appends a track id.
    has_track_id = len(values) == 5 + keypoint_value_count and words[-1].isdecimal()
    corners: Corners
    if len(values) in (4, 4 + keypoint_value_count) or has_track_id:
        x, y, width, height = values = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0 and not keypoint_value_count:
        corners = compute_envelope(batched(values, 2, strict=True))
    else:
        extra = f"and {keypoint_value_count} keypoint values" if keypoint_value_count else "or a polygon"
        raise DppError(f"{location}: expected `class x y width height` {extra}, not {len(words)} values")
    if max(values) > _MAX_FRACTION:
        raise DppError(
            f"{location}: {max(values):g} looks like pixels, or like a keypoint's visibility without "
            "`kpt_shape` in data.yaml; YOLO coordinates are fractions from 0 to 1"
        )
    return LabelledBox(corners, str(int(key)) if names is None else names[int(key)])
