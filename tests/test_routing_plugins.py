"""Selectors by name, and models that read the source image."""

import os

import numpy as np
import pytest
from conftest import ROOT, tiny_model
from PIL import Image

import dpp
from dpp.data.demo import draw_demo
from dpp.inference.onnx_cache import get_cached_path
from dpp.routing.registry import SELECTORS
from dpp.routing.selector import create_mlp_selector

PHOTO = Image.open(ROOT / "examples" / "coffee.jpg")
SELECTOR_SOURCE = """
import torch
from dpp.routing.selector import Selector

class StaticSelector(Selector):
    def __init__(self, config):
        super().__init__()

    def forward(self, embeddings, confidence, previous):
        return torch.stack([confidence, confidence + 1, confidence], dim=-1)

    def macs(self, proposals):
        return 0
"""


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(SELECTORS, "_components", {})


def test_entry_point_selector_runs_in_both_engines_and_keys_the_cache(tmp_path, monkeypatch, save):
    (source := tmp_path / "static_selector.py").write_text(SELECTOR_SOURCE)
    (metadata := tmp_path / "static_selector-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: static-selector\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[dpp.selectors]\nstatic = static_selector:StaticSelector\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    path = save(*tiny_model(trunk="test_resnet", selector="static"))
    for engine in ("torch", "onnx"):
        assert (dpp.load(path, engine=engine)(PHOTO, tiles="off").operators == 1).all()
    cached_path = get_cached_path(path)
    source.write_text(SELECTOR_SOURCE.replace("+ 1", "- 1"))
    assert get_cached_path(path) != cached_path


def test_selector_of_one_process_is_refused_by_conversion(save):
    SELECTORS.register("local", create_mlp_selector)
    path = save(*tiny_model(trunk="test_resnet", selector="local"))
    assert len(dpp.load(path, engine="torch")(PHOTO, threshold=0))
    with pytest.raises(dpp.DppError, match=r"no selector 'local'.*dpp\.selectors"):
        dpp.load(path, engine="onnx")


def test_builtin_name_cannot_be_replaced():
    with pytest.raises(dpp.DppError, match="already registered"):
        SELECTORS.register("mlp", create_mlp_selector)


@pytest.mark.parametrize(
    "options", [{}, {"budget": 0.5, "input_shape": (128, 160)}], ids=["dynamic", "fixed"]
)
def test_model_with_source_images_quantizes(save, tmp_path, options):
    spec, model = tiny_model(trunk="test_resnet", source_scale=2)
    model.selectors["2"].layers[-1].bias.data[2] = 100  # without a budget, calibration sees no crop
    path, data = save(spec, model), draw_demo(tmp_path / "data", images=12)
    expected = dpp.load(path, engine="torch")(PHOTO, 0, 0.5, tiles="off")
    actual = dpp.load(dpp.export(path, tmp_path / "int8.onnx", data, **options).path)(
        PHOTO, 0, 0.5, tiles="off"
    )
    assert (actual.operators == 0).sum() == (expected.operators == 0).sum()
    np.testing.assert_allclose(actual.scores[:10], expected.scores[:10], rtol=0.3)
