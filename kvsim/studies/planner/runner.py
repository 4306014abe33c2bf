"""The simulations of a plan, which its searches ask for as they go."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, TypeVar

from kvsim.simulation.job import Job, Run
from kvsim.simulation.point import Point
from kvsim.studies.evaluate import Evaluator, PointResult
from kvsim.studies.execute import Advance, Progress, map_on_threads, parse_threads
from kvsim.studies.saved import RunStore
from kvsim.util.errors import InputError
from kvsim.util.once import Once

if TYPE_CHECKING:
    from kvsim.studies.dask import Cluster

_MOST_SEARCHES = 64
"""At once. A search only waits for its runs, so this is no count of cores."""
_MOST_CLUSTER_RUNS = 256

T = TypeVar("T")


def fresh_job(evaluator: Evaluator, point: Point, trial: int) -> Job:
    """The point on a seed after its own. Trials count from 1."""
    index, first = evaluator.seeds - 1 + trial, point.jobs[0]
    trace = evaluator.workloads.traces(point.scenario, index + 1)[index]
    return Job(first.deployment, replace(first.spec, seed=first.spec.seed + index), trace)


class Runs(Protocol):
    """What a search needs: a `Runner`, or a rehearsal that stands in for one."""

    def start(self, jobs: Iterable[Job]) -> None:
        """So that they run side by side while the caller waits for the first."""

    def evaluate(self, point: Point, jobs: Sequence[Job]) -> PointResult:
        """The figures of some of a point's jobs, with no ranges."""

    def each(self, work: Callable[[T], object], items: Sequence[T]) -> list[BaseException | None]:
        """Does the work, which may ask for runs, and gives the error of each item."""


@dataclass(eq=False)
class _Task:
    future: Future[Run] = field(init=False)
    is_asked: bool = False  # by a search. Until then it is early, and may be dropped
    is_awaited: bool = False
    is_simulated: bool = False  # and not found in the store
    is_dropped: bool = False


class Runner:
    """Makes each distinct run once, whichever search asks, and takes it from `store` if it is there.

    Threads that no search keeps busy can make runs early. `threads` is 0 on a cluster, which gets none of those.
    """

    def __init__(
        self, threads: int, cluster: "Cluster | None", store: RunStore | None, advance: Advance
    ) -> None:
        self.threads, self._cluster, self._store, self._advance = threads, cluster, store, advance
        self._pool = ThreadPoolExecutor(threads or _MOST_CLUSTER_RUNS)
        self._tasks: dict[str, _Task] = {}
        self._unfinished: dict[str, _Task] = {}
        self._results = Once[PointResult]()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.changed = threading.Event()
        """Set when the threads may have come to lack work, or to have needless work."""
        self.jobs: list[Job] = []  # that were asked for
        self.failure: InputError | None = None  # of the cluster or the store, which says nothing of any point

    def start(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._ask(job)

    def evaluate(self, point: Point, jobs: Sequence[Job]) -> PointResult:
        for task in [self._ask(job) for job in jobs]:
            if not task.future.done():
                task.is_awaited = True
                self.changed.set()
            task.future.result()
        result = self.finished(point, jobs)
        assert result
        return result

    def each(self, work: Callable[[T], object], items: Sequence[T]) -> list[BaseException | None]:
        with closing(
            map_on_threads(lambda at, _: work(items[at]), range(len(items)), _MOST_SEARCHES)
        ) as futures:
            errors = {at: future.exception() for at, future in futures}
        return [errors[at] for at in range(len(items))]

    def finished(self, point: Point, jobs: Sequence[Job]) -> PointResult | None:
        """What `evaluate` would give or raise, if it would not have to wait. This asks for nothing."""
        self._check_stop()
        with self._lock:
            futures = [
                task.future for job in jobs if (task := self._tasks.get(job.key)) and task.future.done()
            ]
        if len(futures) < len(jobs):
            return None

        def result() -> PointResult:
            made = PointResult(point, [future.result() for future in futures])
            made.metrics |= {"seed": jobs[0].spec.seed, "seeds": len(jobs)}
            return made

        return self._results.get((point, *futures), result)

    def lacks(self, job: Job) -> bool:
        """Whether it is neither asked for nor done."""
        task = self._tasks.get(job.key)
        return task is None or not (task.is_asked or task.future.done())

    @property
    def done(self) -> list[Run]:
        with self._lock:
            futures = [task.future for task in self._tasks.values() if task.future.done()]
        return [future.result() for future in futures if not future.exception()]

    @property
    def has_use_for_forecast(self) -> bool:
        """A plan that is resumed makes no early run while it finds its own in the store."""
        with self._lock:
            tasks = list(self._unfinished.values())
        asked = [task for task in tasks if task.is_asked]
        return len(asked) < len(tasks) or (
            len(tasks) < self.threads and any(each.is_simulated for each in asked)
        )

    def run_early(self, likely: Sequence[Job]) -> None:
        """Gives the first of these to the idle threads, and drops the early runs that are not among them."""
        keys = {job.key for job in likely}
        with self._lock:
            for key, task in list(self._unfinished.items()):
                if not task.is_asked and key not in keys:
                    task.is_dropped = True
                    del self._tasks[key], self._unfinished[key]
            for job in likely:
                if len(self._unfinished) < self.threads and job.key not in self._tasks:
                    self._submit(job)

    def stop(self, *, wait: bool = False) -> None:
        with self._lock:
            self._stopped.set()
        self._pool.shutdown(wait, cancel_futures=True)

    def _ask(self, job: Job) -> _Task:
        key = job.key
        with self._lock:
            self._check_stop()
            task = self._tasks.get(key) or self._submit(job)
            if not task.is_asked:
                task.is_asked = True
                self.jobs.append(job)
            return task

    def _submit(self, job: Job) -> _Task:
        self._check_stop()
        task = _Task()
        task.future = self._pool.submit(self._work, job, task)
        self._tasks[job.key] = self._unfinished[job.key] = task
        return task

    def _check_stop(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def _work(self, job: Job, task: _Task) -> Run:
        try:
            return self._run(job, task)
        finally:
            with self._lock:
                if not task.is_dropped:
                    del self._unfinished[job.key]
            if not task.is_awaited:  # a search that wakes will ask for more
                self.changed.set()

    def _run(self, job: Job, task: _Task) -> Run:
        def check(_share: float = 0.0) -> None:
            if task.is_dropped or self._stopped.is_set():
                raise CancelledError

        check()
        run = dict(self._store.load({job.key: job})).get(job.key) if self._store else None
        try:
            if run is None:
                task.is_simulated = True
                self.changed.set()
                run = self._cluster.run(job) if self._cluster else job.run(check)
                if self._store:
                    self._store.save(job, run)
        except InputError as error:
            if run is None and error.code != "cluster":
                raise
            self.failure = self.failure or error
            self._stopped.set()
            raise CancelledError from None
        self._advance(1)
        return run


@contextmanager
def running(
    threads: int | None, scheduler: str | None, store: RunStore | None, progress: Progress
) -> Iterator[Runner]:
    """`scheduler` is the address of a Dask cluster."""
    with ExitStack() as stack:
        cluster = None
        if scheduler:
            from kvsim.studies.dask import Cluster

            cluster = stack.enter_context(Cluster(scheduler))
        advance = stack.enter_context(progress("runs of the search", None))
        runner = Runner(0 if cluster else parse_threads(threads), cluster, store, advance)
        stack.callback(runner.stop)
        try:
            yield runner
            runner.stop(wait=not cluster)  # so that no early run is saved afterwards
        finally:
            if runner.failure:
                raise runner.failure from None
