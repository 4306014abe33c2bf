"""What a user gets for a check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvsim.studies.drift import Drift, Tolerances, is_figure
from kvsim.studies.grid import Cell

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class CheckedPoint:
    cell: Cell
    changes: tuple[str, ...]  # of settings, which explain a drift and are none in themselves
    faults: tuple[str, ...]
    drifts: tuple[Drift, ...]
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not (self.faults or self.drifts)


class Check:
    """A saved sweep against a new run of it. `kvsim.check` makes one, and it is true if it passed.

    Attributes:
        passed: Whether every point still runs, on the same trace, with all figures within their tolerances.
        warnings: Those of the new runs, each once.
    """

    def __init__(self, points: Sequence[CheckedPoint], tolerances: Tolerances, saved_version: str) -> None:
        self._points, self._tolerances, self._saved_version = tuple(points), tolerances, saved_version
        self.passed = all(point.passed for point in points)
        self.warnings = list(dict.fromkeys(text for point in points for text in point.warnings))

    @property
    def table(self) -> "pl.DataFrame":
        """A row for each figure that moved, and for each `fault` of another kind."""
        import polars as pl

        figures = dict.fromkeys(("saved", "now", "tolerance"), pl.Float64)
        schema = {"point": pl.String, "metric": pl.String, **figures, "fault": pl.String}
        return pl.DataFrame([{name: row[name] for name in schema} for row in self._rows], schema=schema)

    @property
    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for point in self._points:
            blank: dict[str, Any] = {"point": str(point.cell)} | dict.fromkeys(
                ("metric", "saved", "now", "tolerance", "fault")
            )
            blank["warnings"] = list(point.warnings)
            rows += [blank | {"fault": fault} for fault in point.faults]
            for drift in point.drifts:
                is_numeric = is_figure(drift.saved) and is_figure(drift.now)
                rest = vars(drift) if is_numeric else {"fault": f"was {drift.saved} and is {drift.now}"}
                rows.append(blank | {"metric": drift.metric} | rest)
        return rows

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from kvsim.report.text.check import print_check
        from kvsim.report.text.console import as_text

        return as_text(print_check, self)

    def _repr_html_(self) -> str:
        from kvsim.report.html.render import blocks_html
        from kvsim.report.page import transcript
        from kvsim.report.text.check import print_check

        return blocks_html(transcript(print_check, self))

    def __repr__(self) -> str:
        return f"<Check: {sum(not point.passed for point in self._points)} of {len(self._points)} points drifted>"
