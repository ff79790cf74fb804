"""The report's pictures: the worst images and the likely label mistakes. Their number is bounded."""

import base64
import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from dpp.data.images import read_image
from dpp.evaluation.error_analysis import CLASSIFICATION, CORRECT, ERROR_KINDS, MISSED, NOT_SCORED
from dpp.evaluation.matching import Indices
from dpp.evaluation.scoring import ScoredSplit

MAX_GALLERY_IMAGES, MAX_MISTAKES = 120, 40
_WORST_IMAGE_COUNT = 60  # the rest of the gallery covers each class and kind of error
_MAX_SHAPES = 400  # per picture
_MAX_PARALLEL_PIXELS = 25_000_000  # larger images are decoded one at a time, to bound the memory
_GALLERY_SIDE, _CROP_SIDE = 800, 320

Region = tuple[int, int, int, int]


class Shape(NamedTuple):
    box: list[float]
    kind: str  # one of ERROR_KINDS, "correct" or "label"
    labels: list[int]  # the classes under which the filter shows it
    caption: str


class Picture(NamedTuple):
    name: str
    url: str
    region: Region  # the part of the image that is shown, in its pixels
    shapes: list[Shape]
    error_counts: dict[str, int]


def create_gallery(scored: ScoredSplit) -> list[Picture]:
    """Worst first."""
    analysis, (objects, detections, *_) = scored.analysis, scored.analysis.matches
    is_false = analysis.kinds < MISSED
    images = np.concatenate([detections.images[is_false], objects.images[analysis.is_missed]])
    labels = np.concatenate([detections.labels[is_false], objects.labels[analysis.is_missed]])
    kinds = np.concatenate([analysis.kinds[is_false], np.full(analysis.is_missed.sum(), MISSED)])

    def create_picture(image: int) -> Picture:
        sample = scored.samples[image]
        rows = np.flatnonzero((detections.images == image) & (analysis.kinds != NOT_SCORED))
        counts = np.bincount(kinds[images == image]).tolist()
        error_counts = {kind: count for kind, count in zip(ERROR_KINDS, counts, strict=False) if count}
        return _create_picture(
            scored, image, rows, (0, 0, sample.width, sample.height), _GALLERY_SIDE, error_counts
        )

    with _create_decoder_pool(scored) as pool:
        return list(pool.map(create_picture, _select_images(images, labels, kinds)))


def _create_decoder_pool(scored: ScoredSplit) -> ThreadPoolExecutor:
    max_pixel_count = max(sample.width * sample.height for sample in scored.samples)
    return ThreadPoolExecutor(4 if max_pixel_count <= _MAX_PARALLEL_PIXELS else 1)


def _select_images(images: Indices, labels: Indices, kinds: Indices) -> list[int]:
    """The arguments have one entry per error."""
    totals = Counter(images.tolist())
    worst = [image for image, _ in totals.most_common()]
    # Each filter gets its worst image before any gets its second worst.
    rankings: dict[tuple[int, int], list[int]] = {}
    for (image, label, kind), _ in Counter(
        zip(images.tolist(), labels.tolist(), kinds.tolist(), strict=True)
    ).most_common():
        for key in ((label, -1), (-1, kind), (label, kind)):
            rankings.setdefault(key, []).append(image)
    ordered = (rankings[key][:MAX_GALLERY_IMAGES] for key in sorted(rankings, key=min))
    covering = (image for tier in zip_longest(*ordered) for image in tier if image is not None)
    selected = list(dict.fromkeys([*worst[:_WORST_IMAGE_COUNT], *covering]))[:MAX_GALLERY_IMAGES]
    return sorted(selected, key=lambda image: -totals[image])


def create_mistake_crops(scored: ScoredSplit) -> list[Picture]:
    """Most confident first. The last shape of each is the detection."""
    detections = scored.analysis.matches.detections

    def create_crop(row: int) -> Picture:
        image, box = int(detections.images[row]), detections.boxes[row]
        limits = np.array([scored.samples[image].width, scored.samples[image].height])
        sides = np.minimum(max(2.5 * (box[2:] - box[:2]).max(), 96), limits).astype(int)
        corner = ((box[:2] + box[2:] - sides) / 2).clip(0, limits - sides).astype(int)
        return _create_picture(
            scored, image, np.array([row]), (*corner.tolist(), *(corner + sides).tolist()), _CROP_SIDE, {}
        )

    with _create_decoder_pool(scored) as pool:
        return list(pool.map(create_crop, scored.analysis.find_unlabelled_detections()[:MAX_MISTAKES]))


def _create_picture(
    scored: ScoredSplit, image: int, rows: Indices, region: Region, side: int, error_counts: dict[str, int]
) -> Picture:
    analysis, names, sample = scored.analysis, scored.class_names, scored.samples[image]
    objects, detections, *_ = analysis.matches
    columns = np.arange(*np.searchsorted(objects.images, [image, image + 1]))
    boxes = objects.boxes[columns]
    columns = columns[((boxes[:, 2:] > region[:2]) & (boxes[:, :2] < region[2:])).all(1)]
    shapes = []
    # Errors come last, so that they are drawn on top and survive the limit.
    for column in columns[np.argsort(analysis.is_missed[columns], kind="stable")][-_MAX_SHAPES // 2 :]:
        label, kind = int(objects.labels[column]), "missed" if analysis.is_missed[column] else "label"
        shapes.append(Shape(objects.boxes[column].round(1).tolist(), kind, [label], names[label]))
    for row in rows[np.argsort(analysis.kinds[rows] != CORRECT, kind="stable")][-_MAX_SHAPES // 2 :]:
        labels = [int(detections.labels[row])]
        if analysis.kinds[row] == CLASSIFICATION:
            labels.append(int(objects.labels[analysis.nearest_objects[row]]))
        kind = "correct" if analysis.kinds[row] == CORRECT else ERROR_KINDS[analysis.kinds[row]]
        caption = f"{names[labels[0]]} {detections.scores[row]:.2f}"
        shapes.append(Shape(detections.boxes[row].round(1).tolist(), kind, labels, caption))

    thumbnail, buffer = read_image(sample.path).crop(region), io.BytesIO()
    thumbnail.thumbnail((side, side))
    thumbnail.save(buffer, "JPEG", quality=70)
    url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return Picture(sample.name, url, region, shapes, error_counts)
