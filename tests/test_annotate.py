import json

import av
import numpy as np
import pytest
import supervision
from conftest import tiny_model
from filelock import FileLock
from PIL import Image
from pycocotools.coco import COCO
from rectangle_detector import RectangleEngine, create_detector, draw_rectangles

from dpp import DppError
from dpp.annotation.annotate import annotate
from dpp.annotation.journal import LABEL_FILE
from dpp.data.discover import open_dataset

SIZE = (128, 96)
BOXES = [[8, 8, 40, 40], [56, 16, 88, 64]]  # red, lime
UNCERTAIN_BOX = [100, 80, 104, 84]  # scores 0.3


@pytest.fixture
def photos(tmp_path):
    """Five images. Two share a name, one is background, and one is stored rotated."""
    directory = tmp_path / "photos"
    (directory / "more").mkdir(parents=True)
    image = draw_rectangles(SIZE, BOXES)
    for name in ("a.png", "more/A.png", "b 50%.bmp"):
        image.save(directory / name)
    draw_rectangles(SIZE, []).save(directory / "empty.jpg")
    (exif := Image.Exif())[0x0112] = 6
    image.rotate(90, expand=True).save(directory / "rotated.png", exif=exif)
    return directory


def write_video(path, images):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("png", 10)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = *SIZE, "rgb24"
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())
    return path


def read_labels(directory):
    return json.loads((directory / LABEL_FILE).read_text())


def test_independent_readers_give_the_detected_boxes(photos, tmp_path):
    directory = annotate(photos, tmp_path / "out", create_detector())
    objects = list(zip(("red", "lime"), BOXES, strict=True))
    expected = dict.fromkeys(("a.png", "A-2.png", "b_50_.jpg", "rotated.jpg"), objects) | {"empty.jpg": []}

    coco, actual = COCO(directory / LABEL_FILE), {}
    for image_id, image in coco.imgs.items():
        actual[image["file_name"]] = [
            (coco.cats[item["category_id"]]["name"], [x, y, x + width, y + height])
            for item in coco.imgToAnns[image_id]
            for x, y, width, height in [item["bbox"]]
        ]
    assert actual == expected
    assert "model-labelled" in coco.dataset["info"]["description"].lower()

    dataset = supervision.DetectionDataset.from_coco(str(directory), str(directory / LABEL_FILE))
    for name, pairs in expected.items():
        detections = dataset.annotations[str(directory / name)]
        names = [dataset.classes[label] for label in detections.class_id]
        assert list(zip(names, detections.xyxy.tolist(), strict=True)) == pairs

    dataset = open_dataset(directory)
    assert not dataset.problems
    for sample in dataset.splits["train"]:
        assert sample.boxes.tolist() == [box for _, box in expected.pop(sample.name)]
        with Image.open(sample.path) as image:
            assert (image.size, dict(image.getexif())) == (SIZE, {})
    assert not expected
    assert (directory / "empty.jpg").read_bytes() == (photos / "empty.jpg").read_bytes()


def test_classes_and_frame_stride_select_labels_and_frames(tmp_path):
    video = write_video(tmp_path / "clip.mov", [draw_rectangles(SIZE, BOXES)] * 7)
    labels = read_labels(
        annotate(video, tmp_path / "out", create_detector(), classes=["blue", "lime"], frame_stride=3)
    )
    assert [image["file_name"] for image in labels["images"]] == [
        f"clip_{index:06}.jpg" for index in (0, 3, 6)
    ]
    assert [(item["id"], item["name"]) for item in labels["categories"]] == [(1, "lime"), (2, "blue")]
    assert [(item["category_id"], item["bbox"]) for item in labels["annotations"]] == [
        (1, [56, 16, 32, 48])
    ] * 3


def test_max_images_picks_an_uncertain_frame_of_each_scene(tmp_path):
    """Each scene has ten frames, of which three consecutive ones are uncertain."""
    images = [
        draw_rectangles(
            SIZE, BOXES + [UNCERTAIN_BOX] * (4 <= index % 10 <= 6), Image.new("RGB", SIZE, (level,) * 3)
        )
        for index, level in enumerate(np.repeat([0, 60, 120], 10).tolist())
    ]
    directory = annotate(
        write_video(tmp_path / "clip.mov", images), tmp_path / "out", create_detector(), max_images=3
    )
    labels = read_labels(directory)
    indices = [int(image["file_name"][5:11]) for image in labels["images"]]
    assert [index // 10 for index in indices] == [0, 1, 2]
    assert all(4 <= index % 10 <= 6 for index in indices)
    assert (len(labels["annotations"]), len(list(directory.glob("*.jpg")))) == (6, 3)


class InterruptedEngine(RectangleEngine):
    def __call__(self, *arguments, **options):
        if len(self.inputs) == 3:
            raise KeyboardInterrupt
        return super().__call__(*arguments, **options)


def test_interrupted_run_resumes_without_repeating_inference(photos, tmp_path):
    expected = read_labels(annotate(photos, tmp_path / "expected", create_detector()))
    directory, detector = photos / "labelled", create_detector()
    detector.engine = InterruptedEngine()
    with pytest.raises(KeyboardInterrupt):
        annotate(photos, directory, detector)
    with next(directory.glob("*.journal")).open("ab") as file:
        file.write(b'\n[["truncated')
    with pytest.raises(DppError, match="another value of threshold"):
        annotate(photos, directory, create_detector(), threshold=0.2)
    detector = create_detector()
    assert read_labels(annotate(photos, directory, detector)) == expected
    assert len(detector.engine.inputs) == 2
    # The first run's images are inside the source directory, and are not sources.
    assert read_labels(annotate(photos, tmp_path / "again", create_detector())) == expected


def test_nothing_is_overwritten(photos, tmp_path):
    directory = annotate(photos, tmp_path / "out", create_detector())
    (directory / LABEL_FILE).write_text("corrected")
    with pytest.raises(DppError, match="never overwritten"):
        annotate(photos, directory, create_detector())
    assert (directory / LABEL_FILE).read_text() == "corrected"
    with pytest.raises(DppError, match="holds other files"):
        annotate(photos, photos, create_detector())
    with FileLock(tmp_path / "locked" / ".lock"), pytest.raises(DppError, match="Another dpp annotate"):
        annotate(photos, tmp_path / "locked", create_detector())


def test_command_names_a_corrupt_image_and_labels_the_rest(photos, tmp_path, cli, save):
    (photos / "corrupt.jpg").write_bytes(b"not a JPEG")
    options = (
        "--model",
        save(*tiny_model()),
        "--engine",
        "torch",
        "--threshold",
        0,
        "--classes",
        "circle,square",
    )
    status, output, messages = cli("annotate", photos, "--out", tmp_path / "out", *options)
    assert (status, output.strip()) == (1, str(tmp_path / "out"))
    assert "corrupt.jpg" in messages
    dataset = open_dataset(tmp_path / "out")
    assert ([item.name for item in dataset.classes], len(dataset.splits["train"])) == (
        ["circle", "square"],
        5,
    )
