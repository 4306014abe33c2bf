"""Predicted against measured."""

from dataclasses import replace
from typing import Any

import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvsim.report.figures import style
from kvsim.report.figures.axes import Side, linear_axis, log_axis, share
from kvsim.report.figures.sheet import Grid, even_columns, sheet
from kvsim.report.series import Origin
from kvsim.simulation.uncertainty import SHARES
from kvsim.validation.scores import (
    GROUPS,
    IS_FIXED_LENGTH,
    LEAST_SCORED_CONCURRENCY,
    TITLES,
    error,
    format_error,
    is_all_fixed_length,
    scores,
    shown_metrics,
)

_UNITS = {
    "total_tokens_per_s": (" (tokens/s)", 1),
    "mean_itl_s": (" (ms)", 1e3),
    "p50_ttft_s": (" (s)", 1),
    "mean_ttft_s": (" (s)", 1),
}
_BAND_SHARE, _BAND_RATIO = 0.05, 1.25
_MOST_RANGES = 30
_SIDES: tuple[Side, Side] = ("x", "y")
_IS_PRESSED = GROUPS["under_pressure"].fill_null(False) & ~IS_FIXED_LENGTH
_KINDS: dict[str, tuple[pl.Expr, dict[str, Any]]] = {
    f"concurrency under {LEAST_SCORED_CONCURRENCY}": (
        GROUPS["low_concurrency"] & ~IS_FIXED_LENGTH,
        {"color": "#8c949d", "marker": "o", "markerfacecolor": "none"},
    ),
    "fixed lengths": (
        IS_FIXED_LENGTH,
        {"color": style.GREEN, "marker": "s", "markeredgewidth": 0},
    ),
    "cache fits": (
        GROUPS["all"] & ~_IS_PRESSED & ~IS_FIXED_LENGTH,
        {"color": style.BLUE, "marker": "o", "markeredgewidth": 0},
    ),
    "cache under pressure": (_IS_PRESSED, {"color": style.RED, "marker": "^", "markeredgewidth": 0}),
}


def draw(table: pl.DataFrame, origin: Origin) -> Figure:
    paired = {metric: table.filter(error(metric).is_not_null()) for metric in shown_metrics(table)}
    paired = {metric: rows for metric, rows in paired.items() if len(rows)}
    legend: list[tuple[Artist, str]] = [
        (style.key(linestyle="none", **look), name)
        for name, (chosen, look) in _KINDS.items()
        if any(len(rows.filter(chosen)) for rows in paired.values())
    ]
    legend.append((Patch(color=style.PALE), f"within {100 * _BAND_SHARE:g} points or {_BAND_RATIO}x"))
    titles = [TITLES[metric] + _UNITS.get(metric, ("",))[0] for metric in paired]
    grid = Grid(titles, even_columns(max(len(paired), 2), 3), 0, gap_in=0.8, right_in=0.1, above_in=0.27)
    grid = replace(grid, height_in=grid.width_in)
    is_fixed = is_all_fixed_length(table)
    figure, panels = sheet(
        "Predicted against measured",
        origin,
        grid,
        legend,
        [] if is_fixed else [f"Errors are for replays at concurrency {LEAST_SCORED_CONCURRENCY} and up."],
    )
    scored = scores(table).filter(pl.col("points") > 0, group="fixed_length" if is_fixed else "all")
    for axes, (metric, rows) in zip(panels, paired.items(), strict=True):
        _panel(axes, metric, rows)
        for size, points in scored.filter(metric=metric).select("error", "points").iter_rows():
            text = f"{'mean' if metric in SHARES else 'median'} error {format_error(metric, size)}, n = {points:,}"
            axes.annotate(text, (0, 1), (0, 6), "axes fraction", "offset points", size=style.SMALL_PT)
    return figure


def _panel(axes: Axes, metric: str, rows: pl.DataFrame) -> None:
    names = {"x": metric, "y": f"predicted_{metric}"}
    has_ranges = len(rows) <= _MOST_RANGES and f"predicted_{metric}_low" in rows.columns
    if has_ranges:
        names |= {end: f"predicted_{metric}_{end}" for end in ("low", "high")}
    rows = rows.with_columns(
        **{key: pl.col(name) * _UNITS.get(metric, ("", 1))[1] for key, name in names.items()}
    )
    values = [value for key in names for value in rows[key].drop_nulls()]
    for side, label in zip(_SIDES, ("Measured", "Predicted"), strict=True):
        if metric in SHARES:
            linear_axis(axes, side, label, 1, share)
            axes.set(**{f"{side}lim": (max(min(values) - 0.05, -0.02), 1.02)})
        else:
            log_axis(axes, side, label, values)
    axes.grid(False)
    ends = axes.get_xlim()
    lows, highs = (
        [end + sign * _BAND_SHARE if metric in SHARES else end * _BAND_RATIO**sign for end in ends]
        for sign in (-1, 1)
    )
    axes.fill_between(ends, lows, highs, color=style.PALE, linewidth=0)
    axes.plot(ends, ends, color=style.GREY, linewidth=0.8)
    for name, (chosen, look) in _KINDS.items():
        kind = rows.filter(chosen)
        if has_ranges:
            axes.vlines(kind["x"], kind["low"], kind["high"], color=look["color"], alpha=0.4, linewidth=1)
        size = 6 if has_ranges else 4.5
        axes.plot(kind["x"], kind["y"], linestyle="none", markersize=size, alpha=0.8, label=name, **look)
