"""The logged points of a run: metrics.jsonl, TensorBoard, the plot and the user's callback."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from dpp.cluster import Cluster
from dpp.files import write_atomically
from dpp.training.clock import TrainingClock
from dpp.training.learner import StepResult, read_losses
from dpp.training.run_directory import RunDirectory, report_write_error

type Callback = Callable[[dict[str, Any]], bool | None]

_MAX_PENDING_STEPS = 20  # bounds how late divergence is detected
_PLOT_INTERVAL_SECONDS = 300  # a plot takes about as long as a step on a CPU, and many steps on a GPU


class RunLog:
    """Every rank calls each method at the same step; only the main process writes."""

    def __init__(
        self, directory: RunDirectory, clock: TrainingClock, cluster: Cluster, callback: Callback | None
    ) -> None:
        self.directory, self.clock, self.state = directory, clock, clock.state
        self.cluster, self.callback = cluster, callback
        self.pending_results: list[StepResult] = []
        self.losses: list[dict[str, float]] = []
        self.consecutive_skip_count = 0
        self.is_stop_requested = False
        self.next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS
        self.event_path: Path | None = None
        if not directory.is_main_process:
            return
        # Drops the points that an interrupted run logged after its checkpoint.
        with report_write_error(directory.log_path), write_atomically(directory.log_path) as temporary_path:
            temporary_path.write_text("".join(json.dumps(record) + "\n" for record in self.state.records))
        if find_spec("tensorboard"):
            self.event_path = directory.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"

    def add_step(self, result: StepResult) -> None:
        self.pending_results.append(result)
        if len(self.pending_results) >= _MAX_PENDING_STEPS:
            self.read_pending_results()

    def read_pending_results(self) -> None:
        for losses in read_losses(self.pending_results):
            if losses is None:
                self.state.skipped_steps += 1
                self.consecutive_skip_count += 1
            else:
                self.consecutive_skip_count = 0
                self.losses.append(losses)
        self.pending_results.clear()

    def record_losses(self, phase: str) -> None:
        """Log each loss's mean over the ranks and over the steps since the last call."""
        self.read_pending_results()
        values_by_name = defaultdict(list)
        for rank_losses in self.cluster.gather(self.losses):
            for losses in rank_losses:
                for name, value in losses.items():
                    values_by_name[f"{name}_loss"].append(value)
        self.losses.clear()
        if values_by_name:
            self.record_point(phase, {name: fmean(values) for name, values in values_by_name.items()})

    def record_point(self, phase: str, values: Mapping[str, Any]) -> None:
        state = self.state
        record = {
            "step": state.step,
            "epoch": state.step / self.clock.steps_per_epoch,
            "minutes": state.seconds / 60,
            "phase": phase,
            "skipped_steps": state.skipped_steps,
            **values,
        }
        state.records.append(record)
        if self.directory.is_main_process:
            self._write_record(record)
            if self.callback and self.callback(deepcopy(record)):
                self.is_stop_requested = True
        self.is_stop_requested = self.cluster.broadcast(self.is_stop_requested)

    def _write_record(self, record: dict[str, Any]) -> None:
        with report_write_error(self.directory.log_path), self.directory.log_path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if self.event_path:
            from dpp.training.tensorboard_log import append_event

            with report_write_error(self.event_path):
                append_event(self.event_path, record)
        if time.monotonic() > self.next_plot_time:
            self.save_plot()

    def save_plot(self) -> None:
        if self.directory.is_main_process and self.state.records:
            from dpp.visualization.plots import plot_training  # matplotlib is slow to import

            with report_write_error(self.directory.plot_path):
                plot_training(self.state.records, self.directory.plot_path)
        self.next_plot_time = time.monotonic() + _PLOT_INTERVAL_SECONDS
