import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dpp.data.dataset import Annotation, Dataset
from dpp.evaluation import matching
from dpp.evaluation.error_analysis import ERROR_KINDS, analyze_errors
from dpp.evaluation.matching import match_detections
from dpp.evaluation.metrics import (
    compute_average_precision,
    compute_class_ap,
    compute_f1_curve,
    select_threshold,
)
from dpp.inference.engines.base import Predictions


def create_samples(images):
    dataset = Dataset(Path(), "test")
    for index, annotations in enumerate(images):
        dataset.add("val", Path(str(index)), (1000, 1000), annotations)
    return dataset.splits["val"]


def create_predictions(boxes, scores, labels):
    return Predictions(
        np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, dtype=int), np.arange(len(scores))
    )


def convert_to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def create_random_split(seed, has_ties):
    """Overlapping objects of three classes, more detections than COCO's cap, and tied IoUs and scores."""
    generator, images, predictions = np.random.default_rng(seed), [], []
    for _ in range(12):
        corners = generator.uniform(20, 100 if seed % 2 else 500, (generator.integers(12), 2))
        boxes = np.hstack([corners, corners + generator.uniform(40 if has_ties else 8, 200, corners.shape)])
        detected = np.repeat(boxes, generator.choice([0, 1, 3, 120], len(boxes)), axis=0)
        sides = np.tile(detected[:, 2:] - detected[:, :2], 2)
        detected += sides * generator.uniform(-0.3, 0.3, sides.shape) * generator.random((len(sides), 1))
        scores = generator.random(len(detected))
        if has_ties:
            boxes, detected, scores = (boxes / 16).round() * 16, (detected / 16).round() * 16, scores.round(1)
        images.append(
            [
                Annotation(
                    box, generator.integers(3), generator.random() < 0.15, area=generator.uniform(9, 140) ** 2
                )
                for box in boxes
            ]
        )
        predictions.append(create_predictions(detected, scores, generator.integers(4, size=len(scores))))
    return images, predictions


