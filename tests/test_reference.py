"""The authors' own outputs, stage by stage. The tolerances are those that float32 allows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from formula_weights import create_formula_tensors
from PIL import Image
from safetensors.torch import load_file

from dpp.checkpoints.loader import open_model
from dpp.inference.engines.base import postprocess_detections
from dpp.inference.engines.factory import start_engine
from dpp.models.factory import normalize_images
from dpp.routing.detector import Proposals
from dpp.training.losses import compute_stage_losses
from dpp.training.matcher import match_proposals
from dpp.training.targets import Targets

REFERENCE = Path(__file__).parent / "fixtures" / "reference"


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module", params=["sparse-rcnn-r50-100", "dpp-m-r50", "dpp-m-mobilenet"])
def case(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "model.pth"
    torch.save(
        {"model": create_formula_tensors(REFERENCE / f"{request.param}.keys.json"), "iteration": 7}, path
    )
    stored = load_file(REFERENCE / f"{request.param}.safetensors")
    stored["input1.image"] = torch.tensor(np.array(Image.open(REFERENCE / "input1.png").convert("RGB")))
    yield path, [{key[7:]: value for key, value in stored.items() if key[5] == digit} for digit in "01"]
    path.unlink()


@torch.no_grad()
def test_features_and_every_stage(case):
    path, inputs = case
    spec, model = open_model(path)
    for expected in inputs:
        pixels = normalize_images(expected["image"][None], spec.preprocessing)
        backbone_maps = model.trunk(pixels)
        pyramid = [level.features for level in model.pyramid(backbone_maps, lazy=False)]
        for letter, maps in (("c", backbone_maps), ("p", pyramid)):
            for level, features in zip(spec.architecture.levels, maps, strict=True):
                assert_close(features[0].mean(0), expected[f"{letter}{level}.channel_mean"], 1e-4)
                assert_close(features[0, :8, -4:, -4:], expected[f"{letter}{level}.corner"], 1e-4)

        output = model(pixels, expected["size"][None])
        assert torch.equal(output.operators[0], expected["operators"])
        stage_inputs = [output.initial, *output.stages]
        for stage, stage_output in enumerate(output.stages):
            assert torch.equal(
                model.sampler.assign_levels(stage_inputs[stage].boxes[0]), expected["roi_levels"][stage]
            )
            assert_close(stage_output.logits[0], expected["logits"][stage], 2e-4)
            assert_close(stage_output.boxes[0], expected["boxes"][stage], 5e-3)
            assert_close(stage_output.embeddings[0, :, :8], expected["embeddings"][stage], 2e-4)
        assert ("selector_margins" in expected) == bool(model.selectors)
        for index, (stage, selector) in enumerate(model.selectors.items()):
            margins = torch.stack(selector.margins(stage_inputs[int(stage)].embeddings), dim=-1)
            assert_close(margins[0], expected["selector_margins"][index], 2e-4)


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_detections(case, engine):
    path, inputs = case
    _, run = start_engine(path, engine, "cpu", None)
    for expected in inputs:
        [outputs] = run(expected["image"][None].numpy(), None).per_image()
        assert outputs.operators.tolist() == expected["operators"].tolist()
        for name, size in (("detections", "size"), ("detections_original", "original_size")):
            height, width = expected[size].tolist()
            predictions = postprocess_detections(outputs, width, height, several_labels=True)
            actual_keys = predictions.proposals * 80 + predictions.labels
            expected_keys = (expected[f"{name}.proposals"] * 80 + expected[f"{name}.labels"]).numpy()
            assert sorted(actual_keys) == sorted(expected_keys)
            assert_close(
                predictions.boxes[actual_keys.argsort()],
                expected[f"{name}.boxes"][expected_keys.argsort()],
                5e-3,
            )
            assert_close(
                predictions.scores[actual_keys.argsort()],
                expected[f"{name}.scores"][expected_keys.argsort()],
                5e-5,
            )


@pytest.mark.parametrize("stage", range(6))
def test_matches_losses_and_gradients(stage):
    stored = load_file(REFERENCE / "losses.safetensors")
    targets = Targets.from_images(
        *([stored[f"target{image}.{name}"] for image in range(3)] for name in ("boxes", "labels"))
    )
    logits, boxes = (stored[name][stage].clone().requires_grad_() for name in ("logits", "boxes"))
    [objects] = match_proposals([Proposals(logits, boxes, logits)], targets, stored["image_sizes"]).objects
    assert torch.equal(objects, stored["matches"][stage])

    losses = compute_stage_losses(
        logits, boxes, objects, targets, stored["image_sizes"], sum(targets.counts), "focal"
    )
    losses.compute_total().backward()
    actual = {"loss.focal": losses.classes, "loss.l1": losses.l1, "loss.giou": losses.giou}
    actual |= {"grad.boxes": boxes.grad, "grad.logits_class_sum": logits.grad.sum(-1)}
    for name, value in actual.items():
        assert_close(value, stored[name][stage], 1e-5 * stored[name].abs().max().item())
