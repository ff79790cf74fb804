"""Choosing and starting the engine that runs a model."""

import shutil
from contextlib import suppress
from pathlib import Path

from dpp.console import log_message
from dpp.errors import DppError
from dpp.inference.engines.base import Engine, validate_thread_count
from dpp.inference.onnx_cache import ConversionError, convert, get_cached_path
from dpp.spec import ModelSpec

ENGINES = ("auto", "torch", "onnx")


def start_engine(
    path: Path, engine: str, device: str, threads: int | None, half: bool = False
) -> tuple[ModelSpec, Engine]:
    if engine not in ENGINES:
        raise DppError(f"There is no engine {engine!r}; choose from {', '.join(ENGINES)}")
    if threads is not None:
        validate_thread_count(threads)
    is_exported = path.suffix.lower() == ".onnx"
    if engine == "onnx" or (engine == "auto" and is_exported):
        if half:
            raise DppError("Half precision needs the torch engine; for ONNX Runtime see `dpp export --int8`")
        if device not in ("auto", "cpu"):
            raise DppError(
                f"The onnx engine runs on the CPU, not on {device!r}; for a GPU use the torch engine"
            )
        return _start_onnx_engine(path, threads)
    if engine == "auto" and not half and (device == "cpu" or (device == "auto" and not _has_gpu())):
        try:
            return _start_onnx_engine(path, threads)
        except ConversionError as error:
            log_message(f"{error}\nRunning it in PyTorch instead.")
    from dpp.inference.engines.loading import start_torch_engine

    return start_torch_engine(path, device, threads, half)


def _has_gpu() -> bool:
    # Importing PyTorch takes seconds, so it is asked only where there is a driver.
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()


def _start_onnx_engine(path: Path, threads: int | None) -> tuple[ModelSpec, Engine]:
    from dpp.inference.engines.onnx_engine import OnnxEngine

    if path.suffix.lower() != ".onnx":
        source, path = path, get_cached_path(path)
        with suppress(DppError):  # absent or corrupt: convert again
            engine = OnnxEngine(path, threads)
            return engine.spec, engine
        convert(source, path)
    engine = OnnxEngine(path, threads)
    return engine.spec, engine
