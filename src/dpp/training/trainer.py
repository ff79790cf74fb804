"""The training loop: the dense phase, then the routed one, fitted to a duration or a step count."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import count
from pathlib import Path

import torch

from dpp.console import create_progress_bar, log_message
from dpp.data.dataset import Dataset
from dpp.errors import DppError
from dpp.evaluation.result import Evaluation
from dpp.spec import ModelSpec
from dpp.training.batches import Batch, Batches, Order
from dpp.training.clock import TrainingClock
from dpp.training.host_state import seed_step
from dpp.training.interrupts import defer_interrupts
from dpp.training.learner import Learner
from dpp.training.loader import load_batches
from dpp.training.recipe import compute_input_side
from dpp.training.run_directory import RunDirectory
from dpp.training.run_log import Callback, RunLog
from dpp.training.trainer_state import TrainerState
from dpp.training.validation import Validator

_LOG_POINT_COUNT = 100
_MAX_CONSECUTIVE_SKIPS = 20
_MOSAIC_END_PROGRESS = 0.85  # the last steps see whole images, as inference will
_LOGGED_METRICS = ("ap", "ap50", "ap75", "best_threshold", "cost_share", "operators")


class Trainer:
    def __init__(
        self,
        spec: ModelSpec,
        dataset: Dataset,
        learner: Learner,
        directory: RunDirectory,
        state: TrainerState,
        start_time: float,
        callback: Callback | None = None,
    ) -> None:
        self.spec, self.learner, self.directory, self.state = spec, learner, directory, state
        self.recipe, self.cluster, self.device = learner.recipe, learner.cluster, learner.device
        self.batches = Batches(dataset.split("train"), spec.preprocessing, self.recipe, self.cluster)
        self.clock = TrainingClock(self.recipe, len(dataset.split("train")), state, start_time)
        self.validator = Validator(spec, dataset, directory, state, self.device, self.cluster)
        self.log = RunLog(directory, self.clock, self.cluster, callback)

    def run(self, start_path: Path | None = None) -> None:
        """Train to the end. The model in `start_path` is validated first, for comparison."""
        loader = load_batches(self.batches, self._iterate_orders(), self.device, self.recipe.workers)
        with closing(loader):
            if start_path:
                self._validate_start(start_path)
            while True:
                self._train_until_validation(loader)
                self._validate()
                if self.state.progress >= 1 or self.log.is_stop_requested:
                    break
            self.log.save_plot()
        self.validator.log_summary()
        if self.state.skipped_steps:
            log_message(f"{self.state.skipped_steps} steps were skipped because their loss was not finite.")

    def _train_until_validation(self, loader: Iterator[list[Batch]]) -> None:
        """Ends with a checkpoint, so an interrupt during validation loses nothing and need not wait."""
        state, is_interrupted = self.state, False
        with defer_interrupts() as interrupt, create_progress_bar("{task.fields[status]}") as bar:
            task = bar.add_task("Training", total=1, status="")
            while not (state.is_validation_due or is_interrupted):
                seed_step(self.recipe.seed, state.step, self.cluster.rank, self.device)
                self.log.add_step(self.learner.step(next(loader), state.progress))
                # Averaged across ranks, so that all validate, save and stop on the same step.
                seconds, interrupt_vote, checkpoint_vote = self.cluster.average_scalars(
                    self.clock.get_elapsed_seconds(), interrupt.is_set(), self.directory.is_checkpoint_due()
                )
                is_interrupted = interrupt_vote > 0
                self.clock.advance(seconds)
                if self.clock.is_interval_reached(_LOG_POINT_COUNT):
                    self.log.record_losses(self._get_phase())
                if self.log.consecutive_skip_count >= _MAX_CONSECUTIVE_SKIPS:
                    raise self._create_divergence_error()
                state.is_validation_due = self.clock.is_validation_due() or self.log.is_stop_requested
                if checkpoint_vote or state.is_validation_due or is_interrupted:
                    self._save_checkpoint()
                bar.update(task, completed=state.progress, status=self._format_status())
        if is_interrupted or interrupt.is_set():
            log_message("Stopped. The same command resumes from here.")
            self.log.save_plot()
            raise KeyboardInterrupt

    def _iterate_orders(self) -> Iterator[Order]:
        for step in count(self.state.step):
            progress = self.clock.predict_progress(step)
            side = compute_input_side(self.recipe, progress, self.spec.preprocessing.long_side)
            yield Order(step, progress < _MOSAIC_END_PROGRESS, side)

    def _validate_start(self, path: Path) -> None:
        start_time = time.monotonic()
        if evaluation := self.validator.validate_start(path):
            self._record_evaluation("start", evaluation)
        self.clock.exclude_seconds(time.monotonic() - start_time)

    def _validate(self) -> None:
        start_time, model, phase = time.monotonic(), self.learner.result, self._get_phase()
        self.cluster.broadcast_buffers(model)
        if not torch.stack([tensor.isfinite().all() for tensor in model.get_stored_state().values()]).all():
            raise self._create_divergence_error()
        evaluation = self.validator.validate_model(model, phase == "routed")
        self.state.validation_seconds += self.cluster.average_scalars(time.monotonic() - start_time)
        self.state.is_validation_due = False
        log_message(
            f"{self._format_status()}: validation AP {evaluation.ap:.1f}, AP50 {evaluation.ap50:.1f}, "
            f"at {evaluation.cost_share:.0%} of the dense head's cost"
        )
        self._record_evaluation(phase, evaluation)

    def _record_evaluation(self, phase: str, evaluation: Evaluation) -> None:
        self.log.record_point(phase, {name: getattr(evaluation, name) for name in _LOGGED_METRICS})

    def _save_checkpoint(self) -> None:
        self.log.read_pending_results()
        self.directory.save_checkpoint({"learner": self.learner.state_dict(), "tally": asdict(self.state)})

    def _get_phase(self) -> str:
        """Return the phase of the last step. A finished run is routed if the model has selectors."""
        progress = 1.0 if self.state.progress >= 1 else self.learner.progress
        return "routed" if self.learner.is_routed(progress) else "dense"

    def _format_status(self) -> str:
        remaining = f", {self.clock.format_remaining_time()} left" if self.state.progress < 1 else ""
        return f"Step {self.state.step} ({self._get_phase()}{remaining})"

    def _create_divergence_error(self) -> DppError:
        path = self.directory.model_path
        saved_model = f"The last good model is {path}." if path.exists() else "No model was saved yet."
        return DppError(
            f"Training diverged at step {self.state.step}. {saved_model} "
            f"Try a new --out with --set learning_rate={self.recipe.learning_rate / 5:g}"
        )
