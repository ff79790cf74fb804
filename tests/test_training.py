"""Whole runs of `dpp train`."""

import json
import shutil
import time
from dataclasses import replace

import pytest
import torch
from conftest import tiny_model
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_resume import DATA, SETTINGS, read_records, train_tiny

import dpp
from dpp import DppError
from dpp.checkpoints.loader import open_model
from dpp.data.discover import open_dataset
from dpp.models.factory import create_model
from dpp.models.layers.backbone import Backbone
from dpp.spec import Category
from dpp.training import validation
from dpp.training.clock import TrainingClock
from dpp.training.initialization import from_model
from dpp.training.learner import Learner
from dpp.training.presets import get_preset
from dpp.training.recipe import Recipe
from dpp.training.run_setup import choose_gpu_batch_size
from dpp.training.trainer_state import TrainerState
from dpp.training.training_data import choose_holdout


def format_settings(**settings):
    return [f"--set={name}={json.dumps(value)}" for name, value in {**SETTINGS, **settings}.items()]


def read_run(directory):
    return json.loads((directory / "run.json").read_text())


def patch_evaluations(monkeypatch, changes):
    """Apply `changes` to the successive validations. Returns the detectors that they scored."""
    evaluate_samples, detectors = validation.evaluate_samples, []

    def evaluate_with_changes(detector, *arguments, **options):
        detectors.append(detector)
        return replace(evaluate_samples(detector, *arguments, **options), **changes[len(detectors) - 1])

    monkeypatch.setattr(validation, "evaluate_samples", evaluate_with_changes)
    return detectors


def test_nano_learns_and_routes_by_the_scene(trained, demo):
    evaluation = dpp.evaluate(demo, trained)
    assert evaluation.ap50 > 50 and evaluation.cost_share < 0.7
    assert evaluation.operators[-1][0] == pytest.approx(2 * evaluation.objects, rel=0.25)
    assert evaluation.dynamic_object_correlation > 0.5


def test_run_leaves_model_log_and_plot(trained):
    names = {path.name for path in trained.iterdir() if not path.name.startswith(".")}
    assert names == {"model.safetensors", "metrics.jsonl", "training.png", "run.json", "tensorboard"}
    records = read_records(trained)
    assert [record["phase"] for record in records if "ap" in record] == ["dense", "routed", "routed"]
    assert records[-1]["epoch"] == 40


def test_tensorboard_reads_the_logged_points(tmp_path):
    train_tiny(tmp_path, settings={"steps": 2, "early_head_share": 1})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("detection_loss")
    expected = {
        record["step"]: record["detection_loss"] for record in read_records(tmp_path) if "ap" not in record
    }
    assert {event.step: event.value for event in events} == pytest.approx(expected) and len(expected) == 2


def test_diverged_run_stops_with_its_last_good_model(tmp_path, monkeypatch):
    step = Learner.step

    def step_on_nan_pixels(self, micro_batches, progress):
        if progress >= 0.1:
            micro_batches[0].pixels.fill_(torch.nan)
        return step(self, micro_batches, progress)

    monkeypatch.setattr(Learner, "step", step_on_nan_pixels)
    with pytest.raises(DppError, match=r"diverged at step 25.*last good model"):
        train_tiny(tmp_path, settings={"steps": 50, "validations": 3, "dense_share": 0.5})
    assert (dpp.load(tmp_path, engine="torch")(Image.new("RGB", (64, 64))).operators == 0).all()


def test_best_routed_model_is_saved_with_its_threshold(tmp_path, monkeypatch):
    changes = [{"ap": ap, "best_threshold": ap / 200} for ap in (90, 40, 60, 50)]
    detectors = patch_evaluations(monkeypatch, changes)
    path = train_tiny(tmp_path, settings={"validations": 4, "dense_share": 0.3, "early_head_share": 1})
    weights = [detector.engine.graph.model.stages[0].classify.weight for detector in detectors]
    assert [load_file(path)["stages.0.classify.weight"].equal(weight) for weight in weights] == [0, 0, 1, 0]
    assert dpp.load(path, engine="torch").threshold == 0.3


