"""Throughput against interactivity: what the operator gets against what each user gets."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from kvsim.report.figures.axes import linear_axis, load_label, load_name
from kvsim.report.figures.lines import THROUGHPUT_AXIS, have_ranges, lines_of
from kvsim.report.figures.sheet import Grid, sheet, thinned
from kvsim.report.figures.style import GREY, key
from kvsim.report.figures.text import label_points
from kvsim.report.series import Origin, Series
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.studies.loads import load_of, loads_of

_X, _Y = "p90_interactivity", "tokens_per_s_per_gpu"
_MOST_LABELS = 14  # on a line
_MOST_RANGES = 12  # more would be a thicket


def draw(series: Sequence[Series], origin: Origin) -> Figure:
    lines, legend, notes = lines_of(series, _X)
    rows = [row for line in lines for row in line.rows]
    has_ranges = len(rows) <= _MOST_RANGES and have_ranges(lines, _X, _Y)
    if has_ranges:
        legend.append((key(color=GREY, marker="+", markersize=12, linestyle="none"), f"{COVERAGE:.0%} range"))
    loads = loads_of(rows)
    if len(loads) > 1:
        notes.append(f"Numbers give the {load_label(loads).lower()}.")
    else:
        origin = origin.at(loads[0])
    figure, (axes,) = sheet("Throughput against interactivity", origin, Grid([""], 1, 3.5), legend, notes)
    most_x, most_y = (max(row[f"{name}_high" if has_ranges else name] for row in rows) for name in (_X, _Y))
    linear_axis(axes, "x", "p90 interactivity (output tokens/s per request)", 1.03 * most_x)
    linear_axis(axes, "y", THROUGHPUT_AXIS, 1.05 * most_y)
    for line in lines:
        if has_ranges:
            faint = {"color": line.look["color"], "alpha": 0.35, "linewidth": 1}
            axes.hlines(line.values(_Y), line.values(f"{_X}_low"), line.values(f"{_X}_high"), **faint)
            axes.vlines(line.values(_X), line.values(f"{_Y}_low"), line.values(f"{_Y}_high"), **faint)
        line.plot(axes, _X, _Y)
    if len(loads) > 1:
        named = [row for line in lines for row in thinned(line.rows, _MOST_LABELS)[0]]
        label_points(axes, [(row[_X], row[_Y], load_name(load_of(row), loads)) for row in named])
    return figure
