"""`kvsim.plan`, and the `Plan` that it returns."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.report.text.console import as_text
from kvsim.report.text.progress import progress_bar
from kvsim.studies import grid
from kvsim.studies.describe import command_text
from kvsim.studies.evaluate import Evaluator
from kvsim.studies.execute import check_executor
from kvsim.studies.planner.fleet_plan import FleetRecord
from kvsim.studies.planner.objective import Targets
from kvsim.studies.planner.plan import PlanRecord, Question
from kvsim.studies.planner.runner import running
from kvsim.studies.prices import Prices
from kvsim.studies.saved import RESULTS, RESULTS_CSV, RunStore
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import warn
from kvsim.util.files import write_atomically
from kvsim.util.outputs import OutputFolder, claim_folder

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page

_SCENARIO = "scenario.toml"


class Plan(Reportable):
    """The cheapest fleets for a demand, or the greatest load that each deployment holds. `kvsim.plan` makes one."""

    def __init__(self, record: PlanRecord | FleetRecord, question: Question, command: str) -> None:
        self._record, self._asked, self._command = record, question, command

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each answer, with its cost, its metrics and the `settings` that reproduce it.

        Fleets come with the cheapest first. Given deployments come in the order in which they were asked for.
        """
        from kvsim.report.export import metrics_frame

        return metrics_frame(self._record.rows)

    @cached_property
    def probes(self) -> "pl.DataFrame":
        """A row for each point that the search ran, with `meets_targets`, and `trial` from 1 if it tests an answer."""
        from kvsim.report.export import metrics_frame

        return metrics_frame(self._record.probe_rows)

    @property
    def verdict(self) -> str:
        """The answers in plain words. One paragraph a line."""
        return self._record.verdict

    @property
    def scenario(self) -> dict[str, Any] | None:
        """The cheapest answer as a scenario that `run` and `sweep` take, or None if nothing meets the targets."""
        best = self._record.best
        return best.point.scenario.to_data() if best else None

    def _inputs(self) -> Sequence[str]:
        return self._asked.files

    def _question(self) -> object:
        return self._asked.plain

    def _make_page(self) -> "Page":
        from kvsim.report.html.plan import plan_page

        return plan_page(self._record, self._command)

    def __str__(self) -> str:
        from kvsim.report.text.plan import print_plan

        return as_text(print_plan, self._record)

    def __repr__(self) -> str:
        return f"<Plan for {self._record.targets}>"


def plan(
    *scenarios: grid.Sources,
    p90_ttft: float | str | None = None,
    p90_interactivity: float | str | None = None,
    concurrency: grid.Concurrencies | None = None,
    rate: grid.Rates | None = None,
    trace: Any = None,
    settings: grid.Settings | None = None,
    vary: grid.Settings | None = None,
    pd: bool | None = None,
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
) -> Plan:
    """Find the cheapest fleet that serves a demand within the targets, or the most that a deployment holds.

    It is the first where `workers`, `tp`, `dp` or `pp` is `"auto"`. The options that `sweep` has mean the same
    here, except as follows.

    Args:
        p90_ttft: The longest wait for a first token, as `"5s"` or seconds. The default is 5 s, or 60 s if
            only `p90_interactivity` is given.
        p90_interactivity: The least output tokens a second for a request, or 0 for any. The default is 20, unless
            nothing reaches that.
        concurrency: The sessions that a fleet must serve; several give a plan each. For a given deployment, the
            loads to choose from, which by default are 1 to 16,384.
        rate: The same, as arrivals a second.
        vary: Each combination is searched on its own. A tier's size is the exception: it lists the sizes to choose
            from, which by default go up to the scenario's own.
        pd: Whether a fleet of `[serving]` workers is also tried as prefill and decode workers. By default it is,
            if `workers`, `tp` and `dp` are all `"auto"`.
        ensemble: The perturbed runs in which a safe answer must hold.
        out: A folder for the report, the table and the winning scenario. Each run is saved there as it ends, and
            is not run again.

    Raises:
        InputError: A scenario, a trace, a target or a price is broken, or no set-up can run.
    """
    check_executor(threads, scheduler)
    targets, prices = (
        Targets.parse(p90_ttft, p90_interactivity),
        Prices.parse(gpu_price, dram_price, disk_price),
    )
    sources, workloads = grid.listed_sources(scenarios), Workloads(trace, block_size, skip_bad)
    evaluator = Evaluator(workloads, grid.parse_seeds(seeds), grid.parse_ensemble(ensemble))
    question = Question(sources, concurrency, rate, settings, vary, pd, targets, prices, evaluator)
    folder = store = None
    if out is not None:
        names = (RESULTS, RESULTS_CSV, _SCENARIO, "report.html")
        folder = claim_folder(
            out, "plan", question.plain, inputs=question.files, overwrite=overwrite, names=names
        )
        store = RunStore(folder.path / "runs")
    with running(threads, scheduler, store, progress_bar) as runner:
        record = question.answer(runner)
    warn(*record.warnings)
    asked = {
        "trace": trace,
        "concurrency": concurrency,
        "rate": rate,
        "p90_ttft": p90_ttft,
        "p90_interactivity": p90_interactivity,
        "settings": settings,
        "vary": vary,
        "pd": pd,
        "gpu_price": gpu_price,
        "dram_price": dram_price,
        "disk_price": disk_price,
        "seeds": seeds if evaluator.seeds > 1 else None,
        "ensemble": ensemble,
        "block_size": block_size,
        "skip_bad": skip_bad or None,
    }
    made = Plan(record, question, command_text("plan", sources, asked))
    if folder and store:
        _save(made, folder)
        store.keep_only(runner.jobs)
    return made


def _save(made: Plan, folder: OutputFolder) -> None:
    from kvsim.report.export import write_table
    from kvsim.report.html.render import write_report_folder

    write_table(made.table, folder / RESULTS)
    write_table(made.table, folder / RESULTS_CSV)
    if best := made._record.best:
        write_atomically(folder / _SCENARIO, best.point.scenario.to_toml())
    else:
        (folder / _SCENARIO).remove()
    write_report_folder(made._page, folder)
