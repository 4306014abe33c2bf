"""Axes with round ticks that never crowd."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from kvsim.report.figures.style import SMALL_PT
from kvsim.report.figures.text import width_in
from kvsim.studies.loads import LoadLevel

Side = Literal["x", "y"]
Write = Callable[[float], str]

_SESSIONS = "Concurrent sessions"
_TICK_GAP_IN = 0.12


def short(value: float) -> str:
    for power, prefix in ((9, "G"), (6, "M"), (3, "k")):
        if abs(value) >= 10**power:
            return f"{value / 10**power:g}{prefix}"
    return f"{value:g}"


def share(value: float) -> str:
    return f"{100 * value:g}%"


def load_label(loads: Sequence[LoadLevel]) -> str:
    """What the figures of these loads count."""
    if len({load.kind for load in loads}) > 1:
        return (
            "Concurrent sessions, or arrivals a second"
            if any(load.kind == "rate" for load in loads)
            else _SESSIONS
        )
    return {"concurrency": _SESSIONS, "rate": f"Arrival rate ({loads[0].unit})", "timestamps": ""}[
        loads[0].kind
    ]


def load_name(load: LoadLevel, among: Sequence[LoadLevel]) -> str:
    is_mixed = any(other.kind != load.kind for other in among)
    return load.figure + "/s" * (is_mixed and load.kind == "rate")


def linear_axis(
    axes: Axes, side: Side, label: str, most: float, write: Write = short, *, whole: bool = False
) -> None:
    """From 0 to a little over `most`."""
    axis = getattr(axes, f"{side}axis")
    axes.set(**{f"{side}lim": (0, 1.05 * (most or 1)), f"{side}label": label})
    ticks = max(4, min(8, int(length_in(axes, side) / 0.42)))
    axis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10], integer=whole))
    axis.set_major_formatter(FuncFormatter(lambda value, _: write(value)))
    axis.grid(True)


def log_axis(axes: Axes, side: Side, label: str, values: Iterable[float], write: Write = short) -> None:
    """Over all the values that are above 0, and at least two ticks."""
    positive = [value for value in values if value > 0] or [1.0]
    low, high = math.log10(min(positive)), math.log10(max(positive))
    margin = max(0.06 * (high - low), (0.8 - (high - low)) / 2)
    low, high = low - margin, high + margin
    decade_in = length_in(axes, side) / (high - low)
    widest_in = max(
        width_in(write(5 * 10.0**power), SMALL_PT) for power in range(math.floor(low), math.ceil(high))
    )
    room_in = widest_in + _TICK_GAP_IN if side == "x" else 0.34
    steps = (1, 2, 5) if decade_in > 3 * room_in else (1, 3) if decade_in > 2 * room_in else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil(room_in / decade_in))
    ticks = [
        step * 10.0**power for power in powers for step in steps if low <= power + math.log10(step) <= high
    ]
    axes.set(**{f"{side}scale": "log", f"{side}lim": (10**low, 10**high), f"{side}label": label})
    axis = getattr(axes, f"{side}axis")
    axis.set_ticks(ticks, list(map(write, ticks)))
    axis.set_minor_locator(NullLocator())
    axis.grid(True)


def load_axis(axes: Axes, loads: Sequence[LoadLevel]) -> None:
    """A tick at each load, of one kind, that there is room for. The scale is logarithmic if most are low."""
    amounts = [load.amount for load in loads]
    if amounts[-1] > 8 * amounts[0] and amounts[-1] > 3 * statistics.median(amounts):
        log_axis(axes, "x", load_label(loads), amounts)
    else:
        margin = 0.07 * (amounts[-1] - amounts[0]) or min(amounts[0], 1)
        axes.set(xlim=(amounts[0] - margin, amounts[-1] + margin), xlabel=load_label(loads))
    axes.xaxis.grid(False)
    _spaced_ticks(axes, amounts, [load.figure for load in loads])


def slots_axis(axes: Axes, loads: Sequence[LoadLevel]) -> None:
    """A slot of equal width for each load, centred on 0, 1, 2, ..."""
    axes.set(xlim=(-0.5, len(loads) - 0.5), xlabel=load_label(loads))
    axes.tick_params("x", length=0)
    _spaced_ticks(axes, range(len(loads)), [load_name(load, loads) for load in loads])


def length_in(axes: Axes, side: Side) -> float:
    return (axes.bbox.width if side == "x" else axes.bbox.height) / axes.figure.dpi


def _spaced_ticks(axes: Axes, places: Sequence[float], labels: Sequence[str]) -> None:
    room_in = width_in(max(labels, key=len), SMALL_PT) + _TICK_GAP_IN
    kept, last_in = {}, -math.inf
    for place, label in zip(places, labels, strict=True):
        at_in = axes.get_xaxis_transform().transform((place, 0))[0] / axes.figure.dpi
        if at_in - last_in >= room_in:
            kept[place], last_in = label, at_in
    axes.set_xticks(list(kept), list(kept.values()))
