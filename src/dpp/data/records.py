"""What the format readers produce: each label file's statements about each image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct, structs

from dpp.errors import DppError
from dpp.spec import Category

type Corners = tuple[float, float, float, float]  # x1, y1, x2, y2


class LabelledBox(Struct, frozen=True, gc=False):
    """An `Annotation` whose class is still a name. A Struct, since an index can have millions."""

    corners: Corners
    class_name: str
    crowd: bool = False
    difficult: bool = False
    area: float | None = None


@dataclass(slots=True)
class LabelRecord:
    """The labels of one image in one file."""

    label_file: Path
    image_name: str = ""  # as the file states it
    boxes: list[LabelledBox] = field(default_factory=list)
    declared_size: tuple[float, float] = (0, 0)  # zero if the file states none
    split: str | None = None  # only if the file states one
    image_id: int | str | None = None
    is_normalized: bool = False  # corners are fractions of the image's size
    may_declare_stored_size: bool = False  # the size before EXIF transposition, unlike the boxes
    boxless_shapes: tuple[str, ...] = ()  # points, lines and tags
    file_classes: frozenset[str] = frozenset()  # normalized names, if the file has a class list
    error: str | None = None
    image: Path | None = None  # set by pairing

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Keep a parsing error with its image; `assembly` decides whether it stops the job."""
        try:
            yield
        except DppError as error:
            self.error = str(error)


@dataclass
class LabelSet:
    """Everything read in one format."""

    format: str
    is_sidecar: bool  # one file per image, named after it
    records: list[LabelRecord] = field(default_factory=list)
    class_lists: list[list[Category]] = field(default_factory=list)  # as declared; earlier ids win
    files: set[Path] = field(default_factory=set)  # every file that the reader accounted for
    problems: list[tuple[str, str]] = field(default_factory=list)
    is_authoritative: bool = False  # named by a data.yaml, so other formats need not agree

    def add_sidecar(self, record: LabelRecord) -> None:
        self.records.append(record)
        self.files.add(record.label_file)


def compute_envelope(points: Iterable[Sequence[float]]) -> Corners:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_envelope(
    corners: Corners, degrees: float, pivot: tuple[float, float] | None = None, is_ellipse: bool = False
) -> Corners:
    """Return the box around a rectangle or an ellipse rotated clockwise about `pivot` (default: center)."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y, half_width, half_height = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    if pivot:
        dx, dy = x - pivot[0], y - pivot[1]
        x, y = pivot[0] + dx * cos - dy * sin, pivot[1] + dx * sin + dy * cos
    extent_x, extent_y = (
        math.hypot(first, second) if is_ellipse else abs(first) + abs(second)
        for first, second in ((half_width * cos, half_height * sin), (half_width * sin, half_height * cos))
    )
    return x - extent_x, y - extent_y, x + extent_x, y + extent_y


def merge_groups(parts: Iterable[tuple[object, LabelledBox]]) -> list[LabelledBox]:
    """Return one box per object: parts with the same class and group id (not None) are one object."""
    boxes: dict[object, LabelledBox] = {}
    for index, (group_id, box) in enumerate(parts):
        key = index if group_id is None else (group_id, box.class_name)
        if other := boxes.get(key):
            points = (other.corners[:2], other.corners[2:], box.corners[:2], box.corners[2:])
            box = structs.replace(other, corners=compute_envelope(points))
        boxes[key] = box
    return list(boxes.values())
