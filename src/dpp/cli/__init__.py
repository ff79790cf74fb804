"""The `dpp` command. Commands parse and print; they import their work late, so that help is instant."""

import signal
import sys
import warnings
from typing import Annotated

import typer

from dpp import __version__
from dpp.cli import annotate, bench, data, detect, evaluate, export, settings, study, train
from dpp.console import console, log_message
from dpp.errors import DppError, require_full_install

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("detect")(detect.detect)
app.command("annotate")(annotate.annotate)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("export")(export.export)
app.command("bench")(bench.bench)
app.command("study")(study.study)
app.command("settings")(settings.settings)
app.add_typer(data.app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _parse_root_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An object detector that spends compute only where an image needs it."""


def main() -> None:
    # A pipe on Windows cannot encode every file or class name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # `docker stop` sends SIGTERM. As a KeyboardInterrupt, it lets each command close its files.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with require_full_install(), warnings.catch_warnings():
            # Pillow warns from half of dpp's pixel limit. Matched by text, since Pillow is imported later.
            warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
            app()
    except (DppError, OSError) as error:
        console.quiet = False  # of several processes, only one logs, but any may fail
        log_message(f"Error: {error}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
