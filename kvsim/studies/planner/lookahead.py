"""Keeps idle threads busy with the runs that a search is likely to ask for next.

A search mostly waits for one run before it knows the next. Meanwhile it is *rehearsed*: played again from its start,
with the runs that are done and a guess for each of the others. What the rehearsals ask for is run early. The search
itself sees only the runs that it asks for, so no guess can change its answer.
"""

import copy
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from kvsim.simulation.job import Job
from kvsim.simulation.point import Point
from kvsim.studies.evaluate import PointResult
from kvsim.studies.planner.runner import Runner, Runs
from kvsim.util.once import Once

T = TypeVar("T")

_LEAST_REQUESTS = 10_000  # in the mean run. A smaller one costs little more than rehearsing does
_LEANINGS = (1.0, -1.0)  # one rehearsal fears the worst, and one hopes for the best
_DEPTH = 5  # the runs that a rehearsal goes on for, beyond one for each thread
_MOST_THREADS = 8  # guesses that reach further are mostly wrong
_DECAY = 0.97  # of a run's worth, for each that is asked for before it
_LOAD_POWER = 2.0  # latencies grow about as this power of the load on a GPU
_SEED_DOUBT, _SIZE_DOUBT, _DESIGN_DOUBT = 0.02, 0.5, 0.3  # on a log scale
_LATENCIES = {"p90_ttft_s": 1, "p90_wait_s": 1, "p90_interactivity": -1}
_SCALE_KEYS = (".workers", ".concurrency", ".rate", ".speedup")


class _Place(NamedTuple):
    design: dict[str, Any]  # the settings, but for the size and the load
    log_load: float  # on each GPU


def _place_of(point: Point) -> _Place:
    scenario = point.scenario
    design = {key: value for key, value in scenario.settings.items() if not key.endswith(_SCALE_KEYS)}
    load = scenario.concurrency or scenario.rate or scenario.workload.speedup
    return _Place(design, math.log(load / point.deployed.deployment.gpus))


class _Rehearsal:
    """Stands in for the runner, and ends the search with `CancelledError` when it has seen enough."""

    def __init__(self, runner: Runner, places: Once[_Place], leaning: float) -> None:
        self._runner, self._places, self._leaning = runner, places, leaning
        self._known: list[PointResult] = []  # on the scenario's own seeds
        self.wanted: dict[str, Job] = {}

    def start(self, jobs: Iterable[Job]) -> None:
        self.wanted |= {job.key: job for job in jobs if self._runner.lacks(job)}
        if len(self.wanted) >= min(self._runner.threads, _MOST_THREADS) + _DEPTH:
            raise CancelledError

    def evaluate(self, point: Point, jobs: Sequence[Job]) -> PointResult:
        if result := self._runner.finished(point, jobs):
            self._known += [result] * (jobs is point.jobs)
            return result
        self.start(jobs)
        return self._guess(point)

    def each(self, work: Callable[[T], object], items: Sequence[T]) -> list[BaseException | None]:
        errors: list[BaseException | None] = []
        for item in items:
            try:
                work(item)
                errors.append(None)
            except CancelledError:
                raise
            except Exception as error:
                errors.append(error)
        return errors

    def _guess(self, point: Point) -> PointResult:
        """The run of the most similar point, with its latencies scaled to this load."""
        own = self._place(point)

        def doubt(known: PointResult) -> float:
            other = self._place(known.point)
            return _SIZE_DOUBT * abs(own.log_load - other.log_load) + _DESIGN_DOUBT * (
                own.design != other.design
            )

        if (nearest := min(self._known, key=doubt, default=None)) is None:
            raise CancelledError
        growth = _LOAD_POWER * (own.log_load - self._place(nearest.point).log_load)
        factor = math.exp(growth + self._leaning * (_SEED_DOUBT + doubt(nearest)))
        guess, metrics = copy.copy(nearest), nearest.metrics
        guess.point = point
        guess.metrics = metrics | {
            name: metrics[name] and metrics[name] * factor**power for name, power in _LATENCIES.items()
        }
        return guess

    def _place(self, point: Point) -> _Place:
        return self._places.get(point, lambda: _place_of(point))


def _forecast(runner: Runner, rehearse: Callable[[Runs], None], places: Once[_Place]) -> list[Job]:
    """First come the runs that are wanted soon, however those before them turn out."""
    jobs: dict[str, Job] = {}
    worth: dict[str, float] = defaultdict(float)
    for leaning in _LEANINGS:
        rehearsal = _Rehearsal(runner, places, leaning)
        with suppress(Exception):  # whatever a guess leads to is no failure of the plan
            rehearse(rehearsal)
        jobs |= rehearsal.wanted
        for place, key in enumerate(rehearsal.wanted):
            worth[key] += _DECAY**place
    return [jobs[key] for key in sorted(worth, key=worth.__getitem__, reverse=True)]


@contextmanager
def looking_ahead(runner: Runner, rehearse: Callable[[Runs], None]) -> Iterator[None]:
    """`rehearse` does all that the block does, on copies of its searches and with the runs that it is given."""
    if runner.threads < 2:
        yield
        return
    ended, places = threading.Event(), Once[_Place]()

    def watch() -> None:
        likely, seen = list[Job](), 0
        while not ended.is_set():
            if runner.has_use_for_forecast:
                if len(done := runner.done) > seen:
                    is_worth_it = fmean(run.metrics["requests"] for run in done) >= _LEAST_REQUESTS
                    likely, seen = _forecast(runner, rehearse, places) if is_worth_it else [], len(done)
                runner.run_early(likely)
            runner.changed.wait()
            runner.changed.clear()

    pool = ThreadPoolExecutor(1)
    watching = pool.submit(watch)
    try:
        yield
    finally:
        ended.set()
        runner.changed.set()
        pool.shutdown(wait=False)
    watching.result()
    runner.run_early(())
