import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from dpp.cli import options
from dpp.console import escape_control_characters, log_message
from dpp.errors import DppError

if TYPE_CHECKING:
    from dpp.data.dataset import Dataset

app = Typer(no_args_is_help=True, help="Check a data set, or draw one to try.")
_SHEET_IMAGE_COUNT = 24
_MAX_LOCATIONS_SHOWN = 5


@app.command("demo")
def create_demo(directory: Annotated[Path, Argument(help="A new or empty directory.")]) -> None:
    """Draw a small synthetic data set of shapes."""
    from dpp.data.demo import draw_demo

    print(draw_demo(directory))
    log_message(f"Next: dpp train {directory} --out runs/demo --minutes 3")


@app.command("check")
def check_data(
    data: options.Data,
    sheet: Annotated[Path | None, Option(help="Draw some labelled images into this new image file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Report a data set's splits, classes, box sizes and problems."""
    from dpp.data.check import check_dataset
    from dpp.data.discover import open_dataset

    if sheet and (sheet.exists() or sheet.suffix.lower() not in (".jpg", ".png")):
        raise DppError(f"{sheet}: --sheet takes the name of a new .jpg or .png file")
    dataset = open_dataset(data)
    report = check_dataset(dataset)
    print(json.dumps(report) if as_json else escape_control_characters(_format_report(report)))
    if sheet:
        _draw_sheet(dataset, sheet)


def _format_report(report: dict[str, Any]) -> str:
    lines, splits = [f"{report['format']} data with {len(report['classes'])} classes"], report["splits"]
    for name, split in splits.items():
        lines.append(
            f"{name}: {split['images']} images, {split['boxes']} boxes, "
            f"{split['ignored_boxes']} crowd or difficult"
        )
        for title, summary in (
            ("objects per image", split["objects_per_image"]),
            ("box side in pixels", split["box_side"]),
        ):
            if summary:
                lines.append(
                    f"  {title}: {summary['min']:g} to {summary['max']:g}, median {summary['median']:g}"
                )
    lines.append(f"{'boxes':<22}" + "".join(f"{name:>8}" for name in splits))
    for label in report["classes"]:
        lines.append(
            f"  {label:<20}" + "".join(f"{split['class_boxes'][label]:8}" for split in splits.values())
        )
    locations = defaultdict(list)
    for problem in report["problems"]:
        locations[problem["kind"]].append(problem["where"])
    for kind, examples in locations.items():
        lines += [
            f"{len(examples)} × {kind}",
            *(f"  {location}" for location in examples[:_MAX_LOCATIONS_SHOWN]),
        ]
        lines += ["  … --json lists them all"] * (len(examples) > _MAX_LOCATIONS_SHOWN)
    return "\n".join(lines if locations else [*lines, "No problems found."])


def _draw_sheet(dataset: Dataset, path: Path) -> None:
    from dpp.data.images import read_image
    from dpp.files import save_image
    from dpp.visualization.drawing import draw_contact_sheet

    samples = [sample for split in dataset.splits.values() for sample in split]
    labelled_images = []
    for sample in samples[:: max(1, len(samples) // _SHEET_IMAGE_COUNT)][:_SHEET_IMAGE_COUNT]:
        names = [dataset.classes[label].name for label in sample.labels]
        with suppress(DppError):  # the report names each corrupt image
            labelled_images.append((read_image(sample.path), (sample.boxes, sample.labels, names)))
    if not labelled_images:
        raise DppError(f"{path} was not written: the images chosen for it are corrupt")
    save_image(draw_contact_sheet(labelled_images), path)
