import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import dpp
from dpp.checkpoints.resolver import resolve_model_path
from dpp.checkpoints.safetensors_io import save_model
from dpp.cli import main
from dpp.data.demo import draw_demo
from dpp.inference.onnx_cache import get_cached_path
from dpp.models.factory import create_model
from dpp.spec import Category
from dpp.training.presets import get_preset

ROOT = Path(__file__).parents[1]
SHAPES = tuple(Category(id=index, name=name) for index, name in enumerate(["circle", "square", "triangle"]))
TINY = {
    "trunk": "test_efficientnet",
    "pretrained": False,
    "size": 128,
    "batch_size": 4,
    "dense_share": 0.5,
    "early_head_share": 1,
    "proposals": 24,
    "pyramid_width": 32,
    "width": 32,
    "ffn_width": 64,
    "dynamic_width": 8,
    "roi_size": 3,
}


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["DPP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    if not (directory := ROOT.parent / "shared" / "data").is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return draw_demo(tmp_path_factory.mktemp("demo"), images=96)


def tiny_model(name="nano", **settings):
    """A small model with random weights, none of them zero, so that every path shows in its output."""
    torch.manual_seed(0)
    spec = get_preset(name).with_settings({**TINY, "trunk_final_conv": False, **settings}).model
    spec = spec.model_copy(update={"classes": SHAPES})
    model = create_model(spec).eval()
    for key, parameter in model.named_parameters():
        if not key.startswith("trunk."):
            parameter.data += 0.05 * torch.randn_like(parameter)
        if "regress" in key:  # or boxes explode from stage to stage
            parameter.data *= 0.2
    return spec, model


def load_converted(path):
    """`dpp.load` with the onnx engine. Converting in this process saves the subprocess's imports."""
    cached_path = get_cached_path(resolve_model_path(path))
    if not cached_path.exists():
        dpp.export(path, cached_path)
    return dpp.load(path, engine="onnx")


@pytest.fixture(scope="session")
def trained(demo, tmp_path_factory):
    """A copy of the run directory of a small nano, trained on the demo set once for all xdist workers.

    With DPP_TEST_CACHE set to a directory, the run is stored there and reused by later sessions.
    """
    base = tmp_path_factory.getbasetemp()
    cache = Path(
        os.environ.get("DPP_TEST_CACHE") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
    )
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "trained.lock"):
        if not (cache / "trained").is_dir():
            dpp.train(demo, cache / "unfinished", epochs=40, settings={**TINY, "validations": 3})
            (cache / "unfinished").rename(cache / "trained")
    return shutil.copytree(cache / "trained", tmp_path_factory.mktemp("run"), dirs_exist_ok=True)


@pytest.fixture
def save(tmp_path):
    def save_file(spec, model):
        save_model(tmp_path / "model.safetensors", spec, model.get_stored_state())
        return tmp_path / "model.safetensors"

    return save_file


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `dpp`, returning its exit status, standard output and standard error."""

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["dpp", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_python():
    """Run a program in a new interpreter, returning its standard output."""

    def run_program(program, *arguments, **options):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout.strip()

    return run_program
