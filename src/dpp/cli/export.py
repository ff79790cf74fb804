import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dpp
from dpp.cli import options
from dpp.console import log_message
from dpp.errors import DppError

# int8 is worthwhile within this loss of AP and from this speedup.
_MAX_AP_LOSS, _MIN_SPEEDUP = 1.0, 1.3


def export(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    int8: Annotated[
        Path | None,
        Option(metavar="DATA", help="Quantize, calibrating on this data set, and compare AP and speed."),
    ] = None,
    budget: Annotated[
        float | None, Option(help="With --input-shape: the fraction of the dense head's cost to spend.")
    ] = None,
    input_shape: Annotated[
        str | None,
        Option(metavar="WxH", help="With --budget: give every tensor a fixed shape, for accelerators."),
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Write one ONNX file that includes the routing."""
    shape = None if input_shape is None else _parse_shape(input_shape)
    result = dpp.export(model, out, int8, threads, budget=budget, input_shape=shape)
    if result.float_ap is not None and result.int8_ap is not None:
        print(
            f"AP on the {result.split} split: {result.float_ap:.1f} in float32, {result.int8_ap:.1f} in int8"
        )
        if (ap_loss := result.float_ap - result.int8_ap) > _MAX_AP_LOSS:
            log_message(f"int8 loses {ap_loss:.1f} AP, more than the target of {_MAX_AP_LOSS:g}.")
    if result.int8_speedup is not None:
        print(f"Speed on this CPU: {result.int8_speedup:.2f} times float32's")
        if result.int8_speedup < _MIN_SPEEDUP:
            log_message(
                f"The int8 speedup of {result.int8_speedup:.2f} is below the target of {_MIN_SPEEDUP:g}."
            )
    print(result.path)


def _parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})", text.strip())):
        raise DppError(f"--input-shape must be a width and a height such as 640x480, not {text!r}")
    return int(match[1]), int(match[2])
