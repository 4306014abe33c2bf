"""The simulations of a plan, which its searches ask for as they go."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from kvsim.simulation.job import Job, Run
from kvsim.simulation.point import Point
from kvsim.studies.evaluate import Evaluator, PointResult
from kvsim.studies.execute import Advance, Progress, parse_threads
from kvsim.studies.saved import RunStore
from kvsim.util.errors import InputError

if TYPE_CHECKING:
    from kvsim.studies.dask import Cluster

MOST_SEARCHES = 64
"""At once. A search only waits for its runs, so this is no count of cores."""
_MOST_CLUSTER_RUNS = 256
_DRAWING = threading.Lock()  # so that searches which want the same draw of a workload make it once


def fresh_job(evaluator: Evaluator, point: Point, trial: int) -> Job:
    """The point on a seed after its own. Trials count from 1."""
    index, first = evaluator.seeds - 1 + trial, point.jobs[0]
    with _DRAWING:
        trace = evaluator.workloads.traces(point.scenario, index + 1)[index]
    return Job(first.deployment, replace(first.spec, seed=first.spec.seed + index), trace)


class Runner:
    """Makes each distinct run once, whichever search asks, and takes it from `store` if it is there."""

    def __init__(
        self, pool: ThreadPoolExecutor, cluster: "Cluster | None", store: RunStore | None, advance: Advance
    ) -> None:
        self._pool, self._cluster, self._store, self._advance = pool, cluster, store, advance
        self._futures: dict[str, Future[Run]] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.jobs: list[Job] = []
        self.failure: InputError | None = None  # of the cluster or the store, which says nothing of any point

    def start(self, jobs: Iterable[Job]) -> None:
        """So that they run side by side while the caller waits for the first."""
        for job in jobs:
            self._future(job)

    def evaluate(self, point: Point, jobs: Sequence[Job]) -> PointResult:
        """The figures of some of a point's jobs, with no ranges."""
        self.start(jobs)
        result = PointResult(point, [self._future(job).result() for job in jobs])
        result.metrics |= {"seed": jobs[0].spec.seed, "seeds": len(jobs)}
        return result

    def stop(self) -> None:
        self._stopped.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _future(self, job: Job) -> Future[Run]:
        self._check_stop()
        key = job.key
        with self._lock:
            if key not in self._futures:
                self._futures[key] = self._pool.submit(self._run, job)
                self.jobs.append(job)
            return self._futures[key]

    def _check_stop(self, _share: float = 0.0) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def _run(self, job: Job) -> Run:
        run = dict(self._store.load({job.key: job})).get(job.key) if self._store else None
        try:
            if run is None:
                run = self._cluster.run(job) if self._cluster else job.run(self._check_stop)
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
        pool = ThreadPoolExecutor(_MOST_CLUSTER_RUNS if cluster else parse_threads(threads))
        runner = Runner(pool, cluster, store, stack.enter_context(progress("runs of the search", None)))
        stack.callback(runner.stop)
        try:
            yield runner
        finally:
            if runner.failure:
                raise runner.failure from None
