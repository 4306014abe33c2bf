"""Running the points of a study, on threads or on a cluster. One that fails does not stop the rest."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TypeVar

from kvsim.api.result import Result
from kvsim.deploy.deploy import deploy
from kvsim.report.text.console import progress_bar
from kvsim.simulation.job import Job, Run
from kvsim.simulation.point import Point, member_draws
from kvsim.studies.grid import Cell
from kvsim.studies.saved import RunStore
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, warn
from kvsim.util.fields import located
from kvsim.util.format import counted
from kvsim.util.units import parse_whole
from kvsim.workload.replay.drivers import complete_spec

Finished = Generator[tuple[Job, Run | BaseException], None, None]
Advance = Callable[[float], None]
Progress = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Given a label and the total work, if known, it yields the function that is told of work done."""

Item = TypeVar("Item")
Value = TypeVar("Value")


def no_progress(_label: str, _total: float | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _amount: None)


def prepare_all(
    cells: Sequence[Cell], workloads: Workloads, seeds: int, ensemble: int
) -> list[Point | BaseException]:
    """An impossible deployment or load fails its point. A broken trace fails the study."""

    def prepare(cell: Cell) -> Point | InputError:
        try:
            deployed = deploy(cell.scenario)
        except InputError as error:
            return error
        traces, draws = (workloads.traces(cell.scenario, n) for n in (seeds, member_draws(ensemble)))
        try:
            complete_spec(traces[0], cell.scenario.load_spec())
        except InputError as error:
            return error
        return Point(cell.name, cell.scenario, deployed, traces, cell.varied, ensemble, draws)

    return list(map(prepare, cells))


def setup_warnings(points: Sequence[Point | BaseException]) -> list[str]:
    return [text for point in points if isinstance(point, Point) for text in point.deployed.warnings]


def jobs_of(points: Sequence[Point | BaseException]) -> list[Job]:
    return [job for point in points if isinstance(point, Point) for job in (*point.jobs, *point.members)]


def execute(
    points: Sequence[Point | BaseException],
    *,
    threads: int | None = None,
    scheduler: str | None = None,
    store: RunStore | None = None,
) -> list[Result | BaseException]:
    jobs = {job.key: job for job in jobs_of(points)}
    runs: dict[str, Run | BaseException] = dict(store.load(jobs)) if store else {}
    # The longest go first, so that no core is left with one of them at the end.
    waiting = sorted((job for key, job in jobs.items() if key not in runs), key=lambda job: -job.effort)
    label = f"{len(waiting)} runs" if len(waiting) > 1 else "running"
    with progress_bar(label, sum(job.effort for job in waiting)) as advance:
        if scheduler:
            from kvsim.studies.dask import run_on_cluster

            finished = run_on_cluster(waiting, scheduler, advance)
        else:
            finished = _run_on_threads(waiting, threads, advance)
        with closing(finished):
            for job, run in finished:
                runs[job.key] = run
                if store and isinstance(run, Run):
                    store.save(job, run)
    return [_result(point, runs) if isinstance(point, Point) else point for point in points]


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


def _result(point: Point, runs: dict[str, Run | BaseException]) -> Result | BaseException:
    done = []
    for job in jobs_of([point]):
        if isinstance(run := runs[job.key], BaseException):
            return run
        done.append(run)
    return Result(point, done[: len(point.jobs)], done[len(point.jobs) :])


def raise_if_all_failed(outcomes: Sequence[object]) -> None:
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if len(errors) == len(outcomes):
        raise errors[0]


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def warn_of_runs(cells: Sequence[Cell], results: Sequence[Result | BaseException]) -> None:
    warn(*run_warnings(cells, results))


def run_warnings(cells: Sequence[Cell], results: Sequence[Result | BaseException]) -> Iterator[str]:
    """Each kind of warning once, for the first point that has it."""
    found: dict[str, dict[Cell, str]] = defaultdict(dict)
    for cell, result in zip(cells, results, strict=True):
        if isinstance(result, BaseException):
            found[describe_error(result)][cell] = f"failed: {describe_error(result)}"
            continue
        for run in result._runs:
            for kind, text in run.warnings.items():
                found[kind].setdefault(cell, text)
    for texts in found.values():
        (cell, text), others = next(iter(texts.items())), len(texts) - 1
        if len(texts) < len(cells) or len(set(texts.values())) > 1:
            more = f" (and {counted(others, 'more point')})" if others else ""
            text = f"{cell}{more}: {text}"
        yield text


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


def parse_threads(threads: object) -> int:
    """None stands for one on each core."""
    if threads is not None:
        with located("--threads"):
            return parse_whole(threads, least=1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
