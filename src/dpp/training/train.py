"""`dpp.train`."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from dpp.checkpoints.resolver import ModelLike, resolve_model_path
from dpp.cluster import join_cluster
from dpp.console import log_message
from dpp.data.discover import open_dataset
from dpp.errors import DppError
from dpp.inference.engines.torch_engine import resolve_device
from dpp.training.host_state import configure_host
from dpp.training.learner import Learner
from dpp.training.migration import upgrade_learner_state
from dpp.training.presets import DEFAULT_PRESET
from dpp.training.run_directory import RunDirectory
from dpp.training.run_log import Callback
from dpp.training.run_setup import RunRequest, create_run, restore_run, verify_same_run
from dpp.training.trainer import Trainer
from dpp.training.trainer_state import TrainerState

LENGTHS = ("minutes", "epochs", "steps")


def train(
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    preset: str | None = None,
    from_: ModelLike = None,
    minutes: float | None = None,
    epochs: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    threads: int | None = None,
    *,
    classes: Sequence[str] | None = None,
    callback: Callback | None = None,
) -> Path:
    """Train `preset` (by default nano) or fine-tune the model `from_`, and return the model file's path.

    `data` is one data set or several, merged by class name; `classes` keeps only the named classes.
    `callback` receives each line of metrics.jsonl as a dict. If it returns True, the run validates, saves
    its best model and ends. The same call resumes an unfinished run in the directory `out`.
    """
    start_time = time.monotonic()
    if preset is not None and from_ is not None:
        raise DppError("Give either --preset or --from, not both")
    if not (paths := [data] if isinstance(data, str | os.PathLike) else list(data)):
        raise DppError("data must name at least one data set")
    settings = merge_settings(minutes, epochs, seed, settings)
    cluster = join_cluster(device)
    torch_device = _resolve_training_device(cluster.device)
    directory = RunDirectory(Path(out), is_main_process=cluster.rank == 0)
    with configure_host(torch_device, threads), closing(directory):
        # Broadcast, so that several machines need no shared disk.
        record = cluster.broadcast(directory.read_record())
        request = RunRequest(
            datasets=[open_dataset(path) for path in paths],
            classes=[classes] if isinstance(classes, str) else classes,
            preset=(preset or DEFAULT_PRESET) if from_ is None else None,
            start_path=None if from_ is None else resolve_model_path(from_),
            settings=settings,
        )
        if record:
            verify_same_run(request, record, directory.path)
        checkpoint = record and cluster.broadcast(directory.load_checkpoint())
        run = (
            restore_run(request, record)
            if record and checkpoint
            else create_run(request, torch_device, cluster.size)
        )
        recipe, selection_loss = run.record.plan.recipe, run.spec.routing.selection_loss
        learner = Learner(run.model, recipe, torch_device, cluster, selection_loss=selection_loss)
        if checkpoint:
            # Popped, so that this copy of the weights is freed.
            learner.load_state_dict(
                upgrade_learner_state(checkpoint.pop("learner")), directory.checkpoint_path
            )
            state = TrainerState(**checkpoint["tally"])
            log_message(f"Resuming on {torch_device} at step {state.step}, {state.progress:.0%} of the way.")
        else:
            state = TrainerState()
            log_message(f"Training on {torch_device}.")
        directory.begin_run(run.record)
        trainer = Trainer(run.spec, run.dataset, learner, directory, state, start_time, callback)
        trainer.run(request.start_path if state.step == 0 else None)
        directory.finish_run(run.record)
    return directory.model_path


def merge_settings(
    minutes: float | None, epochs: float | None, seed: int | None, settings: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return one mapping, in which a length that the user gave replaces the preset's."""
    arguments = {"minutes": minutes, "epochs": epochs, "seed": seed}
    settings = {**{name: value for name, value in arguments.items() if value is not None}, **(settings or {})}
    if len(lengths := [name for name in LENGTHS if settings.get(name) is not None]) > 1:
        raise DppError(f"Give either {lengths[0]} or {lengths[1]}, not both")
    return {"minutes": None, "epochs": None, **settings} if lengths else settings


def _resolve_training_device(name: str) -> torch.device:
    return resolve_device("mps" if name == "auto" and torch.backends.mps.is_available() else name)
