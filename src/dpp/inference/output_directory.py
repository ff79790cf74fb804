"""The directory of `dpp detect --out`: one run at a time, and only that run's result files."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from dpp.data.outputs import RESULT_NAMES, mark_output_directory
from dpp.errors import DppError

_LOCK_NAME = ".dpp-lock"
_MANIFEST_NAME = ".dpp-results"  # the names of the files that the last run wrote, each ended by NUL


class AppendOnlyFile:
    """A file that holds only whole records, followed by `suffix`, even after a failed write or a kill."""

    def __init__(self, path: Path, suffix: str = "") -> None:
        self._path, self._suffix, self._length = path, suffix.encode(), 0
        self._file = path.open("wb", buffering=0)

    def append(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        try:
            self._write_tail(data + self._suffix)
        except OSError as error:
            self._file.truncate(self._length)
            with suppress(OSError):
                self._write_tail(self._suffix)
            raise DppError(f"{self._path}: cannot write ({error.strerror})") from error
        self._length += len(data)

    def _write_tail(self, data: bytes) -> None:
        self._file.seek(self._length)
        while data:  # after a short write, the next one raises
            data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()


class OutputDirectory(ExitStack):
    """Holds the directory's lock. Earlier results stay until `remove_earlier_results`."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if path.exists() and not path.is_dir():
            raise DppError(f"{path} is a file; --out takes a directory")
        mark_output_directory(path)
        self.path = path
        try:
            self.enter_context(FileLock(path / _LOCK_NAME, timeout=0, thread_local=False))
        except Timeout:
            raise DppError(
                f"Another `dpp detect` is writing to {path}; wait for it, or use another --out"
            ) from None

    def remove_earlier_results(self) -> None:
        """Delete the last run's result files and labels, except labels that were edited since.

        Drawings stay: each is named after its source, so they accumulate over runs on different sources.
        """
        manifest_path = self.path / _MANIFEST_NAME
        if manifest_path.exists():
            end_time = manifest_path.stat().st_mtime_ns
            for name in manifest_path.read_text("utf-8", "replace").split("\0"):
                path = self.path / name
                if self._is_result(name):
                    if name.startswith("results.") or path.lstat().st_mtime_ns <= end_time:
                        path.unlink()
                    if path.parent != self.path:
                        with suppress(OSError):  # it is not empty
                            path.parent.rmdir()
            manifest_path.unlink()
        elif (self.path / "results.jsonl").exists():  # written by a release that kept no manifest
            (self.path / "results.coco.json").unlink(missing_ok=True)
        self._manifest = AppendOnlyFile(manifest_path)
        self.callback(os.utime, manifest_path)
        self.callback(self._manifest.close)

    def _is_result(self, name: str) -> bool:
        """A manifest may come from anywhere, so it cannot name a file that dpp would not write."""
        path = self.path / name
        if not path.is_file() or PurePosixPath(name).parts[0] not in RESULT_NAMES:
            return False
        return path.parent.resolve() in (self.path.resolve(), self.path.resolve() / name.partition("/")[0])

    def create_path(self, name: str) -> Path:
        """Record `name`, and return its path with no file there, so that writing follows no link."""
        self._manifest.append(f"{name}\0")
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        return path
