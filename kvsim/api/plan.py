"""`kvsim.plan`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from kvsim.api.plan_result import Plan
from kvsim.config.schema import SIZE_FORMS
from kvsim.report.text.console import progress_bar
from kvsim.scenario.keys import plain_setting
from kvsim.scenario.resolve import concurrencies
from kvsim.studies import grid
from kvsim.studies.execute import map_on_threads, raise_if_all_failed
from kvsim.studies.planner.objective import Prices, Targets
from kvsim.studies.planner.setup_search import CONCURRENCIES, FEW_SESSIONS, Answer, Planner
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, warn
from kvsim.util.fields import located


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
    planners = list(_planners(scenarios, concurrency, settings, vary, targets, workloads, *runs))
    firsts = [planner.scenario(planner.concurrencies[0]) for planner in planners]
    prices.check_names({scenario.gpu.name for scenario in firsts})
    for planner, scenario in zip(planners, firsts, strict=True):
        workloads.traces(scenario, planner.draws)  # here, so that the threads only read them
    answers = _search_all(planners, threads)
    raise_if_all_failed(answers)
    made = Plan(planners, answers, targets, prices)
    warn(*made._warnings())
    return made


def _planners(
    scenarios: Sequence[grid.Sources],
    concurrency: grid.Concurrencies | None,
    settings: grid.Settings | None,
    vary: grid.Settings | None,
    targets: Targets,
    workloads: Workloads,
    seeds: int,
    ensemble: int,
) -> Iterator[Planner]:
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
            yield Planner(
                name, source, settings, raw, plain, loads, guess, sizes, targets, workloads, seeds, ensemble
            )


def _search_all(planners: Sequence[Planner], threads: int | None) -> list[Answer | BaseException]:
    def work(index: int, check_stop: Callable[[], None]) -> Answer:
        return planners[index].search(lambda _share: check_stop())

    answers: dict[int, Answer | BaseException] = {}
    with (
        progress_bar("searching", len(planners) if len(planners) > 1 else None) as advance,
        closing(map_on_threads(work, range(len(planners)), threads)) as futures,
    ):
        for index, future in futures:
            answers[index] = future.exception() or future.result()
            advance(1)
    return [answers[index] for index in range(len(planners))]
