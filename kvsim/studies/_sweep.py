"""`kvsim.sweep`."""

import os
from pathlib import Path
from typing import Any

from kvsim._errors import InputError, warn
from kvsim.studies._execute import execute, prepare_all, raise_if_all_failed, setup_warnings, warn_of_runs
from kvsim.studies._grid import Concurrencies, Settings, Sources, expand, parse_seeds
from kvsim.studies._saved import RESULTS, Manifest, describe_sweep, open_folder, write_manifest
from kvsim.studies._study import Study
from kvsim.studies._threads import parse_threads
from kvsim.studies._workloads import Workloads


def sweep(
    *scenarios: Sources,
    trace: Any = None,
    concurrency: Concurrencies | None = None,
    settings: Settings | None = None,
    vary: Settings | None = None,
    seeds: int = 1,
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
        vary: The values to try for each key, as in `{"host.size": [0, "1.5TB"]}`.
        out: A folder for the results and the report. Each run is saved as it ends, and is not run again.
        overwrite: Replace another sweep that `out` holds.
        threads: The default is one for each core.
        scheduler: The address of a Dask scheduler, to run on its workers.

    Raises:
        InputError: A scenario or a trace is broken, or no point can run. If only some cannot, they get a
            warning and an `error` in the table.
    """
    if scheduler and threads is not None:
        raise InputError(
            "--threads has no effect with --scheduler, whose workers have their own. Leave it out."
        )
    seeds, threads = parse_seeds(seeds), parse_threads(threads)
    workloads = Workloads(trace, block_size, skip_bad)
    cells = expand(scenarios, workloads, concurrency, settings, vary)
    points = prepare_all(cells, workloads, seeds)
    raise_if_all_failed(points)
    warn(*setup_warnings(points))
    store = None
    if out is not None:
        folder = Path(out).expanduser()
        manifest = describe_sweep(folder, cells, points, workloads, seeds)
        store = open_folder(folder, manifest, overwrite)
    outcomes = execute(points, threads=threads, scheduler=scheduler, store=store)
    raise_if_all_failed(outcomes)
    warn_of_runs(cells, outcomes)
    study = Study(cells, outcomes)
    if store:
        _save(study, folder, manifest)
        store.keep_only(job for result in study.results for job in result._point.jobs)
    return study


def _save(study: Study, folder: Path, manifest: Manifest) -> None:
    from kvsim.report._frames import write_table
    from kvsim.report._html import write_report_folder

    write_table(study.table, folder / RESULTS)
    write_manifest(folder, manifest)
    write_table(study.table, folder / "results.csv")
    write_report_folder(study._page(), folder)
