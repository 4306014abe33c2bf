"""A plan for a fleet: the searches for each demand, the best few fleets that they find, and a row for each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from kvsim.simulation.point import Point
from kvsim.studies.describe import layout_text, router_text
from kvsim.studies.evaluate import Evaluator, PointResult, describe_error, raise_if_all_failed
from kvsim.studies.grid import setup_name
from kvsim.studies.planner.bottleneck import bottleneck, bottleneck_text
from kvsim.studies.planner.candidates import CONCURRENCY, RATE, Demand, Fleet, Space
from kvsim.studies.planner.fleet import FleetSearch
from kvsim.studies.planner.lookahead import looking_ahead
from kvsim.studies.planner.objective import BASIS, Targets
from kvsim.studies.planner.runner import Runner, Runs
from kvsim.studies.planner.trials import FRESH_SEEDS
from kvsim.studies.prices import Prices, unpriced_warning
from kvsim.util.errors import InputError
from kvsim.util.grouping import group

FINALISTS = 3
_DOUBLED_SEEDS = 3  # each of these runs costs two, and a larger fleet varies less
_MODEL_ERROR = 0.08  # of a fleet's size: the first step towards one that allows for it
_FRONTIER_SIZES = (0.8, 1.25, 1.6)  # of the answer's

T = TypeVar("T")
Row = dict[str, Any]


@dataclass(frozen=True)
class Miss:
    """A fleet that falls short, and why."""

    layout: str
    reason: str
    bottleneck: str | None  # None if it cannot run
    short_of: str = ""  # the same in words

    def __str__(self) -> str:
        return f"with {self.layout}, {self.reason}"


@dataclass(eq=False)
class Answer:
    """A fleet that was sized, or with no `fleet`, a set-up of which none serves the demand."""

    search: FleetSearch
    fleet: Fleet | None = None
    result: PointResult | None = None
    has_margin: bool = False
    limit: Miss | None = None  # the next size down, or the closest miss
    lacks: Miss | None = None  # its size at the winner's cost
    safe: PointResult | None = None  # the size that allows for the model's error
    doubled: PointResult | None = None  # the size for twice the demand
    error: BaseException | None = None

    @property
    def cost(self) -> float:
        return self.search.cost(self.fleet) if self.fleet else math.inf


@dataclass(eq=False)
class DemandRecord:
    demand: Demand
    searches: list[FleetSearch]
    answers: list[Answer] = field(default_factory=list)  # the best first

    @property
    def skipped(self) -> dict[str, str]:
        """Each layout that was ruled out unsimulated, with the reason."""
        return {
            f"{self.label(search.space)} {layout}".strip(): reason
            for search in self.searches
            for layout, reason in search.space.skipped.items()
            # P/D repeats most of what [serving] has said.
            if not (search.space.is_split and self._is_said(search.space, layout.partition(" ")[2]))
        }

    def label(self, space: Space) -> str:
        """What tells its set-up from the others, if there are any."""
        is_one_scenario = len({search.space.name for search in self.searches}) == 1
        return setup_name(space.name, space.varied, is_one_scenario=is_one_scenario)

    def _is_said(self, split: Space, layout: str) -> bool:
        spaces = (search.space for search in self.searches)
        return any(space.setup == split.setup and layout in space.skipped for space in spaces)


class FleetRecord:
    """`rows` has one for each answer of each demand."""

    def __init__(self, demands: Sequence[DemandRecord], targets: Targets, prices: Prices) -> None:
        self.demands, self.targets, self.prices = tuple(demands), targets, prices
        self.answers = [answer for each in demands for answer in each.answers]
        self.varied_keys = tuple(demands[0].searches[0].space.varied)
        self.runs = len({key for each in demands for search in each.searches for key in search.job_keys})
        rows = [row for each in demands for row in _rows(each)]
        names = dict.fromkeys(name for row in rows for name in row)
        self.rows: list[Row] = [names | row for row in rows]

    @property
    def best(self) -> PointResult | None:
        """Of several demands, that for the greatest."""
        return self.demands[-1].answers[0].result

    @property
    def points(self) -> list[Point]:
        """Those of the answers, and for a set-up that has none, one that it tried."""
        found = (each.result.point if each.result else _any_point(each.search) for each in self.answers)
        return [point for point in found if point]

    @cached_property
    def probe_rows(self) -> list[Row]:
        """One for each distinct run of a fleet at a demand that was asked for, or at a pilot's."""
        searches = (
            each for record in self.demands for search in record.searches for each in (search, search.pilot)
        )
        distinct = {id(run): row for search in searches if search for run, _, row in _probe_rows(search)}
        return list(distinct.values())

    def tried(self, record: DemandRecord) -> list[Row]:
        """The valid runs at a demand on the scenario's own seeds, from the cheapest, with their `candidate`.

        One that `is_cheaper` than the answer and meets the targets has failed on other seeds.
        """
        rows = {
            id(run): row
            | {"candidate": (at, fleet.candidate), "is_cheaper": search.cost(fleet) < record.answers[0].cost}
            for at, search in enumerate(record.searches)
            for run, fleet, row in _probe_rows(search)
        }
        valid = (row for row in rows.values() if row["valid"] and not row["trial"])
        return sorted(valid, key=lambda row: (row["dollars_per_hour"] or row["gpus"], row["p90_wait_s"]))

    def frontier(self, record: DemandRecord) -> list[Row]:
        """The fleets that no cheaper one matches in how near it comes to the targets."""
        rows: list[Row] = []
        for row in self.tried(record):
            if not rows or self.targets.shortfall(row) < self.targets.shortfall(rows[-1]):
                rows.append(row)
        return rows

    @cached_property
    def verdict(self) -> str:
        from kvsim.studies.planner.fleet_verdict import verdict

        return "\n".join(text for record in self.demands for text in verdict(record))

    @cached_property
    def warnings(self) -> list[str]:
        """Those of each demand's answer, and the errors. The fleets that lost are of no concern."""
        winners = {id(record.answers[0]) for record in self.demands}
        texts = list(self.targets.warnings)
        for answer, row in zip(self.answers, self.rows, strict=True):
            if answer.error:
                texts.append(f"{answer.search.space.setup}: failed: {row['error']}")
            elif id(answer) in winners:
                texts += row["warnings"]
        return list(dict.fromkeys(texts))


