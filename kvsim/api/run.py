"""`kvsim.run`."""

from typing import Any

from kvsim.api.result import Result
from kvsim.scenario.sources import Source
from kvsim.studies.execute import execute, prepare_all, raise_if_all_failed, setup_warnings, warn_of_runs
from kvsim.studies.grid import Settings, expand, parse_ensemble, parse_seeds
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, warn


def run(
    scenario: Source,
    *,
    trace: Any = None,
    concurrency: int | str | None = None,
    settings: Settings | None = None,
    seeds: int = 1,
    ensemble: int | None = None,
    block_size: int | None = None,
    skip_bad: bool = False,
) -> Result:
    """Simulate one point.

    Args:
        scenario: A preset's name, a TOML file, or a dict of the same shape.
        trace: In place of the scenario's: anything that `load_trace` takes.
        concurrency: Sessions at once. The default is the first that the scenario lists.
        settings: Laid over the scenario's, as in `{"host.size": "1.5TB"}`.
        seeds: Repeat the run on this many seeds, and report the mean and the spread.
        ensemble: The perturbed runs behind each range. The default is 8, and 0 gives no ranges.
        block_size: Tokens for each hash id, where the trace does not settle it.
        skip_bad: Drop the trace's broken records, and warn of them.

    Raises:
        InputError: The scenario or the trace is broken, or the deployment is impossible.
    """
    workloads = Workloads(trace, block_size, skip_bad)
    cell, *others = expand([[scenario]], workloads, concurrency, settings, None)
    if others and concurrency is not None:
        raise InputError("--concurrency: a run takes one value; a sweep takes several")
    points = prepare_all([cell], workloads, parse_seeds(seeds), parse_ensemble(ensemble))
    raise_if_all_failed(points)
    warn(*setup_warnings(points))
    listed = ", ".join(str(each.scenario.concurrency) for each in (cell, *others))
    chosen = [f"{cell.name} lists concurrency {listed}; this is the first. Choose with --concurrency."]
    chosen *= bool(others)
    warn(*chosen)
    (result,) = execute(points)
    if isinstance(result, BaseException):
        raise result
    warn_of_runs([cell], [result])
    result.metrics["warnings"] += chosen
    return result
