"""Tables of metrics that fit the terminal, by giving up their least needed columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding

from kvsim.report.text.console import table
from kvsim.simulation.metrics import METRICS
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.studies.loads import loads_of
from kvsim.studies.prices import SESSION_HOUR, THOUSAND_REQUESTS, cost_metric, unit_price
from kvsim.util.format import MISSING, setting, span

Rows = Sequence[Mapping[str, Any]]
Write = Callable[[Any], str]


@dataclass(frozen=True)
class Column:
    header: str
    cells: Sequence[str]
    is_label: bool = False
    spare: int = 0  # those with the highest go first; 0 always stays

    @property
    def width(self) -> int:
        return max(map(cell_len, [*self.header.split("\n"), *self.cells]))


def key_header(key: str) -> str:
    """A scenario key, broken into short lines."""
    return "\n".join(re.findall(r".{1,10}(?:[._]|$)|[^._]+[._]?", key))


def print_columns(console: Console, columns: Sequence[Column], breaks: Sequence[bool] = ()) -> None:
    """Labels come first. `breaks` says which rows end a section."""
    kept, legend = list(columns), list[str]()

    def width(gap: int) -> int:
        return sum(column.width + gap for column in kept) - gap

    while width(2) > console.width:
        widest = max(kept, key=lambda column: column.width * column.is_label)
        sparest = max(kept, key=lambda column: column.spare)
        if sparest.spare > 1:
            kept.remove(sparest)
        elif (
            widest.is_label
            and widest.width > 16
            and len(set(widest.cells)) + len(legend) <= len(ascii_uppercase)
        ):
            kept[kept.index(widest)] = _lettered(widest, legend)
        elif sparest.spare and width(1) > console.width:
            kept.remove(sparest)
        else:
            break
    made = table(*(column.header for column in kept), text_columns=sum(column.is_label for column in kept))
    if width(2) > console.width:
        made.padding = Padding.unpack(0)
    for index, cells in enumerate(zip(*(column.cells for column in kept), strict=True)):
        made.add_row(*cells, end_section=bool(breaks) and breaks[index])
    console.print(made)
    for line in legend:
        console.print(line)


def _lettered(column: Column, legend: list[str]) -> Column:
    letters = dict(zip(dict.fromkeys(column.cells), ascii_uppercase[len(legend) :], strict=False))
    legend += [f"{letter} = {name}" for name, letter in letters.items()]
    return Column("", [letters[cell] for cell in column.cells], is_label=True)


def label_columns(rows: Rows, varied_keys: Sequence[str]) -> list[Column]:
    names = [row["scenario"] for row in rows]
    columns = [Column("scenario", names, is_label=True)] if len(set(names)) > 1 else []
    return columns + [
        Column(key_header(key), [setting(key, row[key]) for row in rows], is_label=True)
        for key in varied_keys
    ]


def metric_column(rows: Rows, header: str, name: str, write: Write | None = None, spare: int = 0) -> Column:
    """Without `write`, the cells have the format that the table of metrics gives."""
    write = write or METRICS[name].unit.write_short
    return Column(
        header, [MISSING if row.get(name) is None else write(row[name]) for row in rows], spare=spare
    )


def load_columns(rows: Rows, sessions_header: str) -> list[Column]:
    """The concurrency, the rate, or both where the rows differ in their kind of load."""
    rates = [load for load in loads_of(rows) if load.kind == "rate"]
    columns = [metric_column(rows, f"rate,\n{rates[0].unit}", "rate")] if rates else []
    if not rates or any(row["concurrency"] for row in rows):
        columns.insert(0, metric_column(rows, sessions_header, "concurrency"))
    return columns


def cost_columns(rows: Rows, spare: int = 0) -> list[Column]:
    """Of those that have a price. The cost that ranks the rows is the last to go."""
    ranked = cost_metric(rows)
    headers = {SESSION_HOUR: "$ per\nsession\nhour", THOUSAND_REQUESTS: "$ per\n1,000\nrequests"}
    spares = {"dollars_per_hour": spare + 1, **dict.fromkeys(headers, spare + 4), ranked: spare}
    return [
        metric_column(rows, header, name, unit_price, spares[name])
        for name, header in {"dollars_per_hour": "$ per\nhour", **headers}.items()
        if any(row.get(name) is not None for row in rows)
    ]


def range_columns(
    rows: Rows, name: str, write: Write | None = None, *, spare: int, unit: str = ""
) -> list[Column]:
    """A column of the figure's ranges, if it has any."""
    cells = [span(row, name, write or METRICS[name].unit.write_short, "-") for row in rows]
    return [Column(f"{COVERAGE:.0%}\nrange{unit}", cells, spare=spare)] if any(cells) else []


def print_paragraphs(console: Console, text: str) -> None:
    console.print()
    for paragraph in text.splitlines():
        console.print(paragraph)
        console.print()
