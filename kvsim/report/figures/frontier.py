"""What latency each sum of money buys, over the fleets that a plan ran."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvsim.report.figures import style
from kvsim.report.figures.axes import linear_axis, log_axis
from kvsim.report.figures.search import ANSWER, MISS, goals_of, shade_misses
from kvsim.report.figures.sheet import Grid, sheet
from kvsim.report.series import Origin, Row
from kvsim.studies.planner.objective import Targets

_MOST_FINALISTS = 6
_FARTHEST = 2.5  # times the cost of the dearest finalist
_TRIED: dict[str, Any] = {"color": style.GREY, "marker": "o", "markersize": 3.5, "linestyle": "none"}
_FRONTIER: dict[str, Any] = {"color": style.MUTED, "linewidth": 1.2, "drawstyle": "steps-post"}


def draw(
    tried: Sequence[Row], finalists: Sequence[tuple[str, Row]], targets: Targets, origin: Origin
) -> Figure:
    """`tried` comes from the cheapest, and `finalists`, with their names, from the best."""
    x, label = ("dollars_per_hour", "Dollars an hour") if tried[0]["dollars_per_hour"] else ("gpus", "GPUs")
    finalists = finalists[:_MOST_FINALISTS]
    if finalists:
        tried = [row for row in tried if row[x] <= _FARTHEST * max(each[x] for _, each in finalists)]
    # Smaller marks lie on larger ones, so that none hides another.
    looks: list[dict[str, Any]] = [
        style.look(at) | {"linestyle": "none", "markersize": 7 + at / 2} for at in range(len(finalists))
    ]
    legend: list[tuple[Artist, str]] = [
        *((style.key(**look), name) for look, (name, _) in zip(looks, finalists, strict=True)),
        *[(style.key(**ANSWER), "the answer")] * bool(finalists),
        (style.key(**_TRIED), "other fleets tried"),
        (style.key(**_FRONTIER), "the best for the money"),
        (Patch(**MISS), "misses the target"),
    ]
    goals = goals_of(targets)
    figure, panels = sheet("Cost against latency", origin, Grid([""] * len(goals), len(goals), 3.2), legend)
    for axes, (metric, name, target) in zip(panels, goals, strict=True):
        rows = [row for row in tried if row[metric]]
        costs, values = [row[x] for row in rows], [row[metric] for row in rows]
        log_axis(axes, "y", name, [target, *values])
        linear_axis(axes, "x", label, max(row[x] for row in tried))
        least, most = (pick(row[x] for row in tried) for pick in (min, max))
        axes.set_xlim(left=max(least - 0.08 * (most - least or most), 0))
        shade_misses(axes, metric, target)
        axes.plot(costs, list(accumulate(values, min if metric == "p90_ttft_s" else max)), **_FRONTIER)
        axes.plot(costs, values, **_TRIED)
        for look, (_, row) in reversed(list(zip(looks, finalists, strict=True))):
            axes.plot(row[x], row[metric] or target, **look)
        if finalists and finalists[0][1][metric]:
            axes.plot(finalists[0][1][x], finalists[0][1][metric], **ANSWER)
    return figure
