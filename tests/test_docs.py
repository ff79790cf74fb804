"""The docs' examples, run in order in a directory that holds the files they name."""

import inspect
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, SHAPES, TINY
from seeded_models import TINY_CONFIGS, save_seeded_model
from typer.main import get_command
from video_files import write_video

import dpp
from dpp.cli import app
from dpp.data.demo import draw_demo

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLACEHOLDERS = {
    **dict.fromkeys(["DATA", "COCO"], "my-data"),
    **dict.fromkeys(["NEW_MODEL", "OLD_MODEL"], "runs/demo"),
    "MORE_DATA": "more-data",
}
# These need a camera, a server, several GPUs, an installed plug-in, data of COCO classes or minutes of
# training.
# Other tests run them on substitutes; here, only their options are checked.
PARSED_ONLY = r"CAMERA_NUMBER|rtsp://|torchrun|--preset grid|VIDEO|train DIR |SAMPLE|=person|study losses"


def find_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.fixture
def working_directory(trained, demo, tmp_path, monkeypatch):
    """`runs/demo` is trained already, and every other training is cut to two steps."""
    shutil.copytree(trained, tmp_path / "runs" / "demo")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(demo / "test" / "images", tmp_path / "photos")
    shutil.copytree(demo, tmp_path / "my-data")
    draw_demo(tmp_path / "more-data", images=16)
    write_video(tmp_path / "clip.mp4", frame_count=10)
    monkeypatch.chdir(tmp_path)
    train = dpp.train

    def train_two_steps(*positional, **keywords):
        arguments = inspect.signature(train).bind(*positional, **keywords).arguments
        if Path(arguments["out"]) == Path("runs/demo"):
            return Path("runs/demo/model.safetensors")
        small = {"size": 128, "batch_size": 2, "accumulation": 1}
        if not arguments.get("from_"):
            small = {**TINY, "trunk_final_conv": False}
        settings = {**(arguments.get("settings") or {}), **small, "steps": 2}
        return train(**arguments | {"minutes": None, "epochs": None, "settings": settings})

    monkeypatch.setattr(dpp, "train", train_two_steps, raising=False)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "(?:sh|python)")], ids=lambda page: page.stem
)
def test_examples_run(page, working_directory, cli):
    lines = [
        line
        for block in find_code_blocks(page, "sh")
        for line in block.replace("\\\n", "").replace("&&", "\n").splitlines()
    ]
    for line in lines:
        words = [PLACEHOLDERS.get(word, word) for word in shlex.split(line, comments=True)]
        if "DIRECTORY" in words and not Path("DIRECTORY").exists():
            labels = {"num_labels": 3, "id2label": {category.id: category.name for category in SHAPES}}
            save_seeded_model(
                Path("DIRECTORY"), TINY_CONFIGS["d_fine"] | labels, size={"height": 128, "width": 128}
            )
        if words[:1] not in (["dpp"], ["torchrun"]):
            continue
        arguments = words[words.index("dpp") + 1 :]
        if re.search(PARSED_ONLY, line):
            get_command(app).commands[arguments[0]].make_context(arguments[0], arguments[1:])
        else:
            status, _, stderr = cli(*arguments)
            assert status == 0, stderr
    namespace = {}
    for block in find_code_blocks(page, "python"):
        exec(block, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_doc_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_plugged_in_detector_learns_to_route(demo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plug_in.py", str(demo)])
    runpy.run_path(str(ROOT / "examples" / "plug_in.py"))
    costs = {name: float(cost) for name, cost in map(str.split, capsys.readouterr().out.splitlines())}
    assert costs["dense"] == 1 and 0.57 < costs["budget"] <= 0.6
    assert 0.37 < costs["adaptive"] < 0.55  # the first stage, and about two proposals an object after it
