"""Traces as CSV, one request a row. Its columns go by many names, which become those of Mooncake's fields."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

from kvsim.trace.formats import fields
from kvsim.trace.formats.base import UNIX_TIMES_S
from kvsim.trace.formats.mooncake import MOONCAKE
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.streams import CSV_NAME, Stream
from kvsim.trace.io.token_batch import TokenBatch, instant_of, shown_text
from kvsim.util import limits
from kvsim.util.cells import clean, decimal_mark, is_empty, iso_dates, parse_cell
from kvsim.util.errors import InputError
from kvsim.util.files import decode_text

# Each column becomes the first name of its kind, with its times in milliseconds.
_KINDS = {
    "input_length": fields.INPUT,
    "output_length": fields.OUTPUT,
    "cached_tokens": fields.CACHED,
    "hash_ids": fields.HASH_IDS,
    "prompt_token_ids": fields.INPUT_IDS,
    "output_token_ids": fields.OUTPUT_IDS,
    "block_size": ("block_size",),
    "session_id": fields.SESSION,
    "turn": fields.TURN,
    "timestamp": fields.ARRIVAL,
    "delay": fields.DELAY,
    "tool_wait_ms": fields.TOOL_WAIT,
    "duration_ms": fields.DURATION,
    "priority": ("priority",),
}
_FIELDS = {name: field for field, names in _KINDS.items() for name in names}
_PER_SECOND = fields.DELAY | fields.TOOL_WAIT | fields.DURATION
_PROMPTS = ("input_length", "prompt_token_ids")
_NUMBERS = ("input_length", "output_length", "delay", "tool_wait_ms", "duration_ms")
_RANKED = ("session_id", "turn", "duration_ms")  # of which a table may well have several
_PLURAL = re.compile("(time|stamp)s$", re.IGNORECASE)  # whose s is no unit
_DAY_AND_TIME = re.compile(r"(.+?),?[ T]+(\d?\d:\d\d[\d:.,]*) ?([AP]M)?(.*)", re.IGNORECASE)
_ISO = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:[\d:.+Z-]+")  # which needs no rewriting
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
_OWN_FAULT = "bad_cell"  # its message does not quote the cell
_BATCH_ROWS = 2**16

CSV = replace(MOONCAKE, name="csv")

Row = tuple[int, list[str]]  # a line's number and its cells


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """As fields.py spells them, if it knows them."""
        cells = (_PLURAL.sub(r"\1", clean(cell)) for cell in self.cells)
        return [fields.BY_FOLDED_NAME.get(fields.folded(cell), cell) for cell in cells]

    def columns(self, place: str) -> dict[str, int]:
        """The column of each field that is there."""
        columns: dict[str, int] = {}
        names = self.names
        for name, field in _FIELDS.items():
            for at in (at for at, other in enumerate(names) if other == name):
                if (first := columns.setdefault(field, at)) != at and field not in _RANKED:
                    raise InputError(
                        f'{place}: "{self.cells[min(first, at)]}" and "{self.cells[max(first, at)]}" both give '
                        f"the {field}. Keep one of the columns."
                    )
        is_timed = "timestamp" in columns
        is_ordered = is_timed or "turn" in columns or "session_id" not in columns
        unread = (cell for cell, name in zip(self.cells, names, strict=True) if name not in _FIELDS)
        has_reuse = not columns.keys().isdisjoint(("session_id", "hash_ids", "prompt_token_ids"))
        fields.check_unread(unread, place, is_timed=is_timed, is_ordered=is_ordered, has_reuse=has_reuse)
        return columns

    def ms_per_unit(self) -> float | None:
        """Of an arrival that is a plain number."""
        names = self.names
        name = next((name for name in names if name in fields.ARRIVAL), "time")
        beside = (unit for other, unit in fields.TIMESTAMP_UNIT_BESIDE.items() if other in names)
        unit = next(beside, None) if name == "timestamp" else fields.ARRIVAL[name]
        return 1000 / unit if unit else None


def find_header(stream: Stream) -> Header | None:
    """The first line that names the prompts' lengths. None leaves the file to be read as JSON."""
    for line, content in enumerate(io.StringIO(stream.ascii_head(), newline=None), 1):
        if '":' in content:
            return None
        for delimiter in ",;\t|":
            with contextlib.suppress(csv.Error):
                cells = next(
                    csv.reader([content.lstrip("?")], delimiter=delimiter, skipinitialspace=True), []
                )
                header = Header(line, delimiter, cells)
                if any(_FIELDS.get(name) in _PROMPTS for name in header.names):
                    return header
    if CSV_NAME.fullmatch(stream.name):
        raise InputError(
            f"{stream.name}: has no header that names the prompts' lengths. Name the columns timestamp_s, "
            "input_tokens and output_tokens."
        )
    return None


def _lines(stream: Stream) -> Iterator[str]:
    rest = b""
    for chunk in stream.utf8_chunks():
        rest += chunk
        end = rest.rfind(b"\n") + 1 or rest.rfind(b"\r", 0, -1) + 1
        yield from io.StringIO(decode_text(rest[:end], stream.name), newline=None)
        if len(rest := rest[end:]) > limits.MAX_RECORD_BYTES:
            raise InputError(
                f"{stream.name}: a line is over the limit of {limits.MAX_RECORD_BYTES >> 20} MiB."
            )
    yield from io.StringIO(decode_text(rest, stream.name), newline=None)


