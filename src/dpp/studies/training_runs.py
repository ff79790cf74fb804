"""The training runs behind the studies: one dense phase, and a routed phase from it for each variant."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import MODEL_FILE
from dpp.console import log_message
from dpp.errors import DppError
from dpp.models.registry import get_family
from dpp.training.presets import get_preset
from dpp.training.run_config import RunConfig
from dpp.training.run_directory import AlreadyTrainedError, RunDirectory
from dpp.training.train import LENGTHS, train


@dataclass(frozen=True)
class TrainingRuns:
    data: str | os.PathLike[str]
    directory: Path
    start: Path | None
    preset: str
    settings: Mapping[str, Any]
    device: str

    @property
    def config(self) -> RunConfig:
        config = get_preset(self.preset).with_settings(self.settings)
        if not config.model.routing.selector_stages:
            raise DppError(f"A study needs selectors, and {self.preset} with these settings has none")
        return config

    def train_dense(self) -> Path:
        if self.start:
            return self.start
        settings = {
            **self.settings,
            **self._scale_length(self.config.recipe.dense_share),
            "selector_stages": (),
        }
        return self._train_or_reuse("dense", settings, preset=self.preset)

    def train_routed(self, variant: Mapping[str, Any]) -> Path:
        recipe, dense_path = self.config.recipe, self.train_dense()
        # Named by what differs, so that studies share the runs that they have in common.
        name = ",".join(f"{key}={value:g}" for key, value in variant.items() if value != getattr(recipe, key))
        name = name or "routed"
        settings = {
            **self._get_routed_settings(name, dense_path),
            **self._scale_length(1 - recipe.dense_share),
        }
        return self._train_or_reuse(name, {**settings, "dense_share": 0, **variant}, from_=dense_path)

    def _get_routed_settings(self, name: str, dense_path: Path) -> dict[str, Any]:
        """The size is given, or `--from` could infer another than the dense phase had."""
        config = self.config
        with closing(RunDirectory(self.directory / "runs" / name)) as directory:
            record = directory.read_record()
        if record and record.format_version < 3:  # written when the presets had other defaults
            config = record.plan.with_settings(self.settings)
        config = RunConfig(model=open_model(dense_path)[0], recipe=config.recipe).with_model(
            routing=config.model.routing
        )
        excluded = {
            *LENGTHS,
            "pretrained_detector",
            *get_family(config.model).get_unsupported_settings(config),
        }
        excluded |= {"window_size", "early_scale", "mosaic_share"} - self.settings.keys()  # follow the data
        if config.recipe.gpu_batch_size and "batch_size" not in self.settings:
            excluded.add("batch_size")  # chosen for the device, as in the dense phase
        return {key: value for key, value in config.get_settings().items() if key not in excluded}

    def _scale_length(self, fraction: float) -> dict[str, Any]:
        recipe = self.config.recipe
        name = next(name for name in LENGTHS if getattr(recipe, name))
        length = fraction * getattr(recipe, name)
        return {**dict.fromkeys(LENGTHS[:2]), name: max(1, round(length)) if name == "steps" else length}

    def _train_or_reuse(self, name: str, settings: Mapping[str, Any], **start: Any) -> Path:
        run_directory = self.directory / "runs" / name
        try:
            return train(self.data, run_directory, settings=settings, device=self.device, **start)
        except AlreadyTrainedError:
            log_message(f"Using the finished run {run_directory}.")
            return run_directory / MODEL_FILE
