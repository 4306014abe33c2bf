"""What a million tokens cost on each set-up of a plan."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from kvsim.report.figures.axes import linear_axis
from kvsim.report.figures.sheet import bars_grid, name_bars, sheet, thinned
from kvsim.report.figures.style import BLUE, SMALL_PT
from kvsim.report.series import Origin, Row
from kvsim.util.format import dollars, sessions

_COST = "dollars_per_million_tokens"
_MOST_BARS = 40


def draw(answers: Sequence[tuple[str, Row]], origin: Origin) -> Figure:
    answers, cut = thinned(sorted(answers, key=lambda answer: answer[1][_COST]), _MOST_BARS)
    grid, names = bars_grid([name for name, _ in answers], right_in=1.9)
    figure, (axes,) = sheet("The cost of a million tokens", origin, grid, notes=[cut])
    costs = [row[_COST] for _, row in answers]
    name_bars(axes, names)
    linear_axis(axes, "x", "Dollars per million tokens, cached input included", max(costs))
    labels = [f"{dollars(row[_COST])} at {sessions(row['concurrency'])}" for _, row in answers]
    axes.bar_label(axes.barh(range(len(costs)), costs, 0.7, color=BLUE), labels, padding=5, size=SMALL_PT)
    return figure
