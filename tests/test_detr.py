"""The default model. Its weights are downloaded from the hub once."""

import json

import numpy as np
import pytest
import torch
from conftest import ROOT, load_converted
from PIL import Image
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoImageProcessor, DetrForObjectDetection

import dpp
from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import resolve_model_path
from dpp.data.demo import draw_demo
from dpp.routing.policy import Dense, Fixed

PHOTO = ROOT / "examples" / "coffee.jpg"
REPOSITORY = "facebook/detr-resnet-50"
SMALL = {"size": 96, "steps": 4, "validations": 0}


@pytest.fixture(scope="module")
def original():
    return DetrForObjectDetection.from_pretrained(REPOSITORY).eval()


@pytest.fixture(scope="module")
def model():
    return open_model(resolve_model_path(None))[1]


def test_first_command_finds_the_cup(cli, tmp_path):
    status, output, _ = cli("detect", PHOTO, "--out", tmp_path, "--json")
    detections = json.loads(output)
    assert status == 0 and {("cup", 47), ("spoon", 50)} <= {
        (row["name"], row["category_id"]) for row in detections["detections"]
    }
    assert sum(stage[0] for stage in detections["operators"]) < 300
    assert (tmp_path / "coffee.detected.jpg").exists()


@pytest.mark.parametrize(
    ("engine", "crop"),
    [("onnx", (0, 0, 600, 400)), ("onnx", (150, 0, 371, 400)), ("torch", (0, 90, 600, 263))],
)
@torch.no_grad()
def test_full_budget_equals_transformers(original, engine, crop):
    image, processor = (
        Image.open(PHOTO).crop(crop),
        AutoImageProcessor.from_pretrained(REPOSITORY, backend="pil"),
    )
    outputs = original(**processor(images=image, return_tensors="pt"))
    [expected] = processor.post_process_object_detection(
        outputs, threshold=0.3, target_sizes=[image.size[::-1]]
    )
    detector = load_converted(None) if engine == "onnx" else dpp.load(engine="torch")
    detections = detector(image, threshold=0.3, budget=1)
    detections = detections[detections.proposals.argsort()]
    assert detections.category_ids.tolist() == expected["labels"].tolist() != []
    np.testing.assert_allclose(detections.scores, expected["scores"], atol=2e-4)
    np.testing.assert_allclose(detections.boxes, expected["boxes"].numpy().clip(0, image.size * 2), atol=0.05)


@torch.no_grad()
def test_reported_macs_equal_counted_macs(model):
    torch.manual_seed(0)
    context = model.encode(torch.randn(1, 3, 96, 128), torch.tensor([[96, 128]]))
    for policy in (Dense(), Fixed(torch.randint(3, (1, 6, 100)))):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            output = model.run_head(context, policy)
        assert output.macs.item() == pytest.approx(counter.get_total_flops() / 2, rel=1e-6)


@pytest.fixture
def cups(tmp_path):
    data = draw_demo(tmp_path / "cups", images=12)
    (data / "data.yaml").write_text("names: [cup, star, kite]")
    return data


def test_preset_trains_and_stores_only_selectors(cups, tmp_path):
    path = dpp.train(cups, tmp_path / "run", preset="detr-r50", settings=SMALL)
    assert load_file(path).keys() == load_file(resolve_model_path(None)).keys()
    assert all(name.startswith("selectors.") for name in load_file(path))
    assert len(dpp.load(path, engine="torch").classes) == 80


def test_fine_tuning_keeps_known_classes(original, cups, tmp_path):
    path = dpp.train(
        cups,
        tmp_path / "run",
        from_="detr-r50",
        settings={**SMALL, "learning_rate": 1e-9, "optimiser": "adamw"},
    )
    detector, rows = dpp.load(path, engine="torch"), load_file(path)["classify.weight"]
    assert [item.name for item in detector.classes] == ["cup", "star", "kite"]
    torch.testing.assert_close(
        rows[[0, 2, 3]], original.class_labels_classifier.weight[[47, 38, 91]].detach()
    )
    assert "cup" in detector(PHOTO, threshold=0).names
