"""The look of every figure."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import colormaps, style
from matplotlib.lines import Line2D

from kvsim.report.series import Series

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, SKY, GREEN, YELLOW = "#0072b2", "#56b4e9", "#009e73", "#f0e442"
ORANGE, RED, PINK = "#e69f00", "#d55e00", "#cc79a7"
INK, MUTED, GREY, PALE = "#1f2328", "#57606a", "#b4bac1", "#eef0f2"
FONT_PT, SMALL_PT = 9.5, 8.5
NO_TIER: dict[str, Any] = {"color": MUTED, "marker": "s", "linestyle": "--"}
NEAR_CLIFF = "near the cache cliff"

_COLOURS = (BLUE, RED, GREEN, PINK, ORANGE, SKY, INK)
_MARKERS = "osD^vP"
_SETTINGS = {
    # Names come from users' files, so a dollar sign is only that.
    "text.parse_math": False,
    "font.size": FONT_PT,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.labelcolor": MUTED,
    "axes.titlesize": FONT_PT,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "lines.linewidth": 1.7,
    "lines.markersize": 5,
    "legend.frameon": False,
    **{f"{axis}tick.color": GREY for axis in "xy"},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
    **{f"{axis}tick.labelsize": SMALL_PT for axis in "xy"},
    # Text stays text, for which a viewer has more glyphs, and equal figures give equal files.
    "svg.fonttype": "none",
    "svg.hashsalt": "kvsim",
}
_LOCK = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    """Put the caller's matplotlib settings aside for a while. They are global, hence the lock."""
    with _LOCK, style.context(_SETTINGS, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        yield


def look(index: int) -> dict[str, Any]:
    """The shape differs as well as the colour, and no pair comes twice in 42."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _size_looks(sizes_bytes: Sequence[int]) -> list[dict[str, Any]]:
    """Darker for a larger tier."""
    tiers = sorted(set(sizes_bytes) - {0})
    shades = colormaps["viridis"](np.linspace(0.72, 0.07, len(tiers))) if len(tiers) > 1 else [BLUE]
    looks = {size: {"color": shades[at], "marker": "oD^vP"[at % 5]} for at, size in enumerate(tiers)}
    return [looks.get(size, NO_TIER) for size in sizes_bytes]


def series_looks(series: Sequence[Series]) -> list[dict[str, Any]]:
    """Where both vary, the colour tells the set-up and the shape tells the tier's size."""
    sizes = [each.host_bytes + each.disk_bytes for each in series]
    if len({each.setup for each in series}) == 1 and len(set(sizes)) == len(series) > 1:
        return _size_looks(sizes)
    setups, size_names = (
        list(dict.fromkeys(getattr(each, key) for each in series)) for key in ("setup", "size")
    )
    if (
        len(size_names) == 1
        or len(setups) == 1
        or len(setups) > len(_COLOURS)
        or len(size_names) > len(_MARKERS)
    ):
        return [look(index) for index in range(len(series))]
    return [
        {
            "color": _COLOURS[setups.index(each.setup)],
            "marker": _MARKERS[size_names.index(each.size)],
            "linestyle": "-" if each.host_bytes or each.disk_bytes else "--",
        }
        for each in series
    ]


def ring(size_pt: float, colour: str = INK, width_pt: float = 0.8) -> dict[str, Any]:
    edge = {"markeredgecolor": colour, "markeredgewidth": width_pt}
    return {"marker": "o", "markersize": size_pt, "markerfacecolor": "none", "linestyle": "none", **edge}


def key(**properties: Any) -> Line2D:
    """A line or a marker for a legend."""
    return Line2D([], [], **properties)
