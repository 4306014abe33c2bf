"""What each answer of a plan costs its buyer."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from kvsim.report.figures.axes import linear_axis
from kvsim.report.figures.sheet import bars_grid, name_bars, sheet, thinned
from kvsim.report.figures.style import BLUE, SMALL_PT
from kvsim.report.series import Origin
from kvsim.studies.prices import COST_UNITS, unit_price

_MOST_BARS = 40


def draw(answers: Sequence[tuple[str, float, str]], metric: str, origin: Origin) -> Figure:
    """Each answer has its name, its cost by `metric`, and the words that follow that on its bar."""
    answers, cut = thinned(sorted(answers, key=lambda answer: answer[1]), _MOST_BARS)
    grid, names = bars_grid([name for name, _, _ in answers], right_in=1.9)
    figure, (axes,) = sheet(f"The cost of {COST_UNITS[metric]}", origin, grid, notes=[cut])
    costs = [cost for _, cost, _ in answers]
    name_bars(axes, names)
    linear_axis(axes, "x", f"Dollars for {COST_UNITS[metric]}", max(costs))
    labels = [f"{unit_price(cost)} {words}" for _, cost, words in answers]
    axes.bar_label(axes.barh(range(len(costs)), costs, 0.7, color=BLUE), labels, padding=5, size=SMALL_PT)
    return figure