def _rows(stream: Stream, header: Header) -> Iterator[Row]:
    """Blank rows, comments and repeats of the header are passed over."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TEXT_BYTES))  # a cell may list a million ids
    lines = islice(_lines(stream), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line, repeated = header.line + 1, header.cells[1:] or header.cells
    try:
        for cells in reader:
            text = "".join(cells).strip()
            is_comment = text.startswith(("#", "```")) and len(cells) != len(header.cells)
            if text and not is_comment and (cells[1:] or cells) != repeated:
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{stream.name}, line {line}: {error}. A quote may be left open.") from None


class _Cells:
    """Reads the cells of one batch of rows. A bad one raises `InputError`."""

    def __init__(self, header: Header, columns: dict[str, int], rows: list[Row]) -> None:
        def column(field: str) -> list[str]:
            at = columns.get(field, len(header.cells))
            return [cells[at] for _, cells in rows if at < len(cells)]

        times = [cell for cell in column("timestamp") if not _ISO.fullmatch(cell)]
        self._days = iso_dates({found[1] for cell in times if (found := _DAY_AND_TIME.match(clean(cell)))})
        numbers = {cell for field in _NUMBERS for cell in column(field)}
        numbers.update(cell for cell in times if ":" not in cell)
        marked = (clean(cell) for cell in numbers if not cell.isdecimal())
        self._mark = decimal_mark(marked, header.delimiter)
        self._ms_per_unit = header.ms_per_unit()
        self._names = {field: header.names[at] for field, at in columns.items()}

    def reader(self, field: str) -> Callable[[str], Any]:
        if per_second := _PER_SECOND.get(self._names[field]):
            return lambda cell: self._number(cell) * (1000 / per_second)
        if field in fields.ID_KEYS:
            return _ids
        readers = {"timestamp": self._time_ms, "session_id": _name, "priority": str}
        return readers.get(field, self._whole)  # type: ignore[return-value]

    def _whole(self, cell: str) -> float:
        return float(cell if cell.isdecimal() else parse_cell(cell, "whole", self._mark))

    def _number(self, cell: str) -> float:
        return float(cell if cell.isdecimal() else parse_cell(cell, "number", self._mark))

    def _time_ms(self, cell: str) -> float:
        if ":" in cell:
            return self._date_ms(cell)
        number = self._number(cell)
        if self._ms_per_unit and self._ms_per_unit < 1:
            return number * self._ms_per_unit
        if number >= UNIX_TIMES_S[1] or (self._ms_per_unit == 1 and number < UNIX_TIMES_S[0]):
            return number
        if self._ms_per_unit is None and number < UNIX_TIMES_S[0]:
            raise InputError("its unit is not known, so name the column timestamp_s or timestamp_ms")
        return number * (self._ms_per_unit or 1000)

    def _date_ms(self, cell: str) -> float:
        if self._days and (found := _DAY_AND_TIME.match(cell)) and found[1] in self._days:
            hour, _, minutes = found[2].partition(":")
            if found[3]:
                hour = str(datetime.strptime(f"{min(int(hour) or 12, 12)}{found[3]}", "%I%p").hour)
            cell = f"{self._days[found[1]]}T{hour:0>2}:{minutes}{found[4].strip().replace('UTC', 'Z')}"
        if (time_ms := instant_of(cell, 1000)) >= 0:
            return time_ms
        raise InputError(
            "it is no time, or its day and month could be swapped. Write it as 2026-02-01 09:00:00.5",
            code=_OWN_FAULT,
        )


def _name(cell: str) -> str:
    """pandas writes a column of whole numbers that has gaps as 7.0."""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell


def _ids(cell: str) -> list[str]:
    if "..." in cell or cell.count("[") != cell.count("]"):
        raise InputError("the list of ids is cut short", code=_OWN_FAULT)
    return re.findall(r"[^\s,;|\[\](){}'\"]+", cell)


def csv_batches(stream: Stream, header: Header, context: ReadContext) -> Iterator[TokenBatch]:
    from kvsim.trace.io.arrow import columns_batch

    columns, rows = header.columns(context.place(-1, header.line)), _rows(stream, header)
    needed = next(columns[field] for field in _PROMPTS if field in columns)
    width = max(at for at, name in enumerate(header.names) if name) + 1
    length_at = list(columns).index("input_length") if "input_length" in columns else None
    prompt_tokens = 0.0  # so far
    while batch_rows := list(islice(rows, _BATCH_ROWS)):
        reader_of = _Cells(header, columns, batch_rows).reader
        readers = [(at, reader_of(field)) for field, at in columns.items()]
        lines, records = [], []
        for line, cells in batch_rows:
            if len(cells) < width or any(map(str.strip, cells[len(header.cells) :])):
                context.drop(
                    1, f"{context.place(-1, line)}: has {len(cells)} cells, but the header has {width}"
                )
                continue
            record = []
            try:
                for at, read in readers:
                    cell = (
                        cells[at] if cells[at].isdecimal() or _ISO.fullmatch(cells[at]) else clean(cells[at])
                    )
                    record.append(None if is_empty(cell, "name") else read(cell))
                    if record[-1] is None and at == needed:
                        raise InputError("a prompt's length is needed", code=_OWN_FAULT)
            except InputError as error:
                shown = shown_text(cell)
                # The parsers of numbers quote what they were given.
                is_private = shown == "text" and error.code != _OWN_FAULT
                fault = f"is {shown}: {'expected a number' if is_private else str(error)[:120]}"
                context.drop(1, f'{context.place(-1, line)}: "{header.cells[at]}" {fault}')
            else:
                length = 0 if length_at is None else record[length_at] or 0
                if length and length == prompt_tokens and _TOTAL.fullmatch(cells[0]):
                    continue  # a spreadsheet's sum of the rows above
                prompt_tokens += length
                lines.append(line)
                records.append(record)
        if records:
            keys = ["timestamp_ms" if field == "timestamp" else field for field in columns]
            yield columns_batch(dict(zip(keys, zip(*records, strict=True), strict=True)), lines, context)
