"""`kvsim.run`, and the `Result` that it returns."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.report.text.progress import progress_bar
from kvsim.scenario.resolve import resolve
from kvsim.scenario.sources import Source
from kvsim.studies.evaluate import Evaluator, PointResult, setup_warnings
from kvsim.studies.grid import Settings, expand, parse_ensemble, parse_seeds
from kvsim.studies.sweep import run_warnings
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, warn
from kvsim.util.outputs import claim_file
from kvsim.util.terminal import escape_controls

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page

_TABLE_SUFFIXES = (".parquet", ".pq", ".csv", ".json", ".jsonl")


class Result(Reportable):
    """One simulated point. `kvsim.run` makes one, and a `Study` holds one for each point.

    Attributes:
        metrics: Every figure and label by name, as `kvsim run --json` prints them.
    """

    def __init__(self, record: PointResult) -> None:
        self._record = record
        self.metrics: dict[str, Any] = record.metrics

    @property
    def table(self) -> "pl.DataFrame":
        """`metrics` as a table of one row."""
        from kvsim.report.export import metrics_frame

        return metrics_frame([self.metrics])

    @cached_property
    def requests(self) -> "pl.DataFrame":
        """The requests behind the figures: those that finished in the measured window, for every seed."""
        return self.all_requests.filter("counted").drop("counted", "status", "warmup")

    @cached_property
    def all_requests(self) -> "pl.DataFrame":
        """Every request that was sent, with those of the warm-up and the rejected and unfinished ones.

        Results keep no rows, so that large sweeps fit in memory. Runs are deterministic, and this repeats them.
        """
        import polars as pl

        from kvsim.simulation.requests import request_table

        return pl.concat(request_table(job, *job.replay()) for job in self._record.point.jobs)

    @property
    def timeline(self) -> "pl.DataFrame":
        """Pool, queue and link use over time, on the first seed. The measured window starts at time 0."""
        import polars as pl

        return pl.DataFrame(self._record.runs[0].timeline)

    def _inputs(self) -> Sequence[str]:
        return self._record.point.scenario.files

    def _question(self) -> object:
        return self._record.point.question

    def _make_page(self) -> "Page":
        from kvsim.report.html.study import result_page

        return result_page(self._record)

    def __str__(self) -> str:
        from kvsim.report.text.console import as_text
        from kvsim.report.text.run import print_result

        return as_text(print_result, self._record)

    def __repr__(self) -> str:
        from kvsim.util.format import compact, percent

        metrics = self.metrics
        load = f"rate {metrics['rate']:g}" if metrics["rate"] else f"concurrency {metrics['concurrency']}"
        return escape_controls(
            f"<Result {metrics['scenario']} at {load}{', overloaded' * bool(metrics['overloaded'])}: "
            f"{percent(metrics['prefill_avoided'])} of prefill avoided, "
            f"{compact(metrics['total_tokens_per_s'])} tokens/s>"
        )


def run(
    scenario: Source,
    *,
    trace: Any = None,
    concurrency: int | str | None = None,
    rate: float | str | None = None,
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
        rate: In place of a concurrency: the sessions, or lone requests, that arrive in a second.
        settings: Laid over the scenario's, as in `{"host.size": "1.5TB"}`.
        seeds: Repeat the run on this many seeds, and report the mean and the spread.
        ensemble: The perturbed runs behind each range. The default is 8, and 0 gives no ranges.
        block_size: Tokens for each hash id, where the trace does not settle it.
        skip_bad: Drop the trace's broken records, and warn of them.

    Raises:
        InputError: The scenario or the trace is broken, or the deployment is impossible.
    """
    workloads = Workloads(trace, block_size, skip_bad)
    cell, *others = expand([[scenario]], workloads, concurrency, settings, None, rate)
    kind = "rate" if cell.scenario.rate else "concurrency"
    if others and (concurrency is not None or rate is not None):
        raise InputError(f"--{kind}: a run takes one value; a sweep takes several")
    evaluator = Evaluator(workloads, parse_seeds(seeds), parse_ensemble(ensemble))
    (point,) = evaluator.prepare_all([cell], progress_bar)
    if isinstance(point, InputError):
        raise point
    warn(*setup_warnings([point]))
    chosen = []
    if others:
        listed = ", ".join(f"{getattr(each.scenario, kind):g}" for each in (cell, *others))
        chosen.append(f"{cell.name} lists {kind} {listed}; this is the first. Choose with --{kind}.")
    warn(*chosen)
    (result,) = evaluator.evaluate_all([point], progress=progress_bar)
    if isinstance(result, BaseException):
        raise result
    warn(*run_warnings([cell], [result]))
    result.metrics["warnings"] += chosen
    return Result(result)


def run_and_save_requests(scenario: Source, path: Path, overwrite: bool, **options: Any) -> Result:
    """`run`, given all its `options`, with `Result.requests` written to a file that is claimed before it starts."""
    from kvsim.report.export import write_table

    if path.suffix.lower() not in _TABLE_SUFFIXES:
        raise InputError(f"--requests {path}: end the name in .parquet, .csv or .jsonl")
    resolved = resolve(scenario, trace=options["trace"], settings=options["settings"])
    inputs = [scenario, resolved.workload.trace, *resolved.files]
    question = [options[name] for name in ("concurrency", "settings", "seeds", "block_size", "skip_bad")]
    question += [options["rate"]] if options.get("rate") is not None else []
    file = claim_file(path, "run", question, inputs=inputs, overwrite=overwrite)
    result = run(scenario, **options)
    write_table(result.requests, file)
    return result
