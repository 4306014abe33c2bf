"""Turns parts into machine code on the other cores, while this process lowers the next.

llvmlite lets one thread at a time into LLVM, so that takes processes. They are plain children, which a daemon or a
notebook can start too, and each ends when its input does.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from kvsim_kernels.jit.compiler import machine_code
from kvsim_kernels.jit.compiler.machine_code import Part
from kvsim_kernels.jit.loader import SYMBOL

_MOST_PROCESSES = 4  # more would wait for the lowering


def _spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


class Builders:
    """What no child has built is built in this process, which is also where a part's error is raised."""

    def __init__(self) -> None:
        has_python = sys.executable and not getattr(sys, "frozen", False)
        self._processes = min(_spare_cores(), _MOST_PROCESSES) if has_python else 0
        self._pool = ThreadPoolExecutor(max(1, self._processes))
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by thread
        self._parts: list[tuple[Part, Callable[[], None], Future[bytes | None]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for child in list(self._children.values()):
            child.kill()
        self._pool.shutdown()
        for child in self._children.values():
            with contextlib.suppress(OSError), child:  # closes its pipes, and waits for it
                pass

    def _ask_child(self, part: Part, on_built: Callable[[], None]) -> bytes | None:
        thread = threading.get_ident()
        try:
            if thread not in self._children:
                self._children[thread] = subprocess.Popen(
                    [sys.executable, "-P", "-S", machine_code.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                )
            child: Any = self._children[thread]
            child.stdin.write(pickle.dumps(part))
            child.stdin.flush()
            code = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):  # it could not start, or has ended
            return None
        on_built()
        return code

    def add(self, part: Part, on_built: Callable[[], None]) -> None:
        is_sent = self._processes and SYMBOL not in part["exported"]  # that one comes last
        future = self._pool.submit(self._ask_child, part, on_built) if is_sent else Future()
        self._parts.append((part, on_built, future))

    def finish(self) -> list[bytes]:
        """The children work from the first part on, and this process from the last."""
        objects = []
        for part, on_built, future in reversed(self._parts):
            if future.cancel() or not (code := future.result()):
                code = machine_code.build(part)
                on_built()
            objects.append(code)
        return objects
