import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import dpp
from dpp.cli import options
from dpp.cluster import is_main_process
from dpp.console import escape_control_characters, log_message
from dpp.errors import DppError
from dpp.evaluation.result import Comparison, Evaluation


def evaluate(
    data: options.Data,
    model: options.Model = None,
    split: options.Split = None,
    budget: options.Budget = None,
    threshold: Annotated[
        float | None,
        Option(
            help="The score threshold for precision, recall, F1 and errors.", show_default="the model's own"
        ),
    ] = None,
    size: options.Size = None,
    tiles: options.Tiles = "auto",
    class_map: Annotated[
        list[str] | None,
        Option(
            metavar="DATA_NAME=MODEL_NAME", help="Score a class of the data as one of the model's; repeat it."
        ),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="MODEL", help="A second model to compare with, by class.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="DIR", help="Write DIR/index.html, with curves and the worst images.")
    ] = None,
    coco: Annotated[
        Path | None, Option(metavar="FILE", help="Write COCO results, with the data's own ids.")
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    threads: options.Threads = None,
    half: options.Half = False,
) -> None:
    """Measure COCO AP, precision, recall, errors and cost on labelled data, and say what to do next."""
    evaluation = dpp.evaluate(
        data,
        model,
        split,
        budget,
        engine,
        device,
        threads,
        half,
        threshold=threshold,
        size=size,
        tiles=tiles,
        class_map=_parse_class_map(class_map or []),
        baseline=baseline,
        report=report,
        coco=coco,
    )
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(asdict(evaluation)))
    else:
        print(escape_control_characters("\n".join(_format_evaluation(evaluation))))
    if evaluation.unreadable_images:
        log_message(f"Error: the figures leave out {len(evaluation.unreadable_images)} unreadable image(s).")
        raise Exit(1)


def _parse_class_map(texts: list[str]) -> dict[str, list[str]]:
    class_map = defaultdict(list)
    for text in texts:
        data_name, _, model_name = text.rpartition("=")
        if not (data_name and model_name):
            raise DppError(f"--class-map takes DATA_NAME=MODEL_NAME, not {text!r}")
        class_map[data_name].append(model_name)
    return class_map


def _format_row(name: str, width: int, *cells: float | str | None) -> str:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else "-" if cell is None else cell for cell in cells)
    return f"  {name:<{width}}" + "".join(f"{text:>10}" for text in texts)


def _format_evaluation(evaluation: Evaluation) -> Iterator[str]:
    yield (
        f"AP {evaluation.ap:.1f}  AP50 {evaluation.ap50:.1f}  AP75 {evaluation.ap75:.1f}  "
        f"on {evaluation.images} images"
    )
    yield (
        f"Precision {evaluation.precision:.1f}  recall {evaluation.recall:.1f}  F1 {evaluation.f1:.1f}  "
        f"at threshold {evaluation.threshold:g} and IoU 0.5"
    )
    classes = {name: item for name, item in evaluation.class_metrics.items() if item.f1 is not None}
    width = min(max(len("overall"), *map(len, classes)), 32)
    yield _format_row("class", width, "AP", "precision", "recall", "F1", "objects")
    for name, item in classes.items():
        yield _format_row(
            name, width, evaluation.class_ap[name], item.precision, item.recall, item.f1, item.objects
        )
    yield "Errors: " + ", ".join(f"{count} {kind}" for kind, count in evaluation.errors.items())
    yield (
        f"Head: {evaluation.head_gflops:.3g} of {evaluation.dense_head_gflops:.3g} GFLOPs "
        f"({evaluation.cost_share:.0%}), {evaluation.equivalent_proposals:.1f} equivalent proposals, "
        f"for {evaluation.objects:.1f} objects per image"
    )
    yield _format_row("stage", 5, "dynamic", "static", "identity")
    for stage, counts in enumerate(evaluation.operators):
        yield _format_row(str(stage), 5, *counts)
    if evaluation.comparison:
        yield from _format_comparison(evaluation.comparison, width)
    if evaluation.recommendations:
        yield "Recommendations:"
    for number, recommendation in enumerate(evaluation.recommendations, 1):
        yield f"  {number}. {recommendation.reason}\n     {recommendation.command}"


def _format_comparison(comparison: Comparison, width: int) -> Iterator[str]:
    yield "Against the baseline, with 95% bootstrap margins:"
    yield _format_row("class", width, "AP", "baseline", "change", "margin")
    for name, item in [("overall", comparison.overall), *comparison.classes.items()]:
        row = _format_row(name, width, item.ap, item.baseline_ap, f"{item.difference:+.1f}", item.margin)
        yield f"{row}  {item.verdict}"
