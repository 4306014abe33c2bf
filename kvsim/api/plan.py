"""`kvsim.plan`, and the `Plan` that it returns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.report.text.console import as_text, progress_bar
from kvsim.studies import grid
from kvsim.studies.planner.objective import Prices, Targets
from kvsim.studies.planner.plan import PlanRecord, planners_for, search_all
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import warn

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page


class Plan(Reportable):
    """For each set-up, the most sessions that meet the targets and the least DRAM. `kvsim.plan` makes one."""

    def __init__(self, record: PlanRecord) -> None:
        self._record = record

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each set-up: its answer, and the cost and metrics at the load that it advises."""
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

    def _inputs(self) -> Sequence[str]:
        firsts = [search.any_result for search in self._record.searches]
        return sorted({file for first in firsts if first for file in first.point.scenario.files})

    def _question(self) -> object:
        record = self._record
        firsts = [search.any_result for search in record.searches]
        choices = [[search.concurrencies, search.sizes] for search in record.searches]
        return [[first and first.point.question for first in firsts], choices, record.targets, record.prices]

    def _make_page(self) -> "Page":
        from kvsim.report.html.plan import plan_page

        return plan_page(self._record)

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
    trace: Any = None,
    settings: grid.Settings | None = None,
    vary: grid.Settings | None = None,
    gpu_price: float | str | Mapping[str, float | str] | None = None,
    dram_price: float | str | None = None,
    seeds: int = 1,
    ensemble: int | None = None,
    threads: int | None = None,
    block_size: int | None = None,
    skip_bad: bool = False,
) -> Plan:
    """Find the most sessions that meet the targets, the least DRAM that holds them, and the cost.

    The options that `sweep` has mean the same here, except as follows.

    Args:
        p90_ttft: The longest wait for a first token, as `"5s"` or seconds. The default is 5 s, or 60 s if
            only `p90_interactivity` is given.
        p90_interactivity: The least output tokens a second for a request.
        concurrency: The sessions that must be held, or a list to choose from. The default is 1 to 16,384.
        vary: Each combination gets a plan of its own. `host.size` is the exception: it lists the sizes to choose
            from, which by default go up to the scenario's own.
        ensemble: The perturbed runs in which the safe answer must hold. With 0, two fresh seeds stand in.
        gpu_price: Dollars an hour, for every GPU or by name. The default is the catalog's cost of owning one.
        dram_price: Dollars for a TB for an hour. The default is 0.30.

    Raises:
        InputError: A scenario, a trace, a target or a price is broken, or no set-up can run.
    """
    targets, prices = Targets.parse(p90_ttft, p90_interactivity), Prices.parse(gpu_price, dram_price)
    workloads = Workloads(trace, block_size, skip_bad)
    runs = grid.parse_seeds(seeds), grid.parse_ensemble(ensemble)
    planners = list(planners_for(scenarios, concurrency, settings, vary, targets, workloads, *runs))
    record = search_all(planners, prices, threads, progress_bar)
    warn(*record.warnings)
    return Plan(record)
