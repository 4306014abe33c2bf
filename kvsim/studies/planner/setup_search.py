"""The search for one set-up: the greatest load with the largest tier, then the least DRAM that holds it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from kvsim.config.scenario import Scenario
from kvsim.scenario.sources import Source
from kvsim.simulation.job import Job
from kvsim.simulation.point import Point, member_draws
from kvsim.spec import ClosedLoad, OpenLoad
from kvsim.studies.evaluate import Evaluator, PointResult
from kvsim.studies.grid import Cell, Settings, setup_name
from kvsim.studies.planner.bottleneck import bottleneck, bottleneck_text
from kvsim.studies.planner.objective import Targets, members_needed
from kvsim.studies.planner.runner import Runs, fresh_job
from kvsim.studies.planner.search import last_holding
from kvsim.util.errors import InputError
from kvsim.util.once import Once

RUNGS_PER_DOUBLING = 8
CONCURRENCIES = (*range(1, 8), *(step << power for power in range(11) for step in range(8, 16)), 2**14)
RATES = tuple(float(f"{2 ** (step / RUNGS_PER_DOUBLING):.3g}") for step in range(-80, 105))
SIZES_BYTES = tuple(125 * 10**9 * n for n in (1, *(step << power for power in range(13) for step in (2, 3))))
FRESH_SEEDS = 2
FEW_SESSIONS = 16  # up to here a few sessions decide the percentiles, and a miss says little of higher loads

Kind = Literal["concurrency", "rate"]
Amount = float | None  # of a kind of load, or None for the trace's own timestamps
Size = int | None  # bytes, or None for the scenario's own tier
Probes = dict[tuple[Amount, Size, int], PointResult | InputError]  # by load, size and trial


@dataclass(frozen=True)
class Answer:
    result: PointResult | None  # the point that is advised and priced; None if nothing meets the targets
    limit: str  # what goes wrong past `most`, or at the closest miss if nothing meets the targets
    most: Amount = None  # the load at the edge, with the tier of `result`
    is_safe: bool = False  # whether `result` holds in the trials too. If nothing does, it is the edge itself
    without_dram: PointResult | None = None
    largest_host_bytes: int | None = None  # 0 if no tier was tried
    peak: PointResult | None = None  # the greatest load with any tier, and the least DRAM for it
    bottleneck: str | None = None  # behind `limit`
    short_of: str = ""  # the same in words


@dataclass(frozen=True)
class SearchRecord:
    """What was tried for one set-up, and what came of it. The fields are those of its `Planner`."""

    scenario: str
    varied: Settings
    options: Settings
    kind: Kind
    loads: Sequence[Amount]
    sizes: Sequence[int] | None
    largest: Size
    ensemble: int
    trials: int
    needed_trials: int
    probes: Probes
    runs: int
    answer: Answer | BaseException

    @property
    def name(self) -> str:
        return setup_name(self.scenario, self.varied)

    @property
    def any_result(self) -> PointResult | None:
        """One of the runs, to say what an answer of "no" rests on."""
        return next((probe for probe in self.probes.values() if isinstance(probe, PointResult)), None)


@dataclass
class Planner:
    name: str
    source: Source
    settings: Settings | None
    raw_varied: Settings
    varied: Settings  # in canonical form
    options: Settings  # by dotted key: all that the command lays over the source
    kind: Kind
    loads: Sequence[Amount]  # ascending
    first_guess: float
    sizes: Sequence[int] | None  # ascending; None for `SIZES_BYTES` up to the scenario's own tier
    targets: Targets
    evaluator: Evaluator
    probes: Probes = field(default_factory=dict)
    runner: Runs = field(init=False)
    _job_keys: set[str] = field(default_factory=set)
    _failed_trials: list[int] = field(default_factory=list)  # the latest first
    # Shared with the copies that `anew` makes.
    _points: Once[Point | InputError] = field(default_factory=Once)
    _fresh_jobs: Once[Job] = field(default_factory=Once)
    _stretches: Once[list[range]] = field(default_factory=Once)

    def anew(self) -> "Planner":
        """As it was before its search. What it does leaves this one as it is."""
        return replace(self, probes={}, _job_keys=set(), _failed_trials=[])

    def search(self, runner: Runs) -> Answer:
        self.runner = runner
        largest = self.largest
        most = self._greatest_load(largest, self.first_guess)
        if all(isinstance(probe, InputError) for probe in self.probes.values()):
            raise next(probe for probe in self.probes.values() if isinstance(probe, InputError))
        bare = None
        if self.sizes is None or self.sizes[0] == 0:
            bare = self._greatest_load(0, self.loads[most or 0] or 0)
        # A tier on a slow link can do harm.
        found = [rung for rung in (most, bare) if rung is not None]
        if not found:
            closest = self._closest_miss()
            failure, tried = self._failure(*closest), self._tried_bytes(closest[0])
            name, words = self._bottleneck(*closest)
            return Answer(None, failure, largest_host_bytes=tried, bottleneck=name, short_of=words)
        rung = max(found)
        size = 0 if rung == bare else self._least_size(rung, largest, self._holds)
        # Noise can let a smaller tier pass where the largest just failed.
        while enough := [each for each in (size, largest) if self._holds(rung + 1, each)]:
            rung += 1
            size = self._least_size(rung, enough[0], self._holds)
        peak, edge = self._result(rung, size), rung
        safe, size = self._safe_answer(rung, size)
        if safe is not None:
            is_spare = bare is not None and safe <= bare and self._is_safe(safe, 0)
            size = 0 if is_spare else self._least_size(safe, size, self._is_safe)
            edge = last_holding(lambda at: self._holds(at, size), range(safe, rung + 1), rung, 2) or safe
        is_last = edge + 1 == len(self.loads)
        beyond = edge + 1, largest if edge == rung else size
        return Answer(
            self._ranged_result(edge if safe is None else safe, size),
            "" if is_last else self._failure(*beyond),
            self.loads[edge],
            safe is not None,
            None if bare is None else self._result(bare, 0),
            self._tried_bytes(rung),
            peak,
            *((None, "") if is_last else self._bottleneck(*beyond)),
        )

    def record(self, answer: Answer | BaseException) -> SearchRecord:
        return SearchRecord(
            scenario=self.name,
            varied=self.varied,
            options=self.options,
            kind=self.kind,
            loads=self.loads,
            sizes=self.sizes,
            largest=self.largest,
            ensemble=self.ensemble,
            trials=self.trials,
            needed_trials=self.needed_trials,
            probes=self.probes,
            runs=len(self._job_keys),
            answer=answer,
        )

    @property
    def ensemble(self) -> int:
        return self.evaluator.ensemble

    @property
    def start(self) -> Amount:
        """The load that is tried first."""
        return next((amount for amount in self.loads if (amount or 0) >= self.first_guess), self.loads[-1])

    @property
    def largest(self) -> Size:
        return self.sizes[-1] if self.sizes else None

    @property
    def trials(self) -> int:
        """The further runs that test an answer: the ensemble's members, or else fresh seeds."""
        return self.ensemble or FRESH_SEEDS

    @property
    def needed_trials(self) -> int:
        return members_needed(self.trials)

    @property
    def draws(self) -> int:
        """Of a generated workload, for the seeds and the trials."""
        seeds = self.evaluator.seeds
        return max(seeds, member_draws(self.ensemble)) if self.ensemble else seeds + FRESH_SEEDS

    def scenario(self, amount: Amount, more: Settings | None = None) -> Scenario:
        load = ClosedLoad(int(amount)) if amount and self.kind == "concurrency" else OpenLoad(amount)
        return self.evaluator.workloads.resolve(
            self.source, load, self.settings, {**self.raw_varied, **(more or {})}
        )

    def _greatest_load(self, size: Size, guess: float) -> int | None:
        loads = [amount or 0 for amount in self.loads]
        start, few = bisect_left(loads, guess), bisect_right(loads, FEW_SESSIONS * (self.kind != "rate")) - 1
        stride = RUNGS_PER_DOUBLING if len(loads) > 2 * RUNGS_PER_DOUBLING else len(loads)

        def holds(rung: int) -> bool:
            return self._holds(rung, size)

        for rungs in reversed(self._stretches.get((), self._find_stretches)):
            inside = min(max(start, rungs[0]), rungs[-1])
            found = last_holding(holds, rungs, inside, stride)
            # Neither a low answer nor "none" is believed while a load near it is untried.
            lowest, highest = (rungs[0], max(few, inside + stride)) if found is None else (found + 1, few)
            held = next(filter(holds, reversed(range(lowest, min(highest + 1, rungs.stop)))), None)
            if held is not None:
                return last_holding(holds, range(held, rungs.stop), held, stride)
            if found is not None:
                return found
        return None

    def _find_stretches(self) -> list[range]:
        """Runs of rungs with equal settings. Where `[[points]]` add GPUs, more sessions can be the easier load."""

        def settings(rung: int) -> Settings:
            return self.scenario(self.loads[rung]).settings | {f"workload.{self.kind}": None}

        groups = (list(members) for _, members in groupby(range(len(self.loads)), settings))
        return [range(rungs[0], rungs[-1] + 1) for rungs in groups]

    def _least_size(self, rung: int, enough: Size, holds: Callable[[int, Size], bool]) -> Size:
        sizes: list[Size] = list(self.sizes or ())
        if not sizes:
            own = self._point(self.loads[rung], None).deployed.host_bytes
            sizes = [*(size for size in SIZES_BYTES if size < 0.95 * own), None]
        sizes = sizes[sizes.index(enough) :: -1] if enough in sizes else [enough]
        return sizes[last_holding(lambda at: holds(rung, sizes[at]), range(len(sizes)), 0, len(sizes)) or 0]

    def _safe_answer(self, edge: int, size: Size) -> tuple[int | None, Size]:
        """The greatest load that holds if the cliff comes early: with the edge's tier, or the largest if that helps."""
        safe = last_holding(lambda rung: self._is_safe(rung, size), range(edge + 1), edge, 2, look_ahead=0)
        if safe == edge or not self.ensemble or not self._holds(edge, self.largest):
            return safe, size
        above = range(0 if safe is None else safe + 1, edge + 1)
        start = edge if safe is None else safe + 1
        more = last_holding(lambda rung: self._is_safe(rung, self.largest), above, start, 2, look_ahead=0)
        return (safe, size) if more is None else (more, self.largest)

    def _is_safe(self, rung: int, size: Size) -> bool:
        """The search stops at a lucky run as readily as at a good one, and the model itself may be off."""
        if not self._holds(rung, size):
            return False
        held, failed = 0, 0
        for trial in dict.fromkeys([*self._failed_trials, *range(1, self.trials + 1)]):
            if self._holds(rung, size, trial):
                held += 1
            else:
                failed += 1
                self._failed_trials.insert(0, trial)
            if held >= self.needed_trials or failed > self.trials - self.needed_trials:
                break
        return held >= self.needed_trials

    def _holds(self, rung: int, size: Size, trial: int = 0) -> bool:
        if rung == len(self.loads):
            return False
        probe = self._probe(rung, size, trial)
        return isinstance(probe, PointResult) and not self.targets.misses(probe.metrics)

    def _closest_miss(self) -> tuple[int, Size]:
        def distance(key: tuple[Amount, Size, int]) -> tuple[float, float]:
            probe = self.probes[key]
            shortfall = self.targets.shortfall(probe.metrics) if isinstance(probe, PointResult) else math.inf
            return shortfall, key[0] or 0

        amount, size, _ = min(self.probes, key=distance)
        return self.loads.index(amount), size

    def _tried_bytes(self, rung: int) -> int:
        probe = self._probe(rung, self.largest)
        return probe.metrics["host_bytes"] if isinstance(probe, PointResult) else 0

    def _failure(self, rung: int, size: Size) -> str:
        probe, amount = self._probe(rung, size), self.loads[rung]
        reason = " and ".join(self.targets.misses(probe.metrics)) if isinstance(probe, PointResult) else probe
        return f"at {amount:g}, {reason}" if amount else str(reason)

    def _bottleneck(self, rung: int, size: Size) -> tuple[str | None, str]:
        probe = self._probe(rung, size)
        if not isinstance(probe, PointResult):
            return None, ""
        return bottleneck(probe, self.targets), bottleneck_text(probe, self.targets)

    def _result(self, rung: int, size: Size, trial: int = 0) -> PointResult:
        probe = self._probe(rung, size, trial)
        if isinstance(probe, InputError):
            raise probe
        return probe

    def _ranged_result(self, rung: int, size: Size) -> PointResult:
        self.runner.start(self._point(self.loads[rung], size).members)
        plain, *members = (self._result(rung, size, trial) for trial in range(self.ensemble + 1))
        return PointResult(plain.point, plain.runs, [member.runs[0] for member in members])

    def _probe(self, rung: int, size: Size, trial: int = 0) -> PointResult | InputError:
        """Trials count from 1."""
        key = (self.loads[rung], size, trial)
        if key not in self.probes:
            try:
                self.probes[key] = self._simulate(*key)
            except InputError as error:
                self.probes[key] = error
        return self.probes[key]

    def _simulate(self, amount: Amount, size: Size, trial: int) -> PointResult:
        point = self._point(amount, size)
        jobs = [self._trial(point, trial)] if trial else point.jobs
        self._job_keys.update(job.key for job in jobs)
        return self.runner.evaluate(point, jobs)

    def _point(self, amount: Amount, size: Size) -> Point:
        def prepare() -> Point | InputError:
            scenario = self.scenario(amount, {} if size is None else {"host.size": size})
            return self.evaluator.prepare(Cell(self.name, self.source, scenario, self.varied))

        if isinstance(point := self._points.get((amount, size), prepare), InputError):
            raise point
        return point

    def _trial(self, point: Point, trial: int) -> Job:
        if self.ensemble:
            return point.members[trial - 1]
        return self._fresh_jobs.get((point, trial), lambda: fresh_job(self.evaluator, point, trial))
