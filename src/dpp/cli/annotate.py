from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dpp.cli import options
from dpp.console import log_message
from dpp.errors import DppError


def annotate(
    sources: Annotated[list[str], Argument(help="Images, directories, globs or videos.")],
    out: Annotated[Path, Option(help="A new or empty directory for the data set.")],
    model: options.Model = None,
    classes: options.Classes = None,
    frame_stride: Annotated[int, Option(help="Use only every Nth frame of a video.")] = 1,
    max_images: Annotated[
        int | None,
        Option(help="Keep this many images: uncertain ones that differ from each other.", show_default="all"),
    ] = None,
    threshold: options.Threshold = None,
    budget: options.Budget = None,
    size: options.Size = None,
    tiles: options.Tiles = "auto",
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    threads: options.Threads = None,
) -> None:
    """Turn a model's detections into a data set to correct and to train on."""
    from dpp.annotation.annotate import annotate as annotate_sources

    errors = []

    def record_error(error: DppError) -> None:
        errors.append(str(error))
        log_message(f"Error: {error}")

    directory = annotate_sources(
        sources,
        out,
        model,
        classes=options.parse_classes(classes),
        frame_stride=frame_stride,
        max_images=max_images,
        threshold=threshold,
        budget=budget,
        size=size,
        tiles=tiles,
        engine=engine,
        device=device,
        threads=threads,
        on_error=record_error,
    )
    print(directory)
    if errors:
        raise Exit(1)
