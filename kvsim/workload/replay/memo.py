"""Keeps what is derived from a trace for as long as the trace lives, so that a sweep derives it once."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from kvsim.trace.trace import Trace

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.Lock()
_memos: WeakKeyDictionary[Trace, tuple[threading.RLock, dict[Any, Any]]] = WeakKeyDictionary()


def once_per_trace(derive: Callable[Concatenate[Trace, P], T]) -> Callable[Concatenate[Trace, P], T]:
    """Threads share the result, so nothing may change it. It must not refer to the trace."""

    @functools.wraps(derive)
    def derived(trace: Trace, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with _lock:
            lock, results = _memos.setdefault(trace, (threading.RLock(), {}))
        key = (derive, arguments, tuple(keywords.items()))
        with lock:
            if key not in results:
                results[key] = derive(trace, *arguments, **keywords)
            return results[key]

    return derived
