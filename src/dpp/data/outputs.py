"""Recognizing dpp's own outputs, so that a directory walk never reads them as data."""

import json
from collections.abc import Collection
from pathlib import Path

OUTPUT_MARKER = ".dpp-output"
RESULT_NAMES = (
    "results.jsonl",
    "results.images.jsonl",
    "results.coco.json",
    "results.csv",
    "yolo-results",
    "mot-results",
)
_DRAWING_SUFFIXES = (".detected", ".explained")


def mark_output_directory(directory: Path) -> None:
    """Create `directory` and mark it as output. Call this before writing to it.

    A directory that holds other files stays unmarked, since the marker would hide those too.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if all(path.name.startswith(".") for path in directory.iterdir()):
        (directory / OUTPUT_MARKER).touch()


def is_output_directory(directory: Path, file_names: Collection[str]) -> bool:
    if OUTPUT_MARKER in file_names:
        return True
    if "run.json" not in file_names:
        return False
    # Training directories of formats 1 and 2 have no marker.
    try:
        return {"format_version", "plan", "data"} <= json.loads((directory / "run.json").read_bytes()).keys()
    except OSError, ValueError, AttributeError, RecursionError:
        return False


def is_detect_output(name: str) -> bool:
    """Whether `dpp detect --out` writes a file or directory of this name."""
    return name in RESULT_NAMES or name.rpartition(".")[0].endswith(_DRAWING_SUFFIXES)
