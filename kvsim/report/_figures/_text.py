"""Text that fits its place."""

import textwrap
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from kvsim.report._figures._style import FONT_PT, MUTED, SMALL_PT
from kvsim.report._page import printable

PT_PER_IN = 72
_MOST_CHARACTERS = 600
_MARK_PT = 6.0  # half the room that a marker takes, with its ring
_SIDES = ((1, 1), (-1, -1), (1, -1), (-1, 1))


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


def label_points(axes: Axes, labels: Iterable[tuple[float, float, str]]) -> None:
    """Put each label on a free side of its point, or leave it out. The limits must be final."""
    labels = list(labels)
    per_pt = axes.figure.dpi / PT_PER_IN
    spots = [axes.transData.transform((x, y)) / per_pt for x, y, _ in labels]
    frame = Bbox(axes.bbox.get_points() / per_pt)
    marks = [Bbox([spot - _MARK_PT + 1.5, spot + _MARK_PT - 1.5]) for spot in spots]
    written: list[tuple[str, Bbox]] = []
    for (x, y, text), spot in zip(labels, spots, strict=True):
        # Series that coincide share a label.
        if any(text == other and box.padded(3 * _MARK_PT).contains(*spot) for other, box in written):
            continue
        width_pt = width_in(text, SMALL_PT) * PT_PER_IN
        for right, up in _SIDES:
            offset = (right * (_MARK_PT - 1), up * (_MARK_PT - 1))
            box = Bbox([spot + offset, spot + offset + (right * width_pt, up * (SMALL_PT + 2))])
            is_inside = all(frame.contains(*corner) for corner in box.get_points())
            if is_inside and not box.count_overlaps([*marks, *(other for _, other in written)]):
                written.append((text, box))
                sides = {"ha": "left" if right > 0 else "right", "va": "bottom" if up > 0 else "top"}
                axes.annotate(
                    text, (x, y), offset, textcoords="offset points", size=SMALL_PT, color=MUTED
                ).set(**sides)
                break
