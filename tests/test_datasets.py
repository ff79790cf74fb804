import json
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dpp import DppError
from dpp.data.classes import merge_datasets, select_classes
from dpp.data.dataset import Annotation, Dataset
from dpp.data.discover import open_dataset
from dpp.data.file_index import iterate_files
from dpp.data.outputs import mark_output_directory
from dpp.spec import Category

NAMES = ["cat", "no", "żółw"]  # YAML would read "no" as false


def create_random_splits(seed):
    """split -> [(name, (width, height), [(label, box)])]"""
    random, splits = np.random.default_rng(seed), {}
    for split in ("train", "val"):
        splits[split] = []
        for index in range(4):
            size = random.integers(40, 90, 2)
            corners = [random.integers(0, size - 10) for _ in range(3 * (index > 0))]
            boxes = [
                (label, [*corner.tolist(), *(corner + random.integers(1, 10, 2)).tolist()])
                for label, corner in enumerate(corners)
            ]
            splits[split].append((f"{split} v1.{index}", tuple(size.tolist()), boxes))
    return splits


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, tuple):
        Image.new("RGB", content, tuple(path.name.encode()[-7:-4])).save(path)
    else:
        path.write_text(content, encoding="utf-8")


def write_coco(
    root,
    splits,
    images="{split}2017",
    index="annotations/instances_{split}2017.json",
    prefix="",
    parent=False,
):
    for split, rows in splits.items():
        content = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "pets"}] * parent}
        content["categories"] += [
            {"id": 2 * label + 1, "name": name, "supercategory": "pets"} for label, name in enumerate(NAMES)
        ]
        for key, (name, size, boxes) in enumerate(rows):
            write_file(root / images.format(split=split) / f"{name}.jpg", size)
            content["images"].append(
                {"id": key, "file_name": f"{prefix}{name}.jpg", "width": size[0], "height": size[1]}
            )
            for label, (x1, y1, x2, y2) in boxes:
                content["annotations"].append(
                    {"image_id": key, "category_id": 2 * label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                )
        write_file(root / index.format(split=split), json.dumps(content))


def write_yolo(root, splits, images="{split}/images", labels="{split}/labels", index=None, polygons=False):
    for split, rows in splits.items():
        for name, (width, height), boxes in rows:
            write_file(root / images.format(split=split) / f"{name}.JPG", (width, height))
            lines = []
            for label, box in boxes:
                x1, y1, x2, y2 = np.divide(box, [width, height] * 2).tolist()
                values = (
                    (x1, y2, x2, y2, x1, y1) if polygons else ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
                )
                lines.append(" ".join(map(str, (label, *values))) + "\n")
            if lines:
                write_file(root / labels.format(split=split) / f"{name}.txt", "".join(lines))
    name, text = index or (
        "data.yaml",
        "train: ../train/images\nval: ../val/images\nnames: [cat, no, żółw]\n",
    )
    write_file(root / name, text)


def write_voc(root, splits, official=True):
    for split, rows in splits.items():
        for name, size, boxes in rows:
            write_file(root / ("JPEGImages" if official else split) / f"{name}.jpg", size)
            objects = "".join(
                f"<object><name>{NAMES[label]}</name><difficult>0</difficult><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
                f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
                for label, (x1, y1, x2, y2) in boxes
            )
            sides = f"<width>{size[0]}</width><height>{size[1]}</height>"
            head = f"<filename>stale.jpg</filename><size>{sides}</size>"
            write_file(
                root / ("Annotations" if official else split) / f"{name}.xml",
                f"<annotation>{head}{objects}</annotation>",
            )
        if official:
            write_file(root / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{row[0]}\n" for row in rows))


ULTRALYTICS = (
    "path: C:\\Users\\me\\pets\ntrain: images/train\nval: images/val\ntest:\n"
    "names:\n  0: cat\n  1: no\n  2: żółw\n"
)
LAYOUTS = {
    "coco": (write_coco, {}),
    "coco roboflow": (
        write_coco,
        {"images": "{split}", "index": "{split}/_annotations.coco.json", "parent": True},
    ),
    "coco cvat": (write_coco, {"images": "images/{split}", "index": "annotations/instances_{split}.json"}),
    "coco label studio": (
        write_coco,
        {"images": "{split}/images", "index": "{split}/result.json", "prefix": "D:\\up\\"},
    ),
    "yolo roboflow": (write_yolo, {}),
    "yolo ultralytics": (
        write_yolo,
        {"images": "images/{split}", "labels": "labels/{split}", "index": ("pets.yml", ULTRALYTICS)},
    ),
    "yolo polygons": (write_yolo, {"polygons": True}),
    "yolo beside": (
        write_yolo,
        {"images": "{split}", "labels": "{split}", "index": ("classes.txt", "\n".join(NAMES))},
    ),
    "voc": (write_voc, {}),
    "voc beside": (write_voc, {"official": False}),
}


def get_contents(dataset):
    assert [category.name for category in dataset.classes] == NAMES
    return {
        split: [
            (
                item.path.stem,
                (item.width, item.height),
                list(zip(item.labels.tolist(), item.boxes.round(6).tolist(), strict=True)),
            )
            for item in samples
        ]
        for split, samples in dataset.splits.items()
    }


@pytest.mark.parametrize("windows", [False, True], ids=["clean", "saved on Windows"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same(tmp_path, layout, windows):
    write, options = LAYOUTS[layout]
    for seed in range(3):
        splits, root = create_random_splits(seed), tmp_path / str(seed)
        write(root, splits, **options)
        for path in root.rglob("*.*") if windows else []:
            if path.suffix.lower() != ".jpg":
                path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
        assert get_contents(open_dataset(root)) == splits


def test_coco_keeps_its_ids_and_opens_from_its_index(tmp_path):
    write_coco(tmp_path, create_random_splits(0))
    dataset = open_dataset(tmp_path / "annotations" / "instances_val2017.json")
    assert [category.id for category in dataset.classes] == [1, 3, 5]
    assert list(dataset.splits) == ["val"]


MASKS = [
    [[1.5, -2, 3e-07], [4, 5]],
    [[1.5, 2]],
    [],
    {"counts": [1, 2], "size": [3, 1]},
    {"counts": "]0["},
    None,
]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_masks_change_neither_the_boxes_nor_an_errors_line(tmp_path, indent, encoding):
    splits = create_random_splits(0)
    write_coco(tmp_path, splits)
    path = tmp_path / "annotations" / "instances_val2017.json"
    index = json.loads(path.read_text(encoding="utf-8"))
    index["annotations"] = [
        {"segmentation": mask, "note": '"segmentation": [1]', **record}
        for mask, record in zip(cycle(MASKS), index["annotations"])
    ]
    text = json.dumps({**index, "last": 7}, indent=indent)
    path.write_text(text, encoding=encoding)
    assert get_contents(open_dataset(tmp_path)) == splits
    path.write_text(text.replace('"last": 7', '"last": seven'), encoding=encoding)
    line = text[: text.index('"last"')].count("\n") + 1
    with pytest.raises(DppError, match=f'line {line}: not valid JSON near .*"last": seven'):
        open_dataset(tmp_path)


def test_bad_boxes_are_repaired_and_counted(tmp_path):
    boxes = [(0, [5, 5, 5, 9]), (1, [-8, 2, 10, 60]), (2, [70, 0, 80, 9]), (2, [1, 2, 3, 4])]
    write_voc(tmp_path, {"train": [("a", (50, 50), boxes)]})
    dataset = open_dataset(tmp_path)
    assert dataset.splits["train"][0].boxes.tolist() == [[0, 2, 10, 50], [1, 2, 3, 4]]
    assert dataset.problem_counts() == {"empty or outside box dropped": 2, "box clipped to the image": 1}


@pytest.mark.parametrize(
    ("write", "file", "old", "new", "message"),
    [
        (write_yolo, "train/labels/train v1.1.txt", "\n1 ", "\n7 ", r"v1\.1\.txt, line 2: class 7"),
        (write_yolo, "train/labels/train v1.1.txt", "0.", "0,", r"line 1: '0,\d+' is not a number"),
        (write_yolo, "train/labels/train v1.1.txt", "0.", "30.", "line 1: .* looks like pixels"),
        (write_yolo, "data.yaml", "[cat", "[[cat", r"data\.yaml: not valid YAML"),
        (write_yolo, "data.yaml", "../train/images", "nowhere", "`train` names 'nowhere'"),
        (write_voc, "Annotations/val v1.1.xml", "<xmin>", "<xmin>x", r"v1\.1\.xml, object 1, <xmin>"),
        (
            write_voc,
            "Annotations/val v1.1.xml",
            "<annotation>",
            '<!DOCTYPE a [<!ENTITY b "c">]><annotation>',
            "not valid XML",
        ),
        (write_voc, "Annotations/val v1.1.xml", "<width>", "<width>1", "resized after labelling"),
        (
            write_coco,
            "annotations/instances_val2017.json",
            '"category_id": 3',
            '"category_id": 4',
            r"annotations\.1 .* 4",
        ),
        (
            write_coco,
            "annotations/instances_val2017.json",
            '"bbox": [',
            '"bbox": [0, ',
            r"annotations\.0\.bbox",
        ),
    ],
)
def test_label_error_includes_file_and_line(tmp_path, write, file, old, new, message):
    write(tmp_path, create_random_splits(0))
    write_file(tmp_path / file, (tmp_path / file).read_text(encoding="utf-8").replace(old, new, 1))
    with pytest.raises(DppError, match=message):
        open_dataset(tmp_path)


def test_labels_that_ignore_exif_rotation_are_named(tmp_path):
    write_voc(tmp_path, {"train": [("a", (60, 40), [(0, [1, 1, 9, 9])])]})
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(tmp_path / "JPEGImages" / "a.jpg", exif=exif)
    with pytest.raises(DppError, match="EXIF rotation"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("write", "file", "location"),
    [
        (write_voc, "ImageSets/Main/val.txt", "val.txt, line 3: val v9"),
        (write_coco, "annotations/instances_val2017.json", "instances_val2017.json: val v9.jpg"),
    ],
)
def test_missing_image_is_reported_and_the_rest_is_read(tmp_path, write, file, location):
    write(tmp_path, create_random_splits(0))
    write_file(tmp_path / file, (tmp_path / file).read_text(encoding="utf-8").replace("v1.2", "v9"))
    dataset = open_dataset(tmp_path)
    assert [len(samples) for samples in dataset.splits.values()] == [4, 3]
    assert any(where.endswith(location) for _, where in dataset.problems)


def create_dataset(image_count, root="data", classes=("cat",)):
    """Every third image is background; each other has one box per class."""
    dataset = Dataset(Path(root), "test", [Category(id=key, name=name) for key, name in enumerate(classes)])
    for index in range(image_count):
        boxes = [Annotation((label, 0, 9, 9), label) for label in range(len(classes))]
        dataset.add("train", Path(root, f"{index}.jpg"), (20, 20), boxes * (index % 3 < 2))
    return dataset


def test_hold_out_depends_on_the_seed_but_not_on_the_root():
    dataset = create_dataset(1000)
    names = dataset.choose_validation_names(1)
    assert 120 < len(names) < 180
    assert names == create_dataset(1000, "moved").choose_validation_names(1)
    assert names != dataset.choose_validation_names(2)
    splits = dataset.split_off_validation(names).splits
    assert sorted(sample.name for sample in splits["val"]) == names
    assert len(splits["train"]) == 1000 - len(names)
    assert not {sample.name for sample in splits["train"]} & set(names)


@pytest.mark.parametrize("seed", range(10))
def test_growth_never_moves_a_training_image_into_validation(seed):
    trained_names = set()
    for image_count in (5, 6, 8, 12, 20, 120, 160):
        dataset = create_dataset(image_count)
        splits = dataset.split_off_validation(dataset.choose_validation_names(seed)).splits
        assert all(any(len(sample.boxes) for sample in samples) for samples in splits.values())
        assert not trained_names & {sample.name for sample in splits["val"]}
        trained_names |= {sample.name for sample in splits["train"]}


def test_one_image_cannot_be_split():
    with pytest.raises(DppError, match="too few"):
        create_dataset(1).choose_validation_names(0)


def test_merge_matches_classes_by_name():
    first = create_dataset(1, "a", ["cat", "traffic light"])
    second = create_dataset(1, "b", ["dog", "Traffic_Light", "cat"])
    merged = merge_datasets([first, second])
    assert [(item.id, item.name) for item in merged.classes] == [(0, "cat"), (1, "traffic light"), (2, "dog")]
    assert [sample.labels.tolist() for sample in merged.splits["train"]] == [[0, 1], [2, 1, 0]]
    assert [location for _, location in merged.problems] == ["a: dog"]
    with pytest.raises(DppError, match="pass each image once"):
        merge_datasets([first, first])


def test_select_classes_keeps_ids_and_images():
    dataset = create_dataset(3, classes=["cat", "dog", "bird"])
    selected = select_classes(dataset, ["Bird", "cat"])
    assert [(item.id, item.name) for item in selected.classes] == [(0, "cat"), (2, "bird")]
    assert [sample.labels.tolist() for sample in selected.splits["train"]] == [[0, 1], [0, 1], []]
    assert selected.splits["train"][0].boxes[:, 0].tolist() == [0, 2]
    with pytest.raises(DppError, match="no class 'dgo'; the nearest names are dog"):
        select_classes(dataset, ["dgo"])


def test_own_outputs_are_not_data(tmp_path):
    splits = create_random_splits(0)
    write_yolo(tmp_path, splits)
    images = tmp_path / "train" / "images"
    mark_output_directory(images / "report")
    mark_output_directory(images)  # holds the user's files, so it stays unmarked
    write_file(images / "run" / "run.json", json.dumps({"format_version": 2, "plan": {}, "data": ""}))
    write_file(images / "results.jsonl", "")
    write_file(images / "yolo-results" / "train v1.0.txt", "0 0.5 0.5 0.1 0.1")
    for name in ("report/gallery.jpg", "run/training.png", "train v1.0.detected.jpg"):
        write_file(images / name, (9, 9))
    dataset = open_dataset(tmp_path)
    assert get_contents(dataset) == splits
    assert dataset.problem_counts()["output of dpp skipped"] == 3
    assert [path.name for path in iterate_files(images / "report")] == ["gallery.jpg"]


def test_check_finds_leaks_and_corrupt_images(tmp_path, cli):
    root, splits = tmp_path / "data", create_random_splits(0)
    write_yolo(root, splits)
    images = sorted((root / "train" / "images").iterdir())
    (root / "val" / "images" / "copy.jpg").write_bytes(images[1].read_bytes())
    images[2].write_bytes(images[2].read_bytes()[:-20])
    status, out, _ = cli("data", "check", root, "--json")
    report = json.loads(out)
    assert (status, report["classes"], report["splits"]["train"]["boxes"]) == (0, NAMES, 9)
    locations = {problem["kind"]: problem["where"] for problem in report["problems"]}
    assert "copy.jpg" in locations["image shared between splits"]
    assert images[2].name in locations["unreadable image"]


def test_check_draws_a_sheet_and_overwrites_no_file(demo, tmp_path, cli):
    assert "circle" in cli("data", "check", demo, "--sheet", tmp_path / "sheet.jpg")[1]
    assert Image.open(tmp_path / "sheet.jpg").width > 2000
    assert cli("data", "check", demo, "--sheet", tmp_path / "sheet.jpg")[0] == 1


def test_demo_overwrites_nothing(tmp_path, cli):
    write_file(tmp_path / "data.yaml", "mine")
    assert cli("data", "demo", tmp_path)[0] == 1
    assert Path(tmp_path / "data.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "images", "boxes", "classes", "dropped"),
    [
        ("bccd", [205, 87, 72], [2804, 1137, 945], 3, 2),
        ("aquarium", [448, 127, 63], [3324, 909, 582], 7, 2),
        ("football", [181, 30, 44], [4323, 703, 1050], 4, 0),
        ("coco", [337, 300], [2810, 2387], 80, 0),
    ],
)
def test_real_data_loads_as_published(shared_data, name, images, boxes, classes, dropped):
    dataset = open_dataset(shared_data / name)
    assert [len(samples) for samples in dataset.splits.values()] == images
    assert [sum(item.counted.sum() for item in samples) for samples in dataset.splits.values()] == boxes
    assert len(dataset.classes) == classes
    assert dataset.problem_counts().get("empty or outside box dropped", 0) == dropped


def test_names_that_look_the_same_are_one_class(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    names = ("café dog", "cafe\u0301\u00a0dog", " café  dog\n")
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in names)
    (tmp_path / "a.xml").write_text(f"<annotation>{objects}</annotation>", encoding="utf-8")
    Image.new("RGB", (20, 20)).save(tmp_path / "a.jpg")
    assert [item.name for item in open_dataset(tmp_path).classes] == ["café dog"]