def run_pycocotools(images, predictions):
    annotations = [
        {
            "image_id": image,
            "category_id": row.label,
            "bbox": convert_to_xywh(row.box),
            "iscrowd": row.crowd,
            "area": row.area,
        }
        for image, rows in enumerate(images)
        for row in rows
    ]
    results = [
        {"image_id": image, "category_id": label, "bbox": convert_to_xywh(box), "score": score}
        for image, item in enumerate(predictions)
        for box, score, label, _ in zip(*item, strict=True)
    ]
    index = COCO()
    index.dataset = {
        "images": [{"id": key} for key in range(len(images))],
        "categories": [{"id": key} for key in range(4)],
        "annotations": [{"id": key, **row} for key, row in enumerate(annotations, 1)],
    }
    index.createIndex()
    oracle = COCOeval(index, index.loadRes(results), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    return oracle


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_ap_equals_pycocotools(seed, has_ties, monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_PER_CHUNK", 50)
    images, predictions = create_random_split(seed, has_ties)
    oracle = run_pycocotools(images, predictions)
    actual = compute_average_precision(create_samples(images), predictions, 4)
    expected = [100 * ap if ap >= 0 else None for ap in oracle.stats[:6].tolist()]
    assert list(actual[:6]) == pytest.approx(expected, abs=1e-9)
    assert actual.by_label[1] == pytest.approx(100 * oracle.eval["precision"][:, :, 1, 0, -1].mean())
    assert actual.by_label[3] is None


@pytest.mark.parametrize("seed", range(4))
def test_error_counts_add_up_to_pycocotools(seed):
    images, predictions = create_random_split(seed, has_ties=False)
    oracle = run_pycocotools(images, [item.where(item.scores >= 0.5) for item in predictions])
    records = [record for record in oracle.evalImgs if record and record["aRng"] == oracle.params.areaRng[0]]
    false_positives = sum(
        ((record["dtMatches"][0] == 0) & ~record["dtIgnore"][0]).sum() for record in records
    )
    false_negatives = sum(
        ((record["gtMatches"][0] == 0) & (record["gtIgnore"] == 0)).sum() for record in records
    )

    matches = match_detections(create_samples(images), predictions, 4)
    analysis = analyze_errors(matches, 0.5)
    errors = analysis.count_errors()
    assert errors.pop("missed") == false_negatives > 0
    assert sum(errors.values()) == false_positives > 0
    true_count, *other_counts = analysis.count_by_class().sum(0)
    assert other_counts == [false_positives, false_negatives]
    assert compute_f1_curve(matches, 0.5) == pytest.approx(
        200 * true_count / (2 * true_count + sum(other_counts))
    )


OBJECT, NEIGHBOR = (100, 100, 200, 200), (170, 100, 270, 200)


@pytest.mark.parametrize(
    ("detections", "expected", "confusions", "unlabelled_count"),
    [
        ([(OBJECT, 0.9, 0)], {}, {(0, 0): 1}, 0),
        ([(OBJECT, 0.9, 1)], {"classification": 1, "missed": 1}, {(0, 1): 1}, 0),
        ([(NEIGHBOR, 0.9, 0)], {"localization": 1, "missed": 1}, {(-1, 0): 1, (0, -1): 1}, 0),
        ([(OBJECT, 0.9, 0), (NEIGHBOR, 0.8, 0)], {"localization": 1}, {(0, 0): 1, (-1, 0): 1}, 1),
        ([(OBJECT, 0.9, 0), (OBJECT, 0.8, 0)], {"duplicate": 1}, {(0, 0): 1, (-1, 0): 1}, 0),
        ([(OBJECT, 0.9, 0), ((500, 500, 600, 600), 0.8, 0)], {"background": 1}, {(0, 0): 1, (-1, 0): 1}, 1),
        ([(OBJECT, 0.4, 0)], {"missed": 1}, {(0, -1): 1}, 0),
    ],
    ids=["correct", "classification", "localization", "neighbor", "duplicate", "background", "missed"],
)
def test_error_kind(detections, expected, confusions, unlabelled_count):
    predictions = create_predictions(*zip(*detections, strict=True))
    analysis = analyze_errors(
        match_detections(create_samples([[Annotation(OBJECT, 0)]]), [predictions], 2), 0.5
    )
    assert analysis.count_errors() == dict.fromkeys(ERROR_KINDS, 0) | expected
    assert analysis.count_confusions() == confusions
    assert len(analysis.find_unlabelled_detections()) == unlabelled_count


def test_image_weights_equal_repeated_images():
    images, predictions = create_random_split(0, has_ties=False)
    samples, indices = create_samples(images), np.random.default_rng(0).integers(12, size=12)
    repeated = match_detections([samples[i] for i in indices], [predictions[i] for i in indices], 4)
    weighted = compute_class_ap(
        match_detections(samples, predictions, 4), 0, np.bincount(indices, minlength=12)
    )
    np.testing.assert_allclose(weighted, compute_class_ap(repeated))


def match_scores(true_scores, false_scores):
    scores = [*true_scores, *false_scores]
    samples = create_samples([[Annotation(OBJECT, 0)]] * len(true_scores) + [[]] * len(false_scores))
    return match_detections(samples, [create_predictions(OBJECT, [score], [0]) for score in scores], 1)


def test_threshold_is_in_the_middle_of_the_f1_plateau():
    assert select_threshold(match_scores([0.9] * 20, [0.1] * 20)) == pytest.approx(0.5, abs=0.02)


def test_threshold_ignores_a_narrow_f1_peak():
    matches = match_scores([0.9] * 40 + [0.21] * 3, [0.2] * 40 + [0.35] * 2)
    assert compute_f1_curve(matches, 0.205) > compute_f1_curve(matches, 0.5)
    assert 0.4 < select_threshold(matches) < 0.8


def test_no_detection_scores_zero():
    samples, predictions = create_samples([[Annotation(OBJECT, 0)]]), [create_predictions([], [], [])]
    assert compute_average_precision(samples, predictions, 1).ap == 0
    assert select_threshold(match_detections(samples, predictions, 1)) is None


def test_more_than_a_hundred_objects_can_all_be_detected():
    boxes = [(x, y, x + 9, y + 9) for x in range(0, 150, 10) for y in range(0, 100, 10)]
    predictions = create_predictions(boxes, np.linspace(1, 0.5, 150), [0] * 150)
    samples = create_samples([[Annotation(box, 0) for box in boxes]])
    assert compute_average_precision(samples, [predictions], 1).ap == pytest.approx(100)


@pytest.mark.parametrize(
    "boxes", [[(0, 0, 9, 9)], [(50, 50, 90, 90), (0, 0, 9, 9)]], ids=["missed", "detected"]
)
def test_difficult_object_is_ignored(boxes):
    samples = create_samples([[Annotation((0, 0, 9, 9), 0), Annotation((50, 50, 90, 90), 0, difficult=True)]])
    predictions = create_predictions(boxes, [0.9, 0.8][: len(boxes)], [0] * len(boxes))
    assert compute_average_precision(samples, [predictions], 1).ap == pytest.approx(100)


def test_memory_does_not_grow_with_images_times_classes():
    labels = np.arange(2000) % 1200
    samples = create_samples([[Annotation(OBJECT, label)] for label in labels])
    predictions = [create_predictions(OBJECT, [0.9], [label]) for label in labels]
    tracemalloc.start()
    matches = match_detections(samples, predictions, 1200)
    class_ap, errors = compute_class_ap(matches), analyze_errors(matches, 0.5).count_errors()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (class_ap == 100).all() and not any(errors.values())
    assert peak_bytes < 4 * 2000 * 1200
