"""Options that several commands share."""

import csv
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dpp.errors import DppError

MODEL_HELP = "A model's name, a training directory, a .safetensors, .pth or .onnx file, or hf://owner/name."

Data = Annotated[
    Path,
    Argument(help="A data set (COCO, YOLO, VOC, CVAT, Label Studio, LabelMe): its directory or index file."),
]
Model = Annotated[str | None, Option(help=MODEL_HELP, show_default="detr-r50")]
Budget = Annotated[
    float | None,
    Option(
        help="Spend at most this fraction of the dense head's cost on each image.",
        show_default="the selector decides",
    ),
]
Threshold = Annotated[
    float | None, Option(help="The lowest score to report.", show_default="the model's own")
]
Size = Annotated[
    int | None, Option(help="The long side of the model's input, in pixels.", show_default="the model's own")
]
Tiles = Annotated[
    str,
    Option(metavar="off|auto|all", help="Also run tiles of a large image: none, those that need it, or all."),
]
Classes = Annotated[str | None, Option(metavar="A,B", help="Keep only these classes.", show_default="all")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Engine = Annotated[
    str, Option(help="auto, torch or onnx. auto is ONNX Runtime on a CPU and PyTorch on a GPU.")
]
Threads = Annotated[int | None, Option(help="CPU threads.", show_default="one for each core")]
Half = Annotated[bool, Option("--half", help="Compute in 16 bits, in PyTorch. Meant for GPUs.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Split = Annotated[str | None, Option(help="train, val or test.", show_default="test, else val")]

Preset = Annotated[str | None, Option(help="The model and recipe, such as dpp-m-r50.", show_default="nano")]
Minutes = Annotated[float | None, Option(help="Train for this long.", show_default="20 for nano")]
Epochs = Annotated[float | None, Option(help="Train for this many passes over the data.")]
Seed = Annotated[int | None, Option(help="Seeds the weights, batches and routes.", show_default="0")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, such as size=512.")
]


def parse_classes(text: str | None) -> list[str] | None:
    """Split the value of --classes. A name that contains a comma goes in double quotes, as in CSV."""
    if text is None:
        return None
    return [
        name.strip()
        for row in csv.reader(text.splitlines(), skipinitialspace=True)
        for name in row
        if name.strip()
    ]


def parse_settings(texts: list[str] | None) -> dict[str, Any]:
    settings = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not equals:
            raise DppError(f"--set takes KEY=VALUE, not {text!r}")
        try:
            settings[key.strip()] = json.loads(value)
        except ValueError:  # a bare word, which the setting's own type checks
            settings[key.strip()] = value.strip()
    return settings
