"""Work on all cores. The kernels release the GIL, so threads are enough."""

import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from typing import TypeVar

from kvsim.util.fields import located
from kvsim.util.units import parse_whole

Item = TypeVar("Item")
Value = TypeVar("Value")


def map_on_threads(
    work: Callable[[Item, Callable[[], None]], Value], items: Iterable[Item], threads: int | None = None
) -> Generator[tuple[Item, Future[Value]], None, None]:
    """Start the items in order, and yield each with its future as it ends.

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
