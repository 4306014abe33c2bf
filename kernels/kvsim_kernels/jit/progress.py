"""How far the compile that is under way has got. Only one runs at a time, and any thread may ask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_LOWERING_SHARE = 0.75  # of a compile's time. The rest is LLVM's, which reports nothing

_pending: dict[Callable[..., Any], bool] = {}


def compiled_share() -> float | None:
    """None while nothing is being compiled."""
    pending = list(_pending.values())
    return _LOWERING_SHARE * pending.count(False) / len(pending) if pending else None


@contextmanager
def compiling(kernels: Iterable[Callable[..., Any]]) -> Iterator[None]:
    _pending.update(dict.fromkeys(kernels, True))
    try:
        yield
    finally:
        _pending.clear()


def note_lowered(kernel: Callable[..., Any]) -> None:
    if kernel in _pending:
        _pending[kernel] = False
