"""Turns parts into machine code on the other cores, while this process lowers the next.

llvmlite lets one thread at a time into LLVM, so that takes processes. Each ends when its input does.
"""

import pickle
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from kvsim_kernels.jit import children
from kvsim_kernels.jit.compiler import machine_code
from kvsim_kernels.jit.compiler.machine_code import Part
from kvsim_kernels.jit.loader import SYMBOL

_MOST_PROCESSES = 4  # more would wait for the lowering


class Builders:
    """What no child has built is built in this process, which is also where a part's error is raised."""

    def __init__(self) -> None:
        self._processes = min(children.spare_cores(), _MOST_PROCESSES)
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
            children.end(child)

    def _ask_child(self, part: Part, on_built: Callable[[], None]) -> bytes | None:
        thread = threading.get_ident()
        try:
            if thread not in self._children:
                self._children[thread] = children.start(machine_code.__file__)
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
