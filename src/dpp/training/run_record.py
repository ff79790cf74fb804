"""The content of run.json: the resolved configuration, and what identifies the command and its data."""

import hashlib
from pathlib import Path
from typing import Any, Literal

from dpp.checkpoints.resolver import get_bundled_path
from dpp.data.dataset import Dataset
from dpp.errors import DppError
from dpp.spec import Settings
from dpp.training.run_config import RunConfig


class RunRecord(Settings):
    format_version: Literal[1, 2, 3] = 3
    plan: RunConfig
    data: str  # `compute_data_fingerprint`
    start: str | None = None  # `identify_model` of the --from model
    finished: bool = False
    # Formats 1 and 2 lack the remaining fields.
    preset: str | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    holdout: tuple[tuple[str, ...], ...] = ()  # for each data set, the names of its held-out images

    def has_settings(self, settings: dict[str, Any]) -> bool:
        """Whether `settings` repeats every stored setting, and any other has the value that the run uses."""
        if not self.settings.keys() <= settings.keys():
            return False
        changes = {
            name: value for name, value in settings.items() if (name, value) not in self.settings.items()
        }
        try:
            return self.plan.with_settings(changes).get_settings() == self.plan.get_settings()
        except DppError:
            return False


def compute_data_fingerprint(dataset: Dataset) -> str:
    """Hash the file names and labels only, so that a data set may move before a run resumes."""
    digest = hashlib.sha256()
    for sample in (*dataset.splits.get("train", ()), *dataset.splits.get("val", ())):
        digest.update(bytes(Path(sample.path.name)) + sample.boxes.tobytes() + sample.labels.tobytes())
    return digest.hexdigest()


def identify_model(path: Path) -> str:
    """Return a bundled model's name, since an upgrade may replace its file, or else the file's SHA-256."""
    if path == get_bundled_path(path.stem):
        return path.stem
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
