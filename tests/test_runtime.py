"""The process around a detector: threads, signals, short writes, host globals and the slim install."""

import inspect
import os
import signal
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

import dpp
from dpp import console
from dpp.files import save_image
from dpp.inference.engines.threads import get_default_thread_count

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity and resource limits")
V1 = "sys/fs/cgroup/cpu/cpu.cfs"
CORES = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": str(cpu // 2) for cpu in range(8)}


@linux_only
@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        ({}, "", 8),
        ({}, "3,1", 3),
        ({}, "64", 8),
        (CORES, "many", 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, "", 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "150000 100000"}, "", 2),
        ({"proc/self/cgroup": "1:cpu,cpuacct:/x", f"{V1}_quota_us": "50", f"{V1}_period_us": "100"}, "", 1),
        ({"proc/self/cgroup": "1:cpu:/", f"{V1}_quota_us": "-1", f"{V1}_period_us": "100"}, "", 8),
    ],
)
def test_default_thread_count(tmp_path, monkeypatch, files, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_default_thread_count(tmp_path) == expected


@linux_only
def test_short_write_raises_and_keeps_the_old_file(tmp_path, run_python):
    save_image(Image.new("RGB", (8, 8)), path := tmp_path / "a.jpg")
    program = """
import resource, sys
from pathlib import Path
from PIL import Image
from dpp.files import save_image
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    save_image(Image.effect_noise((128, 128), 60), Path(sys.argv[1]))
except OSError as error:
    print(error)
"""
    assert run_python(program, path).endswith(f"File too large: '{path}'")
    assert list(tmp_path.iterdir()) == [path] and Image.open(path).size == (8, 8)


def test_sigterm_acts_as_ctrl_c(cli, monkeypatch):
    monkeypatch.setattr("dpp.data.sources.expand_sources", lambda _: signal.raise_signal(signal.SIGTERM))
    previous_handler = signal.getsignal(signal.SIGTERM)
    assert cli("bench", "a.jpg")[0] == 130
    assert signal.getsignal(signal.SIGTERM) == previous_handler


def test_imports_leave_host_globals_unchanged(run_python):
    program = """
import os, warnings
environment = dict(os.environ)
import dpp.inference.detector, dpp.inference.engines.onnx_engine
print(environment == os.environ, [item for item in warnings.filters if "Bomb" in str(item)])
"""
    assert run_python(program) == "True []"


def test_slim_install_names_the_install_that_is_needed(run_python, tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "timm", "transformers", "onnx", "safetensors", "matplotlib"]))
from dpp import *
from dpp.cli import main
for call in (lambda: train("a", "b"), lambda: export(None, "a.onnx"), lambda: load(engine="torch")):
    try:
        call()
    except DppError as error:
        print(error)
sys.argv, sys.stderr = ["dpp", "train", "a", "--out", "b"], sys.stdout
try:
    main()
except SystemExit as stop:
    print(stop.code)
"""
    *messages, status = run_python(program, cwd=tmp_path).splitlines()
    assert status == "1" and ["install the full dpp-detect" in message for message in messages] == [True] * 4


@pytest.mark.parametrize("name", dpp.__all__)
def test_public_names_have_docstrings_and_signatures(name):
    item = getattr(dpp, name)
    methods = [member for key, member in vars(item).items() if inspect.isfunction(member) and key[0] != "_"]
    assert item.__doc__
    for function in [item] if inspect.isfunction(item) else methods:
        assert inspect.signature(function).return_annotation is not inspect.Signature.empty


def test_version(cli):
    assert cli("--version")[1] == f"{dpp.__version__}\n"


def test_progress_shows_in_a_notebook(monkeypatch):
    updates = []
    module = SimpleNamespace(
        display=lambda *_, **__: SimpleNamespace(update=lambda item, **_: updates.append(item))
    )
    monkeypatch.setitem(sys.modules, "IPython.display", module)
    monkeypatch.setattr(console.console, "is_jupyter", True)
    monkeypatch.setattr(console, "_NOTEBOOK_REFRESH_SECONDS", 0)
    assert list(console.iterate_with_progress(range(3), "Evaluating")) == [0, 1, 2]
    assert "3/3" in updates[-2]._repr_mimebundle_([], [])["text/plain"] and updates[-1] == {"text/plain": ""}
