"""The cache of models converted to ONNX. A hit needs no PyTorch."""

import hashlib
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from dpp.checkpoints.resolver import list_model_files
from dpp.console import log_message
from dpp.errors import DppError
from dpp.files import get_cache_directory

BAD_MODEL_STATUS = 3
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "onnx", "onnxruntime")


class ConversionError(DppError):
    """The model is valid, but it cannot be converted here."""


def get_cached_path(model_path: Path) -> Path:
    """Return a path that is keyed by the model's files and by all code that converts them."""
    key = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for path in (*list_model_files(model_path), *_iterate_source_files()):
        with path.open("rb") as file:
            key.update(hashlib.file_digest(file, "sha256").digest())
    return get_cache_directory() / "onnx" / f"{key.hexdigest()[:32]}.onnx"


def _iterate_source_files() -> Iterator[Path]:
    """Yield the source of dpp and of each package that declares a plug-in, without importing any."""
    plugins = {entry.module.partition(".")[0] for entry in entry_points() if entry.group.startswith("dpp.")}
    for spec in filter(None, map(find_spec, sorted({"dpp", *plugins}))):
        for directory in spec.submodule_search_locations or ():
            yield from sorted(Path(directory).rglob("*.py"))
        if spec.submodule_search_locations is None and spec.origin:
            yield Path(spec.origin)


def convert(model_path: Path, output_path: Path) -> None:
    """Write `output_path` atomically, so that concurrent processes each leave a complete file."""
    log_message("Preparing the model for ONNX Runtime; this happens once.")
    # In a subprocess, so that the caller never holds PyTorch's memory.
    command = [sys.executable, "-P", "-m", "dpp.onnx_export", str(model_path), str(output_path)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode == BAD_MODEL_STATUS:
        raise DppError(result.stdout.strip())
    if result.returncode:
        raise ConversionError(result.stdout.strip()[-1000:] or f"Converting {model_path} to ONNX failed")
