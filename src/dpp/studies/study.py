"""`dpp.study`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpp.checkpoints.loader import open_model
from dpp.checkpoints.resolver import ModelLike, resolve_model_path
from dpp.console import log_message
from dpp.data.dataset import Sample, parse_split_name
from dpp.data.discover import open_dataset
from dpp.data.images import read_image
from dpp.data.outputs import mark_output_directory
from dpp.errors import DppError
from dpp.evaluation.evaluate import log_dropped_images, select_split
from dpp.inference.engines.torch_engine import resolve_device, set_thread_count
from dpp.studies.ablations import SWEEPS, run_ablation
from dpp.studies.operators import run_operator_study
from dpp.studies.result import StudyResult
from dpp.studies.runner import StudyRunner
from dpp.studies.tradeoff import run_tradeoff_study
from dpp.studies.training_runs import TrainingRuns
from dpp.training.train import merge_settings

STUDIES = ("operators", "tradeoff", *SWEEPS)


def study(
    name: str,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    model: ModelLike = None,
    split: str | None = None,
    budgets: Sequence[float] | None = None,
    resamples: int = 50,
    preset: str | None = None,
    minutes: float | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    threads: int | None = None,
    *,
    size: int | None = None,
    tiles: str = "off",
) -> StudyResult:
    """Run a study, and write NAME.md, NAME.json and NAME.png into `out`. The same call resumes it."""
    if name not in STUDIES:
        raise DppError(f"There is no study {name!r}; choose from {', '.join(STUDIES)}")
    if not 2 <= resamples <= 10_000:
        raise DppError(f"resamples must lie between 2 and 10000, not {resamples}")
    if not all(0 < budget < 1 for budget in budgets or ()):
        raise DppError(f"A budget to compare at lies between 0 and 1, not {budgets}")
    set_thread_count(threads)
    dataset = open_dataset(data)
    if split is not None and parse_split_name(split) != "val":
        dataset.split(split)  # a wrong name is refused before any training
    torch_device, start = resolve_device(device), None if model is None else resolve_model_path(model)
    settings = merge_settings(minutes, epochs, seed, settings)
    runs = TrainingRuns(data, Path(out), start, preset or "nano", settings, device)
    mark_output_directory(Path(out))
    # The split depends on these models, if they hold images out of the only one.
    paths = (
        [runs.train_routed({}), runs.train_dense()] if name in SWEEPS else [start or runs.train_routed({})]
    )
    split_name, samples = select_split(
        dataset, split, [(open_model(path)[0].holdout, path) for path in paths]
    )
    image_count = len(samples) + len(log_dropped_images(dataset, split_name))
    readable = [sample for sample in samples if _is_readable(sample)]
    runner = StudyRunner(dataset, readable, torch_device, resamples, size, tiles)
    if name in SWEEPS:
        result = run_ablation(SWEEPS[name], runs, runner)
    elif name == "operators":
        result = run_operator_study(runner.load_model(paths[0]), runner)
    else:
        result = run_tradeoff_study(runner.load_model(paths[0]), runner, budgets)
    result.save(Path(out), name)
    return replace(result, unreadable_count=image_count - len(readable))


def _is_readable(sample: Sample) -> bool:
    """Checked ahead, so that every model and policy is scored on the same images."""
    try:
        read_image(sample.path)
    except DppError as error:
        log_message(f"Skipped: {error}")
        return False
    return True
