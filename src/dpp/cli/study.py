from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import dpp
from dpp.cli import options


def study(
    name: Annotated[str, Argument(help="operators, tradeoff, losses or targets.")],
    data: options.Data,
    out: Annotated[
        Path, Option(help="The study's directory. Studies in one directory share their trainings.")
    ],
    model: Annotated[
        str | None,
        Option(
            help="The model to study; for losses and targets, the dense one to start from.",
            show_default="train one",
        ),
    ] = None,
    split: options.Split = None,
    budgets: Annotated[
        list[float] | None,
        Option("--budget", help="A cost at which tradeoff compares; repeat it.", show_default="three"),
    ] = None,
    resamples: Annotated[int, Option(help="Bootstrap resamples behind each margin.")] = 50,
    preset: options.Preset = None,
    minutes: options.Minutes = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    settings: options.Settings = None,
    size: options.Size = None,
    tiles: options.Tiles = "off",
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Rerun one of the paper's experiments. Prints its table, and saves it with JSON and a plot."""
    parsed_settings = options.parse_settings(settings)
    result = dpp.study(
        name,
        data,
        out,
        model,
        split,
        budgets,
        resamples,
        preset,
        minutes,
        epochs,
        seed,
        parsed_settings,
        device,
        threads,
        size=size,
        tiles=tiles,
    )
    print(result.to_markdown())
    if result.unreadable_count:
        raise Exit(1)
