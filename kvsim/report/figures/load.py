"""Throughput and the wait for a first token, against the load."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import offset_copy

from kvsim.report.figures.axes import linear_axis, load_axis, log_axis
from kvsim.report.figures.lines import THROUGHPUT_AXIS, Line, have_ranges, lines_of
from kvsim.report.figures.sheet import Grid, sheet
from kvsim.report.figures.style import MUTED, key
from kvsim.report.series import Origin, Series
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.studies.loads import loads_of

_THROUGHPUT, _TTFT = "tokens_per_s_per_gpu", "p90_ttft_s"
_MOST_BANDS = 6  # more would be a thicket
_BAR_GAP_IN = 0.05


def draw(series: Sequence[Series], origin: Origin) -> Figure:
    kind = "rate" if any(row["rate"] for each in series for row in each.valid) else "concurrency"
    lines, legend, notes = lines_of(series, kind)
    has_bands = len(lines) <= _MOST_BANDS and have_ranges(lines, _THROUGHPUT, _TTFT)
    if has_bands:
        band, bar = (
            Patch(color=MUTED, alpha=0.2, linewidth=0),
            key(color=MUTED, marker="|", markersize=12, linewidth=0),
        )
        legend.append((band if len(lines) == 1 else bar, f"{COVERAGE:.0%} range"))
    figure, panels = sheet("Throughput and waiting, by load", origin, Grid(["", ""], 2, 3.0), legend, notes)

    def reach(metric: str) -> list[float]:
        names = [f"{metric}_low", f"{metric}_high"] if has_bands else [metric]
        return [value for line in lines for name in names for value in line.values(name)]

    linear_axis(panels[0], "y", THROUGHPUT_AXIS, max(reach(_THROUGHPUT)))
    log_axis(panels[1], "y", "p90 TTFT (s)", reach(_TTFT))
    for axes, metric in zip(panels, (_THROUGHPUT, _TTFT), strict=True):
        load_axis(axes, loads_of(row for line in lines for row in line.rows))
        if has_bands:
            _ranges(axes, lines, kind, metric)
        for line in lines:
            line.plot(axes, kind, metric)
    return figure


def _ranges(axes: Axes, lines: Sequence[Line], kind: str, metric: str) -> None:
    """A lone line gets a band. Several bands would blend, so several lines get bars, side by side at each load."""
    for at, line in enumerate(lines):
        ends = [line.values(name) for name in (kind, f"{metric}_low", f"{metric}_high")]
        if len(lines) == 1:
            axes.fill_between(ends[0], ends[1], ends[2], color=line.look["color"], alpha=0.2, linewidth=0)
        else:
            aside = offset_copy(
                axes.transData, axes.get_figure(root=True), (at - (len(lines) - 1) / 2) * _BAR_GAP_IN
            )
            bars = LineCollection(
                [((x, low), (x, high)) for x, low, high in zip(*ends, strict=True)], transform=aside
            )
            bars.set(color=line.look["color"], alpha=0.55, linewidth=2, zorder=1.5)
            axes.add_collection(bars, autolim=False)
