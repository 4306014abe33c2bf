"""The cells of a table, as people and spreadsheets write them: numbers, names and dates."""

import contextlib
import re
import unicodedata
from collections.abc import Collection, Iterable
from datetime import date, datetime, timedelta
from typing import Any, Literal

from kvsim.util.errors import InputError
from kvsim.util.units import GIB, parse_bytes, parse_fraction, parse_number, parse_seconds, parse_whole

Kind = Literal["text", "name", "count", "whole", "number", "fraction", "gb", "gib", "seconds"]

_EMPTY = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "null", "\\n"}
_DIGITS = re.compile(r"[+-]?[\d.,]+")
_SPACE_IN_NUMBER = re.compile(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}
_UNIT_BYTES = {"gb": 10**9, "gib": GIB}
_PLAIN_DATES = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%Y-%m",  # a month stands for its first day
)
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_SERIAL_ZERO = date(1899, 12, 30)


def clean(cell: str) -> str:
    """Without padding, and without the wrapping that keeps a spreadsheet from reading it as a formula."""
    cell = cell.strip(" \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}")
    wrapped = re.fullmatch(r"=\"(.*)\"|'([-+=@\d].*)", cell)
    return (wrapped[1] or wrapped[2] or "") if wrapped else cell


def is_empty(cell: str, kind: Kind) -> bool:
    return cell.lower() in _EMPTY or (cell.lower() == "none" and kind not in ("text", "name"))


def decimal_mark(numbers: Iterable[str], delimiter: str) -> str | None:
    """The table's decimal mark, or None where its numbers do not settle it."""
    marks = {mark for cell in numbers if (mark := _own_mark(_split(cell)[0]))}
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def parse_cell(cell: str, kind: Kind, mark: str | None) -> Any:
    if kind in ("text", "name"):
        return cell if kind == "text" else unicodedata.normalize("NFKC", cell).lower()
    digits, unit = _split(cell)
    value = _plain_digits(digits, mark, is_whole=kind in ("count", "whole")) + unit
    match kind:
        case "count" | "whole":
            return parse_whole(value, least=int(kind == "count"))
        case "fraction":
            return parse_fraction(value)
        case "seconds":
            return parse_seconds(value)
        case "gb" | "gib" if unit.strip()[-1:].isalpha():
            return parse_bytes(value) / _UNIT_BYTES[kind]
    return parse_number(value)


def _split(cell: str) -> tuple[str, str]:
    """The digits with their marks, and what follows them: an exponent or a unit."""
    cell = _SPACE_IN_NUMBER.sub("", unicodedata.normalize("NFKC", cell))
    digits = _DIGITS.match(cell)
    return (digits[0], cell[digits.end() :]) if digits else ("", cell)


def _own_mark(digits: str) -> str | None:
    """The decimal mark that these digits show, whatever the rest of the table does."""
    marks = re.findall("[.,]", digits)
    if not marks:
        return None
    if not _GROUPED[marks[-1]].fullmatch(digits):
        return marks[-1]
    return _OTHER_MARK[marks[-1]] if len(marks) > 1 else None


def _plain_digits(digits: str, table_mark: str | None, is_whole: bool) -> str:
    if not re.search("[.,]", digits):
        return digits
    mark = _own_mark(digits) or table_mark
    if mark is None:
        if is_whole and not digits.endswith("000"):
            return re.sub("[.,]", "", digits)
        raise InputError(
            f"{digits} could be a fraction or thousands; use one decimal mark, and no thousands separators"
        )
    whole, _, fraction = digits.partition(mark)
    if _GROUPED[_OTHER_MARK[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER_MARK[mark], "")
    if not re.fullmatch(r"[+-]?\d*", whole) or not re.fullmatch(r"\d*", fraction):
        raise InputError(f"expected a number, not {digits!r}")
    return f"{whole}.{fraction}"


def iso_dates(cells: Collection[str]) -> dict[str, str]:
    """The cells of one column that can be read only one way. One such as 21/11/2026 settles the order for all."""
    readings = [
        {cell: _read_date(cell, (*_PLAIN_DATES, *order)) for cell in cells}
        for order in (_DAY_FIRST, _MONTH_FIRST)
    ]
    counts = [sum(map(bool, reading.values())) for reading in readings]
    best = [reading for reading, count in zip(readings, counts, strict=True) if count == max(counts)]
    return {cell: found.isoformat() for cell, found in best[0].items() if found and found == best[-1][cell]}


def _read_date(cell: str, formats: Iterable[str]) -> date | None:
    if len(cell) == 5 and cell.isdecimal():
        return _SERIAL_ZERO + timedelta(int(cell))
    for text in (cell, cell[:10], cell.partition(" ")[0]):  # a time of day may follow
        for each in formats:
            with contextlib.suppress(ValueError):
                return datetime.strptime(text, each).date()
    return None
