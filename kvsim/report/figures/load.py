"""Throughput and the wait for a first token, against the load."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvsim.report.figures.axes import linear_axis, load_axis, log_axis
from kvsim.report.figures.lines import THROUGHPUT_AXIS, have_ranges, lines_of
from kvsim.report.figures.sheet import Grid, sheet
from kvsim.report.figures.style import MUTED
from kvsim.report.series import Origin, Series
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.studies.loads import loads_of

_THROUGHPUT, _TTFT = "tokens_per_s_per_gpu", "p90_ttft_s"
_MOST_BANDS = 4  # more would be a blur


def draw(series: Sequence[Series], origin: Origin) -> Figure:
    kind = "rate" if any(row["rate"] for each in series for row in each.valid) else "concurrency"
    lines, legend, notes = lines_of(series, kind)
    has_bands = len(lines) <= _MOST_BANDS and have_ranges(lines, _THROUGHPUT, _TTFT)
    if has_bands:
        legend.append((Patch(color=MUTED, alpha=0.2, linewidth=0), f"{COVERAGE:.0%} range"))
    figure, panels = sheet("Throughput and waiting, by load", origin, Grid(["", ""], 2, 3.0), legend, notes)

    def reach(metric: str) -> list[float]:
        names = [f"{metric}_low", f"{metric}_high"] if has_bands else [metric]
        return [value for line in lines for name in names for value in line.values(name)]

    linear_axis(panels[0], "y", THROUGHPUT_AXIS, max(reach(_THROUGHPUT)))
    log_axis(panels[1], "y", "p90 TTFT (s)", reach(_TTFT))
    for axes, metric in zip(panels, (_THROUGHPUT, _TTFT), strict=True):
        load_axis(axes, loads_of(row for line in lines for row in line.rows))
        for line in lines:
            if has_bands:
                loads, lows, highs = map(line.values, (kind, f"{metric}_low", f"{metric}_high"))
                axes.fill_between(
                    loads, lows, highs, color=line.look["color"], alpha=0.2 / len(lines) ** 0.6, linewidth=0
                )
            line.plot(axes, kind, metric)
    return figure
