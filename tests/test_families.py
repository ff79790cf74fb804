"""What every model family must do: each built-in one, and the example of a plug-in."""

import ast
import copy
import os
import tomllib

import numpy as np
import pytest
import torch
from conftest import ROOT, SHAPES, load_converted, tiny_model
from PIL import Image
from seeded_models import TINY_CONFIGS, save_seeded_model

import dpp
from dpp import DppError
from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import resolve_model_path
from dpp.checkpoints.safetensors_io import save_model
from dpp.data.discover import open_dataset
from dpp.inference.engines.inference_model import InferenceModel
from dpp.inference.engines.loading import prepare_for_inference
from dpp.models.factory import create_model
from dpp.models.registry import FAMILIES
from dpp.routing.operators import IDENTITY, STATIC
from dpp.routing.policy import Budgeted, Dense, Fixed
from dpp.routing.shapes import force_fixed_shapes
from dpp.spec import Routing
from dpp.training.batches import Batch
from dpp.training.initialization import initialize_run
from dpp.training.objective import ModelWithLoss
from dpp.training.presets import get_preset
from dpp.training.targets import Targets

EXAMPLE = ROOT / "examples" / "grid_family"
PHOTO = Image.open(ROOT / "examples" / "coffee.jpg")
CPU, SIDE = torch.device("cpu"), 96


