"""The frame of every figure: a title, a legend, a grid of panels and a footnote.

Places are worked out in inches, which takes a fraction of the time of matplotlib's layout engines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim.report.figures.files import NotebookFigure
from kvsim.report.figures.style import FONT_PT, INK, MUTED, SMALL_PT
from kvsim.report.figures.text import PT_PER_IN, fit, height_in, width_in
from kvsim.report.series import Origin

T = TypeVar("T")
Legend = Sequence[tuple[Artist, str]]

_WIDTH_IN, _EDGE_IN = 9.0, 0.12
_TITLE_PT = 12.5
_KEY_IN = 0.56  # a legend's marker, with the space on both sides
_KEY_GAP_IN, _LAST_KEY_SAVES_IN = 0.06, 0.15


@dataclass(frozen=True)
class Grid:
    """The sizes of a panel, and of the room for its labels."""

    titles: Sequence[str]  # one for each panel
    columns: int
    height_in: float
    left_in: float = 0.72
    gap_in: float = 0.85
    below_in: float = 0.55
    right_in: float = 0.2
    above_in: float = 0.08  # up to its title

    @property
    def width_in(self) -> float:
        taken_in = 2 * _EDGE_IN + self.left_in + self.right_in + (self.columns - 1) * self.gap_in
        return (_WIDTH_IN - taken_in) / self.columns


def sheet(
    title: str, origin: Origin, grid: Grid, legend: Legend = (), notes: Sequence[str] = ()
) -> tuple[Figure, list[Axes]]:
    room_in = _WIDTH_IN - 2 * _EDGE_IN
    subject = fit(origin.subject, room_in, 2)
    footnote = fit(" ".join(filter(None, [*notes, origin.basis])), room_in, 5, SMALL_PT)
    names, legend_columns, legend_in = _legend_layout([name for _, name in legend], room_in)
    titles = [fit(each, grid.width_in, 3, weight="bold") for each in grid.titles]
    rows = [titles[at : at + grid.columns] for at in range(0, len(titles), grid.columns)]

    subject_at = _EDGE_IN + height_in(title, _TITLE_PT) + 0.04
    legend_at = subject_at + height_in(subject) + 0.1
    depth_in, bottoms = legend_at + legend_in, []
    for row in rows:
        depth_in += max(map(height_in, row)) + 0.06 + grid.above_in + grid.height_in
        bottoms.append(depth_in)
        depth_in += grid.below_in
    footnote_at = max(depth_in, bottoms[-1] + 0.55) + 0.06
    total_in = footnote_at + height_in(footnote, SMALL_PT) + _EDGE_IN

    def place(left_in: float, down_in: float) -> tuple[float, float]:
        return (_EDGE_IN + left_in) / _WIDTH_IN, 1 - down_in / total_in

    figure = NotebookFigure((_WIDTH_IN, total_in))
    figure.text(*place(0, _EDGE_IN), title, size=_TITLE_PT, weight="bold", va="top")
    figure.text(*place(0, subject_at), subject, color=MUTED, va="top")
    figure.text(*place(0, footnote_at), footnote, size=SMALL_PT, color=MUTED, va="top")
    if legend:
        figure.legend(
            [handle for handle, _ in legend],
            names,
            loc="upper left",
            bbox_to_anchor=place(0, legend_at),
            ncols=legend_columns,
            borderpad=0,
            borderaxespad=0,
            columnspacing=1.6,
            handletextpad=0.6,
        )
    panels = []
    for at, text in enumerate(titles):
        row_at, column = divmod(at, grid.columns)
        corner = place(grid.left_in + column * (grid.width_in + grid.gap_in), bottoms[row_at])
        panels.append(figure.add_axes((*corner, grid.width_in / _WIDTH_IN, grid.height_in / total_in)))
        panels[-1].set_title(text, pad=grid.above_in * PT_PER_IN)
    return figure, panels


def _legend_layout(names: Sequence[str], room_in: float) -> tuple[list[str], int, float]:
    """The names as they fit, the most columns that do, and the height."""
    if not names:
        return [], 0, 0.0
    names = [fit(name, room_in / 2 - _KEY_IN, 3) for name in names]
    widths = [width_in(name) + _KEY_IN for name in names]
    for count in range(len(names), 0, -1):
        # As matplotlib deals them: down each column, with the longer columns first.
        short, longer = divmod(len(names), count)
        starts = [at * short + min(at, longer) for at in range(count + 1)]
        columns = list(map(slice, starts, starts[1:]))
        if sum(max(widths[column]) for column in columns) <= room_in + _LAST_KEY_SAVES_IN:
            break
    return names, count, max(sum(height_in(n, FONT_PT) + _KEY_GAP_IN for n in names[c]) for c in columns)


def thinned(items: Sequence[T], most: int, noun: str = "set-ups") -> tuple[Sequence[T], str]:
    """As many as a figure can hold, evenly spread from the first to the last, and a note if there are more."""
    if len(items) <= most:
        return items, ""
    kept = [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]
    return kept, f"Only {most} of the {len(items):,} {noun} are shown."


def even_columns(panels: int, most: int) -> int:
    """So that the last row is as full as it can be."""
    return math.ceil(panels / math.ceil(panels / most))


def bars_grid(names: Sequence[str], right_in: float) -> tuple[Grid, list[str]]:
    """One panel with a row for each name, and the names as they fit to its left."""
    fitted = [fit(name, _WIDTH_IN / 3, 3, SMALL_PT) for name in names]
    row_in = max(0.3 if len(names) > 4 else 0.5, *(height_in(name, SMALL_PT) + 0.08 for name in fitted))
    left_in = 0.15 + max(width_in(name, SMALL_PT) for name in fitted)
    return Grid([""], 1, row_in * len(names), left_in=left_in, right_in=right_in), fitted


def name_bars(axes: Axes, names: Sequence[str]) -> None:
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_yticks(range(len(names)), names)
    axes.tick_params("y", length=0, labelcolor=INK)
