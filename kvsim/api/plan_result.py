"""What a user gets for a plan."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.api.result import Result
from kvsim.report.series import tier_name
from kvsim.simulation.uncertainty import may_collapse
from kvsim.studies.execute import describe_error
from kvsim.studies.grid import describe_varied
from kvsim.studies.planner.objective import Prices, Targets
from kvsim.studies.planner.setup_search import Answer, Planner
from kvsim.util.format import dollars, dram, sessions, times

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page

_COST = "dollars_per_million_tokens"
_CLEAR_RATIO = 1.1  # about one step of the search
_BASIS = ("trace", "workload", "driver", "timing", "seeds")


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
        """A row for each set-up: its answer, and the cost and metrics at the load that it advises."""
        from kvsim.report.export import metrics_frame

        return metrics_frame(self._rows)

    @cached_property
    def probes(self) -> "pl.DataFrame":
        """A row for each point that the search ran, with `meets_targets`, and `trial` from 1 if it tests an answer."""
        from kvsim.report.export import metrics_frame

        distinct = {
            id(probe._runs[0]): probe.metrics | {"trial": trial}
            for planner, _ in self._searches
            for (*_, trial), probe in planner.probes.items()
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
            (row[_COST], self._name(planner) + " (with no margin)" * (not answer.is_safe))
            for row, (planner, answer) in zip(self._rows, self._searches, strict=True)
            if isinstance(answer, Answer) and row.get(_COST)
        )
        if len(priced) > 1:
            (least, cheapest), (next_least, runner_up) = priced[:2]
            ratio = next_least / least
            doubt = ", which is too close to call" * (ratio < _CLEAR_RATIO)
            paragraphs.append(
                f"The cheapest is {cheapest}, at {dollars(least)} for a million tokens. "
                f"The next, {runner_up}, costs {times(ratio)} as much{doubt}."
            )
        return "\n".join(paragraphs)

    def _inputs(self) -> Sequence[str]:
        firsts = [planner.any_result for planner, _ in self._searches]
        return sorted({file for first in firsts if first for file in first._inputs()})

    def _question(self) -> object:
        firsts = [planner.any_result for planner, _ in self._searches]
        choices = [[planner.concurrencies, planner.sizes] for planner, _ in self._searches]
        return [[first and first._question() for first in firsts], choices, self._targets, self._prices]

    def _page(self) -> "Page":
        from kvsim.report.html.plan import plan_page

        return plan_page(self)

    def __str__(self) -> str:
        from kvsim.report.text.console import as_text
        from kvsim.report.text.plan import print_plan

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
            "safe_concurrency": found.result.metrics["concurrency"]
            if found.result and found.is_safe
            else None,
            "concurrency_without_dram": found.without_dram and found.without_dram.metrics["concurrency"],
            "peak_concurrency": found.peak and found.peak.metrics["concurrency"],
            "peak_host_bytes": found.peak and found.peak.metrics["host_bytes"],
            "largest_host_bytes": found.largest_host_bytes,
            "limit": found.limit or None,
            "runs": len(planner.runs),
            "error": None if isinstance(answer, Answer) else describe_error(answer),
        }
        if found.result is None:
            if (probe := planner.any_result) is None:
                return row | {"warnings": []}
            return row | {name: probe.metrics[name] for name in _BASIS} | {"warnings": probe._point.warnings}
        row |= self._prices.costs(found.result) | found.result.metrics | {"concurrency": found.most}
        if row[_COST] is None:
            gpu = found.result._point.scenario.gpu.name
            row["warnings"] = [*row["warnings"], f"{gpu} has no price in the catalog; give --gpu-price."]
        return row

    def _name(self, planner: Planner) -> str:
        return " ".join([planner.name, *describe_varied(planner.varied)])

    def _sentences(self, planner: Planner, answer: Answer | BaseException) -> Iterator[str]:
        name = self._name(planner)
        if isinstance(answer, BaseException):
            yield f"{name} cannot run."
            return
        if answer.result is None:
            yield f"{name} does not meet the targets: {answer.limit}."
            if len(loads := sorted({key[0] or 0 for key in planner.probes})) > 1:
                yield f"That is the closest of the {len(loads)} loads tried, from {loads[0]} to {loads[-1]}."
        else:
            yield from _advice(name, planner, answer, answer.result.metrics)
        if not answer.largest_host_bytes:
            yield "No DRAM tier was tried. To try one, set host.backend and host.size."

    def _warnings(self) -> Iterator[str]:
        """Those of the answers. The points on the way to them are of no concern."""
        for (planner, answer), row in zip(self._searches, self._rows, strict=True):
            if isinstance(answer, BaseException):
                yield f"{self._name(planner)}: failed: {describe_error(answer)}"
                continue
            of_runs = (
                {text for run in answer.result._runs for text in run.warnings.values()}
                if answer.result
                else ()
            )
            yield from (
                f"{self._name(planner)}: {text}" if text in of_runs else text for text in row["warnings"]
            )


def _advice(name: str, planner: Planner, answer: Answer, metrics: Mapping[str, Any]) -> Iterator[str]:
    size, largest, advised = metrics["host_bytes"], answer.largest_host_bytes or 0, metrics["concurrency"]
    tier = f" with {tier_name(size)}" * bool(largest)
    peak = answer.peak.metrics if answer.peak and answer.peak.metrics["concurrency"] != answer.most else None
    if answer.limit:
        limit = f"; {answer.limit}" + f", even with {dram(largest)}" * (size < largest and not peak)
    else:
        limit = ", the most that was tried" * (len(planner.concurrencies) > 1)
    trials = f"{planner.trials} fresh seeds"
    if planner.ensemble:
        share = "all" if planner.needed_trials == planner.trials else f"{planner.needed_trials} or more of"
        trials = f"{share} {planner.trials} runs with other speeds, pools and seeds"
    where = "in" if planner.ensemble else "on"
    if advised != answer.most:
        yield f"{name}: plan for {sessions(advised)}{tier}, which holds {where} {trials}."
        yield f"As modelled it holds {answer.most}{limit}."
    else:
        yield f"{name} holds {sessions(advised)}{tier}{limit}."
        if answer.is_safe:
            yield f"The answer stands {where} {trials}."
        else:
            yield f"It has no margin: no load tried holds {where} {trials}."
    if may_collapse(metrics):
        yield f"The chance that the cache collapses at {sessions(advised)} is {metrics['collapse_chance']:.0%}."
    if peak:
        yield (
            f"With {tier_name(peak['host_bytes'])} it holds {peak['concurrency']} as modelled, "
            f"but no load above {advised} is safe."
        )
    is_capped = peak["concurrency"] != planner.concurrencies[-1] if peak else answer.limit
    if is_capped and (peak or metrics)["host_bytes"] == largest != 0:
        yield "That is the largest tier tried, and a larger host.size may hold more."
    if answer.without_dram and size and not advised:
        yield "With no tier it holds as modelled, but with no margin."
    elif answer.without_dram and size:
        yield f"With no tier it holds {answer.without_dram.metrics['concurrency']} as modelled."
