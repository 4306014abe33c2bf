"""The look of every figure."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib import colormaps, style
from matplotlib.lines import Line2D

from kvsim.report._series import Series

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#f0e442",
)
INK, MUTED, GREY, PALE = "#1f2328", "#57606a", "#b4bac1", "#eef0f2"
FONT_PT, SMALL_PT = 9.5, 8.5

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


def size_looks(sizes_bytes: Sequence[int]) -> list[dict[str, Any]]:
    """Grey for no tier, and darker for a larger one."""
    tiers = sorted(set(sizes_bytes) - {0})
    ramp = colormaps["viridis"]
    colours = {size: ramp(0.72 - 0.65 * at / max(len(tiers) - 1, 1)) for at, size in enumerate(tiers)}
    if len(tiers) == 1:
        return [
            look(0) if size else {"color": MUTED, "marker": "s", "linestyle": "--"} for size in sizes_bytes
        ]
    return [
        look(tiers.index(size) + 2) | {"color": colours[size]}
        if size
        else {"color": MUTED, "marker": "s", "linestyle": "--"}
        for size in sizes_bytes
    ]


def series_looks(series: Sequence[Series]) -> list[dict[str, Any]]:
    sizes = [each.host_bytes for each in series]
    if len({each.setup for each in series}) == 1 and len(set(sizes)) == len(series) > 1:
        return size_looks(sizes)
    has_sizes = any(each.size for each in series)
    return [
        look(index) | {"linestyle": "--" if has_sizes and not size else "-"}
        for index, size in enumerate(sizes)
    ]


RING: dict[str, Any] = {
    "marker": "o",
    "markersize": 12,
    "markerfacecolor": "none",
    "markeredgecolor": INK,
    "markeredgewidth": 0.8,
    "linestyle": "none",
}
NEAR_CLIFF = "near the cache cliff"


def key(**properties: Any) -> Line2D:
    """A line or a marker for a legend."""
    return Line2D([], [], **properties)
