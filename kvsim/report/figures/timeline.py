"""Pool, queue and link use over time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kvsim.report.figures import style
from kvsim.report.figures.axes import Write, linear_axis, share, short
from kvsim.report.figures.sheet import Grid, sheet
from kvsim.report.series import Origin

Timeline = Mapping[str, Sequence[float]]

_MOST_SPANS = 72  # requests and copies come in bursts, so a mean over a shorter time is only noise
_TIME_UNITS = (("h", 3600), ("min", 60), ("s", 1))


@dataclass(frozen=True)
class _Track:
    label: str
    lines: dict[str, tuple[str, str]]  # by column: name and colour
    write: Write = short
    least_top: float = 1.0


@dataclass(frozen=True)
class _Curve:
    edges_s: NDArray[np.float64]
    means: NDArray[np.float64]  # these three have one value between each two edges
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]


_TRACKS = (
    _Track(
        "Memory in use",
        {
            "kv_usage": ("GPU pool", style.BLUE),
            "host_usage": ("DRAM tier", style.SKY),
            "store_usage": ("store", style.GREEN),
            "disk_usage": ("disk", style.RED),
        },
        share,
    ),
    _Track("Requests", {"running": ("running", style.BLUE), "waiting": ("waiting", style.RED)}),
    _Track(
        "Traffic (GB/s)",
        {
            "host_written_bytes": ("to DRAM", style.ORANGE),
            "host_read_bytes": ("from DRAM", style.SKY),
            "store_written_bytes": ("to store", style.PINK),
            "store_read_bytes": ("from store", style.GREEN),
            "disk_written_bytes": ("to disk", style.RED),
            "disk_read_bytes": ("from disk", style.BLUE),
            "transferred_bytes": ("prefill to decode", style.INK),
        },
        least_top=0.0,
    ),
)


def draw(timelines: Sequence[tuple[str, Timeline]], origin: Origin) -> Figure:
    """A column for each named timeline, on the same scales."""
    used = {column for _, timeline in timelines for column, values in timeline.items() if any(values)}
    tracks = [track for track in _TRACKS if track.least_top or used & track.lines.keys()]
    titles = [name for name, _ in timelines] + [""] * (len(timelines) * (len(tracks) - 1))
    grid = Grid(titles, len(timelines), 1.35, gap_in=0.3, below_in=0.1, right_in=1.45)
    start_s = min(timeline["time_s"][0] for _, timeline in timelines)
    notes = ["Lines are means, and bands are extremes.", "The warm-up is grey." * (start_s < 0)]
    figure, panels = sheet("Pools, queues and links over time", origin, grid, notes=notes)
    end_s = max(timeline["time_s"][-1] for _, timeline in timelines)
    unit, unit_s = next((each for each in _TIME_UNITS if end_s - start_s >= 4 * each[1]), _TIME_UNITS[-1])
    for at, track in enumerate(tracks):
        columns = [column for column in track.lines if column in used] or list(track.lines)[:1]
        curves = [{column: _curve(timeline, column) for column in columns} for _, timeline in timelines]
        top = max(track.least_top, *(curve.highs.max() for each in curves for curve in each.values()))
        row = panels[at * len(timelines) : (at + 1) * len(timelines)]
        for axes, each in zip(row, curves, strict=True):
            linear_axis(axes, "y", track.label * (axes is row[0]), top, track.write, whole=top > 3)
            axes.set(xlim=(start_s / unit_s, end_s / unit_s), xlabel=f"Time ({unit})" * (track is tracks[-1]))
            axes.locator_params("x", nbins=7)
            axes.tick_params(labelleft=axes is row[0], labelbottom=track is tracks[-1])
            began_s = each[columns[0]].edges_s[0]
            axes.axvspan(min(began_s, 0) / unit_s, 0, color=style.PALE, linewidth=0, zorder=0)
            for column, curve in each.items():
                if curve.highs.any():
                    _plot(axes, curve, unit_s, *track.lines[column])
        keys = [style.key(color=track.lines[column][1], label=track.lines[column][0]) for column in columns]
        row[-1].legend(
            handles=keys, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2, fontsize=style.SMALL_PT
        )
    return figure


def _curve(timeline: Timeline, column: str) -> _Curve:
    """Means over equal spans of time. Bytes are totals so far, and become GB/s."""
    time_s, values = np.array(timeline["time_s"]), np.array(timeline[column], np.float64)
    starts = np.arange(0, len(time_s) - 1, math.ceil(len(time_s) / _MOST_SPANS))
    edges = np.append(starts, len(time_s) - 1)
    if column.endswith("_bytes"):
        rates = np.diff(values[edges]) / np.diff(time_s[edges]) / 1e9
        return _Curve(time_s[edges], rates, rates, rates)
    sums, lows, highs = (each.reduceat(values[1:], starts) for each in (np.add, np.minimum, np.maximum))
    return _Curve(time_s[edges], sums / np.diff(edges), lows, highs)


def _plot(axes: Axes, curve: _Curve, unit_s: float, name: str, colour: str) -> None:
    times = np.repeat(curve.edges_s / unit_s, 2)[1:-1]
    means, lows, highs = (np.repeat(values, 2) for values in (curve.means, curve.lows, curve.highs))
    if (lows < highs).any():
        axes.fill_between(times, lows, highs, color=colour, alpha=0.18, linewidth=0)
    axes.plot(times, means, color=colour, linewidth=1.2, label=name)
