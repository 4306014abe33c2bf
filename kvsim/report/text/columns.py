"""Tables that fit the terminal, by giving up their least needed columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding

from kvsim.report.text.console import table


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
