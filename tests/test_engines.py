import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from conftest import ROOT, tiny_model
from PIL import Image

import dpp
from dpp.data.preprocess import preprocess
from dpp.inference.onnx_cache import get_cached_path
from dpp.onnx_export.bias_correction import correct_biases
from dpp.onnx_export.export import Export


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return dpp.export(trained, tmp_path_factory.mktemp("export") / "shapes.onnx").path


def assert_engines_agree(model, file, batches, budgets):
    eager, graph = dpp.load(model, engine="torch"), dpp.load(file)
    routes = []
    for batch in batches:
        for budget in budgets:
            expected, actual = eager.engine(batch, budget), graph.engine(batch, budget)
            for one, other in zip(expected, actual, strict=True):
                np.testing.assert_allclose(other, one, atol=2e-4)
            routes.append(actual.operators)
    return routes


def test_the_export_gives_each_image_its_own_routes(trained, exported, demo):
    preprocessing = dpp.load(exported).spec.preprocessing
    images = np.stack(
        [preprocess(Image.open(path), preprocessing) for path in sorted((demo / "val" / "images").iterdir())]
    )
    routes = assert_engines_agree(
        trained, exported, [images[:5], images[5:6], images[6:9, :70, :101].copy()], [None, 0.5, 1]
    )
    assert len({(image == 0).sum() for image in routes[0]}) > 1


@pytest.mark.parametrize("name", ["nano", "dpp-m-r50"])
@pytest.mark.parametrize("operator", [1, 2])
def test_export_with_no_g0_proposal(save, tmp_path, name, operator):
    spec, model = tiny_model(name, trunk="test_resnet", stages=2, selector_stages=(1,))
    for selector in model.selectors.values():
        selector.layers[-1].bias.data[operator] = 100
    path = save(spec, model)
    batch = np.random.default_rng(0).integers(256, size=(1, 96, 128, 3), dtype=np.uint8)
    routes = assert_engines_agree(path, dpp.export(path, tmp_path / "model.onnx").path, [batch], [None, 0.7])
    assert (routes[0][:, -1] == operator).all() and (routes[1][:, -1] == 0).any()


def test_a_dense_model_spends_a_budget_on_its_best_scores(save, demo):
    detector = dpp.load(save(*tiny_model("sparse-rcnn-r50-100")), engine="torch")
    photo = demo / "val" / "images" / "0000.jpg"
    assert (detector(photo).operators == 0).all()
    detections = detector(photo, budget=0.6)
    assert 0.5 < detections.head_gflops / detections.dense_head_gflops <= 0.6


@pytest.mark.parametrize("size", [(256, 192), (1500, 1100)])
def test_the_standalone_example_agrees(exported, demo, tmp_path, size):
    Image.open(demo / "test" / "images" / "0002.jpg").resize(size).save(photo := tmp_path / "photo.png")
    program = [sys.executable, ROOT / "examples" / "run_onnx.py", exported, photo]
    rows = list(map(json.loads, subprocess.run(program, check=True, capture_output=True).stdout.splitlines()))
    detections = dpp.load(exported)(photo)
    assert [row["name"] for row in rows] == detections.names != []
    np.testing.assert_allclose([row["box"] for row in rows], detections.boxes, atol=0.1)


def test_int8_keeps_accuracy_and_the_selectors_in_float(trained, demo, tmp_path):
    result = dpp.export(trained, tmp_path / "small.onnx", int8=demo)
    assert result.int8_ap == pytest.approx(dpp.evaluate(demo, result.path, "val").ap)
    assert result.int8_ap > result.float_ap - 8  # 16 images are a noisy measure
    tensors = onnx.load(result.path).graph.initializer
    weights = [
        onnx.numpy_helper.to_array(item) for item in tensors if item.data_type == onnx.TensorProto.INT8
    ]
    largest = {
        depthwise: max(np.abs(item).max() for item in weights if (item.shape[1:2] == (1,)) == depthwise)
        for depthwise in (False, True)
    }
    assert 32 < largest[False] <= 64 < largest[True]  # so that AVX2's pairwise sums cannot saturate
    assert {item.data_type for item in tensors if "selectors" in item.name} == {onnx.TensorProto.FLOAT}


