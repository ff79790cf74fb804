"""COCO JSON: the official layout, and Roboflow, CVAT and Label Studio exports."""

from itertools import batched
from math import isfinite
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert

from dpp.data.classes import normalize_class_name
from dpp.data.image_index import ImageIndex
from dpp.data.parsing import JsonDocument, parse_class_name, parse_number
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
from dpp.spec import Category

_DETECTRON_XYXY_MODE = 0


class _Image(Struct, gc=False):
    id: int | str
    file_name: str | None = None
    coco_url: Any = None  # LVIS has no file_name
    width: float | None = None
    height: float | None = None


class _Annotation(Struct, gc=False):
    image_id: int | str | None = None
    category_id: int | str | None = None
    bbox: tuple[float | None, ...] | None = None
    bbox_mode: Any = None
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    attributes: Any = None


class _Category(Struct):
    id: int
    name: str | int
    supercategory: Any = None


class CocoIndex(Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] | None = None
    info: Any = None


class _Mask(Struct, gc=False):
    segmentation: Any = None


class _Masks(Struct):
    annotations: list[_Mask]


def is_other_coco_task(path: Path) -> bool:
    """Whether this is an official file with boxes that are not for detection, beside one that is."""
    for prefix in ("person_keypoints_", "stuff_"):
        if path.name.startswith(prefix):
            return any(path.parent.glob("instances_*.json"))
    return False


def is_coco(document: JsonDocument) -> bool:
    return {"images", "annotations"} <= document.keys


def read_coco(contents: dict[Path, CocoIndex], index: ImageIndex) -> LabelSet:
    splits = infer_index_splits(list(contents), index)
    labels = LabelSet("COCO", is_sidecar=False, files=set(contents))
    class_lists, used_names, parent_names = {}, set(), set()
    for path, content in contents.items():
        names = _read_class_names(content, path)
        labels.records += _read_records(content, path, names, splits[path])
        used_ids = {_normalize_id(key) for key in {item.category_id for item in content.annotations}}
        used_names |= {name for key, name in names.items() if key in used_ids}
        parent_names |= {
            str(item.supercategory) for item in content.categories or [] if item.supercategory != item.name
        }
        # Roboflow's unused parent category may share its name with a real class, whose id must win.
        class_lists[path] = sorted(names.items(), key=lambda item: item[0] not in used_ids)
    unused_parents = parent_names - used_names
    labels.class_lists = [
        [Category(id=key, name=name) for key, name in class_lists[path] if name not in unused_parents]
        for path in sorted(contents, key=lambda path: splits[path] != "train")
    ]
    return labels


def decode_coco_index(document: JsonDocument) -> CocoIndex | None:
    """Return None for the index of a task without boxes, such as classification."""
    content = document.decode(CocoIndex)
    if not all(annotation.bbox for annotation in content.annotations):
        for annotation, mask in zip(content.annotations, document.decode(_Masks).annotations, strict=True):
            annotation.bbox = annotation.bbox or _compute_polygon_bbox(mask.segmentation)
    has_boxes = any(annotation.bbox for annotation in content.annotations)
    return content if has_boxes or not content.annotations else None


def _compute_polygon_bbox(segmentation: Any) -> tuple[float, ...] | None:
    try:
        polygons = convert(segmentation, list[list[float]])
        x1, y1, x2, y2 = compute_envelope(pair for flat in polygons for pair in batched(flat, 2, strict=True))
    except ValidationError, ValueError:
        return None
    return x1, y1, x2 - x1, y2 - y1


def _normalize_id(value: int | str | None) -> int | str | None:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else value


def _read_class_names(content: CocoIndex, path: Path) -> dict[int, str]:
    names: dict[int, str] = {}
    for position, category in enumerate(content.categories or []):
        name = parse_class_name(str(category.name), f"{path}, categories.{position}")
        if names.setdefault(category.id, name) != name:
            raise DppError(
                f"{path}: the categories {names[category.id]!r} and {name!r} share the id {category.id}; "
                "give each its own"
            )
    return names


def _read_records(
    content: CocoIndex, path: Path, names: dict[Any, str], split: str | None
) -> list[LabelRecord]:
    is_label_studio = isinstance(content.info, dict) and content.info.get("contributor") == "Label Studio"
    file_classes = frozenset(map(normalize_class_name, names.values()))
    records: dict[int | str | None, LabelRecord] = {}
    for position, image in enumerate(content.images):
        if not isinstance(name := image.file_name or image.coco_url, str):
            raise DppError(f"{path}: images.{position} has no file_name")
        image_id, size = _normalize_id(image.id), (image.width or 0, image.height or 0)
        record = LabelRecord(
            path,
            name,
            [],
            size,
            split,
            image_id,
            may_declare_stored_size=is_label_studio,
            file_classes=file_classes,
        )
        if (other := records.setdefault(image_id, record)).image_name != name:
            raise DppError(
                f"{path}: the images {other.image_name!r} and {name!r} share the id {image_id!r}; "
                "give each its own"
            )
    for position, item in enumerate(content.annotations):
        if (owner := records.get(item.image_id) or records.get(_normalize_id(item.image_id))) is None:
            # Reported like any labels whose image is missing.
            owner = records[item.image_id] = LabelRecord(path, f"unlisted image_id {item.image_id!r}")
        if not item.bbox:
            owner.boxless_shapes += ("annotation without a bbox",)
            continue
        try:
            if (name := names.get(item.category_id) or names.get(_normalize_id(item.category_id))) is None:
                raise DppError(f" has the unlisted category_id {item.category_id!r}")
            box = LabelledBox(_read_corners(item), name, bool(item.iscrowd), bool(item.ignore), item.area)
            owner.boxes.append(box)
        except DppError as error:
            owner.error = owner.error or f"{path}: annotations.{position}{error}"
    return list(records.values())


def _read_corners(annotation: _Annotation) -> Corners:
    bbox: Any = annotation.bbox
    if len(bbox) != 4 or None in bbox or not isfinite(sum(bbox)):
        raise DppError(f".bbox must be the four numbers [x, y, width, height], not {list(bbox)!s:.80}")
    x, y, width, height = bbox
    if annotation.bbox_mode == _DETECTRON_XYXY_MODE:
        return x, y, width, height
    corners = x, y, x + width, y + height
    # CVAT states the box before its rotation.
    if isinstance(annotation.attributes, dict) and (degrees := annotation.attributes.get("rotation")):
        return compute_rotated_envelope(corners, parse_number(degrees, ".attributes.rotation"))
    return corners
