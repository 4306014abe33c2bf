"""Where prompt tokens come from, against the load."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvsim.report.figures import style
from kvsim.report.figures.axes import linear_axis, share, slots_axis
from kvsim.report.figures.sheet import Grid, Legend, bars_grid, even_columns, name_bars, sheet, thinned
from kvsim.report.series import Origin, Row, Series
from kvsim.simulation.metrics import CAUSES
from kvsim.studies.loads import load_of, loads_of
from kvsim.util.format import percent

_TITLE = "Where prompt tokens come from"
_AXIS = "Share of prompt tokens"
_MOST_PANELS, _MOST_BARS = 18, 60
_VISIBLE_SHARE = 0.002
_LABEL_IN = 0.34
_CAUSE_COLOURS = (style.GREY, style.RED, style.YELLOW, style.ORANGE, style.PINK)
_LAYERS = {
    "gpu_hit_tokens": ("GPU hit", style.BLUE),
    "host_hit_tokens": ("DRAM hit", style.SKY),
    "disk_hit_tokens": ("disk hit", style.GREEN),
    **{
        cause.metric: (f"computed: {cause.label}", colour)
        for cause, colour in zip(CAUSES, _CAUSE_COLOURS, strict=True)
    },
}
_CLIFF: dict[str, Any] = style.ring(5.5) | {"clip_on": False}

_Slots = dict[int, Row]


def draw(series: Sequence[Series], origin: Origin) -> Figure:
    if all(len(each.rows) == 1 for each in series):
        return _bars(series, origin)
    series, cut = thinned(series, _MOST_PANELS)
    rows = [row for each in series for row in each.rows]
    loads = loads_of(rows)
    columns = even_columns(len(series), 3 if len(loads) <= 6 else 2 if len(loads) <= 30 else 1)
    sizes = len({each.size for each in series})
    if 1 < sizes < columns:  # so that each set-up has a row
        columns = sizes
    grid = Grid([each.name for each in series], columns, 2.9 if len(series) <= columns else 2.1, gap_in=0.3)
    slot_in = grid.width_in / len(loads)
    numbers = "Numbers give the share that was computed." * (slot_in >= _LABEL_IN)
    figure, panels = sheet(_TITLE, origin, grid, _legend(rows), [cut, numbers])
    for at, (axes, each) in enumerate(zip(panels, series, strict=True)):
        slots = {loads.index(load_of(row)): row for row in each.rows}
        slots_axis(axes, loads)
        linear_axis(axes, "y", _AXIS if at % columns == 0 else "", 1, share)
        axes.set(ylim=(0, 1.16), yticks=[0, 0.25, 0.5, 0.75, 1])
        axes.tick_params(labelleft=at % columns == 0)
        axes.spines["left"].set_bounds(0, 1)
        _stack(axes, slots, is_upright=True)
        _annotate(axes, slots, slot_in)
    return figure


def _annotate(axes: Axes, slots: _Slots, slot_in: float) -> None:
    has_room = slot_in >= _LABEL_IN
    for slot, row in slots.items():
        if not row["valid"]:
            word = _fault(row) if slot_in >= _LABEL_IN / 2 else "x"
            axes.text(slot, 0.5, word, rotation=90, ha="center", va="center", color=style.MUTED)
        elif has_room:
            computed = 1 - row["prefill_avoided"]
            text = percent(computed) if computed < 0.0995 else f"{computed:.0%}"
            axes.text(slot, 1.015, text, ha="center", va="bottom", size=style.SMALL_PT - 0.5)
    cliff = _near_cliff(slots)
    axes.plot(cliff, [1.135 if has_room else 1.05] * len(cliff), **_CLIFF)


def _bars(series: Sequence[Series], origin: Origin) -> Figure:
    """With one point in each series, the set-ups take the place of the loads."""
    series, cut = thinned(series, _MOST_BARS)
    slots = {at: each.rows[0] for at, each in enumerate(series)}
    loads = loads_of(slots.values())
    names = [each.name for each in series]
    if len(loads) > 1:
        names = [f"{each.name}, {load_of(each.rows[0])}" for each in series]
    else:
        origin = origin.at(loads[0])
    grid, names = bars_grid(names, right_in=1.35)
    figure, (axes,) = sheet(_TITLE, origin, grid, _legend(list(slots.values())), [cut])
    name_bars(axes, names)
    linear_axis(axes, "x", _AXIS, 1, share)
    axes.set_xlim(0, 1)
    _stack(axes, slots, is_upright=False)
    for slot, row in slots.items():
        text = f"{percent(1 - row['prefill_avoided'])} computed" if row["valid"] else _fault(row)
        axes.annotate(text, (1, slot), (15, 0), textcoords="offset points", va="center", size=style.SMALL_PT)
    cliff = _near_cliff(slots)
    axes.plot([1 + 0.1 / grid.width_in] * len(cliff), cliff, **_CLIFF)
    return figure


def _stack(axes: Axes, slots: _Slots, *, is_upright: bool) -> None:
    """One collection for each layer, which draws far faster than a patch for each bar."""
    valid = {slot: row for slot, row in slots.items() if row["valid"]}
    ends = dict.fromkeys(valid, 0.0)
    for metric, (label, colour) in _LAYERS.items():
        boxes = []
        for slot, row in valid.items():
            start, ends[slot] = ends[slot], ends[slot] + _share(row, metric)
            left, right = slot - 0.4, slot + 0.4
            box = [(left, start), (right, start), (right, ends[slot]), (left, ends[slot])]
            boxes.append(box if is_upright else [(y, x) for x, y in box])
        axes.add_collection(
            PolyCollection(boxes, facecolors=colour, linewidths=0, label=label), autolim=False
        )


def _share(row: Row, layer: str) -> float:
    """The disk's hits are a part of the host's."""
    tokens = row[layer] - row["disk_hit_tokens"] * (layer == "host_hit_tokens")
    return float(tokens / row["prompt_tokens"])


def _legend(rows: Sequence[Row]) -> Legend:
    valid = [row for row in rows if row["valid"]]
    legend: list[tuple[Artist, str]] = [
        (Patch(color=colour), label)
        for metric, (label, colour) in _LAYERS.items()
        if any(_share(row, metric) >= _VISIBLE_SHARE for row in valid)
    ]
    if any(row["near_cliff"] for row in valid):
        legend.append((style.key(**_CLIFF), style.NEAR_CLIFF))
    return legend


def _near_cliff(slots: _Slots) -> list[int]:
    return [slot for slot, row in slots.items() if row["valid"] and row["near_cliff"]]


def _fault(row: Row) -> str:
    return "failed" if row.get("error") else "not valid"