def plan_fleets(
    asked: Sequence[tuple[Space, Demand]],
    targets: Targets,
    prices: Prices,
    evaluator: Evaluator,
    runner: Runner,
) -> FleetRecord:
    searches = [
        FleetSearch(replace(space, skipped={}), demand, targets, prices, evaluator, runner)
        for space, demand in asked
    ]
    errors = dict(zip(searches, runner.each(FleetSearch.survey, searches), strict=True))

    def rehearse(runs: Runs) -> None:
        _search({search.anew(runs): error for search, error in errors.items()}, runs)

    with looking_ahead(runner, rehearse):
        return FleetRecord(_search(errors, runner), targets, prices)


def _search(surveyed: dict[FleetSearch, BaseException | None], runs: Runs) -> list[DemandRecord]:
    """Each search comes with the error of its survey."""
    sound = [search for search, error in surveyed.items() if not error]
    errors = surveyed | dict(zip(sound, runs.each(FleetSearch.find, sound), strict=True))
    raise_if_all_failed(list(errors.values()))
    by_demand = group(errors, lambda search: search.demand)
    records = [DemandRecord(demand, by_demand[demand]) for demand in sorted(by_demand)]
    _all(runs, lambda record: _decide(record, errors, runs), records)
    return records


def check_prices(spaces: Sequence[Space], prices: Prices) -> None:
    gpus = {space.scenario.gpu.name: space.scenario.gpu for space in spaces}
    prices.check_names(set(gpus))
    if len(gpus) > 1 and (unpriced := [name for name, gpu in gpus.items() if prices.of_gpu(gpu) is None]):
        raise InputError(
            f"{unpriced[0]} has no price in the catalog, so its fleets cannot be ranked against the others. "
            f"Give one, as in --gpu-price {unpriced[0]}=2."
        )


