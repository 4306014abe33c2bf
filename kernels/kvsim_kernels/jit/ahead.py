"""Compiles an entry into the cache in another process, while this one prepares the entry's input."""

import atexit
import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvsim_kernels.jit import children, progress

_REPORT_INTERVAL_S = 0.1

_children: dict[Path, Any] = {}  # by the file that each is to write


def start(path: Path, work: Callable[[], object]) -> None:
    """Have a child call `work`, if there is a core for it."""
    if path not in _children and children.spare_cores():
        with contextlib.suppress(OSError):
            _children[path] = children.start("-c", f"import {__name__} as ahead; ahead.serve()")
            atexit.register(children.end, _children[path])
            with _children[path].stdin as pipe:
                pickle.dump(work, pipe)


def follow(path: Path) -> Iterator[float]:
    """The share that is done, until the child has ended, if there is one. It may have failed."""
    if child := _children.pop(path, None):
        try:
            yield from map(float, child.stdout)
        finally:
            children.end(child)


def _report(pipe: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            os.write(pipe, b"%f\n" % (progress.compiled_share() or 0))
            time.sleep(_REPORT_INTERVAL_S)
    os._exit(1)  # the parent has gone


def serve() -> None:
    pipe = os.dup(1)
    os.dup2(2, 1)  # for whatever numba is told to print
    threading.Thread(target=_report, args=(pipe,), daemon=True).start()
    pickle.load(sys.stdin.buffer)()
    os._exit(0)  # the parent waits, and numba is slow to tear down
