"""Hit rate against cache capacity."""

from typing import Any

import polars as pl
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from kvsim.report.figures import style
from kvsim.report.figures.axes import linear_axis, log_axis, share
from kvsim.report.figures.sheet import Grid, sheet
from kvsim.report.series import Origin
from kvsim.util.format import percent
from kvsim.util.units import format_bytes

_POLICIES = {"hit_rate": "LRU", "optimal_hit_rate": "optimal (Belady)"}
_MOST_MARKERS = 30


def draw(table: pl.DataFrame) -> Figure:
    table = table.filter(pl.col("capacity_blocks") > 0).sort("capacity_blocks")
    first = table.row(0, named=True)
    looks = {name: style.look(at) for at, name in enumerate(_POLICIES) if name in first}
    ceiling: dict[str, Any] = {"color": style.MUTED, "linestyle": "--", "linewidth": 1}
    legend: list[tuple[Artist, str]] = [(style.key(**look), _POLICIES[name]) for name, look in looks.items()]
    legend.append((style.key(**ceiling), f"infinite cache: {percent(first['ceiling_hit_rate'])}"))
    workload = first.get("workload") or ("stand-in" if first["stand_in"] else "real")
    origin = Origin(
        "Requests are served one at a time"
        + (f", from {first['concurrency']:,} interleaved sessions" if first.get("concurrency") else ""),
        f"Computed by kvsim, on a {workload} workload.",
    )
    figure, (axes,) = sheet("Hit rate against cache capacity", origin, Grid([""], 1, 3.2), legend)
    capacities = table["capacity_bytes" if "capacity_bytes" in first else "capacity_blocks"]
    if "capacity_bytes" in first:
        log_axis(axes, "x", "Capacity", capacities, format_bytes)
    else:
        log_axis(axes, "x", f"Capacity (blocks of {first['block_size']:,} tokens)", capacities)
    linear_axis(axes, "y", "Share of prompt tokens that hit", 1, share)
    axes.axhline(first["ceiling_hit_rate"], **ceiling)
    for name, look in looks.items():
        size = 5 if len(table) <= _MOST_MARKERS else 0
        axes.plot(capacities, table[name], label=_POLICIES[name], markersize=size, **look)
    return figure
