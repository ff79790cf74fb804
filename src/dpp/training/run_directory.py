"""A training directory: its lock, run.json, checkpoint and model."""

import json
import pickle
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import ValidationError

from dpp.checkpoints.resolver import MODEL_FILE
from dpp.checkpoints.safetensors_io import save_model
from dpp.data.outputs import mark_output_directory
from dpp.errors import DppError, format_validation_error
from dpp.files import PARTIAL_PREFIX, write_atomically
from dpp.spec import ModelSpec
from dpp.training.run_record import RunRecord

_CHECKPOINT_INTERVAL_SECONDS = 30
_MIN_INTERVAL_PER_SAVE_SECOND = 50  # a large model saves less often, so that saving takes 2% of the time


class AlreadyTrainedError(DppError):
    """The directory holds the finished run of the same command."""


@contextmanager
def report_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # PyTorch reports a short write as a RuntimeError
        cause = error.strerror if isinstance(error, OSError) else "the write was incomplete"
        raise DppError(
            f"Cannot write {path} ({cause}); check the free disk space and repeat the command"
        ) from error


class RunDirectory:
    """Only the main process reads or writes the directory; on other ranks the methods do nothing."""

    def __init__(self, path: Path, is_main_process: bool = True) -> None:
        self.path, self.is_main_process = path, is_main_process
        self.model_path, self.checkpoint_path = path / MODEL_FILE, path / "checkpoint.pt"
        self.record_path, self.log_path = path / "run.json", path / "metrics.jsonl"
        self.plot_path = path / "training.png"
        self.lock = FileLock(path / ".lock", blocking=False)
        self.next_checkpoint_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS

    def close(self) -> None:
        self.lock.release(force=True)

    def read_record(self) -> RunRecord | None:
        """Lock and return the stored run, or None if there is no saved state to protect."""
        if not self.is_main_process:
            return None
        if not self.record_path.exists():
            if self.path.is_file() or any(not file.name.startswith(".") for file in self.path.glob("*")):
                raise DppError(f"{self.path} already holds other files; choose a new --out directory")
            return None
        self._acquire_lock()
        try:
            record = RunRecord.model_validate_json(self.record_path.read_bytes())
        except ValidationError as error:
            raise DppError(
                f"{self.record_path} is corrupt, or was not written by this version of dpp "
                f"({format_validation_error(error)}); choose a new --out directory"
            ) from error
        return (
            record if record.finished or self.checkpoint_path.exists() or self.model_path.exists() else None
        )

    def begin_run(self, record: RunRecord) -> None:
        if not self.is_main_process:
            return
        if not self.lock.is_locked:
            mark_output_directory(self.path)
            self._acquire_lock()
            if self.record_path.exists():  # created since `read_record`
                raise DppError(f"Another dpp train has started in {self.path}; choose another --out")
        for partial_path in self.path.glob(f"{PARTIAL_PREFIX}*"):
            partial_path.unlink()
        if not self.checkpoint_path.exists():
            self._write_record(record)

    def finish_run(self, record: RunRecord) -> None:
        if self.is_main_process:
            self._write_record(record.model_copy(update={"finished": True}))
            self.checkpoint_path.unlink(missing_ok=True)

    def _acquire_lock(self) -> None:
        try:
            self.lock.acquire()
        except Timeout as error:
            raise DppError(f"Another dpp train is running in {self.path}; choose another --out") from error

    def _write_record(self, record: RunRecord) -> None:
        with report_write_error(self.record_path), write_atomically(self.record_path) as temporary_path:
            temporary_path.write_text(json.dumps(record.model_dump(mode="json"), indent=1))

    def save_model(self, spec: ModelSpec, tensors: Mapping[str, torch.Tensor]) -> None:
        if self.is_main_process:
            with report_write_error(self.model_path):
                save_model(self.model_path, spec, tensors)

    def is_checkpoint_due(self) -> bool:
        return self.is_main_process and time.monotonic() >= self.next_checkpoint_time

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.is_main_process:
            return
        start_time = time.monotonic()
        with (
            report_write_error(self.checkpoint_path),
            write_atomically(self.checkpoint_path) as temporary_path,
        ):
            torch.save(checkpoint, temporary_path)
        now = time.monotonic()
        interval = max(_CHECKPOINT_INTERVAL_SECONDS, _MIN_INTERVAL_PER_SAVE_SECOND * (now - start_time))
        self.next_checkpoint_time = now + interval

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not (self.is_main_process and self.checkpoint_path.exists()):
            return None
        try:
            with zipfile.ZipFile(self.checkpoint_path) as archive:
                if archive.testzip():  # torch.load does not verify the checksums
                    raise zipfile.BadZipFile
            return torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise DppError(
                f"{self.checkpoint_path} is truncated or corrupt; restore it from a copy, "
                "or delete it to start this run again"
            ) from error
