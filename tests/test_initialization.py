"""How a run starts: settings, the pretrained detector, and `--from`."""

import logging
import math
from dataclasses import replace

import pytest
import torch
from conftest import SHAPES, TINY, tiny_model
from timm.layers import BatchNormAct2d
from torch import nn

from dpp import DppError
from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import resolve_model_path
from dpp.data.discover import open_dataset
from dpp.models.layers import backbone
from dpp.models.layers.fusion import FusedConv2d, fuse_conv_bn
from dpp.spec import Category
from dpp.training.initialization import initialize_run
from dpp.training.presets import get_preset, get_preset_names


@pytest.fixture(scope="module")
def dataset(demo):
    return open_dataset(demo)


@pytest.fixture
def pretrained_requests(monkeypatch):
    """The backbones whose published weights were requested. Nothing is downloaded."""
    names, create_model = [], backbone.timm.create_model

    def record_request(name, pretrained, **options):
        names.extend([name] * pretrained)
        return create_model(name, **options)

    monkeypatch.setattr(backbone.timm, "create_model", record_request)
    return names


def rename_classes(dataset, *names):
    return replace(dataset, classes=[Category(id=index, name=name) for index, name in enumerate(names)])


@pytest.mark.parametrize(
    ("preset", "settings", "expected"),
    [
        ("nano", {}, (1, [0])),
        ("nano-dense", {}, (1, [])),
        ("nano", {"stages": 2}, (2, [0, 1])),
        ("nano", {"selector_stages": [1]}, (2, [1])),
        (None, {}, (2, [0, 1])),
    ],
)
def test_windows_come_with_one_stage_unless_the_stages_are_given(dataset, preset, settings, expected):
    start = None if preset else resolve_model_path("nano-coco")
    config, model = initialize_run(preset, start, dataset, {"size": 640, **settings})
    assert config.recipe.window_size and (model.stage_count, model.selector_stages) == expected


def test_disabling_windows_disables_the_settings_that_go_with_them(dataset):
    config, model = initialize_run("nano", None, dataset, {"size": 640, "window_size": None})
    assert (model.stage_count, config.recipe.early_scale) == (2, get_preset("nano").recipe.early_scale)


@pytest.mark.parametrize("preset", ["nano", "nano-dense"])
def test_nano_starts_from_nano_coco_without_a_download(dataset, pretrained_requests, capsys, preset):
    source_spec, source = open_model(resolve_model_path("nano-coco"))
    config, model = initialize_run(preset, None, rename_classes(dataset, "star", "Cat", "moon"), {})
    assert config.recipe.pretrained_detector and not pretrained_requests and len(source_spec.classes) == 80
    assert "Starting from nano-coco, which has 1 of these 3 classes" in capsys.readouterr().err
    torch.testing.assert_close(model.trunk.state_dict(), source.trunk.state_dict())
    actual, expected = model.source.predict, source.source.predict
    torch.testing.assert_close(actual.weight[[0, 1, 2, 3, 5]], expected.weight[[0, 1, 2, 3, 4 + 15]])
    torch.testing.assert_close(actual.weight[4], expected.weight[4:].mean(0))
    # The prior changes once: the stages add to these logits.
    torch.testing.assert_close(actual.bias[4], expected.bias[4:].mean() + math.log(80 / 3))
    torch.testing.assert_close(model.stages[0].classify.bias[0], source.stages[0].classify.bias.mean())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"trunk": "test_resnet.r160_in1k"},
            "ImageNet weights alone. No pretrained detector has this backbone",
        ),
        ({"width": 64}, "ImageNet weights alone. Shape mismatch"),
        ({"pretrained_detector": False}, ""),
    ],
)
def test_imagenet_start(dataset, pretrained_requests, capsys, settings, message):
    config, _ = initialize_run(None, None, dataset, settings)
    output = capsys.readouterr().err
    assert not config.recipe.pretrained_detector and set(pretrained_requests) == {
        config.model.architecture.trunk
    }
    assert message in output and "Starting from nano-coco" not in output


@pytest.mark.parametrize(
    ("settings", "mean"),
    [
        ({}, 127.5),
        ({"mean": (1, 1, 1)}, 1),
        ({"trunk": "resnet18.a1_in1k"}, 123.675),
        ({"pretrained": False}, 123.675),
    ],
)
def test_normalization_follows_the_backbone_weights(dataset, pretrained_requests, settings, mean):
    config, _ = initialize_run(
        None, None, dataset, {**TINY, "pretrained": True, "trunk": "test_resnet.r160_in1k", **settings}
    )
    assert config.model.preprocessing.mean[0] == mean


def test_backbone_leaves_the_logger_unchanged():
    tiny_model()
    logger = logging.getLogger("timm.models._builder")
    assert (logger.level, logger.filters) == (logging.NOTSET, [])


