"""`kvsim.check`, and the `Check` that it returns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.report.text.console import as_text
from kvsim.report.text.progress import progress_bar
from kvsim.studies.check import CheckRecord, Rerun
from kvsim.studies.grid import Settings
from kvsim.util.files import write_atomically
from kvsim.util.outputs import claim_file

if TYPE_CHECKING:
    import polars as pl


class Check:
    """A saved sweep against a new run of it. `kvsim.check` makes one, and it is true if it passed.

    Attributes:
        passed: Whether every point still runs, on the same trace, with all figures within their tolerances.
        warnings: Those of the new runs, each once.
    """

    def __init__(self, record: CheckRecord) -> None:
        self._record = record
        self.passed = not record.failed
        self.warnings = list(dict.fromkeys(text for point in record.points for text in point.warnings))

    @property
    def table(self) -> "pl.DataFrame":
        """A row for each figure that moved, and for each `fault` of another kind."""
        import polars as pl

        figures = dict.fromkeys(("saved", "now", "tolerance"), pl.Float64)
        schema = {"point": pl.String, "metric": pl.String, **figures, "fault": pl.String}
        return pl.DataFrame(
            [{name: row[name] for name in schema} for row in self._record.rows], schema=schema
        )

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from kvsim.report.text.check import print_check

        return as_text(print_check, self._record)

    def _repr_html_(self) -> str:
        from kvsim.report.html.render import blocks_html
        from kvsim.report.page import transcript
        from kvsim.report.text.check import print_check

        return blocks_html(transcript(print_check, self._record))

    def __repr__(self) -> str:
        return f"<Check: {len(self._record.failed)} of {len(self._record.points)} points drifted>"


def check(
    folder: str | os.PathLike[str],
    *,
    tolerance: float | str | Mapping[str, float | str] | None = None,
    junit: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    scenario: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None = None,
    as_saved: bool = False,
    trace: Any = None,
    settings: Settings | None = None,
    threads: int | None = None,
) -> Check:
    """Run a saved sweep again, and compare the figures with the saved ones.

    A point runs as it was saved, unless its scenario file or preset has changed since. Then it runs as that is now.
    A point whose scenario file is gone fails, since a change to that file would not be seen.

    Args:
        folder: The `out` of a sweep. It is only read.
        tolerance: How far every figure may move, or some by name, as in `{"p90_ttft_s": "10%"}`. The default is
            0.5 points for hit rates, and 1% for the rest.
        junit: A file to write, with a JUnit test case for each point.
        overwrite: Replace a `junit` file that is not this check's own.
        scenario: Where the scenario file is now, if it has moved. Of several, a dict by their saved names.
        as_saved: Run the saved settings, whatever has become of the scenario files.
        trace: Where the trace is now, if it has moved or was never a file.
        settings: Laid over each scenario, to see whether they move the figures.
        threads: The default is one for each core.

    Raises:
        InputError: The folder holds no finished sweep, or its trace is missing.
    """
    folder = Path(folder).expanduser()
    rerun = Rerun(
        folder, tolerance=tolerance, scenario=scenario, as_saved=as_saved, trace=trace, settings=settings
    )
    if junit is not None:
        # A check's outcome is of these files, whatever tolerances and trial settings it had.
        junit = claim_file(junit, "check", "junit", inputs=rerun.inputs, overwrite=overwrite)
    record = rerun.check(threads, progress_bar)
    if junit is not None:
        from kvsim.report.export import junit_xml

        write_atomically(junit, junit_xml(record))
    return Check(record)