def _all(runs: Runs, work: Callable[[T], object], items: Sequence[T]) -> None:
    if error := next(filter(None, runs.each(work, items)), None):
        raise error


def _decide(record: DemandRecord, errors: dict[FleetSearch, BaseException | None], runs: Runs) -> None:
    found = [search for search in record.searches if search.explored and not errors[search]]
    least = min((search.cost(search.confirmed[0]) for search in found if search.confirmed), default=math.inf)
    contenders = [search for search in found if search.explored and search.cost(search.explored) <= least]
    _all(runs, lambda search: search.confirm_rivals(max(FINALISTS - len(found), 1)), contenders)
    answers = [
        Answer(search, fleet, has_margin=bool(search.confirmed))
        for search in found
        for fleet in search.confirmed or filter(None, [search.explored])
    ]
    answers.sort(key=lambda answer: (not answer.has_margin, answer.cost))
    if answers:
        _explain(answers)
    for members in group(record.searches, lambda search: search.space.setup).values():
        if not any(search in found for search in members):
            answers.append(_no_answer(members, errors[members[0]]))
    record.answers = answers


def _explain(answers: Sequence[Answer]) -> None:
    winner, *others = answers
    search, fleet = winner.search, winner.fleet
    assert fleet
    for answer in answers:
        assert answer.fleet
        answer.limit = _limit(answer.search, answer.fleet)
        answer.result = (
            answer.search.ranged(fleet) if answer is winner else _result(answer.search, answer.fleet)
        )
    sizes = [search.resized(fleet, factor) for factor in _FRONTIER_SIZES]
    search.start((each, 0) for each in sizes)

    def double() -> None:
        twice = search.at(search.demand.scaled(2), _DOUBLED_SEEDS)
        winner.doubled = _result_of_any(twice, twice.least_confirmed(search.resized(fleet, 2)))

    def allow_for_error() -> None:
        if search.evaluator.ensemble:
            winner.safe = _result_of_any(search, search.grown(fleet, search.is_safe, _MODEL_ERROR))
        for each in sizes:
            search.probe(each)
        for answer in others:
            answer.lacks = _lacks(answer, winner.cost)

    _all(search.runner, lambda work: work(), [double, allow_for_error])


def _result(search: FleetSearch, fleet: Fleet) -> PointResult:
    probe = search.probe(fleet)
    assert isinstance(probe, PointResult)
    return probe


def _result_of_any(search: FleetSearch, fleet: Fleet | None) -> PointResult | None:
    return _result(search, fleet) if fleet else None


def _any_point(search: FleetSearch) -> Point | None:
    return next((point for point in search.points.values() if isinstance(point, Point)), None)


def _miss(search: FleetSearch, fleet: Fleet) -> Miss:
    """By its worst run as modelled."""
    trials = [trial for trial in range(FRESH_SEEDS + 1) if not trial or (fleet, trial) in search.probes]
    worst = max(trials, key=lambda trial: search.shortfall(fleet, trial))
    if isinstance(probe := search.probe(fleet, worst), InputError):
        return Miss(" + ".join(map(str, fleet.candidate.layouts)), probe.reason, None)
    reason = " and ".join(search.targets.misses(probe.metrics))
    if not reason:
        reason = "the targets are met too narrowly for the spread between seeds"
    elif worst:
        reason += " on a fresh seed"
    return Miss(
        layout_text(probe.point),
        reason,
        bottleneck(probe, search.targets),
        bottleneck_text(probe, search.targets),
    )


def _limit(search: FleetSearch, fleet: Fleet) -> Miss | None:
    """Why the next size down is not the answer. None if there is none."""
    own = search.least_cost(fleet)
    smaller = [
        other
        for other, trial in search.probes
        if not trial and other.candidate == fleet.candidate and search.least_cost(other) < own
    ]
    if not smaller and (less := search.affordable(fleet.candidate, fleet.role_gpus, own)):
        smaller = [less]
    failing = (
        each for each in sorted(smaller, key=search.least_cost, reverse=True) if not search.is_confirmed(each)
    )
    return next((_miss(search, each) for each in failing), None)


