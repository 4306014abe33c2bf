"""The points that a plan ran, against its targets."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvsim.report.figures import style
from kvsim.report.figures.axes import load_axis, log_axis
from kvsim.report.figures.sheet import Grid, even_columns, sheet, thinned
from kvsim.report.series import Origin, Row
from kvsim.studies.loads import load_of, loads_of
from kvsim.studies.planner.objective import Targets
from kvsim.util.format import dram

_MOST_SETUPS = 12
MISS: dict[str, Any] = {"color": style.RED, "alpha": 0.1, "linewidth": 0}
ANSWER = style.ring(14, width_pt=1.6)
_KINDS: dict[str, dict[str, Any]] = {
    "largest tier": {"color": style.BLUE, "marker": "o"},
    "no DRAM tier": style.NO_TIER,
    "smaller tiers": {"color": style.ORANGE, "marker": "D", "linestyle": "none"},
    "other random seeds": {"color": style.INK, "marker": "x", "linestyle": "none"},
    "other speeds, pools and seeds": {
        "color": style.INK,
        "marker": "x",
        "linestyle": "none",
        "markersize": 4,
        "alpha": 0.5,
    },
}


def draw(searches: Sequence[tuple[str, Sequence[Row], Row]], targets: Targets, origin: Origin) -> Figure:
    """Each search has its set-up's name, its valid points with their `kind`, and its answer."""
    searches, cut = thinned(searches, _MOST_SETUPS)
    goals = goals_of(targets)
    titles = [title for name, _, answer in searches for title in (_title(name, answer), "")[: len(goals)]]
    everything = [row for _, probes, _ in searches for row in probes]
    legend: list[tuple[Artist, str]] = [
        (style.key(**look), kind)
        for kind, look in _KINDS.items()
        if any(row["kind"] == kind for row in everything)
    ]
    legend += [(style.key(**ANSWER), "the answer"), (Patch(**MISS), "misses the target")]
    grid = Grid(titles, even_columns(len(titles), 2), 3.0 if len(searches) == 1 else 2.3)
    figure, panels = sheet("The search for the greatest load", origin, grid, legend, [cut])
    unused = iter(panels)
    for _, probes, answer in searches:
        for metric, label, target in goals:
            axes = next(unused)
            log_axis(axes, "y", label, [target, *(row[metric] or target for row in everything)])
            load_axis(axes, loads_of(probes))
            _panel(axes, metric, target, probes, answer)
    return figure


def goals_of(targets: Targets) -> list[tuple[str, str, float]]:
    """Each target's metric, the label of its axis, and its value."""
    goals = [("p90_ttft_s", "p90 TTFT (s)", targets.p90_ttft_s)]
    if targets.p90_interactivity:
        goals.append(("p90_interactivity", "p90 interactivity (tokens/s)", targets.p90_interactivity))
    return goals


def shade_misses(axes: Axes, metric: str, target: float) -> None:
    low, high = axes.get_ylim()
    axes.axhspan(target, high if metric == "p90_ttft_s" else low, **MISS)
    axes.axhline(target, color=style.RED, linewidth=1)


def _title(name: str, answer: Row) -> str:
    if not answer["meets_targets"]:
        return f"{name}: misses the targets"
    tier = dram(answer["host_bytes"]) if answer["host_bytes"] else "no tier"
    return f"{name}: {load_of(answer)}" + f" with {tier}" * bool(answer["largest_host_bytes"])


def _panel(axes: Axes, metric: str, target: float, probes: Sequence[Row], answer: Row) -> None:
    shade_misses(axes, metric, target)
    for kind, look in _KINDS.items():
        rows = sorted((row for row in probes if row["kind"] == kind), key=load_of)
        axes.plot([load_of(row).amount for row in rows], [row[metric] for row in rows], label=kind, **look)
    if answer["meets_targets"] and answer[metric]:
        axes.plot(load_of(answer).amount, answer[metric], **ANSWER)
