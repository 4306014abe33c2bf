"""Dates, as spreadsheets rewrite them."""

import contextlib
from collections.abc import Collection, Iterable
from datetime import date, datetime, timedelta

_PLAIN = (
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


def iso_dates(cells: Collection[str]) -> dict[str, str]:
    """The cells of one column that can be read only one way. One such as 21/11/2026 settles the order for all."""
    readings = [
        {cell: _read(cell, (*_PLAIN, *order)) for cell in cells} for order in (_DAY_FIRST, _MONTH_FIRST)
    ]
    counts = [sum(map(bool, reading.values())) for reading in readings]
    best = [reading for reading, count in zip(readings, counts, strict=True) if count == max(counts)]
    return {cell: found.isoformat() for cell, found in best[0].items() if found and found == best[-1][cell]}


def _read(cell: str, formats: Iterable[str]) -> date | None:
    if len(cell) == 5 and cell.isdecimal():
        return _SERIAL_ZERO + timedelta(int(cell))
    for text in (cell, cell[:10], cell.partition(" ")[0]):  # a time of day may follow
        for each in formats:
            with contextlib.suppress(ValueError):
                return datetime.strptime(text, each).date()
    return None