def test_help_exports_and_cached_models_need_no_pytorch(trained, exported, demo, run_python):
    dpp.load(trained)
    program = (
        "import sys; from dpp.cli import app\n"
        "app(['--help'], standalone_mode=False)\n"
        "for model in sys.argv[2:]:\n"
        "    app(['detect', sys.argv[1], '--model', model, '--device', 'cpu'], standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    assert run_python(program, demo / "val" / "images" / "0000.jpg", exported, trained).endswith("False")


def test_cache_key_depends_on_weights(save):
    spec, model = tiny_model()
    before = get_cached_path(save(spec, model))
    assert get_cached_path(save(spec, model)) == before
    with torch.no_grad():
        model.stages[0].classify.bias += 1
    assert get_cached_path(save(spec, model)) != before


def test_concurrent_processes_repair_a_corrupt_cache(trained, exported, demo, tmp_path, monkeypatch):
    monkeypatch.setenv("DPP_CACHE", str(tmp_path))
    entry = get_cached_path(trained / "model.safetensors")
    entry.parent.mkdir()
    entry.write_bytes(exported.read_bytes()[:5000])
    command = [
        sys.executable,
        "-m",
        "dpp",
        "detect",
        demo / "val" / "images" / "0000.jpg",
        "--model",
        trained,
        "--json",
    ]
    processes = [subprocess.Popen([*command, "--engine", "onnx"], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in processes)
    assert first == second
    assert list(entry.parent.iterdir()) == [entry]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "tensorrt"], "no engine"),
        (["--device", "cuda:9"], "no GPU"),
        (["--threads", "0"], "threads"),
        (["--threshold", "50"], "threshold"),
    ],
)
def test_invalid_options_are_refused(trained, demo, cli, arguments, message):
    status, out, err = cli("detect", demo / "val" / "images" / "0000.jpg", "--model", trained, *arguments)
    assert (status, out) == (1, "") and message in err


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.onnx"])
def test_corrupt_model_error_includes_file(trained, tmp_path, name):
    shutil.copy(trained / "model.safetensors", tmp_path / name)
    with (tmp_path / name).open("r+b") as file:
        file.truncate(90_000)
    with pytest.raises(dpp.DppError, match=f"{name} is corrupt"):
        dpp.load(tmp_path / name)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_half_precision_keeps_accuracy(trained, demo, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    expected = dpp.evaluate(demo, trained, device="cpu").ap
    assert dpp.evaluate(demo, trained, engine="torch", device=device).ap == pytest.approx(expected, abs=0.5)
    half_ap = dpp.evaluate(demo, trained, device=device, half=True).ap
    assert half_ap != expected and half_ap == pytest.approx(expected, abs=4)


def test_backbone_that_traces_for_one_size_falls_back_to_pytorch(save, demo, tmp_path):
    path, photo = save(*tiny_model(trunk="test_vit")), demo / "val" / "images" / "0000.jpg"
    with pytest.raises(dpp.DppError, match="cannot be converted"):
        dpp.export(path, tmp_path / "model.onnx")
    assert np.array_equal(dpp.load(path)(photo, 0).boxes, dpp.load(path, engine="torch")(photo, 0).boxes)


def test_bias_correction_restores_the_output_mean():
    rng, helper = np.random.default_rng(0), onnx.helper
    weight = rng.normal(size=(6, 8, 1, 1)).astype(np.float32)
    tensors = [
        onnx.numpy_helper.from_array(*item) for item in ((weight, "w"), (np.zeros(6, np.float32), "b"))
    ]
    nodes = [
        helper.make_node("Relu", ["input"], ["x"]),
        helper.make_node("Conv", ["x", "w", "b"], ["y"], group=2),
    ]
    values = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in ("input", "y")]
    graph = helper.make_model(
        helper.make_graph(nodes, "test", *values, tensors),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=8,
    )
    inputs = 20 * rng.random((1, 16, 5, 5), dtype=np.float32)
    correct_biases(graph, nodes[1:], [{"input": inputs}])
    rounded = torch.tensor(weight)
    step = rounded.abs().amax(1, keepdim=True) / 64
    bias = torch.tensor(onnx.numpy_helper.to_array(graph.graph.initializer[1]))
    actual = torch.conv2d(torch.tensor(inputs), (rounded / step).round() * step, bias, groups=2)
    expected = torch.conv2d(torch.tensor(inputs), torch.tensor(weight), groups=2)
    assert bias.abs().max() > 0.1
    torch.testing.assert_close(actual.mean((2, 3)), expected.mean((2, 3)), atol=1e-4, rtol=0)


def test_export_reports_how_far_int8_falls_short(cli, monkeypatch):
    monkeypatch.setattr(dpp, "export", lambda *_, **__: Export("small.onnx", "val", 30.0, 27.5, 1.1))
    status, output, error = cli("export", "model", "--out", "small.onnx", "--int8", "data")
    assert status == 0 and "30.0 in float32, 27.5 in int8" in output
    assert "loses 2.5 AP" in error and "1.10 is below the target of 1.3" in error
