"""A study's result: tables and a plot."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpp.files import write_atomically

Table = list[dict[str, Any]]


@dataclass(frozen=True)
class StudyResult:
    tables: dict[str, Table]
    figure: Figure
    note: str
    unreadable_count: int = 0  # images that were left out

    def to_markdown(self) -> str:
        return "\n\n".join([*map(_format_table, self.tables.values()), self.note])

    def save(self, directory: Path, name: str) -> None:
        for suffix, text in (
            (".md", self.to_markdown() + "\n"),
            (".json", json.dumps(self.tables, indent=1)),
        ):
            with write_atomically(directory / f"{name}{suffix}") as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        with write_atomically(directory / f"{name}.png") as temporary_path:
            self.figure.savefig(temporary_path, dpi=110)


def _format_table(table: Table) -> str:
    rows = [
        list(table[0]),
        ["---"] * len(table[0]),
        *([_format_cell(value) for value in row.values()] for row in table),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.3f}"
    return "" if value is None else str(value)
