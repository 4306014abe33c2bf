"""Running jobs, on threads or on a cluster. One that fails does not stop the rest."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TypeVar

from kvsim.simulation.job import Job, Run
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.units import parse_whole
from kvsim_kernels.jit.functions import usable_cores

Finished = Generator[tuple[Job, Run | BaseException], None, None]
Advance = Callable[[float], None]
Progress = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Given a label and the total work, if known, it yields the function that is told of work done."""

Item = TypeVar("Item")
Value = TypeVar("Value")


def no_progress(_label: str, _total: float | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _amount: None)


def run_jobs(jobs: Sequence[Job], threads: int | None, scheduler: str | None, progress: Progress) -> Finished:
    """Yield each job as it ends, with its run or its error. `scheduler` is the address of a Dask cluster."""
    # The longest go first, so that no core is left with one of them at the end.
    jobs = sorted(jobs, key=lambda job: -job.effort)
    label = f"{len(jobs)} runs" if len(jobs) > 1 else "running"
    with progress(label, sum(job.effort for job in jobs)) as advance:
        if scheduler:
            from kvsim.studies.dask import run_on_cluster

            yield from run_on_cluster(jobs, scheduler, advance)
        else:
            yield from _run_on_threads(jobs, threads, advance)


def _run_on_threads(jobs: Sequence[Job], threads: int | None, advance: Advance) -> Finished:
    def work(job: Job, check_stop: Callable[[], None]) -> Run:
        reported = 0.0

        def on_progress(share: float) -> None:
            nonlocal reported
            check_stop()
            advance((share - reported) * job.effort)
            reported = share

        run = job.run(on_progress)
        on_progress(1.0)
        return run

    with closing(map_on_threads(work, jobs, threads)) as futures:
        for job, future in futures:
            yield job, future.exception() or future.result()


def map_on_threads(
    work: Callable[[Item, Callable[[], None]], Value], items: Iterable[Item], threads: int | None = None
) -> Generator[tuple[Item, Future[Value]], None, None]:
    """Start the items in order, and yield each with its future as it ends. The kernels release the GIL.

    `work` also gets a function to call now and then, which raises once the caller has stopped listening.
    """
    stopped = threading.Event()

    def check_stop() -> None:
        if stopped.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(parse_threads(threads))
    try:
        futures = {pool.submit(work, item, check_stop): item for item in items}
        for future in as_completed(futures):
            yield futures.pop(future), future
    finally:
        stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)


def check_executor(threads: object, scheduler: str | None) -> None:
    if scheduler and threads is not None:
        raise InputError(
            "--threads has no effect with --scheduler, whose workers have their own. Leave it out."
        )
    parse_threads(threads)


def parse_threads(threads: object) -> int:
    """None stands for one on each core."""
    if threads is not None:
        with located("--threads"):
            return parse_whole(threads, least=1)
    return usable_cores()