def test_minutes_set_the_schedule_and_copied_model_knows_its_holdout(tmp_path, cli, monkeypatch):
    step, now = Learner.step, [0.0]

    def step_for_ten_seconds(self, micro_batches, progress):
        now[0] += 10
        return step(self, micro_batches, progress)

    monkeypatch.setattr(Learner, "step", step_for_ten_seconds)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    settings = [text for text in format_settings(validations=0) if "steps" not in text]
    status, output, messages = cli("train", DATA, "--out", tmp_path / "run", "--minutes", 1, *settings)
    assert (status, output.strip(), now[0]) == (0, str(tmp_path / "run" / "model.safetensors"), 60)
    [holdout] = read_run(tmp_path / "run")["holdout"]
    assert f"{len(holdout)} training images are held out" in messages and 1 <= len(holdout) <= 3
    evaluation = dpp.evaluate(
        DATA, shutil.copy(output.strip(), tmp_path / "copy.safetensors"), engine="torch"
    )
    labels = "".join((DATA / name).with_suffix(".txt").read_text() for name in holdout)
    assert (evaluation.images, evaluation.objects) == (len(holdout), labels.count("\n") / len(holdout))


def test_start_up_time_does_not_consume_the_warm_up():
    clock, progresses = TrainingClock(Recipe(minutes=1), 100, TrainerState(), start_time=0), []
    for seconds in (18, 28, 38, 57, 58):
        clock.advance(seconds)
        progresses.append(clock.state.progress)
    assert progresses == pytest.approx([0, 0.25, 0.5, 0.975, 1])


def test_timed_run_limits_the_time_of_its_validations():
    clock, seconds = TrainingClock(Recipe(minutes=10), 100, TrainerState(), start_time=0), 0
    while clock.state.progress < 1:
        clock.advance(seconds := seconds + 1)
        if clock.is_validation_due():
            clock.state.validation_seconds.append(8)
            seconds += 8
    assert len(clock.state.validation_seconds) == 3 and 595 <= seconds <= 600


@pytest.mark.parametrize("in_validation", [False, True])
def test_callback_receives_each_point_and_can_stop_the_run(tmp_path, in_validation):
    records = []

    def record_and_stop(record):
        records.append(record)
        return "ap" in record if in_validation else record["step"] == 2

    path = train_tiny(tmp_path, callback=record_and_stop, settings={"early_head_share": 1})
    assert path.exists() and read_run(tmp_path)["finished"]
    assert records == read_records(tmp_path) and "detection_loss" in records[0]
    assert [record["step"] for record in records if "ap" in record] == [records[-1]["step"]]
    assert records[-1]["step"] == (4 if in_validation else 2)


def test_data_sets_merge_by_class_name_and_classes_are_selected(tmp_path, cli):
    other = shutil.copytree(DATA, tmp_path / "other")
    (other / "classes.txt").write_text("Square\nstar\ncircle\n")
    arguments = ["--out", tmp_path / "run", "--classes", "star,square", *format_settings(steps=2)]
    status, output, messages = cli("train", DATA, other, *arguments)
    assert status == 0 and [item.name for item in open_model(tmp_path / output.strip())[0].classes] == [
        "square",
        "star",
    ]
    first, second = map(len, read_run(tmp_path / "run")["holdout"])
    assert first and second and f"{20 - first - second} train, {first + second} val images" in messages


@pytest.mark.parametrize(
    ("final_ap", "message"), [(30, "worse than the starting model"), (50, "Compared with")]
)
def test_result_is_compared_with_starting_model_on_shared_classes(
    tmp_path, cli, save, monkeypatch, final_ap, message
):
    spec, model = tiny_model()
    classes = [
        item.model_copy(update={"name": item.name.replace("triangle", "star")}) for item in spec.classes
    ]
    start_path = save(spec.model_copy(update={"classes": tuple(classes)}), model)
    class_aps = [{"circle": ap, "square": ap, "triangle": new_ap} for ap, new_ap in ((40, 0), (final_ap, 99))]
    patch_evaluations(monkeypatch, [{"class_ap": class_ap} for class_ap in class_aps])
    settings = ["--set=steps=1", "--set=size=64", "--set=batch_size=2"]
    status, _, messages = cli("train", DATA, "--from", start_path, "--out", tmp_path / "run", *settings)
    assert status == 0 and message in messages and f"from 40.0 to {final_ap}.0" in messages
    assert read_records(tmp_path / "run")[0].items() >= {"step": 0, "phase": "start"}.items()


