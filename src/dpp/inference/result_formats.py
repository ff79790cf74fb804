"""One result as text in each of the formats that `dpp detect` writes."""

import csv
import io
import json
from collections.abc import Iterable

from dpp.inference.detections import Detections

CSV_COLUMNS = (
    *("source", "page", "frame", "timestamp", "track_id"),
    *("name", "category_id", "score", "x1", "y1", "x2", "y2"),
)
CSV_HEADER = "\ufeff" + ",".join(CSV_COLUMNS) + "\r\n"  # Excel needs the byte order mark to read UTF-8


def format_csv_rows(detections: Detections) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(
        [_escape_formula(record.get(column)) for column in CSV_COLUMNS] for record in detections.to_records()
    )
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """A spreadsheet evaluates a cell that starts with one of these characters, even a quoted one."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def format_yolo_names(detections: Detections) -> str:
    return "".join(" ".join(category.name.splitlines()) + "\n" for category in detections.classes)


def format_yolo_rows(detections: Detections) -> str:
    boxes = detections.boxes / ([detections.width, detections.height] * 2)
    return "".join(
        f"{label} {(left + right) / 2:.6f} {(top + bottom) / 2:.6f} {right - left:.6f} {bottom - top:.6f}\n"
        for label, (left, top, right, bottom) in zip(detections.labels, boxes.tolist(), strict=True)
    )


def format_coco_records(detections: Detections, image_id: int | str) -> Iterable[str]:
    for record in detections.to_records():
        yield json.dumps(
            {
                "image_id": image_id,
                "file_name": detections.source,
                "category_id": record["category_id"],
                "bbox": _convert_to_xywh(record),
                "score": record["score"],
            }
        )


def format_mot_rows(detections: Detections, frame_index: int) -> str:
    """MOTChallenge counts frames from 1, and has -1 for the 3D position."""
    return "".join(
        ",".join(
            map(
                str,
                [frame_index + 1, record["track_id"], *_convert_to_xywh(record), record["score"], -1, -1, -1],
            )
        )
        + "\n"
        for record in detections.to_records()
    )


def _convert_to_xywh(record: dict[str, float]) -> list[float]:
    left, top = record["x1"], record["y1"]
    return [left, top, round(record["x2"] - left, 3), round(record["y2"] - top, 3)]
