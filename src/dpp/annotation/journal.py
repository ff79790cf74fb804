"""The state from which an interrupted `dpp annotate` resumes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from filelock import FileLock, Timeout

from dpp.errors import DppError
from dpp.files import write_atomically

LABEL_FILE = "_annotations.coco.json"
SETTINGS_FILE = ".dpp-annotate.json"
_JOURNAL_FILE = ".dpp-annotate.journal"


class FrameKey(NamedTuple):
    source_id: str  # a hash of the file's path, size and modification time
    position: int | None  # the frame number or the page index


class FrameResult(msgspec.Struct, array_like=True):
    key: FrameKey
    size: tuple[int, int]
    boxes: list[tuple[float, float, float, float]]  # x1, y1, x2, y2
    scores: list[float]
    labels: list[int]
    uncertainty: float
    thumbnail: bytes


class Journal:
    """One line per finished frame."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.results: dict[FrameKey, FrameResult] = {}
        file.seek(0)
        for line in file:
            with suppress(msgspec.DecodeError):  # a truncated line, whose frame runs again
                result = msgspec.json.decode(line, type=FrameResult)
                self.results[result.key] = result

    def append(self, result: FrameResult) -> None:
        self.results[result.key] = result
        self._file.write(b"\n" + msgspec.json.encode(result))
        self._file.flush()


def check_output_directory(directory: Path) -> None:
    if (directory / LABEL_FILE).exists():
        raise DppError(f"{directory} already holds labels, which are never overwritten; choose a new --out")
    has_other_files = directory.is_file() or any(
        not path.name.startswith(".") for path in directory.glob("*")
    )
    if has_other_files and not (directory / _JOURNAL_FILE).exists():
        raise DppError(f"{directory} already holds other files; choose a new or empty --out directory")


@contextmanager
def open_journal(directory: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """Lock `directory` for a run with these `settings`. The journal is deleted if the block succeeds."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock", blocking=False).acquire()
    except Timeout as error:
        raise DppError(f"Another dpp annotate is running in {directory}; choose another --out") from error
    with lock:
        check_output_directory(directory)
        with (directory / _JOURNAL_FILE).open("a+b") as file:
            journal = Journal(file)
            if journal.results:
                _require_same_settings(directory / SETTINGS_FILE, settings)
            with write_atomically(directory / SETTINGS_FILE) as temporary_path:
                temporary_path.write_text(json.dumps(settings))
            yield journal
        (directory / _JOURNAL_FILE).unlink()


def _require_same_settings(path: Path, settings: dict[str, Any]) -> None:
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError) as error:
        raise DppError(f"{path} is missing or corrupt; choose a new --out directory") from error
    if changed := [name for name, value in settings.items() if stored.get(name) != value]:
        raise DppError(
            f"{path.parent} holds an unfinished run with another value of {', '.join(changed)}; "
            "repeat its command to resume it, or choose a new --out directory"
        )