def test_corrupt_training_and_validation_images_are_named_once_and_skipped(tmp_path, cli):
    data = shutil.copytree(DATA, tmp_path / "data")
    holdout = choose_holdout(open_dataset(data))
    names = [*holdout, *(path.name for path in sorted(data.glob("*.jpg")) if path.name not in holdout)][
        : len(holdout) + 1
    ]
    for name in names:
        (data / name).write_bytes((data / name).read_bytes()[:-300])
    status, _, messages = cli("train", data, "--out", tmp_path / "run", *format_settings(workers=2))
    assert status == 0 and [messages.count(name) for name in names] == [1] * len(names)
    assert "Skipping a training image" in messages and "Skipping a validation image" in messages


@pytest.mark.parametrize(
    ("preset", "sample_count", "process_count", "expected"),
    [
        ("nano", 5000, 1, 32),
        ("nano", 100, 1, 12),
        ("nano", 10, 1, 8),
        ("nano", 5000, 3, 33),
        ("dpp-m-r50", 5000, 8, 16),
    ],
)
def test_gpu_batch_size_follows_data_and_process_count(preset, sample_count, process_count, expected):
    config = get_preset(preset)
    if preset == "nano":
        config = config.with_settings({"batch_size": 8, "gpu_batch_size": 32})
    assert choose_gpu_batch_size(config, sample_count, process_count).recipe.batch_size == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "alfa=2"], "did you mean alpha"),
        (["--set", "alpha=-1"], "alpha: Input should be greater"),
        (["--set", "alpha"], "KEY=VALUE"),
        (["--set", "trunk=nothing"], "timm has no model"),
        (["--set", "selector_stages=[9]"], "selector_stages must lie"),
        (["--set", "selection_loss=other"], "selection loss"),
        (["--preset", "huge"], "no preset"),
        (["--minutes", "1", "--epochs", "1"], "not both"),
        (["--classes", "sqare"], "the nearest names are square"),
        ([DATA], "pass each image once"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, cli, arguments, message):
    status, _, messages = cli("train", DATA, "--out", tmp_path / "run", *arguments)
    assert status == 1 and message in messages and not (tmp_path / "run").exists()


def test_help_leads_to_the_settings(cli):
    assert "dpp settings" in cli("train", "--help")[1] and "learning_rate" in cli("settings")[1]


def test_fine_tuning_keeps_classes_by_name_and_adds_selectors(save, demo):
    spec, source = tiny_model("nano-dense")
    dataset = open_dataset(demo)
    dataset.classes = [Category(id=5, name="star"), Category(id=6, name="circle")]
    config, model = from_model(save(spec, source), dataset, {})
    assert config.model.classes == tuple(dataset.classes) and len(model.selectors) == model.stage_count
    assert torch.equal(model.stages[1].classify.weight[1], source.stages[1].classify.weight[0])
    assert torch.equal(model.source.predict.weight[[0, 1, 2, 3, 5]], source.source.predict.weight[:5])
    assert torch.equal(model.stages[0].ffn[0].weight, source.stages[0].ffn[0].weight)


@pytest.mark.parametrize(("preset", "gflops"), [("sparse-rcnn-r50-100", 8.9), ("dpp-l-r50", 26.9)])
def test_dense_head_cost_of_paper_presets(preset, gflops):
    spec = get_preset(preset).model.model_copy(update={"classes": (Category(id=1, name="a"),) * 80})
    with torch.device("meta"):
        prices = create_model(spec).prices(None)
    macs = sum(price.compute_macs_from_counts(spec.architecture.proposals) for price in prices)
    assert macs / 1e9 == pytest.approx(gflops, abs=0.05)


@pytest.mark.parametrize("name", ["resnet18", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"])
@torch.no_grad()
def test_any_backbone_gives_the_pyramid_strides(name):
    backbone = Backbone(name, (3, 4, 5), final_conv=False, pretrained=False).eval()
    shapes = [tuple(features.shape[1:]) for features in backbone(torch.zeros(1, 3, 96, 160))]
    levels = zip(backbone.channels, (3, 4, 5), strict=True)
    assert shapes == [(channels, 96 >> level, 160 >> level) for channels, level in levels]


def test_frozen_stride_4_freezes_the_stem_and_the_first_group():
    backbone = Backbone("resnet18", (2, 3, 4, 5), final_conv=False, pretrained=False)
    for module in backbone.find_early_modules(4):
        module.requires_grad_(False)
    frozen = {
        name.split(".")[0] for name, value in backbone.body.named_parameters() if not value.requires_grad
    }
    assert frozen == {"conv1", "bn1", "layer1"}
