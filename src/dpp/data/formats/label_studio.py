"""Label Studio's JSON and JSON-MIN exports."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from msgspec import Struct, ValidationError, convert

from dpp.data.image_index import ImageIndex
from dpp.data.images import IMAGE_SUFFIXES
from dpp.data.parsing import JsonDocument, parse_class_name
from dpp.data.records import (
    Corners,
    LabelledBox,
    LabelRecord,
    LabelSet,
    compute_envelope,
    compute_rotated_envelope,
)
from dpp.data.splits import infer_index_splits
from dpp.errors import DppError

_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")

type _Region = dict[str, Any]  # a result's value and original size, as JSON-MIN has them


class _Result(Struct):
    value: dict[str, Any] = {}
    id: Any = None
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None


class _Task(Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


class _TaskKeys(Struct):
    data: Any = None
    annotations: Any = None
    annotation_id: Any = None  # JSON-MIN


class _Geometry(Struct, rename="camel"):
    """In percent of the image's size."""

    x: float = 0
    y: float = 0
    width: float | None = None
    height: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] = []


def is_label_studio(document: JsonDocument) -> bool:
    try:
        tasks = document.decode(list[_TaskKeys]) if document.is_list else []
    except DppError:
        return False
    return any((task.data and task.annotations) or task.annotation_id for task in tasks)


def read_label_studio(documents: Sequence[JsonDocument], index: ImageIndex) -> LabelSet:
    splits = infer_index_splits([document.path for document in documents], index)
    labels = LabelSet("Label Studio", is_sidecar=False)
    original_names = {_get_upload_name(image.name): image.name for image in index.images} if documents else {}
    for document in documents:
        records = []
        for position, task in enumerate(document.decode(list[dict[str, Any]])):
            location = f"{document.path}, task {task.get('id', position)}"
            with _locate_validation_error(location):
                for name, regions in _iterate_annotations(task):
                    # The server prefixes each upload's name; the user's copy may lack the prefix.
                    if not index.has_name(unquote(name)):
                        name = _UPLOAD_PREFIX.sub("", name)
                    if not index.has_name(unquote(name)):
                        directory, slash, upload_name = unquote(name).rpartition("/")
                        name = directory + slash + original_names.get(upload_name, upload_name)
                    record = LabelRecord(document.path, name, split=splits[document.path], is_normalized=True)
                    with record.capture_error(), _locate_validation_error(location):
                        _read_regions(regions, record, location)
                    records.append(record)
        # Otherwise it is the export of another task, such as classification.
        if any(record.boxes or record.error for record in records):
            labels.records += records
            labels.files.add(document.path)
    return labels


def _get_upload_name(file_name: str) -> str:
    """Return the name under which the server stores an upload: "a b (1).jpg" becomes "a_b_1.jpg"."""
    return re.sub(r"[^-\w.]", "", file_name.replace(" ", "_"))


@contextmanager
def _locate_validation_error(location: str) -> Iterator[None]:
    try:
        yield
    except (ValidationError, UnicodeEncodeError) as error:
        raise DppError(f"{location}: {error}") from error


def _iterate_annotations(fields: dict[str, Any]) -> Iterator[tuple[str, list[_Region]]]:
    """Yield the image's name and regions per submitted annotation. Predictions are not labels."""
    if "annotation_id" in fields:
        lists = (value for value in fields.values() if isinstance(value, list))
        yield _find_image_name(fields), [item for items in lists for item in items if isinstance(item, dict)]
    elif "data" in fields:
        task = convert(fields, _Task, strict=False)
        submitted = [annotation for annotation in task.annotations if not annotation.was_cancelled]
        for annotation in [item for item in submitted if item.ground_truth] or submitted:
            # A region's geometry and its classes can be separate results with one id.
            regions: dict[object, _Region] = {}
            for position, result in enumerate(annotation.result):
                size = {"original_width": result.original_width, "original_height": result.original_height}
                regions.setdefault(str(result.id or position), size).update(result.value)
            yield _find_image_name(task.data), list(regions.values())


def _find_image_name(fields: dict[str, Any]) -> str:
    """Return the first image path. The labelling configuration names that field, most often "image"."""
    for value in (fields.get("image"), *fields.values()):
        if isinstance(value, str):
            # Local files are served as /data/local-files/?d=PATH; other URLs can end in a signature.
            name = value.partition("?d=")[2] or value.partition("?")[0]
            if name.lower().endswith(tuple(IMAGE_SUFFIXES)):
                return name
    return str(fields.get("image", ""))[:200]


def _read_regions(regions: Sequence[_Region], record: LabelRecord, location: str) -> None:
    for region in regions:
        size = convert(
            [region.get(f"original_{side}") or 0 for side in ("width", "height")], tuple[float, float]
        )
        corners = _read_corners(convert(region, _Geometry, strict=False), size, location)
        if corners is None:
            record.boxless_shapes += ("region without a box",)
            continue
        if not math.isfinite(sum(corners)):
            raise DppError(f"{location}: a region's coordinates must be finite, not {corners}")
        names = next((region[key] for key in _CLASS_KEYS if region.get(key)), [""])
        for name in convert(names, list[str]):
            record.boxes.append(LabelledBox(corners, parse_class_name(name, location)))


def _read_corners(shape: _Geometry, size: tuple[float, float], location: str) -> Corners | None:
    """Return fractions of the image's size."""
    if shape.rotation and not (all(size) and math.isfinite(shape.rotation)):
        raise DppError(
            f"{location}: a rotated region needs a finite angle, original_width and original_height"
        )
    x, y, is_ellipse = shape.x, shape.y, False
    if shape.points:
        corners = compute_envelope(shape.points)
    elif shape.width is not None and shape.height is not None:
        corners = x, y, x + shape.width, y + shape.height
    elif is_ellipse := shape.radius_x is not None and shape.radius_y is not None:
        radius_x, radius_y = shape.radius_x or 0, shape.radius_y or 0
        corners = x - radius_x, y - radius_y, x + radius_x, y + radius_y
    else:
        return None
    # Rotation is about (x, y), and needs equal units on both axes.
    aspect = size[0] / size[1] if all(size) else 1
    x1, y1, x2, y2 = corners
    x1, y1, x2, y2 = compute_rotated_envelope(
        (x1 * aspect, y1, x2 * aspect, y2), shape.rotation or 0, (x * aspect, y), is_ellipse
    )
    return x1 / aspect / 100, y1 / 100, x2 / aspect / 100, y2 / 100
