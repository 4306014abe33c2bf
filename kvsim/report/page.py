"""The content of a report, apart from how it looks: its text, its tables and the figures yet to be drawn."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from io import StringIO
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.table import Table

from kvsim.report.text.columns import Column
from kvsim.util.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")


@dataclass(frozen=True)
class Chart:
    """A figure that is yet to be drawn, by `draw` in the module of `figures` that has its name."""

    name: str
    caption: str
    arguments: tuple[Any, ...]
    needs: str | None = None  # what the result lacks, if the figure does not apply

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        if self.needs:
            raise InputError(f"the figure {self.name} does not apply: it needs {self.needs}.")
        from kvsim.report.figures.files import save
        from kvsim.report.figures.style import styled

        with styled():
            figure: Figure = import_module(f"kvsim.report.figures.{self.name}").draw(*self.arguments)
        if path is not None:
            save(figure, path)
        return figure


@dataclass(frozen=True)
class Text:
    text: str
    style: str = ""  # as the terminal has it, such as "bold red"; or "code"


Block = Text | Sequence[Column]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    is_detail: bool = False  # a notebook folds it away
    is_lead: bool = False  # it comes before the figures


@dataclass(frozen=True)
class Label:
    text: str
    is_caveat: bool = False


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    labels: Sequence[Label] = ()
    verdict: Sequence[str] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()
    facts: Mapping[str, Sequence[str]] = field(
        default_factory=dict
    )  # of what was simulated: lines by heading
    command: str = ""  # that makes the page again

    @property
    def drawable(self) -> list[Chart]:
        return [chart for chart in self.charts if not chart.needs]

    def chart(self, name: str) -> Chart:
        for chart in self.charts:
            if chart.name == name:
                return chart
        names = ", ".join(chart.name for chart in self.charts)
        raise InputError(f"a {self.kind} has no figure {name!r}. Its figures are {names}.")


def printable(text: str) -> str:
    """Without what XML forbids, UTF-8 cannot hold, or would reorder the text around it."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


class _Recorder(Console):
    def __init__(self) -> None:
        # So wide that no table gives up a column.
        super().__init__(file=StringIO(), width=1 << 30, force_jupyter=False)
        self.blocks: list[Block] = []

    def print(self, *parts: Any, style: Any = None, **_options: Any) -> None:
        self.blocks += as_blocks(parts, style or "")


def transcript(write: Callable[[Console, T], None], subject: T, without: Iterable[str] = ()) -> list[Block]:
    """What the terminal would show, as blocks of a page, so that the two cannot drift apart.

    `without` lists the texts that the page has elsewhere.
    """
    recorder, dropped = _Recorder(), set(without)
    write(recorder, subject)
    return [block for block in recorder.blocks if not (isinstance(block, Text) and block.text in dropped)]


def as_blocks(parts: Iterable[str | Table], style: str = "") -> list[Block]:
    return [_columns(part) if isinstance(part, Table) else Text(part, style) for part in parts if part != ""]


def _columns(table: Table) -> list[Column]:
    return [
        Column(str(column.header), list(map(str, column.cells)), column.justify == "left")
        for column in table.columns
    ]


def unbroken(header: str) -> str:
    """Without the line breaks that a terminal needs."""
    return re.sub(r"-\n|(?<=[._])\n", "", header).replace("\n", " ")
