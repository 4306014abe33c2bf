"""Pool, queue and link use over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kvsim.report._figures import _style as style
from kvsim.report._figures._axes import Write, linear_axis, share, short
from kvsim.report._figures._sheet import Grid, sheet
from kvsim.report._series import Origin

Timeline = Mapping[str, Sequence[float]]

_MOST_RATES = 90  # copies come in bursts, so a rate over a shorter time is only noise
_TIME_UNITS = (("h", 3600), ("min", 60), ("s", 1))


@dataclass(frozen=True)
class _Track:
    label: str
    lines: dict[str, tuple[str, str]]  # by column: name and colour
    write: Write = short
    least_top: float = 1.0


_TRACKS = (
    _Track(
        "Memory in use",
        {
            "kv_usage": ("GPU pool", style.BLUE),
            "host_usage": ("DRAM tier", style.SKY),
            "store_usage": ("store", style.GREEN),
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
    figure, panels = sheet(
        "Pools, queues and links over time", origin, grid, notes=["The warm-up is shaded." * (start_s < 0)]
    )
    end_s = max(timeline["time_s"][-1] for _, timeline in timelines)
    unit, unit_s = next((each for each in _TIME_UNITS if end_s - start_s >= 4 * each[1]), _TIME_UNITS[-1])
    for at, track in enumerate(tracks):
        columns = [column for column in track.lines if column in used] or list(track.lines)[:1]
        curves = [{column: _curve(timeline, column) for column in columns} for _, timeline in timelines]
        top = max(track.least_top, *(values.max() for each in curves for _, values in each.values()))
        row = panels[at * len(timelines) : (at + 1) * len(timelines)]
        for axes, each in zip(row, curves, strict=True):
            linear_axis(axes, "y", track.label * (axes is row[0]), top, track.write, whole=top > 3)
            axes.set(xlim=(start_s / unit_s, end_s / unit_s), xlabel=f"Time ({unit})" * (track is tracks[-1]))
            axes.locator_params("x", nbins=7)
            axes.tick_params(labelleft=axes is row[0], labelbottom=track is tracks[-1])
            axes.axvspan(start_s / unit_s, max(start_s, 0) / unit_s, color=style.PALE, linewidth=0, zorder=0)
            for column, (time_s, values) in each.items():
                if values.any():
                    name, colour = track.lines[column]
                    axes.plot(time_s / unit_s, values, color=colour, linewidth=1.1, label=name)
        keys = [style.key(color=track.lines[column][1], label=track.lines[column][0]) for column in columns]
        row[-1].legend(
            handles=keys, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2, fontsize=style.SMALL_PT
        )
    return figure


def _curve(timeline: Timeline, column: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Times and values. Bytes are totals so far, and become GB/s."""
    time_s, values = np.array(timeline["time_s"]), np.array(timeline[column], np.float64)
    if not column.endswith("_bytes"):
        return time_s, values
    step = -(-len(time_s) // _MOST_RATES)
    time_s, values = time_s[::step], values[::step]
    return np.repeat(time_s, 2)[1:-1], np.repeat(np.diff(values) / np.diff(time_s) / 1e9, 2)
