"""Progress and messages. They go to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TaskID, TimeRemainingColumn

_NOTEBOOK_REFRESH_SECONDS = 0.5

# Without markup, since messages quote users' file and class names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file name cannot send commands to the terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text
    )


def log_message(message: str) -> None:
    console.print(escape_control_characters(message))


class _NotebookProgress(Progress):
    """Updates one output of the current cell. Rich's own notebook display needs ipywidgets."""

    def start(self) -> None:
        from IPython.display import display

        self._handle, self._refresh_time = display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def stop(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)

    def refresh(self) -> None:
        if time.monotonic() - self._refresh_time >= _NOTEBOOK_REFRESH_SECONDS:
            self._refresh_time = time.monotonic()
            self._handle.update(self.make_tasks_table(self.tasks))

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def update(self, task_id: TaskID, **fields: Any) -> None:
        super().update(task_id, **fields)
        self.refresh()


def create_progress_bar(*columns: ProgressColumn | str) -> Progress:
    if console.is_jupyter and not console.quiet:
        return _NotebookProgress(
            "{task.description}", BarColumn(), *columns, console=console, auto_refresh=False
        )
    return Progress(
        "{task.description}",
        BarColumn(),
        *columns,
        console=console,
        transient=True,
        # Results printed to the same terminal must go above the bar; piped ones must stay in their pipe.
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )


def iterate_with_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    with create_progress_bar(MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        yield from bar.track(items, total=total, description=description)
