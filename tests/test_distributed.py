"""Two real processes on loopback."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from test_resume import DATA, SETTINGS, read_records, train_until_interrupt

import dpp


def run_torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={port}", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=240).stdout


def test_rank_with_no_object_and_no_dynamic_proposal_stays_synchronized(tmp_path):
    run_torchrun(ROOT / "tests" / "unbalanced_step.py", tmp_path)
    busy, idle = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert busy["dynamic"] > 0 and idle["dynamic"] == 0
    assert busy["applied"] == idle["applied"] == [True, False, True]
    assert not torch.equal(busy["before"], busy["after"])
    assert torch.equal(busy["after"], idle["after"])


def test_command_resumes_on_two_processes(tmp_path):
    settings = {**SETTINGS, "batch_size": 4, "accumulation": 2}
    train_until_interrupt(tmp_path, settings=settings)
    records = read_records(tmp_path)
    arguments = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
    output = run_torchrun("-m", "dpp", "train", DATA, "--out", tmp_path, "--device", "cpu", *arguments)
    assert output.split() == [str(tmp_path / "model.safetensors")]
    assert read_records(tmp_path)[: len(records)] == records and read_records(tmp_path)[-1]["step"] == 8
    best = max(
        (record for record in read_records(tmp_path)[::-1] if "ap" in record), key=lambda record: record["ap"]
    )
    evaluation = dpp.evaluate(DATA, tmp_path, "val", engine="torch")
    assert (best["ap50"], best["cost_share"]) == pytest.approx(
        (evaluation.ap50, evaluation.cost_share), abs=1e-3
    )
    assert list((tmp_path / "tensorboard").glob("events.*"))


def test_sharded_evaluation_equals_that_of_one_process(trained, demo):
    expected = dpp.evaluate(demo, trained)
    sharded = json.loads(
        run_torchrun("-m", "dpp", "eval", demo, "--model", trained, "--device", "cpu", "--json")
    )
    assert sharded["class_ap"] == pytest.approx(expected.class_ap)
    assert (sharded["images"], sharded["operators"]) == (expected.images, expected.operators)
