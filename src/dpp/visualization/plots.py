"""The plot of a training run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpp.files import write_atomically


def plot_training(records: Sequence[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = {
        "Training loss": tuple({key: None for record in records for key in record if key.endswith("_loss")}),
        "Validation AP": ("ap", "ap50", "ap75"),
        "Validation cost, fraction of the dense head": ("cost_share",),
    }
    for axes, (title, keys) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for key in keys:
            if points := [(record["minutes"], record[key]) for record in records if key in record]:
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "", label=key)
                axes.legend()
        if routed_minutes := [record["minutes"] for record in records if record["phase"] == "routed"]:
            axes.axvspan(routed_minutes[0], routed_minutes[-1], color="0.93", zorder=0)
        axes.set(title=title, xlabel="minutes (grey: routed phase)", ylim=(0, None))
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
