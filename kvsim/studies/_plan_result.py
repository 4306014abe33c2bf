"""What a user gets for a plan."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvsim.report._format import dollars, sessions, times
from kvsim.report._reportable import Reportable
from kvsim.report._series import tier_name
from kvsim.simulation._result import Result
from kvsim.studies._execute import describe_error
from kvsim.studies._grid import describe_varied
from kvsim.studies._planner import FRESH_SEEDS, Answer, Planner
from kvsim.studies._targets import Prices, Targets

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report._page import Page

_COST = "dollars_per_million_tokens"
_BASIS = ("trace", "workload", "timing", "seeds")


class Plan(Reportable):
    """For each set-up, the most sessions that meet the targets and the least DRAM. `kvsim.plan` makes one."""

    def __init__(
        self,
        planners: Sequence[Planner],
        answers: Sequence[Answer | BaseException],
        targets: Targets,
        prices: Prices,
    ) -> None:
        self._searches = list(zip(planners, answers, strict=True))
        self._targets, self._prices = targets, prices
        self._varied_keys = tuple(planners[0].varied)
        rows = [self._row(*search) for search in self._searches]
        names = dict.fromkeys(name for row in rows for name in row)
        self._rows: list[dict[str, Any]] = [names | row for row in rows]

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each set-up: its answer, its cost, and the metrics of the run that meets the targets."""
        from kvsim.report._frames import metrics_frame

        return metrics_frame(self._rows)

    @cached_property
    def probes(self) -> "pl.DataFrame":
        """A row for each point that the search ran, with `meets_targets`."""
        from kvsim.report._frames import metrics_frame

        distinct = {
            (index, probe._point.jobs[0].key): probe.metrics
            for index, (planner, _) in enumerate(self._searches)
            for probe in planner.probes.values()
            if isinstance(probe, Result)
        }
        return metrics_frame(
            [row | {"meets_targets": not self._targets.misses(row)} for row in distinct.values()]
        )

    @cached_property
    def verdict(self) -> str:
        """The answers in plain words. One paragraph a line."""
        paragraphs = [" ".join(self._sentences(*search)) for search in self._searches]
        priced = sorted(
            (row[_COST], self._name(planner))
            for row, (planner, _) in zip(self._rows, self._searches, strict=True)
            if row.get(_COST)
        )
        if len(priced) > 1:
            (least, cheapest), (next_least, runner_up) = priced[:2]
            paragraphs.append(
                f"The cheapest is {cheapest}, at {dollars(least)} for a million tokens. "
                f"The next, {runner_up}, costs {times(next_least / least)} as much."
            )
        return "\n".join(paragraphs)

    def _page(self) -> "Page":
        from kvsim.report._plan_page import plan_page

        return plan_page(self)

    def __str__(self) -> str:
        from kvsim.report._console import as_text
        from kvsim.report._plan_text import print_plan

        return as_text(print_plan, self)

    def __repr__(self) -> str:
        return f"<Plan for {self._targets}>"

    def _row(self, planner: Planner, answer: Answer | BaseException) -> dict[str, Any]:
        found = answer if isinstance(answer, Answer) else Answer(None, "")
        row = {
            "scenario": planner.name,
            **planner.varied,
            "meets_targets": found.result is not None,
            "concurrency": None,
            "host_bytes": None,
            "safe_concurrency": found.safe and found.safe.metrics["concurrency"],
            "concurrency_without_dram": found.without_dram and found.without_dram.metrics["concurrency"],
            "limit": found.limit or None,
            "runs": len(planner.runs),
            "error": None if isinstance(answer, Answer) else describe_error(answer),
        }
        if found.result:
            return row | self._prices.costs(found.result) | found.result.metrics
        probe = planner.any_result
        return row | {name: probe.metrics[name] for name in _BASIS} if probe else row

    def _name(self, planner: Planner) -> str:
        return " ".join([planner.name, *describe_varied(planner.varied)])

    def _sentences(self, planner: Planner, answer: Answer | BaseException) -> Iterator[str]:
        name = self._name(planner)
        if isinstance(answer, BaseException):
            yield f"{name} cannot run."
            return
        if answer.result is None:
            yield f"{name} does not meet the targets: {answer.limit}."
            return
        metrics, had_choice = answer.result.metrics, len(planner.concurrencies) > 1
        tier = tier_name(metrics["host_bytes"])
        limit = f"; {answer.limit}" if answer.limit else ", the most that was tried" * had_choice
        yield f"{name} holds {sessions(metrics['concurrency'])} with {tier}{limit}."
        if answer.needs_largest_tier and answer.limit:
            yield "That is the largest tier tried, and a larger host.size may hold more."
        if answer.without_dram and metrics["host_bytes"]:
            yield f"With no tier it holds {answer.without_dram.metrics['concurrency']}."
        if answer.safe is answer.result:
            yield f"The answer stands on {FRESH_SEEDS} fresh seeds."
        elif answer.safe:
            yield f"To hold on {FRESH_SEEDS} fresh seeds as well, plan for {answer.safe.metrics['concurrency']}."
        else:
            yield "It misses the targets on a fresh seed, so the answer has no margin."

    def _warnings(self) -> Iterator[str]:
        """Those of the answers. The points on the way to them are of no concern."""
        for planner, answer in self._searches:
            if isinstance(answer, BaseException):
                yield f"{self._name(planner)}: failed: {describe_error(answer)}"
            elif result := answer.result:
                yield from result._point.deployed.warnings
                yield from (f"{self._name(planner)}: {text}" for text in result._runs[0].warnings.values())
                if self._prices.costs(result)[_COST] is None:
                    yield f"{result._point.scenario.gpu.name} has no price in the catalog; give --gpu-price."
            elif probe := planner.any_result:
                yield from probe._point.deployed.warnings
