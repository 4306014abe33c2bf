"""A plan: the set-ups that are asked about, the search that suits them, and for given deployments a row each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.config.schema import HOST_SIZE_FORMS
from kvsim.scenario.keys import plain_setting
from kvsim.scenario.resolve import concurrencies, rates
from kvsim.scenario.sources import Source
from kvsim.simulation.point import Point, member_draws
from kvsim.spec import OfferedLoad
from kvsim.studies import grid
from kvsim.studies.describe import layout_text
from kvsim.studies.evaluate import Evaluator, PointResult, describe_error, raise_if_all_failed
from kvsim.studies.planner.candidates import (
    CONCURRENCY,
    RATE,
    SPEEDUP,
    Demand,
    Space,
    dotted,
    spaces_of,
)
from kvsim.studies.planner.fleet_plan import FleetRecord, check_prices, plan_fleets
from kvsim.studies.planner.lookahead import looking_ahead
from kvsim.studies.planner.objective import BASIS, Targets
from kvsim.studies.planner.runner import Runner, Runs
from kvsim.studies.planner.setup_search import (
    CONCURRENCIES,
    FEW_SESSIONS,
    RATES,
    Amount,
    Answer,
    Kind,
    Planner,
    SearchRecord,
)
from kvsim.studies.planner.verdict import verdict
from kvsim.studies.prices import COST_UNITS, SESSION_HOUR, Prices, cost_metric, unpriced_warning
from kvsim.trace.sessions import has_one_clock
from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_table


class PlanRecord:
    """`rows` has one for each of `searches`."""

    def __init__(self, searches: Sequence[SearchRecord], targets: Targets, prices: Prices) -> None:
        self.searches, self.targets, self.prices = tuple(searches), targets, prices
        self.varied_keys = tuple(searches[0].varied)
        self.runs = sum(search.runs for search in searches)
        rows = [_row(search, prices) for search in searches]
        names = dict.fromkeys(name for row in rows for name in row)
        self.rows: list[dict[str, Any]] = [
            names | row | {"warnings": [*targets.warnings, *row["warnings"]]} for row in rows
        ]
        self.cost = cost_metric(self.rows)

    @property
    def best(self) -> PointResult | None:
        """The cheapest answer, and one with a margin before any without."""
        answers = [
            (not answer.is_safe, row[self.cost] or math.inf, at, answer.result)
            for at, (search, row) in enumerate(zip(self.searches, self.rows, strict=True))
            if isinstance(answer := search.answer, Answer) and answer.result
        ]
        return min(answers)[-1] if answers else None

    @property
    def points(self) -> list[Point]:
        """Those of the answers, and for a set-up that has none, one that it tried."""
        results = (getattr(search.answer, "result", None) or search.any_result for search in self.searches)
        return [result.point for result in results if result]

    @property
    def probe_rows(self) -> list[dict[str, Any]]:
        """One for each distinct point that was run."""
        distinct = {
            (at, id(probe.runs[0])): probe.metrics | {"trial": trial}
            for at, search in enumerate(self.searches)
            for (*_, trial), probe in search.probes.items()
            if isinstance(probe, PointResult)
        }
        return [row | {"meets_targets": not self.targets.misses(row)} for row in distinct.values()]

    @cached_property
    def verdict(self) -> str:
        return "\n".join(
            verdict(self.searches, [row.get(self.cost) for row in self.rows], COST_UNITS[self.cost])
        )

    @cached_property
    def warnings(self) -> list[str]:
        """Those of the answers. The points on the way to them are of no concern."""
        pairs = zip(self.searches, self.rows, strict=True)
        return list(
            dict.fromkeys(text for search, row in pairs for text in _warnings(search, row["warnings"]))
        )


@dataclass(frozen=True, eq=False)
class Setup:
    """A scenario with one combination of `--vary`."""

    name: str
    source: Source
    raw_varied: grid.Settings
    varied: grid.Settings  # in canonical form
    scenario: Scenario


class Question:
    """What a plan is asked, checked and with its traces read. The arguments are those of `kvsim.plan`."""

    def __init__(
        self,
        sources: Sequence[Source],
        concurrency: grid.Concurrencies | None,
        rate: grid.Rates | None,
        settings: grid.Settings | None,
        vary: grid.Settings | None,
        pd: bool | None,
        targets: Targets,
        prices: Prices,
        evaluator: Evaluator,
    ) -> None:
        self.settings, self.targets, self.prices, self.evaluator = settings, targets, prices, evaluator
        axes, concurrency = grid.parse_axes(vary, concurrency)
        self.loads = grid.parse_loads(concurrency, grid.pop_rates(axes, rate))
        grid.check_grid_size(len(sources) * math.prod(map(len, axes.values())))
        self.setups = self._setups(sources, axes, grid.TIER_SIZE_KEYS)
        self.is_fleet = any(setup.scenario.auto_keys for setup in self.setups)
        self.sizes = {
            key: axes[key]
            for key in (grid.TIER_SIZE_KEYS if self.is_fleet else HOST_SIZE_FORMS)
            if key in axes
        }
        self.spaces: list[tuple[Space, Demand]] = []
        if self.is_fleet:
            self.spaces = [pair for setup in self.setups for pair in self._spaces(setup, pd)]
            check_prices([space for space, _ in self.spaces], prices)
        else:
            if pd:
                raise InputError(
                    '--pd: P/D is tried only in the search for a fleet; set serving.workers = "auto"'
                )
            self.setups = self._setups(sources, axes, HOST_SIZE_FORMS)
            prices.check_names({setup.scenario.gpu.name for setup in self.setups})
            for planner in self._planners(targets):
                # Here, so that the threads only read them.
                evaluator.workloads.traces(planner.scenario(planner.start), planner.draws)

    @property
    def files(self) -> list[str]:
        return sorted({file for setup in self.setups for file in setup.scenario.files})

    @property
    def plain(self) -> object:
        """Tells it from other questions. A file that it reads may have been edited."""
        evaluator, given = self.evaluator, self.evaluator.workloads.given
        options = [[setup.name, self._options(setup)] for setup in self.setups]
        tables = [setup.source for setup in self.setups if isinstance(setup.source, dict)]
        trace = given is not None and evaluator.workloads.traces(self.setups[0].scenario, 1)[0].fingerprint
        runs = [evaluator.seeds, evaluator.ensemble, len(self.spaces)]
        return [options, tables, trace, self.loads, self.sizes, self.targets, self.prices, runs]

    def answer(self, runner: Runner) -> "PlanRecord | FleetRecord":
        record = self._answer(self.targets, runner)
        if self.targets.is_speed_assumed and not any(row["meets_targets"] for row in record.rows):
            slower = self._answer(self.targets.at_any_speed(), runner)
            return slower if any(row["meets_targets"] for row in slower.rows) else record
        return record

    def _answer(self, targets: Targets, runner: Runner) -> "PlanRecord | FleetRecord":
        if self.is_fleet:
            return plan_fleets(self.spaces, targets, self.prices, self.evaluator, runner)
        planners = list(self._planners(targets))

        answers: dict[int, Answer] = {}

        def search(at: int) -> None:
            answers[at] = planners[at].search(runner)

        def rehearse(runs: Runs) -> None:
            runs.each(lambda planner: planner.anew().search(runs), planners)

        with looking_ahead(runner, rehearse):
            errors = runner.each(search, range(len(planners)))
        searches = [planner.record(errors[at] or answers[at]) for at, planner in enumerate(planners)]
        raise_if_all_failed([search.answer for search in searches])
        return PlanRecord(searches, targets, self.prices)

    def _setups(
        self, sources: Sequence[Source], axes: dict[str, list[Any]], searched: Sequence[str]
    ) -> list[Setup]:
        variants = grid.combinations({key: values for key, values in axes.items() if key not in searched})
        load, resolve = self.loads[0] if self.loads else None, self.evaluator.workloads.resolve
        return [
            Setup(name, source, raw, plain, resolve(source, load, self.settings, raw))
            for name, source in zip(grid.names_of(sources, self.settings), sources, strict=True)
            for raw, plain in variants
        ]

    def _options(self, setup: Setup) -> dict[str, Any]:
        """All that is laid over the source, but for the load."""
        given = {**dotted(parse_table(self.settings or {})), **dotted(setup.raw_varied)}
        scenario, path = setup.scenario, self.evaluator.workloads.path
        given |= dotted({"workload.trace": path} if "workload.trace" not in setup.raw_varied else {})
        for key in ("workload.trace_block_size", "workload.driver"):
            if key in scenario.origins and scenario.origins[key].label.startswith("--"):
                given[key] = scenario.settings[key]
        return {key: value for key, value in given.items() if key not in (CONCURRENCY, RATE)}

    def _planners(self, targets: Targets) -> Iterator[Planner]:
        if forms := self.sizes.keys() - {"host.size"}:
            raise InputError(
                f"--vary {min(forms)}: a plan chooses the tier's size; list sizes under host.size"
            )
        with located("--vary"):
            sizes = (
                sorted({plain_setting("host.size", size) for size in self.sizes.get("host.size", ())}) or None
            )
        for setup in self.setups:
            kind, loads, guess = self._ladder(setup)
            options = self._options(setup)
            if loads != [None] and "workload.driver" not in dotted(
                {**(self.settings or {}), **setup.raw_varied}
            ):
                options.pop("workload.driver", None)  # it stood for the timestamps, which a load replaces
            asked = setup.name, setup.source, self.settings, setup.raw_varied, setup.varied, options
            yield Planner(*asked, kind, loads, guess, sizes, targets, self.evaluator)

    def _ladder(self, setup: Setup) -> tuple[Kind, Sequence[Amount], float]:
        """The kind of load, the amounts to choose from, and where to start."""
        own_rates = rates(setup.source, self.settings)
        asked = sorted(load.concurrency or load.rate or 0 for load in self.loads)
        if self.loads[0].rate if self.loads else own_rates:
            return "rate", asked or RATES, max(own_rates, default=1.0)
        guess = max((FEW_SESSIONS, *concurrencies(setup.source, self.settings)))
        is_open = self.evaluator.workloads.is_open(setup.source, self.settings, setup.raw_varied, sizing=True)
        return "concurrency", asked or ([None] if is_open else CONCURRENCIES), guess

    def _spaces(self, setup: Setup, pd: bool | None) -> Iterator[tuple[Space, Demand]]:
        workloads, options = self.evaluator.workloads, self._options(setup)
        for load in self.loads or workloads.loads(setup.source, self.settings):
            scenario = workloads.resolve(setup.source, load, self.settings, setup.raw_varied)
            demand = self._demand(replace(setup, scenario=scenario), load)
            asked = setup.name, setup.source, scenario, options, setup.varied
            yield from ((space, demand) for space in spaces_of(*asked, self.sizes, workloads, pd))

    def _demand(self, setup: Setup, load: OfferedLoad) -> Demand:
        evaluator, scenario = self.evaluator, setup.scenario
        trace, *_ = evaluator.workloads.traces(
            scenario, max(evaluator.seeds, member_draws(evaluator.ensemble))
        )
        if load.concurrency:
            return Demand(CONCURRENCY, load.concurrency)
        if load.rate:
            return Demand(RATE, load.rate, "new sessions/s" if trace._sessions else "requests/s")
        # A generator's own times are nobody's demand.
        if scenario.workload.driver != "open-loop" and not (trace._kind == "real" and has_one_clock(trace)):
            raise InputError(f"{setup.name}: a fleet is sized for a demand. Give --concurrency or --rate.")
        return Demand(SPEEDUP, scenario.workload.speedup)


def _row(search: SearchRecord, prices: Prices) -> dict[str, Any]:
    answer, kind = search.answer, search.kind
    found = answer if isinstance(answer, Answer) else Answer(None, "")
    row = {
        "scenario": search.scenario,
        **search.varied,
        "meets_targets": found.result is not None,
        **dict.fromkeys(("concurrency", "rate", "host_bytes", "safe_concurrency")),
        f"safe_{kind}": found.result.metrics[kind] if found.result and found.is_safe else None,
        f"{kind}_without_dram": found.without_dram and found.without_dram.metrics[kind],
        f"peak_{kind}": found.peak and found.peak.metrics[kind],
        "peak_host_bytes": found.peak and found.peak.metrics["host_bytes"],
        "largest_host_bytes": found.largest_host_bytes,
        "limit": found.limit or None,
        "limited_by": found.bottleneck,
        **dict.fromkeys(("layout", "workers", "gpus", SESSION_HOUR, "settings")),
        "runs": search.runs,
        "error": None if isinstance(answer, Answer) else describe_error(answer),
    }
    if found.result is None:
        if (probe := search.any_result) is None:
            return row | {"warnings": []}
        return row | {name: probe.metrics[name] for name in BASIS} | {"warnings": probe.point.warnings}
    point = found.result.point
    row |= prices.costs(found.result) | found.result.metrics | {kind: found.most}
    row |= {
        "layout": layout_text(point),
        "workers": sum(role.workers for role in point.deployed.deployment.roles),
        "settings": _settings(search, point),
    }
    if row["dollars_per_hour"] is None:
        row["warnings"] = [*row["warnings"], unpriced_warning(point.scenario.gpu)]
    return row


def _settings(search: SearchRecord, point: Point) -> dict[str, Any]:
    scenario, settings = point.scenario, dict(search.options)
    if (origin := scenario.origins.get("host.size")) and origin.label == "--vary":
        settings = {key: value for key, value in settings.items() if key not in HOST_SIZE_FORMS}
        settings["host.size"] = scenario.host.size
    amount = scenario.rate if search.kind == "rate" else point.jobs[0].spec.concurrency
    return settings | dotted({f"workload.{search.kind}": amount})


def _warnings(search: SearchRecord, texts: Sequence[str]) -> list[str]:
    """Those that arose in a run name their set-up."""
    if isinstance(answer := search.answer, BaseException):
        return [f"{search.name}: failed: {describe_error(answer)}"]
    runs = answer.result.runs if answer.result else ()
    of_runs = {text for run in runs for text in run.warnings.values()}
    return [f"{search.name}: {text}" if text in of_runs else text for text in texts]
