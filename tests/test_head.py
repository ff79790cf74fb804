"""The skipping head against the masked one, and its cost against PyTorch's counter."""

import copy
from contextlib import nullcontext

import pytest
import torch
from baseline import compute_pyramid_maps, run_masked_head, run_masked_stage
from conftest import tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import roi_align

from dpp.models.layers.ops import Linear, keep_slow_kernels_in_float32, linear
from dpp.models.sparse_rcnn.fpn import DenseLevel, LazyLevel
from dpp.models.sparse_rcnn.roi_align import MultiScaleRoIAlign
from dpp.routing.operators import Route
from dpp.routing.policy import Adaptive, Budgeted, Dense, Fixed
from dpp.routing.shapes import force_fixed_shapes

SHORT = {"stages": 4, "selector_stages": (1, 3)}
MODELS = [("nano", {}), ("dpp-m-r50", SHORT), ("dpp-m-mobilenet", {**SHORT, "selector": "released"})]


@pytest.fixture(scope="module", params=MODELS, ids=lambda case: case[0])
def model(request):
    return tiny_model(request.param[0], trunk="test_resnet", **request.param[1])[1]


def create_inputs(batch):
    return torch.randn(batch, 3, 128, 160), torch.tensor([[128, 160]] * batch)


def run_counting_macs(run):
    # The counter knows neither oneDNN's linear maps nor the fused attention of CPUs.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        result = run()
    return result, counter.get_total_flops() / 2


