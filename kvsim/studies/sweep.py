"""What a sweep found: a row for each point, with the gains of each tier, and its warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from kvsim.studies.evaluate import PointResult, describe_error
from kvsim.studies.gains import fill_gains
from kvsim.studies.grid import Cell
from kvsim.studies.prices import CATALOG_PRICES, Prices
from kvsim.util.format import counted


class StudyRecord:
    """`rows` has every point, and `results` those that ran."""

    def __init__(
        self,
        cells: Sequence[Cell],
        outcomes: Sequence[PointResult | BaseException],
        prices: Prices = CATALOG_PRICES,
    ) -> None:
        self.results = tuple(outcome for outcome in outcomes if isinstance(outcome, PointResult))
        fill_gains(self.results)
        self.warnings = list(run_warnings(cells, outcomes))
        self.files = sorted({file for cell in cells for file in cell.scenario.files})
        self.varied_keys = tuple(cells[0].varied)
        self.prices = prices
        rows = [_row(*pair, prices) for pair in zip(cells, outcomes, strict=True)]
        fullest = max(rows, key=len)
        names = dict.fromkeys(fullest)
        self.rows: list[dict[str, Any]] = [names | row for row in rows]

    @cached_property
    def verdict(self) -> str:
        from kvsim.studies.verdict import verdict

        return "\n".join(verdict(self.results, self.prices))


def _row(cell: Cell, outcome: PointResult | BaseException, prices: Prices) -> dict[str, Any]:
    if isinstance(outcome, PointResult):
        return outcome.metrics | prices.costs(outcome) | {"error": None}
    asked = {"scenario": cell.name, **cell.varied, "concurrency": cell.scenario.concurrency}
    return asked | {
        "rate": cell.scenario.rate,
        "valid": False,
        "warnings": [],
        "error": describe_error(outcome),
    }


def run_warnings(cells: Sequence[Cell], results: Sequence[PointResult | BaseException]) -> Iterator[str]:
    """Each kind of warning once, for the first point that has it."""
    found: dict[str, dict[Cell, str]] = defaultdict(dict)
    for cell, result in zip(cells, results, strict=True):
        if isinstance(result, BaseException):
            found[describe_error(result)][cell] = f"failed: {describe_error(result)}"
            continue
        for run in result.runs:
            for kind, text in run.warnings.items():
                found[kind].setdefault(cell, text)
    for texts in found.values():
        (cell, text), others = next(iter(texts.items())), len(texts) - 1
        if len(texts) < len(cells) or len(set(texts.values())) > 1:
            more = f" (and {counted(others, 'more point')})" if others else ""
            text = f"{cell}{more}: {text}"
        yield text
