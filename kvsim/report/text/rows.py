"""The parts that a printed sweep and a printed plan share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console

from kvsim.report.text.columns import Column, key_header
from kvsim.simulation.expected_errors import COVERAGE
from kvsim.util.format import MISSING, setting, span

Rows = Sequence[Mapping[str, Any]]


def label_columns(rows: Rows, varied_keys: Sequence[str]) -> list[Column]:
    names = [row["scenario"] for row in rows]
    columns = [Column("scenario", names, is_label=True)] if len(set(names)) > 1 else []
    return columns + [
        Column(key_header(key), [setting(key, row[key]) for row in rows], is_label=True)
        for key in varied_keys
    ]


def metric_column(rows: Rows, header: str, name: str, write: Callable[[Any], str], spare: int = 0) -> Column:
    return Column(
        header, [MISSING if row.get(name) is None else write(row[name]) for row in rows], spare=spare
    )


def range_columns(
    rows: Rows, name: str, write: Callable[[Any], str], spare: int, unit: str = ""
) -> list[Column]:
    """A column of the figure's ranges, if it has any."""
    cells = [span(row, name, write, "-") for row in rows]
    return [Column(f"{COVERAGE:.0%}\nrange{unit}", cells, spare=spare)] if any(cells) else []


def print_paragraphs(console: Console, text: str) -> None:
    console.print()
    for paragraph in text.splitlines():
        console.print(paragraph)
        console.print()
