"""Finding, pairing and reading label files. Images are 200×100, and the usual box is (80, 30, 120, 70)."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from dpp import DppError
from dpp.data import image_index
from dpp.data.discover import open_dataset

ROW, DOG_ROW = "0 0.5 0.5 0.2 0.4\n", "1 0.5 0.5 0.2 0.4\n"
YAML = "train: images/train\nnames: [cat, dog]\n"
CORNERS, ROTATED_CORNERS = [80, 30, 120, 70], [71.7, 21.7, 128.3, 78.3]


def encode_image(orientation=1):
    (exif := Image.Exif())[0x0112] = orientation
    Image.new("RGB", (200, 100)).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


IMAGE, PORTRAIT_IMAGE = encode_image(), encode_image(6)


def write_files(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict | list) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def create_images(*names):
    return dict.fromkeys(names, IMAGE)


def create_pair(stem, row=ROW):
    return {f"{stem}.jpg": IMAGE, f"{stem}.txt": row}


def create_yolo(row=ROW, yaml=YAML):
    return {"data.yaml": yaml, "images/train/a.jpg": IMAGE, "labels/train/a.txt": row}


def create_coco(*names, category="cat", **fields):
    return {
        "images": [{"id": i, "file_name": name, "width": 200, "height": 100} for i, name in enumerate(names)],
        "annotations": [
            {"image_id": i, "category_id": 1, "bbox": [80, 30, 40, 40], **fields} for i in range(len(names))
        ],
        "categories": [{"id": 1, "name": category}],
    }


def create_voc(file="", name="cat", corners=CORNERS, extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    element = f"<object><name>{name}</name><bndbox>{box}</bndbox>{extra}</object>"
    return f"<annotation><filename>{file}</filename>{element}</annotation>"


def create_cvat(shapes, attributes=""):
    image = f'<image name="a.jpg" width="200" height="100" {attributes}>{shapes}</image>'
    return {"images/a.jpg": IMAGE, "annotations.xml": f"<annotations>{image}</annotations>"}


def create_labelme(*shapes):
    shapes = [
        {"label": "cat", "shape_type": kind, "points": points, "group_id": 1} for kind, points in shapes
    ]
    return {"a.jpg": IMAGE, "a.json": {"imagePath": "..\\a.jpg", "imageData": "AAAA", "shapes": shapes}}


def create_task(*values, image="/data/upload/3/0a1b2c3d-a.jpg", **fields):
    size = {"original_width": 200, "original_height": 100}
    results = [{"id": "region", **size, "value": value} for value in values]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": results, **fields}]}


CVAT_BOX = '<box label="cat" xtl="80" ytl="30" xbr="120" ybr="70" {}/>'
PERCENT_BOX = {"x": 40, "y": 30, "width": 20, "height": 40}
CAT_REGION = {**PERCENT_BOX, "rectanglelabels": ["cat"]}
ROTATION_ATTRIBUTE = "<attributes><attribute><name>rotation</name><value>45</value></attribute></attributes>"
A_IMAGE = create_images("a.jpg")

# name -> (files, the corners of the one box, of the class "cat")
BOX_CASES = {
    "yolo pose": (create_yolo(ROW[:-1] + " 0.45 0.4 0.55 0.6", YAML + "kpt_shape: [2, 2]"), CORNERS),
    "yolo pose with visibility": (create_yolo(ROW[:-1] + " 0.4 0.4 2", YAML + "kpt_shape: [1, 3]"), CORNERS),
    "yolo track id": (create_yolo(ROW[:-1] + " 17"), CORNERS),
    "yolo repeated row": (create_yolo(ROW * 2), CORNERS),
    "coco rotation": (
        A_IMAGE | {"x.json": create_coco("a.jpg", attributes={"rotation": 45})},
        ROTATED_CORNERS,
    ),
    "coco negative size": (A_IMAGE | {"x.json": create_coco("a.jpg", bbox=[120, 70, -40, -40])}, CORNERS),
    "coco ids and flags as floats": (
        A_IMAGE | {"x.json": create_coco("a.jpg", image_id=0.0, category_id=1.0, iscrowd=0.0)},
        CORNERS,
    ),
    "coco bbox_mode": (A_IMAGE | {"x.json": create_coco("a.jpg", bbox=CORNERS, bbox_mode=0)}, CORNERS),
    "coco polygon only": (
        A_IMAGE | {"x.json": create_coco("a.jpg", bbox=[], segmentation=[[80, 30, 120, 30, 90, 70]])},
        CORNERS,
    ),
    "coco numbers as text, and NaN": (
        A_IMAGE | {"x.json": create_coco("a.jpg", bbox=["80", 30, 40, 40], image_id="0", area=float("nan"))},
        CORNERS,
    ),
    "coco from label studio, portrait": (
        {"a.jpg": PORTRAIT_IMAGE}
        | {
            "x.json": create_coco("a.jpg", bbox=[30, 140, 40, 40]) | {"info": {"contributor": "Label Studio"}}
        },
        [30, 140, 70, 180],
    ),
    "voc swapped corners": (A_IMAGE | {"a.xml": create_voc(corners=(120, 70, 80, 30))}, CORNERS),
    "voc rotation": (A_IMAGE | {"a.xml": create_voc(extra=ROTATION_ATTRIBUTE)}, ROTATED_CORNERS),
    "cvat box and tag": (create_cvat(CVAT_BOX.format("") + '<tag label="day"/>'), CORNERS),
    "cvat rotation": (create_cvat(CVAT_BOX.format('rotation="45"')), ROTATED_CORNERS),
    "cvat ellipse": (
        create_cvat('<ellipse label="cat" cx="100" cy="50" rx="20" ry="20" rotation="30"/>'),
        CORNERS,
    ),
    "cvat grouped parts": (
        create_cvat(
            '<polygon label="cat" points="80,30;90,30;90,40" group_id="2"/>'
            '<mask label="cat" left="100" top="50" width="20" height="20" group_id="2"/>'
        ),
        CORNERS,
    ),
    "labelme rectangle": (create_labelme(("rectangle", [[120, 70], [80, 30]]), ("point", [[1, 1]])), CORNERS),
    "labelme circle": (create_labelme(("circle", [[100, 50], [112, 66]])), CORNERS),
    "labelme grouped parts": (
        create_labelme(
            ("polygon", [[80, 30], [90, 30], [90, 40]]), ("polygon", [[99, 60], [120, 70], [99, 70]])
        ),
        CORNERS,
    ),
    "label studio": (A_IMAGE | {"export.json": [create_task(CAT_REGION)]}, CORNERS),
    "label studio separate labels": (
        {"a b.jpg": IMAGE}
        | {
            "export.json": [
                create_task(PERCENT_BOX, {"labels": ["cat"]}, image="/data/local-files/?d=a%20b.jpg")
            ]
        },
        CORNERS,
    ),
    "label studio rotation": (
        A_IMAGE | {"export.json": [create_task(CAT_REGION | {"x": 60, "rotation": 90})]},
        CORNERS,
    ),
    "label studio json-min": (
        A_IMAGE
        | {"export.json": [{"image": "s3://bucket/a.jpg", "annotation_id": 4, "label": [CAT_REGION]}]},
        CORNERS,
    ),
}


@pytest.mark.parametrize("name", BOX_CASES)
def test_box_has_the_stated_geometry(tmp_path, name):
    files, corners = BOX_CASES[name]
    dataset = open_dataset(write_files(tmp_path, files))
    [sample] = dataset.splits["train"]
    assert sample.boxes.round(1).tolist() == [corners]
    assert dataset.classes[sample.labels[0]].name == "cat"


CLASS_LIST = {"classes.txt": "cat\ndog\n"}
VOC_FILES = {
    "JPEGImages/a.jpg": IMAGE,
    "Annotations/a.xml": create_voc("a.jpg"),
    "ImageSets/Main/train.txt": "a",
}
YOLO_CAT = "train images/train/a.jpg cat"

# name -> (files, "split image classes…" per sample, the text of a reported problem or None for no problem)
LAYOUT_CASES = {
    "class order per split": (
        {"train/classes.txt": "cat\ndog", "val/classes.txt": "dog\ncat"}
        | create_pair("train/a")
        | create_pair("val/b"),
        ["train train/a.jpg cat", "val val/b.jpg dog"],
        None,
    ),
    "missing val directory": (
        {
            "data.yaml": "train: images\nval: ../valid/images\nnames: [cat]",
            "images/a.jpg": IMAGE,
            "labels/a.txt": ROW,
        },
        ["train images/a.jpg cat"],
        "../valid/images",
    ),
    "path is the root": (
        create_yolo(yaml="path: v2\n" + YAML)
        | {"v2/images/train/a.jpg": IMAGE, "v2/labels/train/a.txt": DOG_ROW}
        | create_pair("val/b"),
        ["train v2/images/train/a.jpg dog"],
        "val/b.txt",
    ),
    "darknet lists": (
        {
            "obj.names": "cat",
            "obj.data": "classes = 1\ntrain = data/1.txt\nvalid = data/2.txt\nnames = data/obj.names",
        }
        | {"1.txt": "data/obj/a.jpg\ndata/obj/a.jpg", "2.txt": "data/obj/b.jpg"}
        | create_pair("obj/a")
        | create_pair("obj/b"),
        ["train obj/a.jpg cat", "val obj/b.jpg cat"],
        "listed twice",
    ),
    "darknet names one of two class lists": (
        {"obj.data": "names = data/obj.names", "obj.names": "cat", "coco.names": "person"} | create_pair("a"),
        ["train a.jpg cat"],
        "coco.names",
    ),
    "labels.txt": ({"labels.txt": "cat"} | create_pair("a"), ["train a.jpg cat"], None),
    "double extension": (CLASS_LIST | create_pair("a.png"), ["train a.png.jpg cat"], None),
    "label file with the image's extension": (
        CLASS_LIST | A_IMAGE | {"a.jpg.txt": ROW},
        ["train a.jpg cat"],
        None,
    ),
    "voc states the directory": (
        create_images("cam1/1.jpg", "cam2/1.jpg") | {"Annotations/1.xml": create_voc("cam2/1.jpg")},
        ["train cam2/1.jpg cat"],
        "cam1/1.jpg",
    ),
    "nc only": (create_yolo(yaml="train: images/train\nnc: 1"), ["train images/train/a.jpg 0"], None),
    "nc and a class list": (create_yolo(yaml="train: images/train\nnc: 2") | CLASS_LIST, [YOLO_CAT], None),
    "no class names": (create_pair("a", DOG_ROW), ["train a.jpg 1"], "indices name the classes"),
    "yaml lists images": (create_yolo(yaml="train: [images/train/a.jpg]\nnames: [cat]"), [YOLO_CAT], None),
    "val inside train": (
        {"data.yaml": "train: x\nval: x/held\nnames: [cat]"} | create_pair("x/a") | create_pair("x/held/b"),
        ["train x/a.jpg cat", "val x/held/b.jpg cat"],
        "left out of train",
    ),
    "unlabelled test split": (create_yolo() | create_images("images/test/b.jpg"), [YOLO_CAT], "b.jpg"),
    "preview is not background": (
        CLASS_LIST | create_pair("x/a") | create_images("x/b.jpg", "sheet.jpg"),
        ["train x/a.jpg cat", "train x/b.jpg"],
        "sheet.jpg",
    ),
    "label with no image": (create_yolo() | {"labels/train/b.txt": ROW}, [YOLO_CAT], "b.txt"),
    "labels in another directory": (
        CLASS_LIST | {"photos/a.jpg": IMAGE, "boxes/a.txt": ROW},
        ["train photos/a.jpg cat"],
        None,
    ),
    "older labels and predictions": (
        create_yolo()
        | create_images("images/train/b.jpg")
        | {"labels_old/train/a.txt": DOG_ROW, "runs/predict/labels/b.txt": DOG_ROW},
        [YOLO_CAT, "train images/train/b.jpg"],
        "labels_old",
    ),
    "yolo namesake": (
        CLASS_LIST | create_images("cam1/1.jpg") | create_pair("cam1/2") | {"cam2/1.txt": DOG_ROW},
        ["train cam1/1.jpg", "train cam1/2.jpg cat"],
        "cam2/1.txt",
    ),
    "voc namesake": (
        {"cam1/1.jpg": IMAGE, "cam1/1.xml": create_voc("1.jpg"), "cam2/1.xml": create_voc("1.jpg", "dog")},
        ["train cam1/1.jpg cat"],
        "cam2/1.xml",
    ),
    "coco namesake": (
        {"cam1/1.jpg": IMAGE, "x.json": create_coco("cam1/1.jpg", "cam2/1.jpg")},
        ["train cam1/1.jpg cat"],
        "cam2/1.jpg",
    ),
    "coco namesake in another split": (
        create_images("train/1.jpg", "val/2.jpg")
        | {"train.json": create_coco("1.jpg"), "val.json": create_coco("1.jpg", "2.jpg", category="dog")},
        ["train train/1.jpg cat", "val val/2.jpg dog"],
        "val.json: 1.jpg",
    ),
    "coco file per camera": (
        create_images("images/cam1/1.jpg", "images/cam2/1.jpg")
        | {
            "annotations/cam1.json": create_coco("1.jpg"),
            "annotations/cam2.json": create_coco("1.jpg", category="dog"),
        },
        ["train images/cam1/1.jpg cat", "train images/cam2/1.jpg dog"],
        None,
    ),
    "coco file per class": (
        A_IMAGE
        | {
            "cats.json": create_coco("a.jpg"),
            "dogs.json": create_coco("a.jpg", category="dog", bbox=[1, 1, 9, 9]),
        },
        ["train a.jpg cat dog"],
        None,
    ),
    "coco copy": (
        A_IMAGE | {"x.json": create_coco("a.jpg"), "x (1).json": create_coco("a.jpg")},
        ["train a.jpg cat"],
        "x.json",
    ),
    "coco file of all splits": (
        create_images("a.jpg", "b.jpg")
        | {"all.json": create_coco("a.jpg", "b.jpg", bbox=[1, 1, 9, 9])}
        | {"train.json": create_coco("a.jpg"), "val.json": create_coco("b.jpg")},
        ["train a.jpg cat", "val b.jpg cat"],
        "all.json",
    ),
    "coco splits by directory": (
        create_images("train/a.jpg", "valid/a.jpg") | {"x.json": create_coco("train/a.jpg", "valid/a.jpg")},
        ["train train/a.jpg cat", "val valid/a.jpg cat"],
        None,
    ),
    **{
        f"split directories {train} and {val}": (
            CLASS_LIST | create_pair(f"{train}/a") | create_pair(f"{val}/b"),
            [f"train {train}/a.jpg cat", f"val {val}/b.jpg cat"],
            "",
        )
        for train, val in [
            ("TrainSet", "ValSet"),
            ("training", "eval"),
            ("fish_train", "fish_val"),
            ("train_day", "val_night"),
            ("train/bus", "val/train"),
            ("train/train", "train/val"),
        ]
    },
    "split word in an unrelated directory name": (
        CLASS_LIST | create_pair("dev/a") | create_pair("x/test_tubes/b"),
        ["train dev/a.jpg cat", "train x/test_tubes/b.jpg cat"],
        "",
    ),
    "coco copy with renamed classes": (
        A_IMAGE | {"v1.json": create_coco("a.jpg"), "v2.json": create_coco("a.jpg", category="kitten")},
        ["train a.jpg cat kitten"],
        "two class names, read twice: /v1.json and /v2.json",
    ),
    "label studio upload name": (
        create_images("a b (1).jpg")
        | {"x.json": [create_task(CAT_REGION, image="/data/upload/3/0a1b2c3d-a_b_1.jpg")]},
        ["train a b (1).jpg cat"],
        "",
    ),
    "split word in a common prefix": (
        create_images("a.jpg", "b.jpg")
        | {"train_wagons_train.json": create_coco("a.jpg"), "train_wagons_test.json": create_coco("b.jpg")},
        ["train a.jpg cat", "test b.jpg cat"],
        None,
    ),
    "coco beside other tasks": (
        A_IMAGE
        | {"instances_train.json": create_coco("a.jpg"), "labels_train.json": create_coco("a.jpg", bbox=None)}
        | {"person_keypoints_train.json": create_coco("a.jpg", category="person")},
        ["train a.jpg cat"],
        "labels_train.json",
    ),
    "coco unlisted image_id": (
        create_images("a.jpg") | {"x.json": create_coco("a.jpg", image_id=7)},
        ["train a.jpg"],
        "image_id 7",
    ),
    "one xml among yolo": (
        CLASS_LIST | A_IMAGE | {"a.xml": create_voc(name="dog")} | create_pair("b") | create_pair("c"),
        ["train a.jpg dog", "train b.jpg cat", "train c.jpg cat"],
        "a.xml",
    ),
    "two formats agree": (
        CLASS_LIST | create_pair("a") | {"a.xml": create_voc()},
        ["train a.jpg cat"],
        "a.txt",
    ),
    "data.yaml overrides another format": (
        create_yolo() | {"a.xml": create_voc(name="dog")},
        [YOLO_CAT],
        "a.xml",
    ),
    "voc with masks": (
        VOC_FILES
        | create_images("SegmentationClass/a.png", "SegmentationObject/a.png")
        | {"ImageSets/Segmentation/val.txt": "a", "ImageSets/Main/cat_train.txt": "a 1"},
        ["train JPEGImages/a.jpg cat"],
        None,
    ),
    "voc unlabelled test list": (
        VOC_FILES | {"JPEGImages/q.jpg": IMAGE, "ImageSets/Main/test.txt": "q"},
        ["train JPEGImages/a.jpg cat"],
        "q.jpg",
    ),
    "voc years with the same names": (
        {f"{year}/{name}": content for year in ("2007", "2012") for name, content in VOC_FILES.items()}
        | {"2012/ImageSets/Main/train.txt": "", "2012/ImageSets/Main/val.txt": "a"},
        ["train 2007/JPEGImages/a.jpg cat", "val 2012/JPEGImages/a.jpg cat"],
        None,
    ),
    "voc named by filename": (A_IMAGE | {"0001.xml": create_voc("a.jpg")}, ["train a.jpg cat"], None),
    "names differ in case": (
        create_images("a.jpg", "b.jpg") | {"a.xml": create_voc(), "b.xml": create_voc(name="Cat")},
        ["train a.jpg cat", "train b.jpg cat"],
        "cat, Cat",
    ),
    "letters differ in case": (
        create_images("a.jpg", "b.jpg") | {"a.xml": create_voc(name="k"), "b.xml": create_voc(name="K")},
        ["train a.jpg k", "train b.jpg K"],
        "k, K",
    ),
    "cvat subset": (create_cvat(CVAT_BOX.format(""), 'subset="Validation"'), ["val images/a.jpg cat"], None),
    "cvat tracks": (
        create_images("images/frame_000000.PNG", "images/frame_000001.PNG")
        | {
            "annotations.xml": '<annotations><track id="0" label="cat">'
            + CVAT_BOX.format('frame="0" outside="0"')
            + CVAT_BOX.format('frame="1" outside="1"')
            + "</track></annotations>"
        },
        ["train images/frame_000000.PNG cat", "train images/frame_000001.PNG"],
        None,
    ),
    "label studio skipped task": (
        create_images("a.jpg", "b.jpg")
        | {"export.json": [create_task(CAT_REGION), create_task(image="b.jpg", was_cancelled=True)]},
        ["train a.jpg cat"],
        "b.jpg",
    ),
    "unrelated files": (
        A_IMAGE
        | {"x.json": create_coco("a.jpg"), "log.json": '{"loss": 1}\n{"loss": 2}', "pom.xml": "<a><b></a>"}
        | {"stats.json": {"images": 1, "annotations": 1}, "a.txt": "A photo of a cat."}
        | {"config.yaml": "train: {{ x }}\nnames: {% y %}", "other.yml": "train: {epochs: 3}\nnames: [a]"},
        ["train a.jpg cat"],
        "config.yaml",
    ),
    "empty image file": (create_yolo() | {"images/train/b.jpg": b""}, [YOLO_CAT], "b.jpg"),
}


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_layout_is_read_and_leftovers_are_reported(tmp_path, name):
    files, expected, problem = LAYOUT_CASES[name]
    dataset = open_dataset(write_files(tmp_path, files))
    assert [
        " ".join([split, sample.name, *(dataset.classes[label].name for label in sample.labels)])
        for split, samples in dataset.splits.items()
        for sample in samples
    ] == expected
    problems = "\n".join(map(": ".join, dataset.problems)).replace(str(tmp_path), "").replace("\\", "/")
    assert problem in problems if problem else not problems


ERROR_CASES = {
    r"task 1: .* finite": A_IMAGE | {"x.json": [create_task(CAT_REGION | {"width": "nan"})]},
    r"data\.yaml has no keys": create_yolo(yaml=""),
    r"classes\.txt is empty": {"classes.txt": ""} | create_pair("a"),
    r"classes\.txt, line 2 is blank": {"classes.txt": "cat\n\ndog"} | create_pair("a"),
    r"data\.yaml, but 'dog' in .*classes\.txt": create_yolo() | {"labels/classes.txt": "dog\ncat"},
    r"states 3 classes, but .* names 2": create_yolo(yaml=YAML + "nc: 3"),
    r"data\.yaml and .*v2\.yaml both": create_yolo() | {"v2.yaml": YAML},
    r"kpt_shape: \[2, 2\]": create_yolo("0 0.7 0.5 0.2 0.4 0.65 0.4 0.75 0.6\n" * 5),
    r"and 4 keypoint values": create_yolo(ROW[:-1] + " 0.1 0.1", YAML + "kpt_shape: [2, 2]"),
    r"a\.jpg or .*a\.png": CLASS_LIST | create_pair("a") | create_images("a.png"),
    r"a\.jpg or .*b\.jpg": create_images("a.jpg", "b.jpg") | {"a.xml": create_voc("b.jpg")},
    r"a\.xml and .*a\.txt have different": CLASS_LIST | create_pair("a", DOG_ROW) | {"a.xml": create_voc()},
    r"v1\.json and .*v2\.json have different": A_IMAGE
    | {"v1.json": create_coco("a.jpg"), "v2.json": create_coco("a.jpg", bbox=[1, 1, 9, 9])},
    r"x\.json has two different annotations": A_IMAGE
    | {"x.json": [create_task(CAT_REGION), create_task(CAT_REGION | {"x": 10})]},
    r"split test or train": A_IMAGE | {"train_wagons_test.json": create_coco("a.jpg")},
    r"x\.json: .* fractions": A_IMAGE | {"x.json": create_coco("a.jpg", bbox=[0.4, 0.3, 0.2, 0.4])},
    r"a\.xml: .* fractions": A_IMAGE | {"a.xml": create_voc(corners=(0.4, 0.3, 0.6, 0.7))},
    r"categories\.0: .* lone surrogate": A_IMAGE | {"x.json": create_coco("a.jpg", category="c\ud800")},
    r"class 0: .* lone surrogate": create_yolo(yaml='train: images/train\nnames: ["c\\ud800"]'),
    r"b\.json, line 1: not valid JSON": A_IMAGE
    | {"a1.json": create_coco("a.jpg"), "b.json": json.dumps(create_coco("a.jpg"))[:-9]},
    r"10,001 boxes, above the limit of 10,000": create_yolo(
        "".join(f"0 0.5 0.5 {0.1 + index / 1e5} 0.4\n" for index in range(10_001))
    ),
    r"no readable image .*b\.jpg": A_IMAGE | {"x.json": create_coco("b.jpg")},
    r"found no labels.*Not used: .*labels\.csv": A_IMAGE | {"labels.csv": "a.jpg,cat"},
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_ambiguous_or_invalid_labels_are_refused(tmp_path, message):
    with pytest.raises(DppError, match=message):
        open_dataset(write_files(tmp_path, ERROR_CASES[message]))


def test_rare_invalid_label_file_leaves_out_its_image_only(tmp_path):
    for index in range(20):
        write_files(tmp_path, {f"{index}.jpg": IMAGE, f"{index}.xml": create_voc()})
    dataset = open_dataset(write_files(tmp_path, {"7.xml": create_voc()[:-9]}))
    assert len(dataset.splits["train"]) == 19
    assert list(dataset.unreadable_images["train"]) == [str(tmp_path / "7.jpg")]
    assert dataset.problem_counts() == {"image with invalid labels left out": 1}
    with pytest.raises(DppError, match="2 images have invalid labels"):
        open_dataset(write_files(tmp_path, {"8.xml": ""}))


def test_copied_data_set_reads_its_own_images(tmp_path):
    write_files(
        tmp_path,
        create_images("old/a.jpg", "new/a.jpg") | {"new/x.json": create_coco(str(tmp_path / "old/a.jpg"))},
    )
    assert [sample.name for sample in open_dataset(tmp_path / "new").splits["train"]] == ["a.jpg"]


def test_index_file_can_name_images_outside_its_directory(tmp_path):
    files = {"config/pets.yaml": "path: ..\n" + YAML, "config/x.json": create_coco("../images/train/a.jpg")}
    write_files(tmp_path, create_yolo() | files)
    for name in files:
        [sample] = open_dataset(tmp_path / name).splits["train"]
        assert (sample.path, sample.boxes.round(6).tolist()) == (tmp_path / "images/train/a.jpg", [CORNERS])


@pytest.mark.parametrize("label_format", ["coco", "voc"])
def test_repeated_file_names_pair_correctly_in_linear_work(tmp_path, monkeypatch, label_format):
    """Some images are missing, and each has namesakes in other directories."""
    stems = [f"seq{sequence}/{frame}" for sequence in range(40) for frame in range(3)]
    present = {stem for stem in stems if np.random.default_rng(list(stem.encode())).random() < 0.8}
    files = create_images(*(f"images/{stem}.jpg" for stem in present))
    if label_format == "voc":
        files |= {f"labels/{stem}.xml": create_voc(corners=(i, 0, 200, 9)) for i, stem in enumerate(stems)}
    else:
        files["x.json"] = create_coco(*(f"{stem}.jpg" for stem in stems))
        for position, annotation in enumerate(files["x.json"]["annotations"]):
            annotation["bbox"] = [position, 0, 9, 9]
    calls, get_parent = [], image_index._get_parent
    monkeypatch.setattr(image_index, "_get_parent", lambda path: calls.append(path) or get_parent(path))
    samples = open_dataset(write_files(tmp_path, files)).splits["train"]
    assert {sample.name: sample.boxes[0, 0] for sample in samples} == {
        f"images/{stem}.jpg": stems.index(stem) for stem in present
    }
    assert len(calls) < 20 * len(stems)


def test_rotated_boxes_are_not_mistaken_for_poses(tmp_path):
    random = np.random.default_rng(0)
    for index, (low, high, radius) in enumerate([(0.1, 0.9, 0.02), (0.45, 0.55, 0.02), (0.45, 0.55, 0.4)]):
        angles = random.uniform(0, 2 * np.pi, (8, 1)) + np.arange(4) * np.pi / 2
        points = random.uniform(low, high, (8, 1, 2)) + radius * np.dstack([np.cos(angles), np.sin(angles)])
        rows = "".join(f"0 {' '.join(map(str, row.ravel()))}\n" for row in points)
        write_files(root := tmp_path / str(index), create_yolo(rows))
        assert len(open_dataset(root).split("train")[0].boxes) == 8