def test_from_lists_class_changes_and_infers_settings(dataset, save, capsys):
    spec, model = tiny_model(size=640)
    path = save(spec.model_copy(update={"threshold": 0.2, "holdout": ("a",)}), model)
    renamed = rename_classes(dataset, "Triangle", "star", "circle")
    config, _ = initialize_run(None, path, renamed, {})
    output = capsys.readouterr().err
    for line in ("kept (2): Triangle, circle", "added (1): star", "dropped (1): square"):
        assert f"Classes {line}\n" in output
    expected, _ = initialize_run(None, None, dataset, {"pretrained": False})
    size, proposal_count = expected.model.preprocessing.long_side, expected.model.architecture.proposals
    assert (
        (config.model.preprocessing.long_side, config.model.architecture.proposals)
        == (size, proposal_count)
        != (640, 24)
    )
    assert f"size={size}" in output and f"proposals={proposal_count}" in output
    assert (config.model.threshold, config.model.holdout) == (0.5, ())
    assert initialize_run(None, path, renamed, {"size": 160})[0].model.preprocessing.long_side == 160


def test_frozen_detector_keeps_its_input_and_classes(dataset, save):
    path = save(*tiny_model(size=640))
    config, _ = initialize_run(
        None, path, rename_classes(dataset, "circle", "star", "moon"), {"frozen_detector": True}
    )
    assert (config.model.preprocessing.long_side, config.model.classes) == (640, SHAPES)


@pytest.mark.parametrize("settings", [{"width": 64}, {"trunk": "test_resnet"}])
def test_from_refuses_another_shape(dataset, save, settings):
    with pytest.raises(DppError, match="cannot change the model's shape"):
        initialize_run(None, save(*tiny_model()), dataset, settings)


def test_from_names_added_modules(dataset, save, capsys):
    initialize_run(None, save(*tiny_model()), dataset, {"stages": 3})
    assert "Initialized at random: stages.2\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("detr-r50", {"frozen_stride": 8}, "frozen_stride=8 would have no effect on this detr model"),
        ("detr-r50", {"trunk_rate_limit": 0.1}, "no effect"),
        ("detr-r50", {"proposals": 50}, "no setting 'proposals'"),
        ("detr-r50", {"fine_tuned": True}, "no setting 'fine_tuned'"),
        ("dpp-m-r50", {"cell_loss_weight": 1}, "no effect"),
        ("nano", {"width": 8192}, "over the limit of 300,000,000"),
        ("nano", {"proposals": 2000, "roi_size": 28}, "RoI values per image, over the limit"),
        ("nano", {"batch_size": 10**6}, "batch_size"),
    ],
)
def test_setting_is_refused_before_a_model_is_created(dataset, monkeypatch, preset, settings, message):
    monkeypatch.setattr("dpp.training.initialization.create_model", None)
    with pytest.raises(DppError, match=message):
        initialize_run(preset, None, dataset, settings)


def test_every_setting_has_one_description():
    for preset in get_preset_names():
        sections = get_preset(preset).get_sections().values()
        fields = [
            item
            for section in sections
            for item in type(section).model_fields.items()
            if item[0] not in section.internal_fields
        ]
        assert [name for name, field in fields if not field.description] == []
        assert len(dict(fields)) == len(fields)


def test_settings_command_lists_values_and_descriptions(cli):
    status, output, _ = cli("settings")
    assert status == 0 and "\npretrained_detector=true\n    Start from nano-coco" in output
    assert all(f"\n{name}=" in output for name in get_preset("nano").get_settings())
    assert "frozen_stride" not in cli("settings", "detr-r50")[1]


class PreActivationNetwork(nn.Module):
    """The first convolution's output also feeds the shortcut, so only the second may be fused."""

    def __init__(self):
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.second, self.second_norm = nn.Conv2d(4, 4, 1), BatchNormAct2d(4)
        for tensor in self.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.1)

    def encode(self, pixels, sizes=None):
        features = self.first(pixels)
        return features + self.second_norm(self.second(self.first_norm(features)))


def test_fusion_keeps_outputs_and_keys_and_follows_loaded_weights():
    torch.manual_seed(0)
    model, other, pixels = (
        PreActivationNetwork().eval(),
        PreActivationNetwork().eval(),
        torch.randn(1, 3, 8, 8),
    )
    expected, keys = model.encode(pixels), list(model.state_dict())
    fuse_conv_bn(model, {model.first_norm, model.second_norm})
    assert (type(model.first), type(model.second), list(model.state_dict())) == (nn.Conv2d, FusedConv2d, keys)
    torch.testing.assert_close(model.encode(pixels), expected)
    model.load_state_dict(other.state_dict())
    expected = other.encode(pixels)
    fuse_conv_bn(other)
    assert isinstance(other.second_norm, nn.ReLU)
    torch.testing.assert_close([model.encode(pixels), other.encode(pixels)], [expected, expected])
