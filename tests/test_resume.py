"""Stopping a run and resuming it, and the training directory."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import redirect_stderr

import numpy as np
import psutil
import pytest
import torch
from conftest import ROOT
from safetensors.torch import load_file

import dpp
from dpp import DppError
from dpp.checkpoints.resolver import resolve_model_path
from dpp.training import run_directory, run_setup
from dpp.training.learner import Learner
from dpp.training.migration import upgrade_learner_state, upgrade_start
from dpp.training.run_directory import AlreadyTrainedError
from dpp.training.run_log import RunLog
from dpp.training.run_record import identify_model

STORED_RUNS = ROOT / "tests" / "fixtures" / "stored-runs"
DATA = STORED_RUNS / "data"  # 10 images, with no validation split
SETTINGS = json.loads((STORED_RUNS / "settings.json").read_text())  # 8 steps, validated after 4


def train_tiny(output_directory, data=DATA, *, settings=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunLog, "save_plot", lambda _: None)  # a plot takes longer than these runs
        return dpp.train(data, output_directory, settings={**SETTINGS, **(settings or {})}, **options)


def read_records(directory):
    return list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))


def interrupt_at_step_3(record):
    if record["step"] == 3:
        signal.raise_signal(signal.SIGINT)


def train_until_interrupt(output_directory, data=DATA, **options):
    with pytest.raises(KeyboardInterrupt):
        train_tiny(output_directory, data, callback=interrupt_at_step_3, **options)
    return output_directory


def extract_stored_run(version, directory):
    with tarfile.open(STORED_RUNS / f"format-{version}.tar.xz") as archive:
        archive.extractall(directory)
    return directory


def assert_same_weights(path, expected_path):
    torch.testing.assert_close(load_file(path), load_file(expected_path), atol=0, rtol=0)


@pytest.fixture(scope="module")
def finished_model(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("finished"))


@pytest.fixture(scope="module")
def _interrupted_template(tmp_path_factory):
    return train_until_interrupt(tmp_path_factory.mktemp("interrupted"))


@pytest.fixture
def interrupted_run(_interrupted_template, tmp_path):
    return shutil.copytree(_interrupted_template, tmp_path / "run")


@pytest.mark.parametrize("failure", ["SIGINT", "SIGTERM", "crash", "short write", "crash in validation"])
def test_resumed_run_ends_with_same_weights_and_log(finished_model, tmp_path, monkeypatch, failure):
    step, progresses, size_limit = Learner.step, [], resource.getrlimit(resource.RLIMIT_FSIZE)

    def fail_at_step_6(self, micro_batches, progress):
        progresses.append(progress)
        if len(progresses) == 6 and failure.startswith("SIG"):
            signal.raise_signal(signal.Signals[failure])
        if len(progresses) == 6 and failure == "crash":
            raise MemoryError
        if len(progresses) == 6 and failure == "short write":
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, size_limit[1]))
        return step(self, micro_batches, progress)

    def fail_in_validation(record):
        if "ap" in record and failure == "crash in validation":
            raise MemoryError

    monkeypatch.setattr(Learner, "step", fail_at_step_6)
    if not failure.startswith("SIG"):
        monkeypatch.setattr(run_directory.RunDirectory, "is_checkpoint_due", lambda _: len(progresses) > 4)
    try:
        with pytest.raises((KeyboardInterrupt, MemoryError, DppError)) as error:
            train_tiny(tmp_path, callback=fail_in_validation)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, size_limit)
    assert failure != "short write" or "checkpoint.pt" in str(error.value)
    failure = ""
    assert_same_weights(train_tiny(tmp_path), finished_model)
    assert len(progresses) <= 9
    actual, expected = (
        [{**record, "minutes": 0} for record in read_records(path)]
        for path in (tmp_path, finished_model.parent)
    )
    assert actual == expected


@pytest.mark.parametrize(("size_limit", "name"), [(1000, "run.json"), (5000, "(metrics|events)")])
def test_short_write_names_the_file(tmp_path, size_limit, name):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, previous_limits[1]))
    try:
        # In memory, since the limit also applies to the file in which pytest captures output.
        with (
            redirect_stderr(io.StringIO()),
            pytest.raises(DppError, match=f"Cannot write .*{name}.*disk space"),
        ):
            train_tiny(tmp_path, settings={"steps": 100, "validations": 0})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def test_resuming_uses_stored_configuration_not_preset(interrupted_run, finished_model, monkeypatch):
    monkeypatch.delattr(run_setup, "initialize_run")
    assert_same_weights(train_tiny(interrupted_run), finished_model)


def test_resuming_refreshes_fused_frozen_layers(finished_model, tmp_path):
    options = {"from_": finished_model, "settings": {"pretrained": True}}
    expected = train_tiny(tmp_path / "expected", **options)
    assert_same_weights(train_tiny(train_until_interrupt(tmp_path / "run", **options), **options), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"seed": 1}}, "settings differ"),
        ({"settings": {"alpha": 3}}, "settings differ"),
        ({"preset": "nano-dense"}, "--preset differs"),
        ({"from_": ROOT / "tests" / "fixtures" / "format-1"}, "--from differs"),
        ({"classes": ["circle"]}, "classes differ"),
        ({"data": [DATA, DATA]}, "number of data sets"),
    ],
)
def test_other_command_is_refused_and_changes_nothing(interrupted_run, options, message):
    def read_files():
        return {path: path.read_bytes() for path in interrupted_run.glob("[!.]*.*")}

    files = read_files()
    with pytest.raises(DppError, match=f"other settings or data: .*{message}"):
        train_tiny(interrupted_run, **options)
    assert read_files() == files


def test_command_that_omits_a_setting_is_refused(interrupted_run):
    with pytest.raises(DppError, match="settings differ"):
        dpp.train(DATA, interrupted_run, settings={k: v for k, v in SETTINGS.items() if k != "steps"})


def test_moved_data_resumes_and_changed_data_is_refused(interrupted_run, finished_model, tmp_path):
    data = shutil.copytree(DATA, tmp_path / "moved")
    (data / "0003.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(DppError, match="labels or classes differ"):
        train_tiny(interrupted_run, data)
    shutil.copy(DATA / "0003.txt", data)
    assert_same_weights(train_tiny(interrupted_run, data, settings={"alpha": np.float32(2)}), finished_model)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_run_of_earlier_format_resumes(tmp_path, monkeypatch, version):
    extract_stored_run(version, tmp_path)
    stored = torch.load(tmp_path / "checkpoint.pt")["learner"]
    stored_records, step, learners = read_records(tmp_path), Learner.step, []

    def check_first_step(self, micro_batches, progress):
        if not learners:
            assert progress == 4 / 8 and self.backbone_lr_factor == pytest.approx(0.25)
            state = self.state_dict()
            for name in ("model", "average"):
                torch.testing.assert_close(dict(state[name]), dict(stored[name]), atol=0, rtol=0)
            for actual, expected in zip(state["optimisers"], stored["optimisers"], strict=True):
                torch.testing.assert_close(actual["state"], expected["state"], atol=0, rtol=0)
        learners.append(self)
        return step(self, micro_batches, progress)

    monkeypatch.setattr(Learner, "step", check_first_step)
    for options in ({"settings": {"mosaic_share": 0.9}}, {"preset": "nano-dense"}, {"preset": "dpp-m-r50"}):
        with pytest.raises(DppError, match="other settings"):
            train_tiny(tmp_path, **options)
    model_path = train_tiny(tmp_path)
    assert len(learners) == 4 and read_records(tmp_path)[: len(stored_records)] == stored_records
    assert learners[0].recipe.trunk_rate_limit == {1: None, 2: 0.008}[version]
    # The two images that the run's seed chose, whether the earlier best model was replaced or not.
    evaluation = dpp.evaluate(DATA, model_path, engine="torch")
    held_out = np.random.default_rng(SETTINGS["seed"]).permutation(10)[:2]
    object_counts = [len((DATA / f"{index:04}.txt").read_text().splitlines()) for index in held_out]
    assert (evaluation.images, evaluation.objects) == (2, np.mean(object_counts))
    with pytest.raises(AlreadyTrainedError):
        train_tiny(tmp_path)


def test_earlier_format_resumes_if_data_reads_differently_with_same_classes(tmp_path, capsys):
    directory, data = extract_stored_run(2, tmp_path / "run"), shutil.copytree(DATA, tmp_path / "data")
    (data / "0003.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (data / "classes.txt").write_text("circle\nsquare\nstar\n")
    with pytest.raises(DppError, match="classes differ"):
        train_tiny(directory, data)
    shutil.copy(DATA / "classes.txt", data)
    assert dpp.load(train_tiny(directory, data), engine="torch").spec.holdout == ()
    messages = capsys.readouterr().err
    assert all(text in messages for text in ("reads differently", "may be too high", "at step 4"))


def test_bundled_start_is_identified_by_name_in_every_format():
    released_digest = "9428fee41a50ab7deb17013095e84220fb983b0be3c2f253f4345005df7e05b4"
    assert identify_model(resolve_model_path("detr-r50")) == upgrade_start(released_digest) == "detr-r50"


def test_backbone_rate_of_earlier_format_comes_from_learning_rates():
    groups = [{"part": "rest", "lr": 4e-3}, {"part": "trunk", "lr": 1e-4}]
    assert upgrade_learner_state({"optimisers": [{"param_groups": groups}]})["trunk_rate_factor"] == 0.025


@pytest.mark.parametrize("section", ["model", "average", "optimisers"])
def test_checkpoint_loads_strictly(interrupted_run, section):
    checkpoint = torch.load(interrupted_run / "checkpoint.pt")
    state = checkpoint["learner"][section]
    if section == "optimisers":
        state[1]["state"][0]["momentum"] = torch.zeros(3)
    else:
        state["renamed"] = state.pop("stages.0.classify.bias")
    torch.save(checkpoint, interrupted_run / "checkpoint.pt")
    with pytest.raises(DppError, match=r"checkpoint\.pt.*(stages\.0\.classify\.bias|momentum has shape)"):
        train_tiny(interrupted_run)


@pytest.mark.parametrize("length", [0, 4096, 1_000_000, None], ids=["empty", "4 kB", "1 MB", "zeroed block"])
def test_corrupt_checkpoint_is_named(interrupted_run, length):
    content = (path := interrupted_run / "checkpoint.pt").read_bytes()
    path.write_bytes(
        content[:length] if length is not None else content[:500_000] + bytes(9000) + content[509_000:]
    )
    with pytest.raises(DppError, match=r"checkpoint\.pt is truncated or corrupt.*delete it"):
        train_tiny(interrupted_run)


def test_output_directory_inside_data_set_resumes(finished_model, tmp_path):
    data = shutil.copytree(DATA, tmp_path / "data")
    output_directory = train_until_interrupt(data / "runs" / "train", data)
    shutil.copy(DATA / "0000.jpg", output_directory / "training.jpg")
    assert_same_weights(train_tiny(output_directory, data), finished_model)


def test_other_directories_are_never_overwritten(finished_model, tmp_path):
    (tmp_path / "model.safetensors").write_text("user's file")
    for directory, message in ((finished_model.parent, "finished run"), (tmp_path, "other files")):
        with pytest.raises(DppError, match=message):
            train_tiny(directory, settings={"seed": 1})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user's file"]


def test_second_run_in_same_directory_is_refused(finished_model, tmp_path):
    def start_second_run(record):
        if record["step"] == 1:
            with pytest.raises(DppError, match="Another dpp train is running"):
                train_tiny(tmp_path)

    assert_same_weights(train_tiny(tmp_path, callback=start_second_run), finished_model)


def test_run_that_started_during_setup_is_not_overwritten(finished_model, tmp_path, monkeypatch):
    initialize_run = run_setup.initialize_run

    def finish_other_run(*arguments):
        shutil.copytree(finished_model.parent, tmp_path / "run")
        return initialize_run(*arguments)

    monkeypatch.setattr(run_setup, "initialize_run", finish_other_run)
    with pytest.raises(DppError, match="Another dpp train has started"):
        train_tiny(tmp_path / "run", settings={"seed": 1})
    assert_same_weights(tmp_path / "run" / "model.safetensors", finished_model)


def test_workers_give_same_weights_and_host_state_is_restored(finished_model, tmp_path):
    def get_host_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ), handlers

    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count + 1)
    try:
        expected = get_host_state()
        model_path = train_tiny(tmp_path, settings={"workers": 3}, threads=thread_count)
        assert get_host_state() == expected
    finally:
        torch.set_num_threads(thread_count)
    assert_same_weights(model_path, finished_model)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dpp-loader")]


def test_script_without_main_guard_has_no_child_process_and_saves_on_sigterm(tmp_path):
    settings = {**SETTINGS, "steps": 1000, "workers": 2}
    (script := tmp_path / "script.py").write_text(
        f"import dpp\ndpp.train({str(DATA)!r}, 'run', settings={settings!r})\n"
    )
    log_path = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(
        [sys.executable, script], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not (log_path.exists() and log_path.stat().st_size):
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert "The same command resumes" in process.communicate(timeout=120)[1]
    assert children == [] and process.returncode != 0
    assert 10 <= torch.load(tmp_path / "run" / "checkpoint.pt")["tally"]["step"] < 1000
    assert (tmp_path / "run" / "training.png").exists()
