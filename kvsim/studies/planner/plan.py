"""A plan: the set-ups that are asked about, the search of each, and a row for each answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from kvsim.config.schema import SIZE_FORMS
from kvsim.scenario.keys import plain_setting
from kvsim.scenario.resolve import concurrencies
from kvsim.studies import grid
from kvsim.studies.evaluate import Evaluator, PointResult, describe_error, raise_if_all_failed
from kvsim.studies.execute import Progress, map_on_threads
from kvsim.studies.planner.objective import Prices, Targets
from kvsim.studies.planner.setup_search import CONCURRENCIES, FEW_SESSIONS, Answer, Planner, SearchRecord
from kvsim.studies.planner.verdict import verdict
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError
from kvsim.util.fields import located

_COST = "dollars_per_million_tokens"
_BASIS = ("trace", "workload", "driver", "timing", "seeds")


class PlanRecord:
    """`rows` has one for each of `searches`."""

    def __init__(self, searches: Sequence[SearchRecord], targets: Targets, prices: Prices) -> None:
        self.searches, self.targets, self.prices = tuple(searches), targets, prices
        self.varied_keys = tuple(searches[0].varied)
        rows = [_row(search, prices) for search in searches]
        names = dict.fromkeys(name for row in rows for name in row)
        self.rows: list[dict[str, Any]] = [names | row for row in rows]

    @property
    def probe_rows(self) -> list[dict[str, Any]]:
        """One for each distinct point that was run."""
        distinct = {
            id(probe.runs[0]): probe.metrics | {"trial": trial}
            for search in self.searches
            for (*_, trial), probe in search.probes.items()
            if isinstance(probe, PointResult)
        }
        return [row | {"meets_targets": not self.targets.misses(row)} for row in distinct.values()]

    @cached_property
    def verdict(self) -> str:
        return "\n".join(verdict(self.searches, [row.get(_COST) for row in self.rows]))

    @cached_property
    def warnings(self) -> list[str]:
        """Those of the answers. The points on the way to them are of no concern."""
        pairs = zip(self.searches, self.rows, strict=True)
        return list(
            dict.fromkeys(text for search, row in pairs for text in _warnings(search, row["warnings"]))
        )


def planners_for(
    scenarios: Sequence[grid.Sources],
    concurrency: grid.Concurrencies | None,
    settings: grid.Settings | None,
    vary: grid.Settings | None,
    targets: Targets,
    workloads: Workloads,
    seeds: int,
    ensemble: int,
) -> Iterator[Planner]:
    """One for each set-up. The arguments are those of `kvsim.plan`."""
    sources, (axes, concurrency) = grid.listed_sources(scenarios), grid.parse_axes(vary, concurrency)
    with located("--vary"):
        sizes = sorted({plain_setting("host.size", size) for size in axes.pop("host.size", ())}) or None
    if forms := axes.keys() & set(SIZE_FORMS[0]):
        raise InputError(f"--vary {min(forms)}: a plan chooses the tier's size; list sizes under host.size")
    grid.check_grid_size(len(sources) * math.prod(map(len, axes.values())))
    asked = CONCURRENCIES if concurrency is None else sorted(grid.parse_concurrencies(concurrency))
    for name, source in zip(grid.names_of(sources, settings), sources, strict=True):
        guess = max((FEW_SESSIONS, *concurrencies(source, settings)))
        for raw, plain in grid.combinations(axes):
            is_open = workloads.is_open(source, settings, raw, sizing=True)
            loads = [None] if is_open and concurrency is None else asked
            evaluator = Evaluator(workloads, seeds, ensemble)
            yield Planner(name, source, settings, raw, plain, loads, guess, sizes, targets, evaluator)


def search_all(
    planners: Sequence[Planner], prices: Prices, threads: int | None, progress: Progress
) -> PlanRecord:
    firsts = [planner.scenario(planner.concurrencies[0]) for planner in planners]
    prices.check_names({scenario.gpu.name for scenario in firsts})
    for planner, scenario in zip(planners, firsts, strict=True):
        planner.evaluator.workloads.traces(
            scenario, planner.draws
        )  # here, so that the threads only read them

    def work(index: int, check_stop: Callable[[], None]) -> Answer:
        return planners[index].search(lambda _share: check_stop())

    answers: dict[int, Answer | BaseException] = {}
    with (
        progress("searching", len(planners) if len(planners) > 1 else None) as advance,
        closing(map_on_threads(work, range(len(planners)), threads)) as futures,
    ):
        for index, future in futures:
            answers[index] = future.exception() or future.result()
            advance(1)
    searches = [planner.record(answers[index]) for index, planner in enumerate(planners)]
    raise_if_all_failed([search.answer for search in searches])
    return PlanRecord(searches, planners[0].targets, prices)


def _row(search: SearchRecord, prices: Prices) -> dict[str, Any]:
    answer = search.answer
    found = answer if isinstance(answer, Answer) else Answer(None, "")
    row = {
        "scenario": search.scenario,
        **search.varied,
        "meets_targets": found.result is not None,
        "concurrency": None,
        "host_bytes": None,
        "safe_concurrency": found.result.metrics["concurrency"] if found.result and found.is_safe else None,
        "concurrency_without_dram": found.without_dram and found.without_dram.metrics["concurrency"],
        "peak_concurrency": found.peak and found.peak.metrics["concurrency"],
        "peak_host_bytes": found.peak and found.peak.metrics["host_bytes"],
        "largest_host_bytes": found.largest_host_bytes,
        "limit": found.limit or None,
        "runs": search.runs,
        "error": None if isinstance(answer, Answer) else describe_error(answer),
    }
    if found.result is None:
        if (probe := search.any_result) is None:
            return row | {"warnings": []}
        return row | {name: probe.metrics[name] for name in _BASIS} | {"warnings": probe.point.warnings}
    row |= prices.costs(found.result) | found.result.metrics | {"concurrency": found.most}
    if row[_COST] is None:
        gpu = found.result.point.scenario.gpu.name
        row["warnings"] = [*row["warnings"], f"{gpu} has no price in the catalog; give --gpu-price."]
    return row


def _warnings(search: SearchRecord, texts: Sequence[str]) -> list[str]:
    """Those that arose in a run name their set-up."""
    if isinstance(answer := search.answer, BaseException):
        return [f"{search.name}: failed: {describe_error(answer)}"]
    runs = answer.result.runs if answer.result else ()
    of_runs = {text for run in runs for text in run.warnings.values()}
    return [f"{search.name}: {text}" if text in of_runs else text for text in texts]
