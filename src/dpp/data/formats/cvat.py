"""CVAT XML 1.1, for images and for video frames."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from dpp.data.dataset import parse_split_name
from dpp.data.image_index import ImageIndex, get_directory_key
from dpp.data.parsing import parse_class_name, parse_number
from dpp.data.records import (
    Corners,
    LabelledBox,
    LabelRecord,
    LabelSet,
    compute_envelope,
    compute_rotated_envelope,
    merge_groups,
)
from dpp.data.splits import infer_index_splits
from dpp.errors import DppError
from dpp.spec import Category

_BOXLESS_LABEL_TYPES = ("tag", "points", "polyline", "skeleton", "cuboid")


def is_cvat(document: Element) -> bool:
    return document.tag == "annotations" and any(child.tag in ("image", "track") for child in document)


def read_cvat(documents: dict[Path, Element], index: ImageIndex) -> LabelSet:
    labels = LabelSet("CVAT", is_sidecar=False, files=set(documents))
    for path, file_split in infer_index_splits(list(documents), index).items():
        document = documents[path]
        names = [
            parse_class_name(label.findtext("name") or "", f"{path}, <labels>")
            for label in document.iterfind("meta/*/labels/label")
            if label.findtext("type") not in _BOXLESS_LABEL_TYPES
        ]
        # CVAT's own COCO export numbers them so.
        labels.class_lists.append([Category(id=key, name=name) for key, name in enumerate(names, 1)])
        for image in (*document.iterfind("image"), *_convert_tracks(document, path, index)):
            record = LabelRecord(path, image.get("name", ""))
            subset = image.get("subset") or document.findtext("meta/*/subset") or ""
            record.split = parse_split_name(get_directory_key(subset)) or file_split
            with record.capture_error():
                _read_image(image, record)
            labels.records.append(record)
    return labels


def _convert_tracks(document: Element, path: Path, index: ImageIndex) -> Iterator[Element]:
    """Yield an <image> element per video frame."""
    frames: dict[str, list[Element]] = defaultdict(list)
    for track in document.iterfind("track"):
        for shape in track:
            if shape.get("outside") != "1":
                frame = int(parse_number(shape.get("frame"), f"{path}, track {track.get('id')}, frame"))
                shape.set("label", track.get("label", ""))
                frames[f"frame_{frame:06}"].append(shape)
    # A frame that no track visits has no object.
    for image in index.images if frames else ():
        if image.stem.startswith("frame_") and image.is_relative_to(path.parent):
            frames.setdefault(image.stem, [])
    size = {tag: document.findtext(f"meta//original_size/{tag}") or "0" for tag in ("width", "height")}
    for name, shapes in sorted(frames.items()):
        element = Element("image", {"name": name, **size})
        element.extend(shapes)
        yield element


def _read_image(image: Element, record: LabelRecord) -> None:
    location = f"{record.label_file}, image {record.image_name!r}"
    width, height = (parse_number(image.get(key, 0), f"{location}, {key}") for key in ("width", "height"))
    record.declared_size = width, height
    parts = []
    for shape in image:
        if (corners := _read_corners(shape, f"{location}, <{shape.tag}>")) is None:
            record.boxless_shapes += (shape.tag,)
            continue
        # Grouped polygons and masks are the parts of one object.
        group_id = shape.get("group_id") if shape.tag in ("polygon", "mask") else None
        name = parse_class_name(shape.get("label", ""), location)
        parts.append((None if group_id == "0" else group_id, LabelledBox(corners, name)))
    record.boxes = merge_groups(parts)


def _read_corners(shape: Element, location: str) -> Corners | None:
    def read_numbers(*keys: str) -> Iterable[float]:
        return [parse_number(shape.get(key), f"{location}, {key}") for key in keys]

    degrees = parse_number(shape.get("rotation", 0), f"{location}, rotation")
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = read_numbers("xtl", "ytl", "xbr", "ybr")
            return compute_rotated_envelope((x1, y1, x2, y2), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = read_numbers("cx", "cy", "rx", "ry")
            corners = x - radius_x, y - radius_y, x + radius_x, y + radius_y
            return compute_rotated_envelope(corners, degrees, is_ellipse=True)
        case "mask":
            x, y, width, height = read_numbers("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "polygon":
            points = [point.split(",") for point in shape.get("points", "").split(";")]
            if any(len(point) != 2 for point in points):
                raise DppError(f"{location}: points must have the form x,y;x,y;x,y")
            return compute_envelope([parse_number(value, location) for value in point] for point in points)
    return None
