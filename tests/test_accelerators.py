"""The GPU code path, on the CPU and on the meta device. benchmarks/gpu.py checks it on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import ROOT, tiny_model
from dispatch_tools import FakeCudaGraph, assert_capturable
from PIL import Image
from seeded_models import TINY_CONFIGS, save_seeded_model
from torchvision.ops import nms

from dpp.errors import DppError
from dpp.inference.engines import cuda_engine, cuda_graphs
from dpp.inference.engines.loading import load_for_inference, prepare_for_inference
from dpp.inference.engines.torch_engine import TorchEngine, resolve_device
from dpp.models.layers.ops import compute_nms_keep_mask
from dpp.routing.policy import Adaptive, Budgeted, Dense, Sampled
from dpp.routing.shapes import force_fixed_shapes

CPU, META = torch.device("cpu"), torch.device("meta")
MODELS = {"nano": {}, "dpp-m-r50": {"selector": "released", "stages": 3, "selector_stages": (1, 2)}}


def create_tiny_model(name):
    return tiny_model(name, trunk="test_resnet", **MODELS[name])


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference_is_capturable(name):
    spec, model = create_tiny_model(name)
    engine = TorchEngine(prepare_for_inference(model, META), spec.preprocessing, CPU)
    images = torch.empty(2, 100, 130, 3, dtype=torch.uint8, device=META)
    for policy in (Budgeted(0.6), Adaptive(), Adaptive(dict.fromkeys(model.selector_stages, (6, 12)))):
        assert_capturable(lambda policy=policy: engine.run_packed(policy, images))


@torch.no_grad()
def test_crop_stage_is_capturable():
    spec, model = tiny_model(trunk="test_resnet", source_scale=2)
    engine = TorchEngine(prepare_for_inference(model, META), spec.preprocessing, CPU)
    inputs = [torch.empty(2, side, side, 3, dtype=torch.uint8, device=META) for side in (64, 128)]
    for policy in (Budgeted(0.3), Adaptive()):
        assert_capturable(lambda policy=policy: engine.run_packed(policy, *inputs))


@pytest.mark.parametrize("name", ["d_fine", "rt_detr_v2"])
@torch.no_grad()
def test_transformer_inference_is_capturable(name, tmp_path):
    save_seeded_model(tmp_path, TINY_CONFIGS[name], size={"height": 64, "width": 64})
    spec, model = load_for_inference(tmp_path / "model.safetensors", META)
    engine = TorchEngine(model, spec.preprocessing, CPU)
    images = torch.empty(2, 64, 64, 3, dtype=torch.uint8, device=META)
    for policy in (Budgeted(0.7), Adaptive()):
        assert_capturable(lambda policy=policy: engine.run_packed(policy, images))


@pytest.mark.parametrize("name", MODELS)
def test_training_forward_pass_is_capturable(name):
    model = create_tiny_model(name)[1].train().to(META)
    pixels, sizes = torch.empty(2, 3, 96, 128, device=META), torch.empty(2, 2, dtype=torch.long, device=META)
    for follow in (None, Dense(), Budgeted(torch.empty((), device=META))):
        assert_capturable(lambda follow=follow: model(pixels, sizes, Sampled(follow=follow)))


def test_capture_check_rejects_uploads_and_reads():
    values = torch.empty(4, device=META)
    for function in (
        lambda: values + torch.tensor([1.0], device=META),
        lambda: values + torch.ones(4).to(META),
        lambda: values[[0, 1]],
        lambda: values.double(),
        values.nonzero,
        lambda: values.sum().item(),
    ):
        with pytest.raises((AssertionError, RuntimeError)):
            assert_capturable(function)


@pytest.mark.parametrize("seed", range(5))
def test_fixed_shape_nms_equals_greedy_nms(seed):
    torch.manual_seed(seed)
    corners = torch.rand(12, 2).repeat(25, 1) * 200 + torch.randn(300, 2) * 5
    boxes, scores = torch.cat([corners, corners + 40 + torch.randn(300, 2) * 3], dim=1), -torch.arange(300.0)
    with force_fixed_shapes():
        [is_kept] = compute_nms_keep_mask(boxes[None], scores[None], 300, 0.65)
    assert is_kept.nonzero()[:, 0].tolist() == nms(boxes, scores, 0.65).tolist()


@pytest.mark.parametrize("size", [(448, 299), (97, 65), (640, 640), (900, 600), (599, 399)])
@pytest.mark.parametrize("reducing_gap", [1, 3])
def test_device_resize_matches_pillow(size, reducing_gap):
    image = Image.open(ROOT / "examples" / "coffee.jpg").resize((599, 399))
    expected = np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=reducing_gap))
    [actual] = cuda_engine.resize_images(torch.from_numpy(np.array(image))[None], size, reducing_gap).numpy()
    assert np.abs(actual.astype(int) - expected).max() <= 2


@pytest.fixture
def fake_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(cuda_engine, "_get_stream", Mock())


@pytest.mark.parametrize("name", MODELS)
def test_graph_replays_from_threads_equal_eager_results(fake_cuda, monkeypatch, name):
    monkeypatch.setattr(cuda_engine, "MIN_GFLOPS_TO_SKIP", 0)
    spec, model = create_tiny_model(name)
    arguments = prepare_for_inference(model, CPU), spec.preprocessing, CPU, False
    eager, engine = TorchEngine(*arguments), cuda_engine.CudaEngine(*arguments)
    batches = np.random.default_rng(0).integers(256, size=(5, 2, 96, 128, 3), dtype=np.uint8)
    calls = [(batch, budget) for budget in (None, 0.7) for batch in batches]

    def run_engine(call):
        with force_fixed_shapes():
            return engine(*call)

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(run_engine, calls))
    for call, actual in zip(calls, outputs, strict=True):
        torch.testing.assert_close(actual, eager(*call), atol=2e-4, rtol=1e-4)
    assert len(engine.graph_cache.graphs) >= 2


def test_capacity_overflow_is_recomputed(fake_cuda, monkeypatch):
    monkeypatch.setattr(cuda_engine, "MIN_GFLOPS_TO_SKIP", 0)
    spec, model = create_tiny_model("nano")
    arguments = prepare_for_inference(model, CPU), spec.preprocessing, CPU, False
    eager, engine = TorchEngine(*arguments), cuda_engine.CudaEngine(*arguments)
    images = np.random.default_rng(0).integers(256, size=(1, 96, 128, 3), dtype=np.uint8)
    for bias, capacity in ((-100, 3), (-100, 3), (100, 24)):
        engine.graph_cache = cuda_graphs.GraphCache()
        for selector in model.selectors.values():
            selector.layers[-1].bias[:2] = torch.tensor([bias, -100])
        torch.testing.assert_close(engine(images, None), eager(images, None), atol=2e-4, rtol=1e-4)
        assert engine.planner.capacities == ((0, (capacity, capacity)), (1, (capacity, capacity)))


def test_graph_cache_is_bounded(fake_cuda):
    cache = cuda_graphs.GraphCache()
    for length in range(1, 2 * cuda_graphs.MAX_GRAPHS):
        for value in range(4):
            assert cache.run(None, torch.neg, torch.full((length,), value)).tolist() == [-value] * length
        assert len(cache.graphs) == min(length, cuda_graphs.MAX_GRAPHS)


def test_failed_capture_falls_back_to_eager(fake_cuda, monkeypatch, capsys):
    monkeypatch.setattr(FakeCudaGraph, "capture_begin", Mock(side_effect=RuntimeError("not permitted")))
    cache = cuda_graphs.GraphCache()
    assert [cache.run(None, torch.neg, torch.tensor(value)).item() for value in range(5)] == [
        0,
        -1,
        -2,
        -3,
        -4,
    ]
    assert capsys.readouterr().err.count("not permitted") == 1


def test_mps_is_accepted_only_where_available(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert resolve_device("mps") == torch.device("mps")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(DppError, match="no GPU 'mps'"):
        resolve_device("mps")
