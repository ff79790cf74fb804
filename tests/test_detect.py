import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from rectangle_detector import create_detector, draw_rectangles

import dpp
from dpp import DppError
from dpp.data.video_writer import VideoWriter


@pytest.fixture(scope="module")
def detector(trained):
    return dpp.load(trained)


@pytest.fixture(scope="module")
def photos(demo):
    return sorted((demo / "test" / "images").iterdir())


@pytest.fixture
def clip(photos, tmp_path):
    writer = VideoWriter(tmp_path / "clip.MP4", Fraction(12))
    for path in photos[:5]:
        writer.write(Image.open(path))
    writer.close()
    return tmp_path / "clip.MP4"


def test_result_fields(detector, photos):
    detections = detector(photos[0], threshold=0)
    assert detections.boxes.shape == (len(detections), 4) and 0 < len(detections) <= 24
    assert len(set(detections.proposals)) == len(detections)
    assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
    assert (detections.boxes >= 0).all() and (detections.boxes <= [256, 192, 256, 192]).all()
    assert detections.names == [("circle", "square", "triangle")[key] for key in detections.category_ids]
    assert detections.operators.shape[1] == 24 and 0 < detections.head_gflops < detections.dense_head_gflops


def test_paths_images_and_arrays_agree(detector, photos):
    image = Image.open(photos[1])
    first, *others = detector(
        [photos[1], str(photos[1]), image, np.asarray(image), np.asarray(image)[..., ::-1][..., ::-1]], 0.1
    )
    assert len(first) and all(np.array_equal(first.boxes, other.boxes) for other in others)


def test_boxes_refer_to_the_transposed_original(detector, photos, tmp_path):
    transposed, exif = Image.open(photos[1]).resize((768, 576)), Image.Exif()
    exif[0x0112] = 6
    transposed.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    best = detector(tmp_path / "rotated.png", 0)[0]
    assert (best.width, best.height) == (768, 576)
    assert np.abs(3 * detector(photos[1], 0).boxes - best.boxes).max(1).min() < 6


def test_result_is_independent_of_its_batch(trained, photos):
    detector = dpp.load(trained, engine="torch")
    images = [
        *map(Image.open, photos[:3]),
        Image.open(photos[3]).crop((0, 0, 90, 190)),
        Image.open(photos[4]),
    ]
    alone = [detector(image, 0.1) for image in images]
    detector.engine.batch_size = 16
    for one, other in zip(alone, detector(images, 0.1), strict=True):
        np.testing.assert_allclose(one.boxes, other.boxes, atol=1e-2)
        assert one.head_gflops == other.head_gflops


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (2, 70_000)])
def test_extreme_shapes(trained, tmp_path, cli, size):
    Image.new("RGB", size).save(tmp_path / "thin.png")
    status, out, _ = cli(
        "detect", tmp_path / "thin.png", "--model", trained, "--json", "--explain", "--out", tmp_path / "out"
    )
    assert (status, json.loads(out)["width"]) == (0, size[0])


def test_empty_result(detector, photos):
    detections = detector(photos[0], threshold=1)
    assert (len(detections), detections.boxes.shape, detections.names, len(detections.to_supervision())) == (
        0,
        (0, 4),
        [],
        0,
    )
    assert np.array_equal(detections.draw(), Image.open(photos[0]))
    assert detector([]) == []


def test_filtering_drawing_and_converting(detector, photos):
    detections = detector(photos[2], threshold=0)
    assert detections[detections.scores > 0.1].scores.tolist() == [
        score for score in detections.scores if score > 0.1
    ]
    name, key = detections.names[0], detections.category_ids[0]
    assert (
        detections.of_class(name).names
        == detections.of_class(key).names
        == [name] * detections.names.count(name)
    )
    with pytest.raises(DppError, match="no class 'cat'"):
        detections.of_class("cat")
    converted = detections.to_supervision()
    assert (
        np.array_equal(converted.xyxy, detections.boxes)
        and converted["class_name"].tolist() == detections.names
    )
    assert not np.array_equal(detections.draw(), Image.open(photos[2]))
    assert detections._repr_jpeg_().startswith(b"\xff\xd8")
    assert (np.asarray(detections.explain()) == (230, 159, 0)).all(-1).sum() > 500


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_budget_is_an_upper_bound(trained, photos, engine):
    detector = dpp.load(trained, engine=engine)
    for budget in (0.3, 0.6, 0.99):
        for detections in detector(photos[:3], budget=budget):
            assert budget - 0.06 < detections.head_gflops / detections.dense_head_gflops <= budget
    dense = detector(photos[0], budget=1)
    assert (dense.operators == 0).all() and dense.head_gflops == dense.dense_head_gflops
    for budget in (0, 0.01):
        with pytest.raises(DppError, match=r"floor of 0\.\d+"):
            detector(photos[0], budget=budget)
    with pytest.raises(DppError, match="not 40"):
        detector(photos[0], budget=40)


def test_directories_globs_and_videos_give_lists(detector, photos, clip):
    assert [detections.source for detections in detector(photos[0].parent)] == list(map(str, photos))
    assert len(detector(f"{photos[0].parent}/000[12].jpg")) == 2
    frames = detector(clip)
    assert [detections.frame for detections in frames] == list(range(5))
    assert np.abs(np.asarray(frames[3].read_image(), dtype=int) - Image.open(photos[3])).mean() < 5


