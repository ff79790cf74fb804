import hashlib
import json
import shlex
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripted_detector import create_detector, detect_exactly, write_dataset

import dpp
from dpp.data.discover import open_dataset
from dpp.evaluation import evaluate as evaluate_module
from dpp.evaluation.classes import create_label_map
from dpp.evaluation.holdout import compute_image_keys
from dpp.spec import Category

LEFT, RIGHT, BOTTOM = (10, 10, 60, 60), (100, 10, 150, 60), (10, 120, 60, 170)
NAMES = ["cat", "dog"]
PAIRS = [[(LEFT, 0), (RIGHT, 1)]] * 20


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that makes a scripted detector loadable by path."""
    detectors = {}
    monkeypatch.setattr(evaluate_module, "load", lambda path, *_: detectors[str(path)])

    def install_detector(detector):
        (directory := tmp_path / f"run {len(detectors)}").mkdir()
        (directory / "model.safetensors").touch()
        detectors[str(directory)] = detector
        return directory

    return install_detector


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", NAMES, PAIRS)


def test_ap_scores_one_label_per_proposal(data):
    evaluation = dpp.evaluate(
        data, create_detector(NAMES, [[(LEFT, {0: 0.9}), (RIGHT, {0: 0.6, 1: 0.5})]] * 20)
    )
    assert (evaluation.ap, evaluation.ap_multi_label) == pytest.approx((50, 100))
    assert evaluation.errors == {
        "classification": 20,
        "localization": 0,
        "duplicate": 0,
        "background": 0,
        "missed": 20,
    }
    assert asdict(evaluation.class_metrics["cat"]) == pytest.approx(
        {"objects": 20, "precision": 50, "recall": 100, "f1": 200 / 3}
    )
    assert (
        repr(evaluation)
        == "Evaluation(AP 50.0, AP50 50.0; precision 50.0, recall 50.0, F1 50.0 at threshold 0.5; 20 images)"
    )


def test_threshold_defaults_to_the_models_and_leaves_ap_alone(data):
    detector = create_detector(NAMES, [[(LEFT, {0: 0.7}), (RIGHT, {1: 0.4})]] * 20, threshold=0.7)
    default, lowered = dpp.evaluate(data, detector), dpp.evaluate(data, detector, threshold=0.3)
    assert (default.threshold, default.recall, lowered.recall) == (0.7, 50, 100)
    assert default.ap == lowered.ap == pytest.approx(100)
    assert default.best_threshold < 0.4 and default.best_f1 == 100
    with pytest.raises(dpp.DppError, match="threshold"):
        dpp.evaluate(data, detector, threshold=50)


def test_size_and_budget_reach_the_engine(data):
    detector = create_detector(NAMES, detect_exactly(PAIRS))
    evaluation = dpp.evaluate(data, detector, budget=0.5, size=96, tiles="off")
    assert set(detector.engine.input_shapes) == {(96, 96)}
    assert (evaluation.cost_share, evaluation.recall) == (0.5, 50)


@pytest.mark.parametrize("name", ["Traffic Light", "traffic_light", "traffic-light", "TrafficLight"])
def test_class_names_match_across_case_and_separators(name):
    target = [Category(id=1, name="car"), Category(id=2, name="traffic light")]
    assert create_label_map([Category(id=0, name=name), Category(id=1, name="cars")], target).tolist() == [
        1,
        -1,
    ]


def test_classes_that_differ_only_in_case_stay_apart(tmp_path):
    data = write_dataset(tmp_path, ["a", "A"], PAIRS)
    assert dpp.evaluate(data, create_detector(["a", "A"], detect_exactly(PAIRS))).class_ap == {
        "a": 100,
        "A": 100,
    }
    assert dpp.evaluate(data, create_detector(["a", "b"], detect_exactly(PAIRS))).unmatched_classes == {
        "A": ["b"]
    }


def test_unmatched_class_is_named_and_can_be_mapped(data, install, cli):
    model = install(create_detector(["CAT", "hot dog", "zebra"], detect_exactly(PAIRS)))
    status, output, messages = cli("eval", data, "--model", model)
    assert status == 0 and output.startswith("AP 50.0")
    assert "no class 'dog'" in messages and "nearest are hot dog" in messages
    command = shlex.split(output.splitlines()[-1].replace("MODEL_NAME", "hot_dog"))
    assert json.loads(cli(*command[1:], "--json")[1])["class_ap"] == {"cat": 100, "dog": 100}
    for text, expected in [
        ("dog", "takes DATA_NAME"),
        ("dgo=zebra", "data has no class"),
        ("dog=zebar", "are zebra"),
    ]:
        status, _, messages = cli("eval", data, "--model", model, "--class-map", text)
        assert status == 1 and expected in messages


def test_class_map_merges_classes_on_either_side(data):
    animals = create_detector(["animal"], [[(LEFT, {0: 0.9}), (RIGHT, {0: 0.9})]] * 20)
    with pytest.raises(dpp.DppError, match="share no name"):
        dpp.evaluate(data, animals)
    assert dpp.evaluate(data, animals, class_map={"cat": "animal", "dog": "animal"}).class_ap == {
        "cat + dog": 100
    }
    breeds = create_detector(
        ["cat", "pug", "husky"], [[(LEFT, {0: 0.9}), (RIGHT, {1 + i % 2: 0.9})] for i in range(20)]
    )
    assert dpp.evaluate(data, breeds, class_map={"dog": ["pug", "husky"]}).class_ap == {
        "cat": 100,
        "dog": 100,
    }


def test_coco_results_give_the_same_ap_in_pycocotools(data, tmp_path):
    generator = np.random.default_rng(0)
    detections = [
        [(box + generator.uniform(-9, 9, 4), {1 - label: generator.random()}) for box, label in objects * 2]
        for objects in PAIRS
    ]
    detector, path = create_detector(NAMES[::-1], detections), data / "out" / "results.json"
    for _ in range(2):  # an earlier results file is replaced, and is not read as labels
        evaluation = dpp.evaluate(data, detector, coco=path)
    index = COCO(labels_path := data / "test" / "_annotations.coco.json")
    oracle = COCOeval(index, index.loadRes(str(path)), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert 10 < evaluation.ap == pytest.approx(100 * oracle.stats[0])
    labels = labels_path.read_bytes()
    with pytest.raises(dpp.DppError, match="not a results file"):
        dpp.evaluate(data, detector, coco=labels_path)
    assert labels_path.read_bytes() == labels


@pytest.mark.parametrize("byte_count", [10, 2000], ids=["header", "pixels"])
def test_corrupt_image_is_named_and_the_others_are_scored(data, install, cli, byte_count):
    path = data / "test" / "3.png"
    Image.effect_noise((200, 200), 50).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:byte_count])
    images = [[] if index == 3 else objects for index, objects in enumerate(PAIRS)]
    status, output, messages = cli(
        "eval", data, "--model", install(create_detector(NAMES, detect_exactly(images))), "--json"
    )
    result = json.loads(output)
    assert status == 1 and "3.png" in messages
    assert (result["images"], result["recall"], list(result["unreadable_images"])) == (19, 100, [str(path)])


def create_distinct_images(count, offset=0):
    return [[((index + offset, 10, index + 50, 60), 0)] for index in range(count)]


def detect_only(images, indices):
    return detect_exactly([objects if index in indices else [] for index, objects in enumerate(images)])


def test_single_split_scores_the_stored_holdout(tmp_path, capsys):
    images = create_distinct_images(30)
    data = write_dataset(tmp_path / "data", NAMES, images[:20], "train")
    held_out = [
        sample for sample in open_dataset(data).split("train") if sample.path.stem in ("2", "5", "11")
    ]
    detector = create_detector(NAMES, detect_only(images, (2, 5, 11)), holdout=compute_image_keys(held_out))
    # The data set grows and moves, one held-out image is encoded again, and another is relabelled.
    images[5] = [((6, 11, 55, 60), 0)]
    data = shutil.move(write_dataset(data, NAMES, images, "train"), tmp_path / "moved")
    Image.open(data / "train" / "2.png").save(data / "train" / "2.png", compress_level=0)
    for split in (None, "val"):
        evaluation = dpp.evaluate(data, detector, split)
        assert (evaluation.images, evaluation.recall) == (3, 100)
    assert dpp.evaluate(data, detector, "train").images == 30

    other = write_dataset(tmp_path / "other", NAMES, create_distinct_images(12, offset=4), "train")
    for path in other.glob("train/*.png"):
        Image.open(path).save(path, compress_level=0)
    assert dpp.evaluate(other, detector).images == 12
    assert "figures are too high" in capsys.readouterr().err


def test_single_split_scores_the_permuted_holdout_of_a_format_2_run(tmp_path, install):
    images = create_distinct_images(20)
    samples = open_dataset(data := write_dataset(tmp_path / "data", NAMES, images, "train")).split("train")
    held_out = set(np.random.default_rng(4).permutation(20)[:3])
    digest = hashlib.sha256()
    for index in sorted(range(20), key=held_out.__contains__):
        digest.update(
            samples[index].path.name.encode()
            + samples[index].boxes.tobytes()
            + samples[index].labels.tobytes()
        )
    model = install(
        create_detector(NAMES, detect_only(images, {int(samples[i].path.stem) for i in held_out}))
    )
    run = {"format_version": 2, "plan": {"recipe": {"seed": 4}}, "data": digest.hexdigest()}
    (model / "run.json").write_text(json.dumps(run))
    evaluation = dpp.evaluate(data, model)
    assert (evaluation.images, evaluation.recall) == (3, 100)
    assert dpp.evaluate(write_dataset(tmp_path / "other", NAMES, images[:15], "train"), model).images == 15


def test_comparison_tells_a_real_difference_from_noise(data, install, cli):
    def create_model(cat_indices, dog_indices):
        images = [[(LEFT, 0)] * (i in cat_indices) + [(RIGHT, 1)] * (i in dog_indices) for i in range(20)]
        return install(create_detector(NAMES, detect_exactly(images)))

    model, baseline = create_model(range(20), range(10)), create_model(range(5), range(9, 20))
    comparison = dpp.evaluate(data, model, baseline=baseline).comparison
    assert [item.verdict for item in comparison.classes.values()] == ["better", "within the margin"]
    assert comparison.overall.difference == pytest.approx(
        dpp.evaluate(data, model).ap - dpp.evaluate(data, baseline).ap
    )
    # The baseline's recall of cats is a binomial proportion.
    assert comparison.classes["cat"].margin == pytest.approx(196 * (0.25 * 0.75 / 20) ** 0.5, rel=0.2)
    assert dpp.evaluate(data, model, baseline=model).comparison.overall.margin == 0
    assert "worse" in cli("eval", data, "--model", baseline, "--baseline", model)[1]


SMALL = (100, 100, 110, 110)


@pytest.mark.parametrize(
    ("objects", "detections", "reason", "arguments"),
    [
        (PAIRS[0], [(LEFT, {0: 0.3}), (RIGHT, {1: 0.3})], "F1 is 100.0", "--threshold 0.0"),
        ([(LEFT, 0), (SMALL, 0)], [(LEFT, {0: 0.9})], "100% of the 20 objects under 20 px", "--size 300"),
        ([(LEFT, 0)], [(LEFT, {0: 0.9}), (BOTTOM, {0: 0.9})], "20 confident detections", "--report"),
        (PAIRS[0], [(LEFT, {0: 0.9}), (RIGHT, {0: 0.9})], "'dog' is detected as 'cat' 20 times", "--report"),
        ([(LEFT, 0)], [((35, 10, 85, 60), {0: 0.9})], "20 of 20 false positives", "dpp train"),
        (PAIRS[0], [], "F1 is only 0.0", "dpp train"),
    ],
    ids=["threshold", "small objects", "missing labels", "confusion", "localization", "untrained"],
)
def test_recommendation_follows_from_the_errors(tmp_path, objects, detections, reason, arguments):
    detector = create_detector(NAMES, [detections] * 20)
    (recommendation,) = dpp.evaluate(
        write_dataset(tmp_path / "many", NAMES, [objects] * 20), detector
    ).recommendations
    assert reason in recommendation.reason and arguments in recommendation.command
    assert not dpp.evaluate(write_dataset(tmp_path / "few", NAMES, [objects] * 3), detector).recommendations


def test_recommendation_names_a_class_with_few_examples(data):
    write_dataset(data, NAMES, [[(LEFT, 0)]] * 18 + PAIRS[:2], "train")
    (recommendation,) = dpp.evaluate(data, create_detector(NAMES, [[(LEFT, {0: 0.9})]] * 20)).recommendations
    assert "'dog'" in recommendation.reason and "only 2 objects in" in recommendation.reason
    assert not dpp.evaluate(data, create_detector(NAMES, detect_exactly(PAIRS))).recommendations


def test_trained_model_scores_what_detect_delivers(trained, demo):
    detector = dpp.load(trained, engine="torch")
    evaluation, samples = dpp.evaluate(demo, detector), open_dataset(demo).split("test")
    detection_count = sum(len(detections) for detections in detector([sample.path for sample in samples]))
    true_count = sum(len(sample.labels) for sample in samples) - evaluation.errors["missed"]
    assert evaluation.precision == pytest.approx(100 * true_count / detection_count)
