"""Scored detections as a COCO results file, with the data's own ids."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpp.data.dataset import Sample
from dpp.errors import DppError
from dpp.evaluation.classes import ClassMapping
from dpp.evaluation.scoring import ScoredSplit
from dpp.files import write_atomically
from dpp.spec import Category

_RECORD_START = '{"score": '


def _get_image_id(sample: Sample) -> int | str:
    return sample.name if sample.image_id is None else sample.image_id


def validate_results_path(path: Path, samples: Sequence[Sample]) -> None:
    """Refuse to replace anything but an earlier results file, such as the labels themselves."""
    if path.is_dir():
        raise DppError(f"--coco {path} is a directory; pass a file name such as results.json")
    if path.exists():
        with path.open(errors="replace") as file:
            start = file.read(len(_RECORD_START) + 1)
        if start not in ("", "[]", f"[{_RECORD_START}"):
            raise DppError(f"--coco {path} exists and is not a results file of dpp eval; choose another name")
    if len(set(map(_get_image_id, samples))) < len(samples):
        raise DppError(
            "--coco needs unique image ids, but this split's files repeat them; pass one COCO file as DATA"
        )


def write_coco_results(
    path: Path, scored: ScoredSplit, mapping: ClassMapping, classes: Sequence[Category]
) -> None:
    """A class that `--class-map` merged takes the id of its first member."""
    category_ids = [classes[label].id for label in np.unique(mapping.data_labels, return_index=True)[1]]
    images, labels, boxes, scores = scored.analysis.matches.detections
    boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        file.write("[")
        for position, row in enumerate(np.lexsort((-scores, images))):
            record = {
                "score": scores[row],
                "image_id": _get_image_id(scored.samples[images[row]]),
                "category_id": category_ids[labels[row]],
                "bbox": boxes[row].tolist(),
            }
            file.write((",\n" if position else "") + json.dumps(record))
        file.write("]")
