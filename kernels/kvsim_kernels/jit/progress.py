"""How far the compile that is under way has got. Only one runs at a time, and any thread may ask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

LOWERED, BUILT = 0.5, 1.0  # the share of a kernel's work that is done after numba's step, and after LLVM's

_shares: dict[Callable[..., Any], float] = {}


def compiled_share() -> float | None:
    """None while nothing is being compiled."""
    shares = list(_shares.values())
    return sum(shares) / len(shares) if shares else None


@contextmanager
def compiling(kernels: Iterable[Callable[..., Any]]) -> Iterator[None]:
    _shares.update(dict.fromkeys(kernels, 0.0))
    try:
        yield
    finally:
        _shares.clear()


def note(kernels: Iterable[Callable[..., Any]], share: float) -> None:
    for kernel in _shares.keys() & kernels:
        _shares[kernel] = max(_shares[kernel], share)