@pytest.fixture(scope="module", autouse=True)
def _install_example(tmp_path_factory):
    """Write the metadata that pip would write for the example's pyproject.toml."""
    site = tmp_path_factory.mktemp("site")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    (metadata := site / "grid_family-0.1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    groups = project["entry-points"].items()
    lines = [line for group, entries in groups for line in (f"[{group}]", *map(" = ".join, entries.items()))]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        for directory in (site, EXAMPLE):
            patch.syspath_prepend(directory)
            patch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
        yield


def save_small_model(family, directory):
    size = {"height": SIDE, "width": SIDE}
    match family:
        case "detr":
            return resolve_model_path("detr-r50")
        case "rt-detr" | "dfine":
            config = TINY_CONFIGS["d_fine" if family == "dfine" else "rt_detr_v2"]
            spec, source = open_model(
                resolve_model_path(save_seeded_model(directory / "source", config, size=size))
            )
            spec = spec.model_copy(update={"routing": Routing(selector_stages=(1, 2), selector_width=8)})
            model = create_model(spec)
            model.load_state_dict(source.state_dict(), strict=False)
            # Without a budget, stage 1 then has no g0 rows, and stage 2 no live rows.
            for selector, operator in zip(model.selectors.values(), (STATIC, IDENTITY), strict=True):
                selector.layers[-1].bias.data[operator] = 5
        case "sparse-rcnn":
            spec, model = tiny_model()
        case "grid":
            torch.manual_seed(0)
            spec = get_preset("grid").with_model(classes=SHAPES).model
            model = create_model(spec)
        case _:
            pytest.fail(f"Add a small model of the family {family!r}")
    save_model(directory / "model.safetensors", spec, model.get_stored_state())
    return directory / "model.safetensors"


@pytest.fixture(scope="module", params=sorted({*FAMILIES.get_names(), "grid"}))
def path(request, tmp_path_factory):
    return save_small_model(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def fine_tuning(path, demo):
    """The configuration and the model that `--from` starts with, on other classes."""
    return initialize_run(None, path, open_dataset(demo), {"mixed_precision": False, "budget_share": 0})


@pytest.fixture(scope="module")
def inference(path):
    spec, model = open_model(path)
    return InferenceModel(prepare_for_inference(model, CPU), spec.preprocessing)


@pytest.fixture(scope="module")
def images():
    crops = [PHOTO, PHOTO.crop((150, 0, 371, 400))]
    return torch.tensor(np.stack([crop.resize((SIDE, SIDE)) for crop in crops]))


def compute_losses(fine_tuning, boxes, labels, is_routed):
    config, model = fine_tuning
    torch.manual_seed(0)
    model.train().zero_grad()
    targets = Targets.from_images([torch.tensor(rows).view(-1, 4) for rows in boxes], labels)
    batch = Batch(torch.randn(2, 3, SIDE, SIDE), torch.tensor([[SIDE, SIDE], [64, 80]]), targets, [0, 1])
    losses = ModelWithLoss(model, config.recipe, CPU, config.model.routing.selection_loss)(
        batch, batch.object_count, is_routed
    )
    sum(losses.values()).backward()
    return losses


def test_gradients_reach_each_parameter(fine_tuning):
    boxes = [[[8.0, 8, 50, 60], [40, 30, 90, 90]], [[5.0, 10, 40, 50]]]
    compute_losses(fine_tuning, boxes, [[0, 2], [1]], is_routed=False)
    gradients = {name: value.grad for name, value in fine_tuning[1].named_parameters() if value.requires_grad}
    assert [name for name, value in gradients.items() if value is None or not value.isfinite().all()] == []
    # A few are exactly zero, such as those of DETR's first self-attention, whose values are all equal.
    assert np.mean([value.any() for value in gradients.values()]) > 0.9


def test_batch_without_objects_trains(fine_tuning):
    losses = compute_losses(fine_tuning, [[], []], [[], []], is_routed=True)
    assert {"detection", "selection"} <= losses.keys()
    gradients = [value.grad for value in fine_tuning[1].parameters() if value.grad is not None]
    assert all(value.isfinite().all() for value in (*losses.values(), *gradients))


@torch.no_grad()
def test_save_and_load(fine_tuning, images, save):
    config, model = fine_tuning
    spec, loaded = open_model(save(config.model, model))
    assert spec == config.model and spec.classes == SHAPES
    actual, expected = (
        InferenceModel(item.eval(), spec.preprocessing).run(images, Dense()) for item in (loaded, model)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("budget", [None, 0.8])
def test_export_equals_pytorch(path, budget):
    actual, expected = (
        detector(PHOTO, threshold=0, budget=budget, size=SIDE, tiles="off")[:10]
        for detector in (load_converted(path), dpp.load(path, engine="torch"))
    )
    assert actual.names == expected.names != []
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)


@torch.no_grad()
def test_stage_without_live_proposals_changes_nothing(inference, images):
    context, _ = inference.encode(images)
    operators = torch.zeros_like(inference.model.run_head(context, Dense()).operators)
    operators[:, 1:] = IDENTITY
    output = inference.model.run_head(context, Fixed(operators))
    torch.testing.assert_close(output.stages[-1], output.stages[0], atol=0, rtol=0)


@torch.no_grad()
def test_budget_holds_with_either_kind_of_route(inference, images):
    context, _ = inference.encode(images)
    min_budget = inference.model.run_head(context, Dense()).min_budget[0].item()
    for budget in np.linspace(min_budget + 1e-3, 0.99, 3).tolist():
        output = inference.model.run_head(context, Budgeted(budget))
        fractions = output.macs / output.dense_macs
        assert (budget - 0.1 < fractions).all() and (fractions <= budget).all()
        variable = inference.model.run_head(context, Budgeted(torch.tensor(budget, dtype=torch.float64)))
        with force_fixed_shapes():
            masked = inference.model.run_head(context, Fixed(output.operators))
        for other in (variable, masked):
            torch.testing.assert_close(other.stages[-1].boxes, output.stages[-1].boxes, atol=1e-2, rtol=0)


@torch.no_grad()
def test_budgeted_inference_reads_nothing_back(fine_tuning, images):
    config, model = fine_tuning
    model = prepare_for_inference(copy.deepcopy(model).eval(), torch.device("meta"))
    scores = InferenceModel(model, config.model.preprocessing).run(images.to("meta"), Budgeted(0.6))[1]
    assert scores.is_meta and (len(scores), scores.shape[2]) == (2, 3)


def test_plug_in_trains_evaluates_exports_and_loads(demo, tmp_path, monkeypatch):
    path = dpp.train(
        demo, tmp_path / "run", preset="grid", settings={"steps": 4, "grid_side": 5, "validations": 0}
    )
    assert dpp.evaluate(demo, path, engine="onnx").images > 0  # converts in a subprocess
    dpp.export(path, tmp_path / "grid.onnx")
    monkeypatch.setattr(FAMILIES, "get", lambda name: pytest.fail("an export must not need its family"))
    assert 0 < len(dpp.load(tmp_path / "grid.onnx")(PHOTO, threshold=0, tiles="off")) <= 25


def test_model_of_missing_family_names_the_entry_point_group(save):
    spec, model = tiny_model()
    spec = spec.model_copy(update={"architecture": spec.architecture.model_copy(update={"family": "other"})})
    with pytest.raises(DppError, match=r"no model family 'other'.*dpp\.families"):
        open_model(save(spec, model))


def test_family_is_imported_only_when_used(run_python):
    program = (
        "import sys; from dpp.training.presets import get_preset; get_preset('nano');"
        "print([name for name in sys.modules if name.endswith('.family') or name in ('torch', "
        "'transformers')])"
    )
    assert set(ast.literal_eval(run_python(program))) == {
        "dpp.models.family",
        "dpp.models.sparse_rcnn.family",
    }
