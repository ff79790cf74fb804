from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dpp
from dpp.cli import options
from dpp.cluster import is_main_process


def train(
    data: Annotated[
        list[Path], Argument(help="Data sets, each a directory or an index file. Classes merge by name.")
    ],
    out: Annotated[
        Path, Option(help="The training directory. The same command resumes an unfinished run.")
    ] = Path("runs/train"),
    preset: options.Preset = None,
    from_: Annotated[str | None, Option("--from", help="A model to fine-tune.")] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B", help="Train on these classes only.", show_default="all")
    ] = None,
    minutes: options.Minutes = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Train a detector: the dense phase, then the routed one. Prints the model file's path.

    `dpp settings` lists everything that --set can change, with the defaults.
    """
    parsed_settings, class_names = options.parse_settings(settings), options.parse_classes(classes)
    model_path = dpp.train(
        data, out, preset, from_, minutes, epochs, seed, parsed_settings, device, threads, classes=class_names
    )
    if is_main_process():
        print(model_path)
