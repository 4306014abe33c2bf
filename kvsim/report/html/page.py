"""The content of a report, apart from how it looks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvsim.report.text.columns import Column
from kvsim.util.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    """A figure that is yet to be drawn, by `draw` in the module of `_figures` that has its name."""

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
    style: str = ""  # as the terminal has it, such as "bold red"


Block = Text | Sequence[Column]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    is_detail: bool = False  # a notebook folds it away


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