@pytest.mark.parametrize("allowed", [(0, 1, 2), (0, 2, 2, 2, 2), (0,), (1,), (2,), (0, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("shapes", [nullcontext, force_fixed_shapes])
@torch.no_grad()
def test_skipping_equals_masking(model, allowed, shapes):
    torch.manual_seed(len(allowed))
    pixels, sizes = create_inputs(3)
    routes = torch.tensor(allowed)[torch.randint(len(allowed), (3, model.stage_count, 24))]
    routes[1, -1] = 2  # one image has no live proposal
    context = model.encode(pixels, sizes)
    expected, _ = run_masked_head(
        model, compute_pyramid_maps(model, pixels), context.proposals, routes, context.overlaps
    )
    with shapes():
        actual = model(pixels, sizes, Fixed(routes)).stages
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("policy", ["random", "dense", "adaptive", "budget", "tensor budget"])
@torch.no_grad()
def test_cost_equals_pytorchs_count(model, policy):
    torch.manual_seed(1)
    model = copy.deepcopy(model).requires_grad_(False)
    pixels, sizes = create_inputs(1)
    context = model.create_context(
        [DenseLevel(features) for features in compute_pyramid_maps(model, pixels)], sizes
    )
    policies = {
        "random": Fixed(torch.randint(3, (1, model.stage_count, 24))),
        "dense": Dense(),
        "adaptive": Adaptive(),
        "budget": Budgeted(0.6),
        "tensor budget": Budgeted(torch.tensor(0.6)),
    }[policy]
    output, macs = run_counting_macs(lambda: model.run_head(context, policies))
    # A stage with no live proposal still computes one padding query, which the cost omits.
    idle_stages = (output.operators == 2).all(-1).sum()
    assert output.macs.item() + idle_stages * 2 * 32 * (32 + 24) == macs
    assert (output.macs == output.dense_macs).item() == (policy == "dense")
    if "budget" in policy:
        assert 0.5 < output.macs / output.dense_macs <= 0.6


@torch.no_grad()
def test_layers_receive_only_routed_rows(model):
    torch.manual_seed(2)
    routes = torch.randint(3, (3, model.stage_count, 24))
    routes[0] = 2
    stage, rows = model.stages[1], {}
    parts = {
        "generator": stage.dynamic.generator,
        "rois": stage.dynamic,
        "ffn": stage.ffn,
        "classify": stage.classify,
    }
    hooks = [
        part.register_forward_pre_hook(
            lambda _, arguments, name=name: rows.update({name: len(arguments[-1])})
        )
        for name, part in parts.items()
    ]
    model(*create_inputs(3), Fixed(routes))
    for hook in hooks:
        hook.remove()
    dynamic, live = (routes[:, 1] == 0).sum(), (routes[:, 1] < 2).sum()
    assert rows == {"generator": dynamic, "rois": dynamic, "ffn": live, "classify": live}


def test_skipping_and_masking_have_equal_gradients(model):
    torch.manual_seed(3)
    pixels, sizes = create_inputs(2)
    operators = torch.randint(3, (2, 24))
    context, output_gradient, gradients = model.encode(pixels, sizes), torch.randn(2, 24, 3), []
    before = context.proposals._replace(boxes=context.proposals.boxes.detach())
    for skipping in (True, False):
        gate = (operators == 0).float().requires_grad_()
        if skipping:
            after = model.refine(1, before, Route(operators, gate), context)
        else:
            after = run_masked_stage(
                model.stages[1],
                before,
                compute_pyramid_maps(model, pixels),
                gate,
                operators < 2,
                context.overlaps,
            )
        sources = gate, model.stages[1].dynamic.generator.weight, next(model.trunk.parameters())
        gradients.append(
            torch.autograd.grad((after.logits * output_gradient).sum(), sources, retain_graph=True)
        )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert (gradients[0][0][operators == 1] != 0).all()


@pytest.mark.parametrize("samples", [1, 2])
def test_roi_sampling_equals_torchvisions(samples):
    torch.manual_seed(samples)
    features, corners = torch.randn(2, 5, 9, 13), torch.rand(200, 2) * 160 - 40
    boxes, images = (
        torch.cat([corners, corners + torch.rand(200, 2) ** 3 * 150], dim=1),
        torch.randint(2, (200,)),
    )
    expected = roi_align(
        features, torch.cat([images[:, None], boxes], dim=1), 7, 1 / 8, samples, aligned=True
    )
    actual = MultiScaleRoIAlign((3,), 7, samples, 224).bind([DenseLevel(features)])(boxes, images)
    torch.testing.assert_close(actual, expected.flatten(2).transpose(1, 2), atol=1e-4, rtol=0)


@torch.no_grad()
def test_lazy_level_equals_dense_and_computes_each_cell_once():
    torch.manual_seed(0)
    conv, merged = torch.nn.Conv2d(6, 6, 3, padding=1), torch.randn(2, 6, 7, 9)
    lazy, dense, read_cells = LazyLevel(merged, conv), DenseLevel(conv(merged)), set()
    for rows in (3, 0, 10, 200):
        cells, weights = torch.randint(2 * 7 * 9, (rows, 4)), torch.rand(rows, 4)
        torch.testing.assert_close(lazy.read(cells, weights), dense.read(cells, weights))
        read_cells.update(cells.flatten().tolist())
        assert len(lazy.table) == len(read_cells)


def test_onednn_linear_equals_pytorch(monkeypatch):
    monkeypatch.setattr("dpp.models.layers.ops._HAS_AVX512", True)
    torch.manual_seed(0)
    arguments = [torch.randn(shape, requires_grad=True) for shape in ((2, 50, 128), (300, 128), (300,))]
    outputs = [function(*arguments) for function in (linear, torch.nn.functional.linear)]
    gradients = [torch.autograd.grad(output.sin().sum(), arguments) for output in outputs]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [(0,), (1,), (37,), (2, 50)])
@torch.inference_mode()
def test_packed_weights_equal_plain_linear(shape):
    torch.manual_seed(0)
    layer, inputs = Linear(2048, 1024), torch.randn(*shape, 4096)[..., ::2]
    layer.is_final = True
    expected = torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    torch.testing.assert_close(layer(inputs), expected, atol=1e-4, rtol=0)


def test_strided_depthwise_convolution_trains_in_float32_under_autocast():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.Conv2d(4, 4, 3, stride=2, groups=4))
    dtypes = []
    model[1].register_forward_hook(lambda module, arguments, output: dtypes.append(output.dtype))
    keep_slow_kernels_in_float32(model)
    with torch.autocast("cpu"):
        dtypes.append(model(torch.randn(1, 4, 8, 8)).dtype)
        assert torch.is_autocast_enabled("cpu")
    assert dtypes == [torch.float32, torch.bfloat16]
