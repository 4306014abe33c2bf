"""The two decorators. Neither imports numba: that waits for the first call of an entry."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kvsim_kernels._jit.state import State

P = ParamSpec("P")
T = TypeVar("T")

KERNELS: list[Callable[..., Any]] = []
_loading = threading.Lock()


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Let compiled code call `function`."""
    KERNELS.append(function)
    return function


def _kind(argument: Any) -> Any:
    if isinstance(argument, State):
        return type(argument)
    if isinstance(argument, np.ndarray):
        if not argument.flags.c_contiguous:
            raise TypeError("an entry takes contiguous arrays only")
        return (argument.dtype, argument.ndim)
    if isinstance(argument, bool | np.bool_):
        return bool
    if isinstance(argument, int | np.integer):
        return int
    if isinstance(argument, float | np.floating):
        return float
    raise TypeError(f"an entry cannot take a {type(argument).__name__}")


def entry(function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` at its first call, or load it from the cache. It runs without the GIL.

    It takes states, contiguous arrays, ints, floats and bools. Read-only arrays share the compiled code of
    writable ones, so it must not write to an argument that may be read-only.
    """
    compiled: dict[tuple[Any, ...], Callable[..., T]] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
            return function(*arguments)  # type: ignore[call-arg]
        kinds = tuple(map(_kind, arguments))
        if kinds not in compiled:
            with _loading:
                if kinds not in compiled:
                    from kvsim_kernels._jit.cache import load_or_compile

                    compiled[kinds] = load_or_compile(function, kinds)
        blocks = {at: state.addresses() for at, state in enumerate(arguments) if isinstance(state, State)}
        return compiled[kinds](
            *(blocks[at].ctypes.data if at in blocks else value for at, value in enumerate(arguments))
        )

    return call  # type: ignore[return-value]
