import json
import math
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from dpp.cli import options
from dpp.console import console, escape_control_characters, iterate_with_progress, log_message
from dpp.errors import DppError, ErrorHandler

if TYPE_CHECKING:
    from dpp.data.live_sources import LiveSource
    from dpp.inference.detections import Detections
    from dpp.inference.writers import Format

_DEFAULT_OUTPUT_DIRECTORY = Path("dpp-out")


def detect(
    sources: Annotated[
        list[str],
        Argument(help="Images, directories, globs, videos, a camera's number, or an rtsp or http(s) stream."),
    ],
    model: options.Model = None,
    threshold: options.Threshold = None,
    budget: options.Budget = None,
    size: options.Size = None,
    tiles: options.Tiles = "auto",
    classes: options.Classes = None,
    track: Annotated[bool, Option("--track", help="Give each object in a video a track id.")] = False,
    detect_interval: Annotated[
        str,
        Option(
            metavar="auto|N", help="With --track, run inference on the frames that need it, or on every Nth."
        ),
    ] = "auto",
    frame_stride: Annotated[int, Option(metavar="N", help="Use only every Nth frame of a video.")] = 1,
    out: Annotated[Path | None, Option(help="A directory for annotated images and results.jsonl.")] = None,
    explain: Annotated[bool, Option("--explain", help="Also draw where the compute went.")] = False,
    coco: Annotated[bool, Option("--coco", help="Also write COCO results JSON.")] = False,
    yolo: Annotated[bool, Option("--yolo", help="Also write YOLO text labels.")] = False,
    csv: Annotated[bool, Option("--csv", help="Also write a CSV table of the detections.")] = False,
    mot: Annotated[bool, Option("--mot", help="Also write MOTChallenge tracks. Implies --track.")] = False,
    as_json: options.Json = False,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    threads: options.Threads = None,
    half: options.Half = False,
) -> None:
    """Find objects in images and video."""
    from dpp.inference.detector import load
    from dpp.inference.run_summary import RunSummary
    from dpp.inference.writers import ResultWriter

    error_count = 0

    def report_error(error: DppError) -> None:
        nonlocal error_count
        error_count += 1
        log_message(f"Error: {error}")

    flags: dict[Format, bool] = {"explain": explain, "coco": coco, "yolo": yolo, "csv": csv, "mot": mot}
    formats = [name for name, is_set in flags.items() if is_set]
    if out is None and formats:
        out = _DEFAULT_OUTPUT_DIRECTORY
    interval = _parse_detect_interval(detect_interval)
    if not (inputs := _list_inputs(sources, out, report_error)):
        raise (
            Exit(1)
            if error_count
            else DppError(f"{out} holds only earlier results; pass the original images")
        )
    results = load(model, engine, device, threads, half).stream(
        inputs,
        threshold,
        budget,
        report_error,
        size=size,
        tiles=tiles,
        classes=options.parse_classes(classes),
        track=track or mot,
        detect_interval=interval,
        frame_stride=frame_stride,
    )
    summary = RunSummary(inputs, frame_stride)
    with ExitStack() as stack:
        stack.callback(summary.log_sequence)  # also after Ctrl-C, which is how a live source ends
        writer = stack.enter_context(ResultWriter(out, inputs, formats, frame_stride)) if out else None
        stack.enter_context(closing(results))
        for detections in iterate_with_progress(results, "Detecting", _count_frames(inputs, frame_stride)):
            if writer:
                writer.save(detections)
            summary.add_result(detections)
            # One write, so that an interrupt cannot separate a line from its newline.
            sys.stdout.write(
                (json.dumps(detections.to_dict()) if as_json else _format_result(detections)) + "\n"
            )
            sys.stdout.flush()
    if out and summary.has_results:
        log_message(f"Saved to {out}")
    if error_count:
        raise Exit(1)


def _parse_detect_interval(text: str) -> int | Literal["auto"]:
    if text == "auto":
        return "auto"
    if not text.isdecimal():
        raise DppError(f"--detect-interval takes auto or a number of frames, not {text!r}")
    return int(text)


def _list_inputs(
    names: list[str], output_directory: Path | None, on_error: ErrorHandler
) -> list[Path | LiveSource]:
    """Expand `names`. Earlier drawings in `output_directory` are inputs only if they are named one by one."""
    from dpp.data.live_sources import LiveSource
    from dpp.data.outputs import is_detect_output
    from dpp.data.sources import expand_sources

    named_paths = set(map(Path, names))

    def is_earlier_drawing(source: Path | LiveSource) -> bool:
        if not (output_directory and isinstance(source, Path) and is_detect_output(source.name)):
            return False
        return source not in named_paths and source.parent.resolve() == output_directory.resolve()

    sources = expand_sources(names, on_error)
    return [item for item in sources if isinstance(item, Path | LiveSource) and not is_earlier_drawing(item)]


def _count_frames(inputs: list[Path | LiveSource], frame_stride: int) -> int | None:
    """Return the progress bar's total, or None if it is unknown."""
    from dpp.data.video import is_video, probe_video

    total = 0
    for source in inputs:
        if not isinstance(source, Path) or not console.is_terminal:
            return None
        try:
            count = math.ceil(probe_video(source).frame_count / frame_stride) if is_video(source) else 1
        except DppError:  # reported when the file is read
            continue
        if not count:
            return None
        total += count
    return total


def _format_result(detections: Detections) -> str:
    indices = {"page": detections.page, "frame": detections.frame}
    origin = " ".join(
        [detections.source or "", *(f"{key} {index}" for key, index in indices.items() if index is not None)]
    )
    counts = ", ".join(f"{count} {name}" for name, count in Counter(detections.names).items())
    cost = f"{detections.head_gflops / detections.dense_head_gflops:.0%} of the dense head"
    cost = "no inference" if detections.is_keyframe is False else cost
    lines = [f"{origin}: {counts or 'nothing found'} ({cost})"]
    if detections.frame is None:
        boxes = detections.boxes.round().astype(int).tolist()
        for name, score, box in zip(detections.names, detections.scores, boxes, strict=True):
            lines.append(f"  {name:<16} {score:.2f}  {box}")
    return escape_control_characters("\n".join(lines))
