"""One training step, and the optimizers."""

import copy
from collections import Counter

import pytest
import torch
from conftest import SHAPES, TINY, tiny_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dpp.cluster import Cluster
from dpp.models.factory import create_model
from dpp.routing.shapes import force_fixed_shapes
from dpp.training.batches import Batch
from dpp.training.feature_cache import FeatureCache, count_tensor_bytes
from dpp.training.host_state import seed_step
from dpp.training.learner import Learner, read_losses
from dpp.training.muon import Muon
from dpp.training.presets import get_preset, get_preset_names
from dpp.training.recipe import Recipe, compute_lr_factor
from dpp.training.targets import Targets

CPU = torch.device("cpu")


def create_batch(*object_counts):
    corners = [torch.rand(count, 2) * 90 for count in object_counts]
    boxes = [torch.cat([corner, corner + 30], dim=1) for corner in corners]
    targets = Targets.from_images(boxes, [torch.arange(count) % 3 for count in object_counts])
    size = len(object_counts)
    return Batch(torch.randn(size, 3, 128, 128), torch.full((size, 2), 128), targets, list(range(size)))


def create_learner(preset="nano", cluster=None, **settings):
    recipe = get_preset(preset).with_settings({"pretrained": False, "early_head_share": 1, **settings}).recipe
    return Learner(tiny_model(preset)[1], recipe, CPU, cluster or Cluster())


def get_distinct_presets():
    """Presets that differ only in what TINY replaces give the same test."""
    names = (
        name for name in get_preset_names() if get_preset(name).model.architecture.family == "sparse-rcnn"
    )
    return list({get_preset(name).with_settings(TINY): name for name in names}.values())


@pytest.mark.parametrize("preset", get_distinct_presets())
def test_every_parameter_gets_a_gradient(preset):
    learner = create_learner(preset, budget_share=0, frozen_stride=0)
    unused = dict(learner.model.named_parameters())
    for progress in (0.1, 0.9):
        assert learner.step([create_batch(12, 9)], progress)
        unused = {name: value for name, value in unused.items() if value.grad is None or not value.grad.any()}
    # No box in so small an image reads the coarse levels.
    assert [name for name in unused if not name.startswith("pyramid.outputs.")] == []


@pytest.mark.parametrize("preset", ["nano", "dpp-m-r50"])
@pytest.mark.parametrize("counts", [(0, 0), (0, 60)], ids=["no object", "more objects than proposals"])
def test_unusual_batches_train(preset, counts):
    learner = create_learner(preset)
    assert all(learner.step([create_batch(*counts)], progress) for progress in (0.1, 0.9))


@pytest.mark.parametrize(("progress", "runs_head"), [(0.1, False), (0.95, True)])
def test_early_steps_without_the_head_train_only_the_cell_predictions(progress, runs_head):
    learner = create_learner(early_head_share=0)
    weights = learner.model.stages[0].ffn[0].weight, learner.model.source.towers[0][0].weight
    copies = [weight.clone() for weight in weights]
    result = learner.step([create_batch(2, 1)], progress)
    assert ("detection" in result.losses) == runs_head
    assert [not weight.equal(copy) for weight, copy in zip(weights, copies, strict=True)] == [runs_head, True]


