"""What the figures with a line for each series share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from kvsim.report.figures import style
from kvsim.report.figures.sheet import thinned
from kvsim.report.series import Row, Series
from kvsim.simulation.metrics import hides_waits
from kvsim.studies.loads import load_of

THROUGHPUT_AXIS = "Throughput (tokens/s per GPU)"
_MOST_LINES = 20
_MOST_COVERS = 4
_SAME = 0.02  # figures that differ by less are drawn on top of each other
_OVERLOADED: dict[str, Any] = {"marker": "x", "markersize": 11, "linestyle": "none", "color": style.INK}


@dataclass(frozen=True)
class Line:
    name: str
    rows: Sequence[Row]
    look: dict[str, Any]
    covers: int = 0  # the later lines that lie on it, from under which it must show

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows]

    def plot(self, axes: Axes, x: str, y: str) -> None:
        # Among many points, markers would hide the line.
        size = (5 if len(self.rows) <= 20 else 2.5) + 2.4 * self.covers
        width = 1.6 + 1.5 * self.covers
        look: dict[str, Any] = self.look | {"markersize": size, "linewidth": width}
        if look.get("linestyle") == "--":
            look["linestyle"] = (0, (6 / width, 3 / width))  # so that dashes keep their length
        axes.plot(self.values(x), self.values(y), label=self.name, **look)
        cliff = [row for row in self.rows if row["near_cliff"]]
        axes.plot([row[x] for row in cliff], [row[y] for row in cliff], **style.ring(size + 7))
        if unsteady := [row for row in self.rows if row["overloaded"]]:
            axes.plot([row[x] for row in unsteady], [row[y] for row in unsteady], **_OVERLOADED)


def lines_of(series: Sequence[Series], needed: str) -> tuple[list[Line], list[tuple[Artist, str]], list[str]]:
    """The valid points that have the metric `needed`, their legend, and notes on what is left out."""
    kept = [
        Series(each.setup, each.size, [_with_waits(row) for row in each.valid if row[needed]])
        for each in series
    ]
    shown, cut = thinned([each for each in kept if each.rows], _MOST_LINES)
    lines = [
        Line(each.name, each.rows, look) for each, look in zip(shown, style.series_looks(shown), strict=True)
    ]
    for at in reversed(range(len(lines))):
        above = [other.covers + 1 for other in lines[at + 1 :] if _coincide(lines[at], other)]
        lines[at] = replace(lines[at], covers=min(max(above, default=0), _MOST_COVERS))
    legend: list[tuple[Artist, str]] = [(style.key(**line.look), line.name) for line in lines if line.name]
    if any(any(line.values("near_cliff")) for line in lines):
        legend.append((style.key(**style.ring(12)), style.NEAR_CLIFF))
    if any(any(line.values("overloaded")) for line in lines):
        legend.append((style.key(**_OVERLOADED), "overloaded: no steady state"))
    lost = sum(len(each.rows) - len(each.valid) for each in series)
    return lines, legend, [cut, f"Points left out as failed or not valid: {lost}." * bool(lost)]


def _coincide(one: Line, other: Line) -> bool:
    others = {load_of(row): row for row in other.rows}
    return any(
        math.isclose(row[metric] or 0, others[load][metric] or 0, rel_tol=_SAME)
        for row in one.rows
        if (load := load_of(row)) in others
        for metric in ("tokens_per_s_per_gpu", "p90_ttft_s")
    )


def _with_waits(row: Row) -> Row:
    """So that a line does not fall where the slowest requests never finish."""
    if not hides_waits(row):
        return row
    names = ("p90_ttft_s", "p90_ttft_s_low", "p90_ttft_s_high")
    return {**row, **{name: row[name] and max(row[name], row["p90_wait_s"]) for name in names}}


def have_ranges(lines: Sequence[Line], *metrics: str) -> bool:
    return all(None not in line.values(f"{metric}_low") for line in lines for metric in metrics)