def test_corrupt_inputs_are_named_and_skipped(trained, photos, tmp_path, cli):
    for name in ("bad [1].jpg", "bad.mp4"):
        (tmp_path / name).write_text("nothing")
    sources = photos[0], tmp_path / "bad [1].jpg", tmp_path / "gone.png", tmp_path / "bad.mp4", photos[1]
    status, out, err = cli("detect", *sources, "--model", trained, "--json")
    lines = list(map(json.loads, out.splitlines()))
    assert status == 1 and [line["source"] for line in lines] == list(map(str, photos[:2]))
    assert all(name in err for name in ("bad [1].jpg", "gone.png", "bad.mp4"))
    assert all(sum(stage) == 24 for stage in lines[0]["operators"])


def test_eval_reports_accuracy_cost_and_routes(trained, demo, cli):
    report = json.loads(cli("eval", demo, "--model", trained, "--json")[1])
    assert report["images"] == 16 and list(report["class_ap"]) == ["circle", "square", "triangle"]
    assert report["ap"] == pytest.approx(np.mean(list(report["class_ap"].values())))
    assert report["equivalent_proposals"] == pytest.approx(
        24 * report["head_gflops"] / report["dense_head_gflops"]
    )
    assert f"AP {report['ap']:.1f}" in cli("eval", demo, "--model", trained)[1]


def test_eval_matches_classes_by_name(detector, demo, tmp_path):
    swapped = shutil.copytree(demo, tmp_path / "swapped")
    (swapped / "data.yaml").write_text("names: [Triangle, square, circle]")
    for path in swapped.rglob("*.txt"):
        path.write_text("".join(f"{2 - int(row[0])}{row[1:]}\n" for row in path.read_text().splitlines()))
    assert dpp.evaluate(swapped, detector).ap == pytest.approx(dpp.evaluate(demo, detector).ap)


def test_bench(trained, photos, cli):
    report = json.loads(cli("bench", *photos[:2], "--model", trained, "--seconds", 0, "--json")[1])
    assert report["runs"] == 4 and report["peak_memory_mb"] > 10
    assert 0 < report["routed"]["median_ms"] <= report["routed"]["p95_ms"]
    assert report["routed"]["head_gflops"] < report["dense"]["head_gflops"]


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_threads_share_a_detector(trained, photos, engine):
    detector = dpp.load(trained, engine=engine)
    calls = [(path, budget, size) for path in photos[:3] for budget in (None, 0.4, 1) for size in (96, 160)]

    def detect(call):
        return detector(call[0], 0, call[1], size=call[2]).to_dict()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detect, calls)) == list(map(detect, calls))


def test_result_conversions():
    detector = create_detector()
    detections = detector(draw_rectangles((128, 80), [(10, 10, 40, 30), (60, 20, 80, 60)]))
    converted = detections.to_supervision()
    assert converted.class_id.tolist() == [0, 1] and converted["category_id"].tolist() == [5, 15]
    assert [crop.getcolors() for crop in detections.crops()] == [[(600, (255, 0, 0))], [(800, (0, 255, 0))]]
    corners = {"x1": 60, "y1": 20, "x2": 80, "y2": 60}
    assert detections.to_records()[1] == {
        "source": None,
        **corners,
        "score": 0.9,
        "name": "lime",
        "category_id": 15,
    }
    assert repr(detections) == "Detections(red 0.90, lime 0.90; 128×80)"
    assert "3 classes (red, lime, blue), size=128, threshold=0.5" in repr(detector)


def test_threshold_and_class_options():
    detector, image = create_detector(), draw_rectangles((128, 80), [(10, 10, 40, 30), (60, 20, 63, 60)])
    assert detector(image).names == ["red"]
    detector.spec = detector.spec.model_copy(update={"threshold": 0.2})
    assert detector(image).names == ["red", "lime"] and detector(image, 0.5).names == ["red"]
    assert detector(image, classes="Lime").names == detector(image, classes=[15, "blue"]).names == ["lime"]
    with pytest.raises(DppError, match="no class 'lme'; the nearest are lime"):
        detector(image, classes=["lme"])


@pytest.mark.parametrize(
    ("preprocessing", "attributes", "size", "expected_shape"),
    [
        ({}, {}, 64, (32, 64)),
        ({"short_side": 32}, {}, 256, (128, 256)),
        ({"resize": "stretch", "short_side": 96}, {}, None, (96, 128)),
        ({"resize": "stretch", "short_side": 96}, {}, 64, (48, 64)),
        ({}, {"input_shape": (100, 200)}, None, (50, 100)),
        ({"resize": "stretch"}, {"input_shape": (100, 200)}, None, (200, 100)),
        ({}, {"resizes_on_device": True}, None, (200, 400)),
    ],
)
def test_input_shape(preprocessing, attributes, size, expected_shape):
    detector = create_detector(**preprocessing)
    vars(detector.engine).update(attributes)
    detections = detector(np.asarray(draw_rectangles((400, 200), [(100, 50, 300, 150)])), size=size)
    expected_options = {"size": (128, 64)} if "resizes_on_device" in attributes else {}
    assert detector.engine.inputs == [((1, *expected_shape, 3), expected_options)]
    np.testing.assert_allclose(detections.boxes, [(100, 50, 300, 150)], atol=3)


@pytest.mark.parametrize(
    ("size", "input_shape", "expected_size"),
    [((200, 100), None, (200, 100)), ((4096, 2048), None, (384, 192)), ((200, 100), (128, 96), (384, 192))],
)
def test_engine_receives_source_images(tmp_path, size, input_shape, expected_size):
    detector = create_detector(source_scale=3)
    detector.engine.input_shape = input_shape
    Image.new("RGB", size).save(tmp_path / "a.jpg")
    detector(tmp_path / "a.jpg")
    assert detector.engine.inputs[0][1]["source_images"].shape == (1, *expected_size[::-1], 3)
