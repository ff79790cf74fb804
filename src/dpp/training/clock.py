"""Progress from 0 to 1, by steps or by elapsed time, and the intervals that depend on it."""

import math
import time

from dpp.training.recipe import Recipe
from dpp.training.trainer_state import TrainerState

_MAX_VALIDATION_FRACTION = 0.04  # of a timed run


class TrainingClock:
    def __init__(self, recipe: Recipe, sample_count: int, state: TrainerState, start_time: float) -> None:
        self.recipe, self.state = recipe, state
        self.steps_per_epoch = sample_count / recipe.batch_size
        self.step_count = math.ceil(recipe.epochs * self.steps_per_epoch) if recipe.epochs else recipe.steps
        self.origin = start_time - state.seconds
        self.previous_progress = state.progress
        # Seconds and progress after this process's first step, which includes all start-up costs.
        self.first_point: tuple[float, float] | None = None

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.origin

    def exclude_seconds(self, seconds: float) -> None:
        self.origin += seconds

    def advance(self, seconds: float) -> None:
        """Count one step that ended at `seconds`."""
        state = self.state
        self.previous_progress = state.progress
        state.step += 1
        if not self.recipe.minutes:
            state.progress = state.step / self.step_count
        elif seconds >= (deadline := self._get_deadline(60 * self.recipe.minutes)):
            state.progress = 1.0
        elif self.first_point:  # start-up must not consume the learning rate's warm-up
            state.progress += (1 - state.progress) * (seconds - state.seconds) / (deadline - state.seconds)
        state.seconds = seconds
        self.first_point = self.first_point or (seconds, state.progress)

    def _get_deadline(self, total_seconds: float) -> float:
        """Return when steps must end, to leave time for the last validation and for saving."""
        return total_seconds - min(2 + 1.2 * sum(self.state.validation_seconds[-1:]), total_seconds / 4)

    def predict_progress(self, step: int) -> float:
        """Return the progress at a future `step`. A timed run knows only its current progress."""
        return self.state.progress if self.recipe.minutes else step / self.step_count

    def is_interval_reached(self, interval_count: int) -> bool:
        """Whether the last step completed one of `interval_count` equal intervals of the run."""
        return int(self.previous_progress * interval_count) < int(self.state.progress * interval_count)

    def is_validation_due(self) -> bool:
        if self.state.progress >= 1:
            return True
        durations = self.state.validation_seconds
        is_affordable = sum(durations + durations[-1:]) <= _MAX_VALIDATION_FRACTION * self.state.seconds
        return self.is_interval_reached(self.recipe.validations) and (
            is_affordable or not self.recipe.minutes
        )

    def format_remaining_time(self) -> str:
        state = self.state
        first_seconds, first_progress = self.first_point or (state.seconds, state.progress)
        if self.recipe.minutes:
            remaining = max(0, 60 * self.recipe.minutes - state.seconds)
        elif state.progress > first_progress:
            remaining = (
                (state.seconds - first_seconds) * (1 - state.progress) / (state.progress - first_progress)
            )
        else:
            return f"{self.step_count - state.step} steps"
        minutes, seconds = divmod(round(remaining), 60)
        return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds} s"
