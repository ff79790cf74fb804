"""Pascal VOC XML: one file per image."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from dpp.data.parsing import parse_class_name, parse_number
from dpp.data.records import LabelledBox, LabelRecord, compute_rotated_envelope


def read_voc_record(document: Element, path: Path) -> LabelRecord:
    record = LabelRecord(path, _get_text(document, "filename"))
    with record.capture_error():
        width, height = (
            parse_number(_get_text(document, f"size/{tag}") or 0, f"{path}, <{tag}>")
            for tag in ("width", "height")
        )
        record.declared_size = width, height
        for position, element in enumerate(document.iterfind("{*}object"), 1):
            record.boxes.append(_read_box(element, f"{path}, object {position}"))
    return record


def _get_text(element: Element, tag_path: str) -> str:
    return (element.findtext("/".join(f"{{*}}{tag}" for tag in tag_path.split("/"))) or "").strip()


def _read_box(element: Element, location: str) -> LabelledBox:
    def read_numbers(parent: str, *tags: str) -> list[float]:
        return [parse_number(_get_text(element, f"{parent}/{tag}"), f"{location}, <{tag}>") for tag in tags]

    name = parse_class_name(_get_text(element, "name"), location)
    if element.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, radians = read_numbers("robndbox", "cx", "cy", "w", "h", "angle")
        x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        degrees = math.degrees(radians)
    else:
        # As today's labelling tools write them, without the 1-based offset of the 2007 development kit.
        x1, y1, x2, y2 = read_numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
        rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT
        degrees = parse_number(rotation or 0, f"{location}, rotation")
    is_difficult = _get_text(element, "difficult").lower() in ("1", "true")
    return LabelledBox(compute_rotated_envelope((x1, y1, x2, y2), degrees), name, difficult=is_difficult)
