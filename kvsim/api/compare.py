"""`kvsim.compare`, and the `Comparison` that it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from kvsim.api.reportable import Reportable
from kvsim.report.export import write_csv
from kvsim.report.page import Page
from kvsim.report.text.console import as_text
from kvsim.report.text.progress import progress_bar
from kvsim.scenario.sources import Source
from kvsim.studies.grid import parse_ensemble
from kvsim.util.outputs import claim_folder
from kvsim.validation.compare import ComparisonRecord, compare_points
from kvsim.validation.points.read import Sources, listed, read_points
from kvsim.validation.predict import Predictor
from kvsim.validation.row_scenario import table_context
from kvsim.validation.scores import cliff_positions, scores, tier_gains

_KEYS_OF_FILES = ("model", "gpu", "workload.trace", "timing.calibration")
_OUTPUTS = ("points.csv", "scores.csv", "report.html")


class Comparison(Reportable):
    """Measured points beside their predictions. `kvsim.compare` makes one."""

    def __init__(self, record: ComparisonRecord, inputs: Sequence[object] = ()) -> None:
        self._record, self._read = record, inputs

    @property
    def table(self) -> pl.DataFrame:
        """One row for each point: `<metric>` as measured, `predicted_<metric>`, and the notes `assumed`,
        `ignored`, `warnings`, `audit` and `error`, which are null where there is nothing to say.
        """
        return self._record.table

    @table.setter
    def table(self, table: pl.DataFrame) -> None:
        self._record = replace(self._record, table=table)
        vars(self).pop("_page", None)

    def _inputs(self) -> Sequence[object]:
        return self._read

    @property
    def scores(self) -> pl.DataFrame:
        """The errors of the headline metrics: on all points, on those under pressure, and at low concurrency."""
        return scores(self.table)

    @property
    def gains(self) -> pl.DataFrame:
        """For each pair of runs that differ in the tier alone: `gain` in throughput, `predicted_gain`, `error`."""
        return tier_gains(self.table)

    @property
    def cliffs(self) -> pl.DataFrame:
        """For each sweep: the concurrency at which GPU hits first fall 10 points below the theoretical rate."""
        return cliff_positions(self.table)

    def _make_page(self) -> Page:
        from kvsim.report.html.comparison import comparison_page

        return comparison_page(self._record)

    def __str__(self) -> str:
        from kvsim.report.text.comparison import print_comparison

        return as_text(print_comparison, self._record)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.table)} points>"


def compare(
    points: Sources,
    *,
    scenario: Source | None = None,
    trace: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    ensemble: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> Comparison:
    """Predict each measured point from its settings alone, and audit its labels.

    Args:
        points: A CSV of points; result files of `vllm bench serve`, `bench_serving`, aiperf or InferenceX; pairs of
            Prometheus scrapes; or `"inferencex"` or `"fixed-length"` for a shipped table.
        scenario: The settings that the points do not give. Result files need one.
        trace: A workload in place of each point's `corpus`.
        settings: Scenario keys that win over every point's, such as `{"timing.calibration": "mine.toml"}`.
        seeds: Runs of each point. By default, 1 to 8 draws of the stand-in: more where there are few sessions.
        ensemble: The perturbed runs behind each range; 0 gives no ranges. By default 8, and none above
            concurrency 1,024, where they would take most of the time.
        out: A folder for `points.csv`, `scores.csv` and `report.html`.
        overwrite: Replace files in `out` that were edited, or that answer another question.
        skip_bad: Drop rows that cannot be read, instead of stopping at the first.

    Raises:
        InputError: The input is broken, or no point can be predicted. Otherwise a point that cannot be has
            its reason in the table's `error`.
    """
    found = read_points(points, skip_bad=skip_bad)
    predictor = Predictor(
        table_context(found, scenario, trace, settings), seeds, parse_ensemble(ensemble), progress_bar
    )
    folder = None
    overrides = predictor.context.overrides
    inputs = [*listed(points), scenario, *(overrides.get(key) for key in _KEYS_OF_FILES)]
    if out is not None:
        question = [scenario if isinstance(scenario, Mapping) else None, overrides, seeds, ensemble, skip_bad]
        folder = claim_folder(out, "compare", question, inputs=inputs, overwrite=overwrite, names=_OUTPUTS)
    comparison = Comparison(compare_points(found, predictor, ranges_all=ensemble is not None), inputs)
    if folder:
        from kvsim.report.html.render import write_report_folder

        write_csv(comparison.table, folder / "points.csv")
        write_csv(comparison.scores, folder / "scores.csv")
        write_report_folder(comparison._page, folder)
    return comparison
