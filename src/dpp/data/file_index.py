"""Walking a directory of data."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from dpp.console import log_message
from dpp.data.outputs import is_detect_output, is_output_directory


def iterate_files(root: Path, on_output: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Yield the files below `root` in sorted order, following each link once.

    Hidden files and dpp's outputs are skipped. `on_output` receives each directory with skipped outputs.
    An output directory is read when it is `root` itself.
    """
    visited = set()
    for directory_name, subdirectories, file_names in os.walk(
        root, onerror=_log_unreadable_directory, followlinks=True
    ):
        directory = Path(directory_name)
        is_output = is_output_directory(directory, file_names)
        # `dpp detect --out` can also write into a directory of the user's files, which has no marker.
        is_mixed = not is_output and "results.jsonl" in file_names
        if is_skipped := is_output and directory != root:
            on_output(directory)
        if is_skipped or (real_path := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        if is_mixed:
            on_output(directory)
        for names in (subdirectories, file_names):
            names[:] = sorted(
                name
                for name in names
                if not (name.startswith(".") or name == "__MACOSX" or (is_mixed and is_detect_output(name)))
            )
        yield from (directory / name for name in file_names)


def _log_unreadable_directory(error: OSError) -> None:
    log_message(f"{error.filename}: skipped, since the directory cannot be read ({error.strerror})")


def normalize_name(name: str) -> str:
    """Return a name as Windows and macOS compare it, since labels made there rely on that."""
    return unicodedata.normalize("NFC", name).casefold()