def test_every_step_runs_the_head_of_a_frozen_detector():
    learner = create_learner(early_head_share=0, frozen_detector=True)
    assert list(learner.step([create_batch(2, 1)], 0.1).losses) == ["selection"]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_frozen_depthwise_keeps_only_those_kernels(is_frozen):
    learner = create_learner(pretrained=True, frozen_stride=0, frozen_depthwise=is_frozen)
    assert learner.step([create_batch(2, 1)], 0.5)
    layers = [layer for layer in learner.model.trunk.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert any(layer.groups > 1 for layer in layers)
    assert all((layer.weight.grad is None) == (is_frozen and layer.groups > 1) for layer in layers)


def test_step_with_no_live_proposal_trains():
    learner = create_learner(budget_share=0)
    for selector in learner.model.selectors.values():
        selector.layers[-1].bias.data[2] = 100
    assert learner.step([create_batch(2, 1)], 0.9)


@pytest.mark.parametrize("source", ["pixels", "gradient"])
def test_non_finite_step_changes_no_weight_statistic_or_optimizer_state(source):
    def copy_state():
        return copy.deepcopy(
            [learner.model.state_dict(), *(item.state_dict()["state"] for item in learner.optimizers)]
        )

    learner, batch = create_learner(budget_share=0), create_batch(2, 2)
    first_result, expected = learner.step([batch], 0.8), copy_state()
    if source == "pixels":
        batch.pixels[0, 0, 0, 0] = torch.nan
    else:
        learner.model.stages[0].classify.bias.register_hook(lambda gradient: gradient * torch.inf)
    result = learner.step([batch], 0.9)
    torch.testing.assert_close(copy_state(), expected, atol=0, rtol=0)
    first_losses, losses = read_losses([first_result, result])
    assert not result and losses is None
    assert first_losses == {name: value.item() for name, value in first_result.losses.items()}


def test_frozen_detector_accumulates_micro_batches_with_different_losses():
    learner, loss_names = create_learner(frozen_detector=True, accumulation=2, budget_share=0.5), []
    learner.objective.register_forward_hook(lambda _, __, losses: loss_names.append(set(losses)))
    weights = copy.deepcopy(learner.model.state_dict())
    for step in range(4):
        seed_step(0, step, 0, CPU)
        result = learner.step([create_batch(2), create_batch(3)], 0.9)
        assert result and set(result.losses) == loss_names[-2] | loss_names[-1]
    assert loss_names[0::2] != loss_names[1::2]
    changed = [name for name, value in learner.model.state_dict().items() if not value.equal(weights[name])]
    assert {name.partition(".")[0] for name in changed} == {"selectors"}


def test_ema_follows_parameters_and_statistics():
    learner = create_learner(average_share=0.5)
    learner.step([create_batch(2, 1)], 0)
    first = copy.deepcopy(learner.model.state_dict())
    learner.progress = 0.7
    learner.step([create_batch(2, 1)], 0.8)
    for name, value in learner.model.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(learner.result.state_dict()[name], first[name].lerp(value, 0.25))


def test_step_after_inference_trains_with_frozen_layers_in_eval_mode():
    learner = create_learner(pretrained=True, average_share=0)
    learner.result.eval()
    learner.step([create_batch(1, 1)], 0.5)
    assert learner.model.stages[0].training and learner.frozen_modules
    assert not any(module.training for module in learner.frozen_modules)


@pytest.mark.parametrize(("weight", "factor"), [(0.025, 0.04), (0.1, 0.16), (1, 0.25)])
def test_backbone_with_small_weights_gets_a_low_learning_rate(weight, factor):
    model = tiny_model()[1]
    for parameter in model.trunk.parameters():
        parameter.data.fill_(-weight)
    settings = {"learning_rate": 5e-3, "trunk_rate_limit": 0.008, "trunk_rate_factor": 0.25}
    learner = Learner(model, get_preset("nano").with_settings(settings).recipe, CPU, Cluster())
    learner.step([create_batch(1, 2)], 0.1)
    rates = {group["part"]: group["lr"] for group in learner.optimizers[1].param_groups}
    assert rates["trunk"] / rates["rest"] == pytest.approx(factor)


@pytest.mark.parametrize("budget_share", [0, 1])
def test_accelerator_step_has_few_operators_and_host_reads(budget_share):
    operators, functions = Counter(), Counter()

    class OperatorCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators[operator.overloadpacket.__name__] += 1
            return operator(*args, **(kwargs or {}))

    class FunctionCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            functions[function.__name__] += 1
            return function(*args, **(kwargs or {}))

    config = get_preset("nano").with_settings({"budget_share": budget_share}).with_model(classes=SHAPES)
    learner, batch = Learner(create_model(config.model), config.recipe, CPU, Cluster()), create_batch(5, 0, 9)
    # As on a GPU, which has no conversions to and from oneDNN's layout.
    with force_fixed_shapes(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        learner.step([batch], 0.8)
        with OperatorCounter(), FunctionCounter():
            result = learner.step([batch], 0.9)
    read_count = sum(operators[name] for name in ("_local_scalar_dense", "nonzero", "masked_select"))
    assert result and 1 <= read_count + functions["numpy"] + functions["tolist"] <= 5
    assert operators.total() <= 3500


def test_seed_step_and_rank_each_change_the_random_numbers():
    def draw(*key):
        seed_step(*key, CPU)
        return torch.rand(()).item()

    assert len({draw(*key) for key in ((0, 0, 0), (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1))}) == 4


def test_feature_cache_is_bounded_by_bytes():
    def create_context():
        features, layer = torch.zeros(100), torch.nn.Linear(50, 50)
        return {"view": features[:1], "sample": lambda: layer(features), "extra": [torch.zeros(25)]}

    cache = FeatureCache(max_bytes=1200)
    for index in (0, 0, 1, 2):
        cache.add(index, create_context())
    assert count_tensor_bytes(create_context()) == 500 and list(cache.contexts) == [0, 1]


def test_frozen_detector_encodes_each_image_once():
    learner, calls = create_learner(frozen_detector=True, augmentation="none"), []
    learner.model.trunk.register_forward_hook(lambda *_: calls.append(1))
    batch = create_batch(3)
    assert all(learner.step([batch._replace(indices=[index])], 0.9) for index in (0, 1, 0, 1))
    assert len(calls) == 2


def orthogonalize(matrix):
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        x = 3.4445 * x - 4.775 * (x @ x.T) @ x + 2.0315 * (x @ x.T) @ (x @ x.T) @ x
    return x.float()


@pytest.mark.parametrize("rank", [1, 5, 32])
def test_muon_equals_plain_newton_schulz_steps(rank):
    torch.manual_seed(rank)
    weight = torch.zeros(32, 200, requires_grad=True)
    weight.grad = torch.randn(32, rank) @ torch.randn(rank, 200)
    Muon([{"params": [weight], "lr": 1 / (0.2 * 200**0.5)}]).step()
    torch.testing.assert_close(-weight.detach(), orthogonalize(weight.grad), atol=1e-3, rtol=0)


def test_batched_muon_equals_per_parameter_reference():
    torch.manual_seed(0)
    weights = [
        torch.randn(shape) for shape in [(16, 40), (16, 40), (40, 16), (16, 4, 3, 3), (24, 24), (16, 40)]
    ]
    weights[3] = weights[3].contiguous(memory_format=torch.channels_last)
    rates = [0.1] * 5 + [0.3]
    expected, momenta = (
        [weight.clone() for weight in weights],
        [torch.zeros_like(weight) for weight in weights],
    )
    optimizer = Muon(
        [
            {"params": weights[:5], "lr": 0.1, "weight_decay": 0.5},
            {"params": weights[5:], "lr": 0.3, "weight_decay": 0.5},
        ]
    )
    for step in range(3):
        for index, (weight, rate) in enumerate(zip(weights, rates, strict=True)):
            weight.grad = None if index == step else torch.randn_like(weight)
            if weight.grad is not None:
                direction = weight.grad.lerp(momenta[index].lerp_(weight.grad, 0.1), 0.9).flatten(1)
                update = 0.2 * max(direction.shape) ** 0.5 * orthogonalize(direction).reshape(weight.shape)
                expected[index] -= rate * (0.5 * expected[index] + update)
        optimizer.step()
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


def test_paper_learning_rate_schedule():
    for start in (0, 270_000):
        steps = (start + step for step in (0, 1000, 209_000, 211_000, 251_000))
        factors = [compute_lr_factor(Recipe(), step / 540_000, dense_share=0.5) for step in steps]
        assert factors == pytest.approx([0.01, 1, 1, 0.1, 0.01])
