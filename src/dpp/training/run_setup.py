"""From a call of `dpp.train` to the data, configuration and model of a new or a resumed run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from dpp.console import log_message
from dpp.data.dataset import Dataset
from dpp.errors import DppError
from dpp.evaluation.holdout import compute_image_keys
from dpp.models.factory import Model, create_model
from dpp.spec import ModelSpec
from dpp.training.initialization import initialize_run
from dpp.training.migration import choose_legacy_holdout, get_implied_settings, upgrade_start
from dpp.training.run_config import RunConfig
from dpp.training.run_directory import AlreadyTrainedError
from dpp.training.run_record import RunRecord, compute_data_fingerprint, identify_model
from dpp.training.training_data import (
    Holdout,
    choose_holdout,
    combine_datasets,
    get_held_out_samples,
    log_dataset,
    remap_to_model_classes,
    require_objects,
)

_MIN_GPU_STEPS_PER_EPOCH = 8  # or a run of a few epochs would take too few steps


class RunRequest(NamedTuple):
    datasets: Sequence[Dataset]
    classes: Sequence[str] | None
    preset: str | None  # exactly one of `preset` and `start_path` is set
    start_path: Path | None
    settings: dict[str, Any]

    def get_json_settings(self) -> dict[str, Any]:
        return to_jsonable_python(self.settings, fallback=lambda value: np.asarray(value).tolist())


class Run(NamedTuple):
    record: RunRecord
    dataset: Dataset  # with a validation split, in the model's classes
    model: Model
    spec: ModelSpec  # as saved: the record's, with what it says about the data


def create_run(request: RunRequest, device: torch.device, process_count: int) -> Run:
    holdout = tuple(map(choose_holdout, request.datasets))
    dataset = combine_datasets(request.datasets, holdout, request.classes)
    require_objects(dataset, "train")
    config, model = initialize_run(request.preset, request.start_path, dataset, request.settings)
    if config.recipe.frozen_detector and not model.selectors:
        raise DppError("With frozen_detector and no selector_stages there is nothing to train")
    if device.type == "cuda" and "batch_size" not in request.settings:
        config = choose_gpu_batch_size(config, len(dataset.split("train")), process_count)
    config.recipe.get_micro_batch_size(process_count)  # refused before the directory is created
    dataset = remap_to_model_classes(dataset, config.model.classes)
    for split in ("train", "val"):
        require_objects(dataset, split)
    record = RunRecord(
        plan=config,
        data=compute_data_fingerprint(dataset),
        start=request.start_path and identify_model(request.start_path),
        preset=request.preset,
        settings=request.get_json_settings(),
        holdout=holdout,
    )
    return _assemble_run(request, record, dataset, holdout, model)


def choose_gpu_batch_size(config: RunConfig, sample_count: int, process_count: int) -> RunConfig:
    """A small model's step takes a GPU about as long for `gpu_batch_size` images as for one."""
    recipe = config.recipe
    if recipe.gpu_batch_size is None:
        return config
    multiple = process_count * recipe.accumulation
    batch_size = max(recipe.batch_size, min(recipe.gpu_batch_size, sample_count // _MIN_GPU_STEPS_PER_EPOCH))
    batch_size += -batch_size % multiple
    log_message(f"Chosen for the GPU: batch_size={batch_size}")
    return config.with_settings({"batch_size": batch_size})


def verify_same_run(request: RunRequest, record: RunRecord, directory: Path) -> None:
    """Raise unless `record` is the unfinished run of `request`."""
    difference = _find_difference(request, record)
    if record.finished:
        error_class = DppError if difference else AlreadyTrainedError
        raise error_class(f"{directory} holds a finished run; choose a new --out directory")
    if difference:
        raise DppError(
            f"{directory} holds an unfinished run with other settings or data: {difference} (see run.json). "
            "Repeat its command to resume it, or choose a new --out directory."
        )


def _find_difference(request: RunRequest, record: RunRecord) -> str | None:
    start = request.start_path and identify_model(request.start_path)
    if start not in (record.start, upgrade_start(record.start)):
        return "--from differs"
    settings = request.get_json_settings()
    if record.format_version < 3:
        settings = get_implied_settings(request.preset, settings)
    elif record.preset != request.preset:
        return "--preset differs"
    if not record.has_settings(settings):
        return "the settings differ"
    holdout = _get_stored_holdout(request, record)
    if len(holdout) != len(request.datasets):
        return "the number of data sets differs"
    if compute_data_fingerprint(_restore_dataset(request, record, holdout)) == record.data:
        return None
    if record.format_version < 3 and not record.finished and _has_stored_classes(request, record):
        return None  # the readers have changed since, so unchanged files may have another fingerprint
    return "the images, labels or classes differ"


def _has_stored_classes(request: RunRequest, record: RunRecord) -> bool:
    classes = combine_datasets(request.datasets, ((),), request.classes).classes
    names, stored_names = ({item.name for item in side} for side in (classes, record.plan.model.classes))
    return names == stored_names or record.plan.recipe.frozen_detector  # which keeps its own classes


def restore_run(request: RunRequest, record: RunRecord) -> Run:
    """Rebuild a verified run from its stored configuration. The checkpoint supplies the weights."""
    holdout = _get_stored_holdout(request, record)
    dataset = _restore_dataset(request, record, holdout)
    for split in ("train", "val"):
        require_objects(dataset, split)
    run = _assemble_run(request, record, dataset, holdout, create_model(record.plan.model))
    if compute_data_fingerprint(dataset) == record.data:
        return run
    log_message(
        "The data reads differently than when an earlier version began this run; see `dpp data check`."
    )
    if any(holdout):
        log_message("It may have trained on images that are now held out, so validation AP may be too high.")
    return run._replace(spec=run.spec.model_copy(update={"holdout": ()}))


def _get_stored_holdout(request: RunRequest, record: RunRecord) -> Holdout:
    if record.format_version < 3:
        return (choose_legacy_holdout(request.datasets[0], record.plan.recipe.seed),)
    return record.holdout


def _restore_dataset(request: RunRequest, record: RunRecord, holdout: Holdout) -> Dataset:
    dataset = combine_datasets(request.datasets, holdout, request.classes)
    return remap_to_model_classes(dataset, record.plan.model.classes)


def _assemble_run(
    request: RunRequest, record: RunRecord, dataset: Dataset, holdout: Holdout, model: Model
) -> Run:
    log_dataset(dataset, holdout)
    changes: dict[str, Any] = {"holdout": compute_image_keys(get_held_out_samples(request.datasets, holdout))}
    if not record.plan.recipe.frozen_detector:
        long_sides = [max(sample.width, sample.height) for sample in dataset.split("train")]
        changes["training_image_side"] = int(np.quantile(long_sides, 0.9))
    return Run(record, dataset, model, record.plan.model.model_copy(update=changes))
