"""LabelMe JSON: one file per image."""

import math

from msgspec import Struct, field

from dpp.data.parsing import JsonDocument, parse_class_name
from dpp.data.records import LabelledBox, LabelRecord, compute_envelope, merge_groups
from dpp.errors import DppError

_BOXLESS_SHAPES = ("point", "points", "line", "linestrip")


class _Shape(Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # early versions have polygons only
    group_id: int | str | None = None
    difficult: bool | None = None


class _Document(Struct):
    shapes: list[_Shape]
    image_path: str | None = field(default=None, name="imagePath")
    width: float | None = field(default=None, name="imageWidth")
    height: float | None = field(default=None, name="imageHeight")


def is_labelme(document: JsonDocument) -> bool:
    return {"shapes", "imagePath"} <= document.keys


def read_labelme_record(document: JsonDocument) -> LabelRecord:
    record, parts = LabelRecord(document.path), []
    with record.capture_error():
        content = document.decode(_Document)
        record.image_name = content.image_path or ""
        record.declared_size = content.width or 0, content.height or 0
        for position, shape in enumerate(content.shapes):
            location, points = f"{document.path}, shapes.{position}", shape.points
            if shape.shape_type in _BOXLESS_SHAPES:
                record.boxless_shapes += (shape.shape_type,)
                continue
            if len(points) < 2 or not math.isfinite(sum(map(sum, points))):
                raise DppError(f"{location}: a shape needs two or more finite points, not {points!s:.80}")
            if shape.shape_type == "circle":
                (x, y), radius = points[0], math.dist(points[0], points[1])
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            name = parse_class_name(str(shape.label), location)
            box = LabelledBox(compute_envelope(points), name, difficult=bool(shape.difficult))
            # Grouped polygons and masks are the parts of one object.
            parts.append((shape.group_id if shape.shape_type in (None, "polygon", "mask") else None, box))
        record.boxes = merge_groups(parts)
    return record
