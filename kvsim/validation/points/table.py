"""Reads a table of measured points."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from kvsim.util.cells import clean, decimal_mark, is_empty, iso_dates, parse_cell
from kvsim.util.errors import InputError, warn
from kvsim.util.fields import fold, located, suggest
from kvsim.util.limits import MAX_GRID_POINTS
from kvsim.validation.points.base import COLUMNS, MEASURED, PEER, SETTINGS, Lengths, Point, Reader, Setup
from kvsim.validation.row_keys import OTHER, TRANSLATED
from kvsim.workload.agentx import STAND_INS

_BY_FOLD = {fold(name): name for name in COLUMNS} | {fold("request_rate"): "rate"}
_NO_RATE = (
    "inf",
    "infinity",
    "\N{INFINITY}",
)  # the benchmark tools' word for sending as fast as the concurrency allows
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
# Without a `sweep` column, the points that agree in these are one sweep.
_SWEEP_COLUMNS = (
    "model",
    "gpu",
    "engine",
    "tp",
    "dp",
    "pp",
    "decode_tp",
    "decode_dp",
    "host_backend",
    "input_tokens",
    "output_tokens",
)

Cells = dict[str, str]


def parse_csv_points(text: str, name: str, *, skip_bad: bool = False) -> list[Point]:
    lines = text.split("\n")
    with located(name):
        start, delimiter, header = _find_header(lines)
        records = list(_records(lines, start, delimiter, header))
        if len(records) > MAX_GRID_POINTS:
            raise InputError(f"has more than {MAX_GRID_POINTS:,} rows; split it")
    numeric = [COLUMNS.get(column, "text") not in ("text", "name") for column in header]
    numbers = (cell for _, cells in records for cell, keep in zip(cells, numeric, strict=False) if keep)
    mark = decimal_mark(numbers, delimiter)
    if "date" in header:
        _rewrite_dates(records, header.index("date"), name)
    points, problems = [], []
    for number, (line, cells) in enumerate(records, 1):
        try:
            with located(place := f"{name}, line {line}"):
                points.append(_point(_by_column(header, cells, delimiter), mark, f"row-{number}", place))
        except InputError as error:
            if not skip_bad:
                raise InputError(f"{error}. Correct the row, or drop it with --skip-bad.") from None
            problems.append(str(error))
    if problems:
        warn(f"dropped {len(problems)} broken rows; the first: {problems[0]}")
    if not points:
        raise InputError(f"{name}: has no points under its header; add one row for each run")
    return points


def _column_name(cell: str) -> str:
    return _BY_FOLD.get(fold(re.sub(r"[()\[\]#]", "", clean(cell))), clean(cell))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names `concurrency` or `rate`, and the delimiter that shows it."""
    for at, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            header = [_column_name(cell) for cell in cells]
            if "concurrency" in header or ("rate" in header and len(COLUMNS.keys() & set(header)) > 1):
                if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
                    raise InputError(f"line {at + 1} names {repeated[0]} twice; keep one of the columns")
                _warn_of_unknown(header)
                return at + 1, delimiter, header
    raise InputError(
        "found no header with a `concurrency` or `rate` column; docs/reference/measurements.md lists the columns"
    )


def _warn_of_unknown(header: list[str]) -> None:
    for column in header:
        if column and column not in COLUMNS and (cure := suggest(column, COLUMNS, "none")) != "none":
            warn(f"the column {column} is not one of a table of points; {cure}")


def _records(
    lines: list[str], start: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number. Blank rows, comments and repeats of the header are passed over."""
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            cells = [clean(cell) for cell in record]
            is_comment = bool(cells) and cells[0].startswith(("#", "```")) and not any(cells[1:])
            if any(cells) and not is_comment and [_column_name(cell) for cell in cells] != header:
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {start + reader.line_num}: {error}; a quote may be left open") from None


def _rewrite_dates(records: list[tuple[int, list[str]]], at: int, name: str) -> None:
    dated = [(line, cells) for line, cells in records if len(cells) > at and not is_empty(cells[at], "text")]
    dates = iso_dates({cells[at] for _, cells in dated})
    if unread := [f"line {line}: the date {cells[at]}" for line, cells in dated if cells[at] not in dates]:
        warn(f"{name}, {unread[0]} is unclear and ignored; write it as 2026-11-21")
    for _, cells in dated:
        cells[at] = dates.get(cells[at], cells[at])


def _by_column(header: list[str], cells: list[str], delimiter: str) -> Cells:
    named = max(at for at, column in enumerate(header) if column) + 1
    if len(cells) < named or any(cells[len(header) :]):
        cure = (
            "the file may be cut short" if len(cells) < named else f"quote any cell with {delimiter!r} in it"
        )
        raise InputError(f"has {len(cells)} cells under a header of {len(header)}; {cure}")
    return {
        column: cell
        for column, cell in zip(header, cells, strict=False)
        if column and not is_empty(cell, COLUMNS.get(column, "text"))
    }


def _point(cells: Cells, mark: str | None, default_id: str, place: str) -> Point:
    cells = {
        column: cell for column, cell in cells.items() if column != "rate" or cell.lower() not in _NO_RATE
    }
    if "concurrency" not in cells and "rate" not in cells:
        raise InputError("concurrency is empty, and it has no rate")
    values = {}
    for column in filter(COLUMNS.__contains__, cells):
        with located(column):
            values[column] = parse_cell(cells[column], COLUMNS[column], mark)
    measured = {column: values[column] for column in MEASURED if column in values}
    flags = _pairs(values.get("flags", ""))
    setup = Setup(
        columns={column: values[column] for column in SETTINGS if column in values},
        other={column: cell for column, cell in cells.items() if column not in COLUMNS}
        | {name: value for name, value in flags.items() if name in OTHER or name in TRANSLATED}
        | _pairs(values.get("other_settings", "")),
        flags=frozenset(flags),
        lengths=Lengths() if values.get("corpus") in STAND_INS else Lengths.of(measured),
    )
    sweep = "-".join(str(values[column]) for column in _SWEEP_COLUMNS if column in values) or "sweep"
    peer = {metric: values[column] for column, metric in PEER.items() if column in values}
    with located("overall_hit"):
        overall_hit = parse_cell(flags["overall_hit"], "fraction", ".") if "overall_hit" in flags else None
    return Point(
        values.get("id", default_id), place, values.get("sweep", sweep), setup, measured, peer, overall_hit
    )


def _pairs(cell: str) -> dict[str, str]:
    """`a=1;b`, where a key alone is true."""
    pairs = (item.partition("=") for item in cell.split(";") if item.strip())
    return {
        key.strip().lower(): re.sub(r"^(\d+),(\d{1,2})$", r"\1.\2", value.strip()) if equals else "true"
        for key, equals, value in pairs
    }


READER = Reader(
    lambda entry: bool(entry.text),
    lambda entry: parse_csv_points(entry.text, str(entry.path), skip_bad=entry.skip_bad),
)
