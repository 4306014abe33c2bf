"""What a user gets for a sweep."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.api.result import Result
from kvsim.studies.execute import describe_error, run_warnings
from kvsim.studies.gains import fill_gains
from kvsim.studies.grid import Cell
from kvsim.studies.verdict import verdict

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page


class Study(Reportable):
    """The points of a sweep. `kvsim.sweep` makes one.

    Attributes:
        results: A `Result` for each point that ran.
    """

    def __init__(self, cells: Sequence[Cell], outcomes: Sequence[Result | BaseException]) -> None:
        self.results = tuple(outcome for outcome in outcomes if isinstance(outcome, Result))
        fill_gains(self.results)
        self._warnings = list(run_warnings(cells, outcomes))
        self._files = sorted({file for cell in cells for file in cell.scenario.files})
        self._varied_keys = tuple(cells[0].varied)
        names = dict.fromkeys(self.results[0].metrics if self.results else ())
        self._rows: list[dict[str, Any]] = [names | _row(*pair) for pair in zip(cells, outcomes, strict=True)]

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each point. One that failed has its reason under `error`, and no figures."""
        from kvsim.report.export import metrics_frame

        return metrics_frame(self._rows)

    @cached_property
    def verdict(self) -> str:
        """Where the tier pays, how much of it is enough, and which set-up leads. One paragraph a line."""
        return "\n".join(verdict(self.results))

    def _inputs(self) -> Sequence[str]:
        return self._files

    def _question(self) -> object:
        return [result._point.question for result in self.results]

    def _page(self) -> "Page":
        from kvsim.report.html.study import study_page

        return study_page(self)

    def __str__(self) -> str:
        from kvsim.report.text.console import as_text
        from kvsim.report.text.sweep import print_study

        return as_text(print_study, self)

    def __repr__(self) -> str:
        return f"<Study of {len(self._rows)} points>"


def _row(cell: Cell, outcome: Result | BaseException) -> dict[str, Any]:
    if isinstance(outcome, Result):
        return outcome.metrics | {"error": None}
    asked = {"scenario": cell.name, **cell.varied, "concurrency": cell.scenario.concurrency}
    return asked | {"valid": False, "warnings": [], "error": describe_error(outcome)}
