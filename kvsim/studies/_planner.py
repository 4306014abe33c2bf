"""The search for one set-up: the most sessions with the largest tier, then the least DRAM that holds them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from kvsim._errors import InputError
from kvsim.scenario._deploy import deploy
from kvsim.scenario._layers import Source
from kvsim.scenario._scenario import Scenario
from kvsim.simulation._job import OnProgress, Run
from kvsim.simulation._point import Point
from kvsim.simulation._result import Result
from kvsim.studies._grid import Settings
from kvsim.studies._search import last_holding
from kvsim.studies._targets import Targets
from kvsim.studies._workloads import Workloads

RUNGS_PER_DOUBLING = 8
CONCURRENCIES = (*range(1, 8), *(step << power for power in range(11) for step in range(8, 16)), 2**14)
SIZES_BYTES = tuple(125 * 10**9 * n for n in (1, *(step << power for power in range(13) for step in (2, 3))))
FRESH_SEEDS = 2

Size = int | None  # bytes, or None for the scenario's own tier


@dataclass(frozen=True)
class Answer:
    result: Result | None  # None if nothing meets the targets
    limit: str  # what goes wrong with more sessions, or with the fewest if nothing meets the targets
    without_dram: Result | None = None
    safe: Result | None = None  # the most sessions at which the answer's DRAM holds on fresh seeds too
    needs_largest_tier: bool = False


@dataclass
class Planner:
    name: str
    source: Source
    settings: Settings | None
    raw_varied: Settings
    varied: Settings  # in canonical form
    concurrencies: Sequence[int | None]  # ascending
    first_guess: int
    sizes: Sequence[int] | None  # ascending; None for `SIZES_BYTES` up to the scenario's own tier
    targets: Targets
    workloads: Workloads
    seeds: int
    runs: dict[str, Run] = field(default_factory=dict)
    probes: dict[tuple[int | None, Size, int], Result | InputError] = field(default_factory=dict)
    on_progress: OnProgress = field(init=False)

    def search(self, on_progress: OnProgress) -> Answer:
        self.on_progress = on_progress
        largest = self.sizes[-1] if self.sizes else None
        most = self._most_sessions(largest, self.first_guess)
        if all(isinstance(probe, InputError) for probe in self.probes.values()):
            raise next(probe for probe in self.probes.values() if isinstance(probe, InputError))
        bare = None
        if self.sizes is None or self.sizes[0] == 0:
            bare = self._most_sessions(0, self.concurrencies[most or 0] or 0)
        # A tier on a slow link can do harm.
        found = [rung for rung in (most, bare) if rung is not None]
        if not found:
            return Answer(None, self._failure(0, largest))
        rung = max(found)
        size = 0 if rung == bare else self._least_size(rung, largest)
        # Noise can let a smaller tier pass where the largest just failed.
        while rung + 1 < len(self.concurrencies) and self._holds(rung + 1, size):
            rung += 1
            size = self._least_size(rung, size)
        safe = self._safe_rung(rung, size)
        is_last = rung + 1 == len(self.concurrencies)
        return Answer(
            self._result(rung, size),
            "" if is_last else self._failure(rung + 1, largest),
            None if bare is None else self._result(bare, 0),
            None if safe is None else self._result(safe, size),
            needs_largest_tier=size == largest != 0,
        )

    @property
    def any_result(self) -> Result | None:
        """One of the runs, to say what an answer of "no" rests on."""
        return next((probe for probe in self.probes.values() if isinstance(probe, Result)), None)

    def scenario(self, concurrency: int | None, more: Settings | None = None) -> Scenario:
        return self.workloads.resolve(
            self.source, concurrency, self.settings, {**self.raw_varied, **(more or {})}
        )

    def _most_sessions(self, size: Size, guess: int) -> int | None:
        start = bisect_left([concurrency or 0 for concurrency in self.concurrencies], guess)
        stride = (
            RUNGS_PER_DOUBLING
            if len(self.concurrencies) > 2 * RUNGS_PER_DOUBLING
            else len(self.concurrencies)
        )
        for rungs in reversed(self._stretches):
            inside = min(max(start, rungs[0]), rungs[-1])
            found = last_holding(lambda rung: self._holds(rung, size), rungs, inside, stride)
            if found is not None:
                return found
        return None

    @cached_property
    def _stretches(self) -> list[range]:
        """Runs of rungs with equal settings. Where `[[points]]` add GPUs, more sessions can be the easier load."""

        def settings(rung: int) -> Settings:
            return self.scenario(self.concurrencies[rung]).settings | {"workload.concurrency": None}

        groups = (list(members) for _, members in groupby(range(len(self.concurrencies)), settings))
        return [range(rungs[0], rungs[-1] + 1) for rungs in groups]

    def _least_size(self, rung: int, enough: Size) -> Size:
        sizes: list[Size] = list(self.sizes or ())
        if not sizes:
            own = deploy(self.scenario(self.concurrencies[rung])).host_bytes
            sizes = [*(size for size in SIZES_BYTES if size < 0.95 * own), None]
        sizes = sizes[sizes.index(enough) :: -1] if enough in sizes else [enough]
        return sizes[
            last_holding(lambda at: self._holds(rung, sizes[at]), range(len(sizes)), 0, len(sizes)) or 0
        ]

    def _safe_rung(self, rung: int, size: Size) -> int | None:
        """The search stops at a lucky run as readily as at a good one, so other seeds check its answer."""

        def holds(lower: int) -> bool:
            return all(self._holds(lower, size, fresh) for fresh in range(FRESH_SEEDS + 1))

        return last_holding(holds, range(rung + 1), rung, 2)

    def _holds(self, rung: int, size: Size, fresh: int = 0) -> bool:
        probe = self._probe(rung, size, fresh)
        return isinstance(probe, Result) and not self.targets.misses(probe.metrics)

    def _failure(self, rung: int, size: Size) -> str:
        probe, concurrency = self._probe(rung, size), self.concurrencies[rung]
        reason = " and ".join(self.targets.misses(probe.metrics)) if isinstance(probe, Result) else probe
        return f"at {concurrency}, {reason}" if concurrency else str(reason)

    def _result(self, rung: int, size: Size) -> Result:
        probe = self._probe(rung, size)
        assert isinstance(probe, Result)
        return probe

    def _probe(self, rung: int, size: Size, fresh: int = 0) -> Result | InputError:
        """`fresh` counts seeds past those of the search."""
        key = (self.concurrencies[rung], size, fresh)
        if key not in self.probes:
            try:
                self.probes[key] = self._simulate(*key)
            except InputError as error:
                self.probes[key] = error
        return self.probes[key]

    def _simulate(self, concurrency: int | None, size: Size, fresh: int) -> Result:
        more: dict[str, int] = {} if size is None else {"host.size": size}
        if fresh:
            more["workload.seed"] = self.scenario(concurrency).workload.seed + self.seeds - 1 + fresh
        scenario = self.scenario(concurrency, more)
        traces = self.workloads.traces(scenario, 1 if fresh else self.seeds)
        point = Point(self.name, scenario, deploy(scenario), traces, self.varied)
        for job in point.jobs:
            self.on_progress(0.0)
            if job.key not in self.runs:
                self.runs[job.key] = job.run(self.on_progress)
        return Result(point, [self.runs[job.key] for job in point.jobs])