def _lacks(answer: Answer, budget: float) -> Miss | None:
    search, fleet = answer.search, answer.fleet
    assert fleet
    if answer.cost <= budget:
        return None
    rival = search.affordable(fleet.candidate, fleet.role_gpus, math.nextafter(budget, math.inf))
    return _miss(search, rival) if rival and not search.is_confirmed(rival) else None


def _no_answer(searches: Sequence[FleetSearch], error: BaseException | None) -> Answer:
    scouts = [search.pilot or search for search in searches]
    tried = [(scout, fleet) for scout in scouts for fleet, trial in scout.probes if not trial]
    if error or not tried:
        return Answer(searches[0], error=error)
    scout, fleet = min(tried, key=lambda pair: (pair[0].shortfall(pair[1]), pair[1].gpus))
    return Answer(searches[scouts.index(scout)], limit=_miss(scout, fleet))


def _describe(search: FleetSearch, fleet: Fleet, result: PointResult) -> Row:
    point = result.point
    prefill, decode = fleet.workers if fleet.workers[1:] else (None, None)
    return {
        "layout": layout_text(point),
        "router": router_text(point),
        "workers": sum(fleet.workers),
        "prefill_workers": prefill,
        "decode_workers": decode,
        "gpus": fleet.gpus,
        "nodes": math.ceil(fleet.gpus / point.scenario.gpu.gpus_per_node),
        **search.prices.costs(result),
        "settings": search.space.settings(fleet, search.demand),
    }


def _probe_rows(search: FleetSearch) -> Iterator[tuple[object, Fleet, Row]]:
    for (fleet, trial), probe in search.probes.items():
        if isinstance(probe, PointResult):
            misses = search.targets.misses(probe.metrics)
            judged = {
                "trial": trial,
                "meets_targets": not misses,
                "limit": " and ".join(misses) or None,
                "limited_by": bottleneck(probe, search.targets) if misses else None,
            }
            yield probe.runs[0], fleet, probe.metrics | _describe(search, fleet, probe) | judged


def _rows(record: DemandRecord) -> Iterator[Row]:
    runs = len({key for search in record.searches for key in search.job_keys})
    skipped = [f"{layout}: {reason}" for layout, reason in record.skipped.items()]
    for answer in record.answers:
        search, is_first = answer.search, answer is record.answers[0]
        row: Row = {
            "scenario": search.space.name,
            **search.space.varied,
            "meets_targets": answer.result is not None,
            "has_margin": answer.has_margin,
            "concurrency": record.demand.settings.get(CONCURRENCY),
            "rate": record.demand.settings.get(RATE),
            **dict.fromkeys(("layout", "workers", "gpus", "dollars_per_session_hour", "settings")),
        }
        if answer.fleet and answer.result:
            row |= _describe(search, answer.fleet, answer.result)
        for name, sized in (("safe", answer.safe), ("doubled", answer.doubled)):
            deployment = sized and sized.point.deployed.deployment
            row[f"{name}_workers"] = deployment and sum(role.workers for role in deployment.roles)
            row[f"{name}_gpus"] = deployment and deployment.gpus
            row[f"{name}_dollars_per_hour"] = sized and search.prices.hourly(sized)
        row |= {
            "limit": answer.limit and str(answer.limit),
            "limited_by": answer.limit and answer.limit.bottleneck,
            "lacks": answer.lacks and str(answer.lacks),
            # On the first row alone, so that a column's sum is the plan's.
            "skipped": skipped * is_first,
            "runs": runs * is_first,
            "error": answer.error and describe_error(answer.error),
            "warnings": [],
        }
        if answer.result:
            row |= answer.result.metrics
            if row["dollars_per_hour"] is None:
                row["warnings"] = [*row["warnings"], unpriced_warning(search.space.scenario.gpu)]
        elif point := _any_point(search):
            row |= {name: point.labels()[name] for name in BASIS} | {"warnings": point.warnings}
        yield row | {"warnings": [*search.targets.warnings, *row["warnings"]]}
