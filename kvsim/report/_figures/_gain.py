"""A map of what a tier gains, over concurrency and the tier's size."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvsim.report._figures import _style as style
from kvsim.report._figures._axes import slots_axis
from kvsim.report._figures._sheet import Grid, first, name_bars, sheet
from kvsim.report._figures._text import fit, width_in
from kvsim.report._format import dram, times
from kvsim.report._series import Origin, Row, Series, concurrencies_of
from kvsim.studies._gains import Change

_MOST_PANELS, _MOST_SIZES = 8, 50
_GAINS = LinearSegmentedColormap.from_list("gains", ["#cfe5f5", style.SKY, style.BLUE, "#00395c"])
_LOSSES = LinearSegmentedColormap.from_list("losses", ["#fbe3c4", style.ORANGE, style.RED, "#7a3000"])
_LEAST_TOP_RATIO = 2.0  # so that a small gain never looks like a large one
_TEXT_IN, _TWO_LINES_IN = 0.48, 0.85  # of a cell's width


def draw(series: Sequence[Series], changes: Mapping[int, Change], origin: Origin) -> Figure:
    """`changes` has each row's throughput against that with no tier, by the row's `id`."""
    setups, cut = first(list(dict.fromkeys(each.setup for each in series)), _MOST_PANELS)
    by_size = sorted(series, key=lambda each: each.rows[0].get("host.size") or each.host_bytes)
    maps = [[each for each in by_size if each.setup == setup][:_MOST_SIZES][::-1] for setup in setups]
    if sum(map(len, maps)) < sum(each.setup in setups for each in series):
        cut += f" The {_MOST_SIZES} smallest sizes are shown."
    names = [[_size(each) for each in sizes] for sizes in maps]
    rows = [row for sizes in maps for each in sizes for row in each.rows]
    loads, tallest = concurrencies_of(rows), max(map(len, maps))
    shown = [changes[id(row)] for row in rows if id(row) in changes]
    top = max(_LEAST_TOP_RATIO, *(max(each.ratio, 1 / each.ratio) for each in shown))
    left_in = 0.4 + max(width_in(name, style.SMALL_PT) for each in names for name in each)
    is_roomy = tallest <= 10
    height_in = max(0.75, tallest * (0.55 if is_roomy else 0.24))
    grid = Grid(setups, 1, height_in, left_in=left_in, right_in=max(0.0, 7.5 - 1.6 * len(loads) - left_in))
    figure, panels = sheet(
        "Throughput with a DRAM tier, against none", origin, grid, _legend(shown, rows, top), [cut]
    )
    cell_in = grid.width_in / len(loads)
    lines = (cell_in >= _TEXT_IN) + (is_roomy and cell_in >= _TWO_LINES_IN)
    for axes, sizes, labels in zip(panels, maps, names, strict=True):
        colours = np.zeros((len(sizes), len(loads), 4))
        for y, each in enumerate(sizes):
            for row in each.rows:
                x, change = loads.index(row["concurrency"]), changes.get(id(row))
                colours[y, x] = _colour(change, top)
                _write(axes, (x, y), row, change, lines, is_dark=colours[y, x, :3].mean() < 0.47)
        edges = (np.arange(len(loads) + 1) - 0.5, np.arange(len(sizes) + 1) - 0.5)
        axes.pcolormesh(*edges, colours, edgecolors="white", linewidth=1.5 if lines else 0.3)
        slots_axis(axes, loads)
        name_bars(axes, labels)
        axes.set_ylabel("DRAM")
        axes.spines[:].set_visible(False)
    return figure


def _size(series: Series) -> str:
    return fit(series.size.removesuffix(" of DRAM") or dram(series.host_bytes), 2.2, 1, style.SMALL_PT)


def _colour(change: Change | None, top: float) -> tuple[float, float, float, float]:
    if change is None or not (change.rises or change.falls):
        return to_rgba(style.PALE if change else "white")
    return (_GAINS if change.rises else _LOSSES)(abs(math.log(change.ratio)) / math.log(top))


def _write(
    axes: Axes, cell: tuple[int, int], row: Row, change: Change | None, lines: int, *, is_dark: bool
) -> None:
    colour = "white" if is_dark else style.INK

    def write(text: str, up_pt: float, size_pt: float, weight: str = "normal") -> None:
        placed = axes.annotate(text, cell, (0, up_pt), textcoords="offset points", ha="center", va="center")
        placed.set(color=colour, size=size_pt, weight=weight)

    if change is None:
        fault = "failed" if row["error"] else "no baseline" if row["valid"] else "not valid"
        write(fault if lines > 1 else "x", 0, style.SMALL_PT)
        return
    if lines == 1:
        write(times(change.ratio), 0, style.SMALL_PT)
    elif lines:
        write(times(change.ratio), 6, 11, "bold" if change.rises or change.falls else "normal")
        write(f"{row['extra_prefill_avoided']:+z.1%} hits", -8, style.SMALL_PT)
    if row["near_cliff"]:
        corner = (cell[0] + 0.5, cell[1] - 0.5)
        size_pt, inset_pt = (style.SMALL_PT, 7) if lines > 1 else (5.5, 4)
        mark = axes.annotate(
            "◆", corner, (-inset_pt, -inset_pt), textcoords="offset points", annotation_clip=False
        )
        mark.set(color=colour, size=size_pt, ha="center", va="center")


def _legend(changes: Sequence[Change], rows: Sequence[Row], top: float) -> list[tuple[Artist, str]]:
    gains = sorted((each for each in changes if each.rises), key=lambda each: each.ratio)
    losses = sorted((each for each in changes if each.falls), key=lambda each: each.ratio)
    legend: list[tuple[Artist, str]] = []
    for word, ends in (("loss", losses[:1] + losses[-1:]), ("gain", gains[:1] + gains[-1:])):
        by_label = {f"{times(each.ratio)} {word}": each for each in ends}
        legend += [(Patch(color=_colour(each, top)), label) for label, each in by_label.items()]
    if len(gains) + len(losses) < len(changes):
        legend.insert(0, (Patch(color=style.PALE), "within the noise"))
    if any(row["valid"] and row["near_cliff"] for row in rows):
        legend.append(
            (style.key(color=style.INK, marker="D", markersize=4.5, linestyle="none"), style.NEAR_CLIFF)
        )
    return legend
