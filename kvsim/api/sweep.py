"""`kvsim.sweep`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvsim.api.study import Study
from kvsim.studies.execute import (
    execute,
    jobs_of,
    parse_threads,
    prepare_all,
    raise_if_all_failed,
    setup_warnings,
    warn_of_runs,
)
from kvsim.studies.grid import Concurrencies, Settings, Sources, expand, parse_ensemble, parse_seeds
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
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, warn
from kvsim.util.outputs import OutputFolder


def sweep(
    *scenarios: Sources,
    trace: Any = None,
    concurrency: Concurrencies | None = None,
    settings: Settings | None = None,
    vary: Settings | None = None,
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
        vary: The values to try for each key, as in `{"host.size": [0, "1.5TB"]}`.
        out: A folder for the results and the report. Each run is saved as it ends, and is not run again.
        overwrite: Replace another sweep that `out` holds, or files of it that have been edited.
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
    seeds, ensemble, threads = parse_seeds(seeds), parse_ensemble(ensemble), parse_threads(threads)
    workloads = Workloads(trace, block_size, skip_bad)
    cells = expand(scenarios, workloads, concurrency, settings, vary)
    points = prepare_all(cells, workloads, seeds, ensemble)
    raise_if_all_failed(points)
    warn(*setup_warnings(points))
    store = None
    if out is not None:
        manifest = describe_sweep(Path(out).expanduser(), cells, points, workloads, seeds, ensemble)
        folder = open_folder(Path(out).expanduser(), manifest, overwrite)
        store = RunStore(folder.path / "runs")
    outcomes = execute(points, threads=threads, scheduler=scheduler, store=store)
    raise_if_all_failed(outcomes)
    warn_of_runs(cells, outcomes)
    study = Study(cells, outcomes)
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
    write_report_folder(study._page(), folder)
