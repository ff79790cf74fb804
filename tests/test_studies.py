import json
import shutil

import pytest
from conftest import TINY

import dpp
from dpp.data.demo import draw_demo
from dpp.training.run_log import RunLog

SHORT_RUN_SETTINGS = {**TINY, "steps": 4, "validations": 0}


def test_operator_study_agrees_with_eval(trained, demo, tmp_path, cli):
    status, output, _ = cli(
        "study", "operators", demo, "--model", trained, "--out", tmp_path, "--resamples", 3
    )
    assert status == 0 and output == (tmp_path / "operators.md").read_text()
    tables = json.loads((tmp_path / "operators.json").read_text())
    groups, evaluation = (
        {row["group"]: row for row in tables["groups"]},
        dpp.evaluate(demo, trained, engine="torch"),
    )
    assert groups["all"]["ap"] == pytest.approx(evaluation.ap)
    assert [groups[name]["proposals"] for name in ("g0", "g1", "g2")] == pytest.approx(
        evaluation.operators[-1]
    )
    assert groups["g0"]["ap"] > 5 * groups["g2"]["ap"]
    assert tables["stages"][-1]["g0_iou"] > tables["stages"][-1]["g2_iou"]
    assert (tmp_path / "operators.png").exists()


def test_tradeoff_compares_at_equal_cost_and_needs_only_a_split_to_score(trained, demo, tmp_path):
    data = shutil.copytree(demo, tmp_path / "data", ignore=shutil.ignore_patterns("train", "val"))
    (data / "data.yaml").write_text("test: test/images\nnames: [circle, square, triangle]")
    table = dpp.study("tradeoff", data, tmp_path / "out", trained, budgets=[0.4], resamples=3).tables[
        "tradeoff"
    ]
    rows = {row["routing"]: row for row in table}
    for name in ("selector", "best-scoring", "fewer proposals", "random"):
        assert 0.33 < rows[name]["cost_share"] <= 0.4
    assert rows["selector"]["ap"] == pytest.approx(dpp.evaluate(data, trained, budget=0.4, engine="torch").ap)
    assert rows["random"]["difference"] == pytest.approx(rows["random"]["ap"] - rows["selector"]["ap"])
    assert rows["random"]["margin"] > 0 == rows["dense"]["margin"]
    assert rows["fewer stages"]["cost_share"] == pytest.approx(0.5)


def test_study_takes_a_size_and_skips_a_corrupt_image(trained, demo, tmp_path, cli):
    data = shutil.copytree(demo, tmp_path / "data")
    path = min((data / "test" / "images").iterdir())
    path.write_bytes(path.read_bytes()[:1000])
    status, _, messages = cli(
        "study", "operators", data, "--model", trained, "--out", tmp_path / "out", "--size", 96
    )
    assert status == 1 and path.name in messages
    groups = json.loads((tmp_path / "out" / "operators.json").read_text())["groups"]
    assert groups[-1]["ap"] == pytest.approx(dpp.evaluate(data, trained, engine="torch", size=96).ap)


def test_ablations_share_their_runs_and_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(RunLog, "save_plot", lambda *_: None)  # a third of the time of each short run
    demo = draw_demo(tmp_path / "data", images=18)

    def get_model_mtimes():
        return {
            path.parent.name: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/model.safetensors")
        }

    losses = dpp.study("losses", demo, tmp_path, resamples=2, settings=SHORT_RUN_SETTINGS).tables["variants"]
    first_mtimes = get_model_mtimes()
    assert len(losses) == len(first_mtimes) == 8
    plan = json.loads((tmp_path / "runs" / "ranking_weight=0,lam=0" / "run.json").read_text())["plan"]
    assert (plan["recipe"]["lam"], plan["recipe"]["steps"], plan["recipe"]["dense_share"]) == (0, 2, 0)
    assert plan["model"]["preprocessing"]["long_side"] == TINY["size"]
    targets = dpp.study("targets", demo, tmp_path, resamples=2, settings=SHORT_RUN_SETTINGS).tables[
        "variants"
    ]
    assert targets[0] == losses[0]
    assert get_model_mtimes().items() > first_mtimes.items() and len(get_model_mtimes()) == 12
    with pytest.raises(dpp.DppError, match="finished run"):
        dpp.study("targets", demo, tmp_path, seed=1, settings=SHORT_RUN_SETTINGS)


def test_study_and_copied_model_score_the_holdout_of_a_single_split(demo, tmp_path):
    data = shutil.copytree(demo / "train", tmp_path / "data" / "train").parent
    (data / "data.yaml").write_text("train: train/images\nnames: [circle, square, triangle]")
    result = dpp.study("operators", data, tmp_path / "out", resamples=2, settings=SHORT_RUN_SETTINGS)
    run_directory = tmp_path / "out" / "runs" / "routed"
    (names,) = json.loads((run_directory / "run.json").read_text())["holdout"]
    model = shutil.copy(run_directory / "model.safetensors", tmp_path / "copy.safetensors")
    evaluation = dpp.evaluate(data, model, engine="torch", coco=tmp_path / "results.json")
    assert {row["image_id"] for row in json.loads((tmp_path / "results.json").read_text())} == set(names)
    assert evaluation.images == len(names) < 32
    assert [row["proposals"] for row in result.tables["groups"][:3]] == pytest.approx(
        evaluation.operators[-1]
    )
