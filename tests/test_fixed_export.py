"""Exports in which every tensor has a fixed shape."""

import sys

import numpy as np
import onnx
import pytest
import torch
from conftest import ROOT, tiny_model
from openvino_runtime import OpenVinoSession
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from seeded_models import TINY_CONFIGS, save_seeded_model

import dpp
from dpp.checkpoints.resolver import resolve_model_path
from dpp.checkpoints.safetensors_io import save_model
from dpp.data.preprocess import preprocess
from dpp.inference.engines.base import EngineOutput
from dpp.inference.engines.inference_model import InferenceModel
from dpp.inference.engines.loading import load_for_inference
from dpp.routing.policy import Budgeted

PHOTO = Image.open(ROOT / "examples" / "coffee.jpg")
WIDTH, HEIGHT, BUDGET = 160, 128, 0.7


@pytest.fixture(scope="module", params=["nano", "dpp-m-r50", "d_fine"])
def paths(request, tmp_path_factory):
    """A model and its export."""
    directory = tmp_path_factory.mktemp("fixed")
    if request.param == "d_fine":
        save_seeded_model(directory, TINY_CONFIGS["d_fine"], size={"height": HEIGHT, "width": WIDTH})
    else:
        spec, model = tiny_model(request.param, trunk="test_resnet", stages=3, selector_stages=(1, 2))
        save_model(directory / "model.safetensors", spec, model.get_stored_state())
    exported = dpp.export(directory, directory / "fixed.onnx", budget=BUDGET, input_shape=(WIDTH, HEIGHT))
    return resolve_model_path(directory), exported.path


def assert_same_proposals(actual, expected):
    """Proposals of nearly equal score may swap positions."""
    _, order = linear_sum_assignment(cdist(actual.boxes[0], expected.boxes[0]))
    np.testing.assert_allclose(actual.boxes[0], expected.boxes[0, order], atol=2e-4)
    np.testing.assert_allclose(actual.scores[0], expected.scores[0, order], atol=1e-4)
    np.testing.assert_array_equal(actual.operators[0], expected.operators[0][:, order])
    np.testing.assert_allclose(actual.head_gflops, expected.head_gflops, rtol=1e-5)


def test_every_tensor_has_a_fixed_shape(paths):
    graph = onnx.shape_inference.infer_shapes(onnx.load(paths[1]), strict_mode=True).graph
    assert {node.domain for node in graph.node} == {""}
    assert not {node.op_type for node in graph.node} & {"NonZero", "NonMaxSuppression", "If", "Loop"}
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    for name in ("images", "sizes", *(name for node in graph.node for name in node.output)):
        assert types[name].HasField("shape"), name
        assert all(axis.HasField("dim_value") for axis in types[name].shape.dim), name


@torch.no_grad()
def test_both_runtimes_equal_pytorch(paths):
    engines = [dpp.load(paths[1]).engine for _ in range(2)]
    engines[1].session = OpenVinoSession(paths[1], 1)
    assert not any(name.startswith("openvino_telemetry.") for name in sys.modules)

    images = np.array(PHOTO.resize((WIDTH, HEIGHT)))[None]
    expected = dpp.load(paths[0], engine="torch").engine(images, BUDGET)
    assert (expected.operators == 2).any()
    for engine in engines:
        assert_same_proposals(engine(images, None), expected)

    spec, model = load_for_inference(paths[0], torch.device("cpu"))
    if spec.preprocessing.resize == "stretch":  # it fills the input
        return
    model.has_padded_input = True
    # PyTorch gets pixels where the export gets zeros, so equal results show that the padding is masked.
    outputs = InferenceModel(model, spec.preprocessing).run(
        torch.tensor(images), Budgeted(BUDGET), torch.tensor([[HEIGHT, 70]])
    )
    for engine in engines:
        assert_same_proposals(engine(images[:, :, :70], None), EngineOutput(*map(np.asarray, outputs)))


@pytest.mark.parametrize("crop", [(0, 0, 600, 400), (150, 0, 300, 400), (0, 90, 600, 200)])
def test_detect_accepts_any_image_shape(paths, crop):
    image = PHOTO.crop(crop)
    detections = dpp.load(paths[1])(image, threshold=0, tiles="off")
    assert len(detections) > 10 and (detections.width, detections.height) == image.size
    assert 0.6 < detections.head_gflops / detections.dense_head_gflops <= BUDGET
    with pytest.raises(dpp.DppError, match=r"exported with budget=0\.7"):
        dpp.load(paths[1])(image, budget=0.9)


def test_trained_model_finds_the_same_objects_in_a_padded_input(trained, demo, tmp_path, cli):
    status, *_ = cli(
        "export", trained, "--out", tmp_path / "fixed.onnx", "--budget", 0.5, "--input-shape", "128x256"
    )
    fixed, reference = dpp.load(tmp_path / "fixed.onnx"), dpp.load(trained, engine="torch")
    assert status == 0
    expected_ap = dpp.evaluate(demo, trained, "val", budget=0.5, engine="torch").ap
    assert dpp.evaluate(demo, tmp_path / "fixed.onnx", "val").ap == pytest.approx(expected_ap, abs=3)
    image = Image.open(demo / "val" / "images" / "0000.jpg")
    boxes = fixed.engine(preprocess(image, reference.spec.preprocessing)[None], None).boxes[0]
    assert (boxes[:, 1] < 1.1).all()  # no proposal comes from the padding


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", 0.5], "needs both"),
        (["--input-shape", "64x64"], "needs both"),
        (["--budget", 0, "--input-shape", "64x64"], "above 0"),
        (["--budget", "nan", "--input-shape", "64x64"], "above 0"),
        (["--budget", 0.5, "--input-shape", "64"], "such as 640x480"),
        (["--budget", 0.5, "--input-shape", "64x99999"], "from 32 to 4096"),
        (["--budget", 0.001, "--input-shape", "64x64"], "floor"),
    ],
)
def test_invalid_options_are_refused(trained, tmp_path, cli, arguments, message):
    status, output, error = cli("export", trained, "--out", tmp_path / "fixed.onnx", *arguments)
    assert (status, output) == (1, "") and message in error
    assert not (tmp_path / "fixed.onnx").exists()
