"""A map of what a tier gains, over the load and the tiers' sizes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation

from kvsim.report.figures import style
from kvsim.report.figures.axes import slots_axis
from kvsim.report.figures.sheet import Grid, Legend, name_bars, sheet, thinned
from kvsim.report.figures.text import fit, width_in
from kvsim.report.series import Origin, Row, Series
from kvsim.studies.loads import LoadLevel, load_of, loads_of
from kvsim.util.format import dram, span, times

_TITLES = {
    "DRAM": "Throughput with a DRAM tier, against none",
    "Disk": "Throughput with a disk, against none",
    "Tiers": "Throughput with DRAM and a disk, against neither",
}
_MOST_PANELS, _MOST_SIZES = 8, 50
_GAINS = LinearSegmentedColormap.from_list("gains", ["#cfe5f5", "#8cc6ea", style.BLUE, "#00395c"])
_LOSSES = LinearSegmentedColormap.from_list("losses", ["#fbe3c4", style.ORANGE, "#b85000", "#6b2a00"])
_LEVEL = {
    "within the noise": style.PALE,
    "may pay": "#f7efc4",
    "only a shorter wait": "#bfe6d6",
    "overloaded with the tier too": "#c4c4c4",
}
_LEAST_TOP_RATIO = 2.0  # so that a small gain never looks like a large one
_ONE_LINE_IN, _TWO_LINES_IN, _WIDEST_CELL_IN = 0.5, 0.85, 1.8
_LUMA = (0.299, 0.587, 0.114, 0)


def draw(series: Sequence[Series], origin: Origin) -> Figure:
    """A row that can be compared has `change`, of its throughput against its baseline's."""
    setups, cut = thinned(list(dict.fromkeys(each.setup for each in series)), _MOST_PANELS)
    by_size = sorted(
        series, key=lambda each: (each.rows[0].get("host.size") or each.host_bytes, each.disk_bytes)
    )
    picks = [thinned([each for each in by_size if each.setup == s], _MOST_SIZES, "sizes") for s in setups]
    maps, notes = [sizes[::-1] for sizes, _ in picks], [cut, *dict.fromkeys(note for _, note in picks)]
    rows = [row for sizes in maps for each in sizes for row in each.rows]
    compared = sorted((row for row in rows if "change" in row), key=lambda row: row["change"].ratio)
    if len(compared) < len(rows):
        notes.append("An x has no valid pair of runs to compare.")
    top = max(
        [
            _LEAST_TOP_RATIO,
            *(row["change"].ratio ** sign for row in compared if not row["overloaded"] for sign in (1, -1)),
        ]
    )

    added = _added(compared)
    loads, tallest = loads_of(rows), max(map(len, maps))
    is_roomy = tallest <= 10
    left_in = 0.4 + max(width_in(_size(each, added), style.SMALL_PT) for sizes in maps for each in sizes)
    grid = Grid(setups, 1, tallest * (0.7 if is_roomy else 0.24), left_in=left_in)
    grid = replace(grid, right_in=grid.right_in + max(0, grid.width_in - _WIDEST_CELL_IN * len(loads)))
    figure, panels = sheet(_TITLES[added], origin, grid, _legend(compared, top), notes)
    cell_in = grid.width_in / len(loads)
    lines = (cell_in >= _ONE_LINE_IN) + (is_roomy and cell_in >= _TWO_LINES_IN)
    for axes, sizes in zip(panels, maps, strict=True):
        _panel(axes, sizes, loads, top, lines)
        name_bars(axes, [_size(each, added) for each in sizes])
        axes.set_ylabel(added)
        axes.spines[:].set_visible(False)
    return figure


def _added(rows: Sequence[Row]) -> str:
    """What the rows have and their baselines lack, as a key of `_TITLES`."""
    has_dram = any(
        row["host_bytes"] and row.get("host.size") != 0 and row["gain_against"] != "no disk" for row in rows
    )
    has_disk = any(row["disk_bytes"] and row["gain_against"] != "no DRAM" for row in rows)
    return "DRAM" if not has_disk else "Tiers" if has_dram else "Disk"


