"""`kvsim.sweep`, and the `Study` that it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.api.run import Result
from kvsim.report.text.progress import progress_bar
from kvsim.studies.describe import command_text
from kvsim.studies.evaluate import Evaluator, jobs_of, raise_if_all_failed, setup_warnings
from kvsim.studies.execute import check_executor
from kvsim.studies.grid import (
    Concurrencies,
    Rates,
    Settings,
    Sources,
    expand,
    listed_sources,
    parse_ensemble,
    parse_seeds,
)
from kvsim.studies.prices import Prices
from kvsim.studies.saved import (
    RESULTS,
    RESULTS_CSV,
    Manifest,
    RunStore,
    describe_sweep,
    open_folder,
    results_digest,
    write_manifest,
)
from kvsim.studies.sweep import StudyRecord
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import warn
from kvsim.util.outputs import OutputFolder

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page


class Study(Reportable):
    """The points of a sweep. `kvsim.sweep` makes one.

    Attributes:
        results: A `Result` for each point that ran.
    """

    def __init__(self, record: StudyRecord, command: str) -> None:
        self._record, self._command = record, command
        self.results = tuple(map(Result, record.results))

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each point. One that failed has its reason under `error`, and no figures."""
        from kvsim.report.export import metrics_frame

        return metrics_frame(self._record.rows)

    @property
    def verdict(self) -> str:
        """Where the tier pays, how much of it is enough, and which set-up leads. One paragraph a line."""
        return self._record.verdict

    def _inputs(self) -> Sequence[str]:
        return self._record.files

    def _question(self) -> object:
        return [result.point.question for result in self._record.results]

    def _make_page(self) -> "Page":
        from kvsim.report.html.study import study_page

        return study_page(self._record, self._command)

    def __str__(self) -> str:
        from kvsim.report.text.console import as_text
        from kvsim.report.text.sweep import print_study

        return as_text(print_study, self._record)

    def __repr__(self) -> str:
        return f"<Study of {len(self._record.rows)} points>"


def sweep(
    *scenarios: Sources,
    trace: Any = None,
    concurrency: Concurrencies | None = None,
    rate: Rates | None = None,
    settings: Settings | None = None,
    vary: Settings | None = None,
    gpu_price: float | str | Mapping[str, float | str] | None = None,
    dram_price: float | str | None = None,
    disk_price: float | str | None = None,
    seeds: int = 1,
    ensemble: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    block_size: int | None = None,
    skip_bad: bool = False,
) -> Study:
    """Simulate a grid of points, all on the same seeds. The options that `run` has mean the same here.

    Args:
        scenarios: One or more, to compare side by side.
        concurrency: The default is each scenario's own list.
        rate: In place of concurrencies.
        vary: The values to try for each key, as in `{"host.size": [0, "1.5TB"]}`.
        gpu_price: Dollars an hour, for every GPU or by name. The default is the catalog's cost of owning one.
        dram_price: Dollars for a TB for an hour. The default is 0.30.
        disk_price: The same for disks. The default is the device's price, written off over four years.
        out: A folder for the results and the report. Each run is saved as it ends, and is not run again.
        overwrite: Replace another sweep that `out` holds, or files of it that have been edited.
        threads: The default is one for each core.
        scheduler: The address of a Dask scheduler, to run on its workers.

    Raises:
        InputError: A scenario or a trace is broken, or no point can run. If only some cannot, they get a
            warning and an `error` in the table.
    """
    check_executor(threads, scheduler)
    seeds, members = parse_seeds(seeds), parse_ensemble(ensemble)
    sources, prices = listed_sources(scenarios), Prices.parse(gpu_price, dram_price, disk_price)
    workloads = Workloads(trace, block_size, skip_bad)
    cells = expand(sources, workloads, concurrency, settings, vary, rate)
    prices.check_names({cell.scenario.gpu.name for cell in cells})
    evaluator = Evaluator(workloads, seeds, members)
    points = evaluator.prepare_all(cells, progress_bar)
    raise_if_all_failed(points)
    warn(*setup_warnings(points))
    store = None
    if out is not None:
        manifest = describe_sweep(Path(out).expanduser(), cells, points, workloads, seeds, members)
        folder = open_folder(Path(out).expanduser(), manifest, overwrite)
        store = RunStore(folder.path / "runs")
    outcomes = evaluator.evaluate_all(
        points, threads=threads, scheduler=scheduler, store=store, progress=progress_bar
    )
    raise_if_all_failed(outcomes)
    record = StudyRecord(cells, outcomes, prices)
    warn(*record.warnings)
    asked = {
        "trace": trace,
        "concurrency": concurrency,
        "rate": rate,
        "settings": settings,
        "vary": vary,
        "gpu_price": gpu_price,
        "dram_price": dram_price,
        "disk_price": disk_price,
        "seeds": seeds if seeds > 1 else None,
        "ensemble": ensemble,
        "block_size": block_size,
        "skip_bad": skip_bad or None,
    }
    study = Study(record, command_text("sweep", sources, asked))
    if store:
        _save(study, folder, manifest)
        store.keep_only(jobs_of(points))
    return study


def _save(study: Study, folder: OutputFolder, manifest: Manifest) -> None:
    from kvsim.report.export import write_table
    from kvsim.report.html.render import write_report_folder

    write_table(study.table, folder / RESULTS)
    write_manifest(folder.path, replace(manifest, results_digest=results_digest(folder.path)))
    write_table(study.table, folder / RESULTS_CSV)
    write_report_folder(study._page, folder)
