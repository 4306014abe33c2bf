"""What is known of each fleet that a search tries: its cost, and whether it holds on each seed and ensemble member."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from kvsim.simulation.job import Job
from kvsim.simulation.point import Point
from kvsim.studies.evaluate import Evaluator, PointResult
from kvsim.studies.grid import Cell
from kvsim.studies.planner.candidates import Demand, Fleet, Space
from kvsim.studies.planner.objective import Targets, members_needed
from kvsim.studies.planner.runner import Runs, fresh_job
from kvsim.studies.prices import Prices
from kvsim.util.errors import InputError
from kvsim.util.once import Once

FRESH_SEEDS = 7
_SEED_BATCHES = (1, 2, 4)  # a fleet that fails mostly does so early, and the rest can run side by side
DEVIATIONS = 2.0  # of 8 runs: by Student's t, a further run lies below this bound 95% of the time

Probe = PointResult | InputError


@dataclass(eq=False)
class FleetTrials:
    space: Space
    demand: Demand
    targets: Targets
    prices: Prices
    evaluator: Evaluator
    runner: Runs
    fresh_seeds: int = FRESH_SEEDS
    # By fleet and trial: 0 is the scenario's own seeds, then come the fresh seeds, and then the ensemble's members.
    probes: dict[tuple[Fleet, int], Probe] = field(default_factory=dict)
    job_keys: set[str] = field(default_factory=set)
    points: dict[Fleet, Point | InputError] = field(default_factory=dict)
    _hard_trials: list[int] = field(default_factory=list)  # that have failed, the latest first
    # Shared with the searches that stem from this one.
    _deployed: Once[Point | InputError] = field(default_factory=Once)
    _fresh_jobs: Once[Job] = field(default_factory=Once)

    def point(self, fleet: Fleet) -> Point | InputError:
        if (point := self.points.get(fleet)) is None:
            point = self.points[fleet] = self._deployed.get((fleet, self.demand), lambda: self._deploy(fleet))
        return point

    def least_cost(self, fleet: Fleet) -> float:
        """Dollars an hour if it wears out no drive, which takes no run.

        A GPU that has no price counts as one dollar, which ranks its fleets among themselves.
        """
        if isinstance(point := self.point(fleet), InputError):
            return math.inf
        return fleet.gpus * self._gpu_price + self.prices.of_tiers(point)

    def cost(self, fleet: Fleet) -> float:
        """With the drives that it wears out on the scenario's own seeds."""
        point = self.point(fleet)
        if (
            isinstance(point, Point)
            and point.deployed.disk
            and isinstance(probe := self.probe(fleet), PointResult)
        ):
            return fleet.gpus * self._gpu_price + self.prices.of_worn_tiers(probe)
        return self.least_cost(fleet)

    def probe(self, fleet: Fleet, trial: int = 0) -> Probe:
        if (fleet, trial) not in self.probes:
            point = self.point(fleet)
            try:
                self.probes[fleet, trial] = (
                    point
                    if isinstance(point, InputError)
                    else self.runner.evaluate(point, self._jobs(point, trial))
                )
            except InputError as error:
                self.probes[fleet, trial] = error
        return self.probes[fleet, trial]

    def shortfall(self, fleet: Fleet, trial: int = 0) -> float:
        probe = self.probe(fleet, trial)
        return self.targets.shortfall(probe.metrics) if isinstance(probe, PointResult) else math.inf

    def holds(self, fleet: Fleet, trial: int = 0) -> bool:
        probe = self.probe(fleet, trial)
        return isinstance(probe, PointResult) and not self.targets.misses(probe.metrics)

    def is_confirmed(self, fleet: Fleet) -> bool:
        """Whether it holds on every fresh seed, and by enough for the spread among them."""
        if not self.holds(fleet):
            return False
        logs = [math.log(self.shortfall(fleet))]
        for batch in self._batches(fleet, range(1, self.fresh_seeds + 1)):
            if not all(self.holds(fleet, trial) for trial in batch):
                return False
            logs += [math.log(self.shortfall(fleet, trial)) for trial in batch]
            # The bound is reached by degrees, since a spread from few runs can be too high by chance.
            if fmean(logs) + DEVIATIONS * (len(logs) - 1) / FRESH_SEEDS * stdev(logs) > 0:
                return False
        return True

    def varies_by_seed(self, fleet: Fleet) -> bool:
        """Of a confirmed fleet. A log that is sent by its timestamps may leave nothing to chance."""
        return len({self.shortfall(fleet, trial) for trial in range(1, self.fresh_seeds + 1)}) > 1

    def is_safe(self, fleet: Fleet) -> bool:
        """Whether it holds if the model errs as far as its ranges allow."""
        may_fail = self.evaluator.ensemble - members_needed(self.evaluator.ensemble)
        for batch in self._batches(fleet, self._member_trials):
            if (may_fail := may_fail - sum(not self.holds(fleet, trial) for trial in batch)) < 0:
                return False
        return True

    def ranged(self, fleet: Fleet) -> PointResult:
        self.start((fleet, trial) for trial in self._member_trials)
        plain, *members = (self.probe(fleet, trial) for trial in (0, *self._member_trials))
        assert isinstance(plain, PointResult)
        runs = [member.runs[0] for member in members if isinstance(member, PointResult)]
        return PointResult(plain.point, plain.runs, runs)

    def start(self, probes: Iterable[tuple[Fleet, int]]) -> None:
        for fleet, trial in probes:
            if isinstance(point := self.point(fleet), Point):
                self.runner.start(self._jobs(point, trial))

    @property
    def _gpu_price(self) -> float:
        price = self.prices.of_gpu(self.space.scenario.gpu)
        return 1.0 if price is None else price

    @property
    def _member_trials(self) -> range:
        return range(FRESH_SEEDS + 1, FRESH_SEEDS + 1 + self.evaluator.ensemble)

    def _deploy(self, fleet: Fleet) -> Point | InputError:
        space = self.space
        try:
            scenario = space.resolve(space.settings(fleet, self.demand))
        except InputError as error:
            return error
        return self.evaluator.prepare(Cell(space.name, space.source, scenario, space.varied))

    def _batches(self, fleet: Fleet, trials: range) -> Iterator[list[int]]:
        """Starts each and yields it. The trials that other fleets have failed come first."""
        waiting = list(dict.fromkeys([*filter(trials.__contains__, self._hard_trials), *trials]))
        for size in (*_SEED_BATCHES, len(trials)):
            batch, waiting = waiting[:size], waiting[size:]
            if batch:
                self.start((fleet, trial) for trial in batch)
                self._hard_trials[:0] = [trial for trial in batch if not self.holds(fleet, trial)]
                yield batch

    def _jobs(self, point: Point, trial: int) -> Sequence[Job]:
        if trial > FRESH_SEEDS:
            jobs: Sequence[Job] = [point.members[trial - FRESH_SEEDS - 1]]
        elif trial:
            jobs = [self._fresh_jobs.get((point, trial), lambda: fresh_job(self.evaluator, point, trial))]
        else:
            jobs = point.jobs
        self.job_keys.update(job.key for job in jobs)
        return jobs