def _panel(axes: Axes, sizes: Sequence[Series], loads: list[LoadLevel], top: float, lines: int) -> None:
    colours = np.zeros((len(sizes), len(loads), 4))
    for y, each in enumerate(sizes):
        for row in each.rows:
            x = loads.index(load_of(row))
            colours[y, x] = _colour(row, top)
            _write(axes, (x, y), row, lines, "white" if colours[y, x] @ _LUMA < 0.5 else style.INK)
    edges = (np.arange(len(loads) + 1) - 0.5, np.arange(len(sizes) + 1) - 0.5)
    axes.pcolormesh(*edges, colours, edgecolors="white", linewidth=1.5 if lines else 0.3)
    slots_axis(axes, loads)


def _size(series: Series, added: str) -> str:
    def actual(metric: str) -> str:
        sizes = {row[metric] for row in series.rows} - {None}
        return "up to " * (len(sizes) > 1) + dram(max(sizes, default=0))

    if added == "Tiers":
        name = series.size or f"{actual('host_bytes')} of DRAM, {actual('disk_bytes')} of disk"
    else:
        metric, suffix = ("disk_bytes", " of disk") if added == "Disk" else ("host_bytes", " of DRAM")
        name = series.size if "," in series.size else series.size.removesuffix(suffix) or actual(metric)
    return fit(name, 2.4, 1, style.SMALL_PT)


def _outcome(row: Row) -> str:
    if row["overloaded"]:
        return "overloaded with the tier too"
    if row["change"].rises or row["change"].falls:
        return "gain" if row["change"].rises else "loss"
    return "only a shorter wait" if row["tier_pays"] else "may pay" if row["may_pay"] else "within the noise"


def _colour(row: Row, top: float) -> tuple[float, float, float, float]:
    if "change" not in row:
        return to_rgba("white")
    if (outcome := _outcome(row)) in _LEVEL:
        return to_rgba(_LEVEL[outcome])
    return (_GAINS if outcome == "gain" else _LOSSES)(abs(math.log(row["change"].ratio, top)))


def _write(axes: Axes, cell: tuple[int, int], row: Row, lines: int, colour: str) -> None:
    def write(text: str, up_pt: float, size_pt: float = style.SMALL_PT, weight: str = "normal") -> None:
        placed = axes.annotate(text, cell, (0, up_pt), textcoords="offset points", ha="center", va="center")
        placed.set(color=colour, size=size_pt, weight=weight)

    if "change" not in row:
        write("x", 0)
        return
    if lines == 1:
        write(times(row["change"].ratio), 0)
    elif lines:
        ends = span(row, "throughput_gain", "{:.2f}".format)
        write(
            times(row["change"].ratio), 11 if ends else 5, 11, "normal" if _outcome(row) in _LEVEL else "bold"
        )
        if ends:
            write(ends, -2)
        write(f"{row['extra_prefill_avoided']:+z.1%} hits", -14 if ends else -9)
    if row["near_cliff"]:
        inset_in = 0.1 if lines > 1 else 0.06
        corner = axes.transData + ScaledTranslation(-inset_in, -inset_in, axes.figure.dpi_scale_trans)
        ring = style.ring(5.5 if lines > 1 else 3.5, colour)
        axes.plot(cell[0] + 0.5, cell[1] - 0.5, transform=corner, **ring)


def _legend(rows: Sequence[Row], top: float) -> Legend:
    """`rows` go from the worst ratio to the best."""
    legend: dict[str, Artist] = {}
    for outcome in ("loss", *_LEVEL, "gain"):
        alike = [row for row in rows if _outcome(row) == outcome]
        for row in alike[:1] + alike[-1:]:
            label = outcome if outcome in _LEVEL else f"{times(row['change'].ratio)} {outcome}"
            legend[label] = Patch(color=_colour(row, top))
    if any(row["near_cliff"] for row in rows):
        legend[f"either run is {style.NEAR_CLIFF}"] = style.key(**style.ring(5.5))
    return [(handle, label) for label, handle in legend.items()]
