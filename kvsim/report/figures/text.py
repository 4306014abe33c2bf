"""Text that fits its place."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D, Bbox
from numpy.typing import NDArray

from kvsim.report.figures.style import FONT_PT, MUTED, SMALL_PT
from kvsim.report.page import printable

PT_PER_IN = 72
_MOST_CHARACTERS = 600
_MARK_PT = 5.0  # half the room that a marker takes, with its ring
_SIDES = ((1, 1), (-1, 1), (1, -1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0))


def width_in(text: str, size_pt: float = FONT_PT, weight: str = "normal") -> float:
    font = FontProperties(size=size_pt, weight=weight)
    widths = (text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.splitlines())
    return max(widths, default=0.0) / PT_PER_IN


def fit(text: str, room_in: float, lines: int, size_pt: float = FONT_PT, weight: str = "normal") -> str:
    """Wrap it, and if need be leave out its middle: names tend to differ at their ends."""
    text = printable(_shortened(text, _MOST_CHARACTERS))
    full_in = width_in(text, size_pt, weight)
    if full_in <= room_in:
        return text
    columns = int(len(text) * room_in / full_in)
    while True:
        kept = min(len(text), columns * lines)
        while len(wrapped := textwrap.wrap(_shortened(text, kept), columns)) > lines:
            kept -= 1
        fitted = "\n".join(wrapped)
        if columns <= 2 or width_in(fitted, size_pt, weight) <= room_in:
            return fitted
        columns -= 1 + columns // 16


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[len(text) - most // 2 :]}"


def height_in(text: str, size_pt: float = FONT_PT) -> float:
    return len(text.splitlines()) * size_pt * 1.25 / PT_PER_IN


def label_points(axes: Axes, labels: Sequence[tuple[float, float, str]]) -> None:
    """Put each label beside its point, clear of the lines and the other labels, or leave it out.

    The lines must be drawn, and the limits final.
    """
    to_pt = axes.transData + Affine2D().scale(PT_PER_IN / axes.figure.dpi)
    frame = axes.viewLim.transformed(to_pt)
    lines = [to_pt.transform_path(line.get_path()) for line in axes.lines if line.get_linestyle() != "None"]
    spots = to_pt.transform([(x, y) for x, y, _ in labels])
    taken = [Bbox([spot - _MARK_PT, spot + _MARK_PT]) for spot in spots]
    written: list[tuple[str, NDArray[np.float64]]] = []

    def is_free(box: Bbox) -> bool:
        is_inside = all(frame.contains(*corner) for corner in box.get_points())
        is_crossed = any(line.intersects_bbox(box, filled=False) for line in lines)
        return is_inside and not is_crossed and not box.count_overlaps(taken)

    for (x, y, text), spot in zip(labels, spots, strict=True):
        # Series that coincide share a label.
        if any(text == other and math.dist(spot, at) < 3 * _MARK_PT for other, at in written):
            continue
        half = np.array([width_in(text, SMALL_PT) * PT_PER_IN + 2, SMALL_PT + 2]) / 2
        for side in _SIDES:
            offset = (half + _MARK_PT + 0.5) * side
            if is_free(box := Bbox([spot + offset - half, spot + offset + half])):
                taken.append(box)
                written.append((text, spot))
                placed = axes.annotate(text, (x, y), tuple(offset), textcoords="offset points")
                placed.set(size=SMALL_PT, color=MUTED, ha="center", va="center")
                break
