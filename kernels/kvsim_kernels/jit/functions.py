"""The two decorators. Neither imports numba: that waits for the first call of an entry."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kvsim_kernels.jit.sources import imported_sources
from kvsim_kernels.jit.state import State

P = ParamSpec("P")
T = TypeVar("T")

KERNELS: list[Callable[..., Any]] = []
_loading = threading.Lock()


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Let compiled code call `function`."""
    KERNELS.append(function)
    return function


def is_unused(function: Callable[..., Any], state: type[State]) -> bool:
    return function.__module__.startswith(tuple(f"{package}." for package in state.unused))


def kernels_under(function: Callable[..., Any], kinds: tuple[Any, ...]) -> list[Callable[..., Any]]:
    """Those that an entry may reach with these kinds of arguments."""
    unit = function.__module__.split(".")[:2]
    states = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, State)]
    kernels = [each for each in KERNELS if each.__module__.split(".")[:2] == unit]
    return [each for each in kernels if not any(is_unused(each, state) for state in states)]


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _kind(argument: Any) -> Any:
    if isinstance(argument, State):
        return type(argument)
    if isinstance(argument, np.ndarray) and argument.ndim == 1 and argument.flags.c_contiguous:
        return argument.dtype
    if isinstance(argument, int | np.integer):
        return int
    raise TypeError(f"an entry cannot take this {type(argument).__name__}")


def entry(function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` at its first call, or load it from the cache. It runs without the GIL.

    It takes states, contiguous vectors and ints, and returns an int or nothing. It must not write to a vector
    that may be read-only.
    """
    loaded: dict[tuple[Any, ...], Callable[[list[int]], int]] = {}
    returns_int = function.__annotations__.get("return") is not None

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if is_set("NUMBA_DISABLE_JIT"):
            return function(*arguments)  # type: ignore[call-arg]
        kinds = tuple(map(_kind, arguments))
        if kinds not in loaded:
            with _loading:
                if kinds not in loaded:
                    from kvsim_kernels.jit.cache import load_entry

                    loaded[kinds] = load_entry(call, kinds)
        vectors = [value.addresses if isinstance(value, State) else value for value in arguments]
        words: list[int] = []
        for value in vectors:
            words += [value.ctypes.data, len(value)] if isinstance(value, np.ndarray) else [value, 0]
        result = loaded[kinds](words)
        return result if returns_int else None

    call.sources = imported_sources(function)  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


def compile_ahead(function: Callable[..., Any], *kinds: type) -> None:
    """Have another core start on an entry that will be called with these classes of state, or `int`."""
    if not is_set("NUMBA_DISABLE_JIT"):
        from kvsim_kernels.jit.cache import start_entry

        start_entry(function, kinds)
