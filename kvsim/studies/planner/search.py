"""Finding the edge of a cliff with few, noisy probes."""

from collections.abc import Callable

LOOK_AHEAD = 2
"""Rungs past a failure that must fail too before it is believed."""


def last_holding(
    holds: Callable[[int], bool], rungs: range, start: int, stride: int = 1, look_ahead: int = LOOK_AHEAD
) -> int | None:
    """The highest rung that holds, or None, where rungs hold up to an edge that noise has frayed.

    The search walks from `start` in steps of `stride` until it has the edge between two probes, and then
    bisects. It never interpolates, so a cliff costs no more than a slope. `holds` should cache its answers.
    """
    low: int | None = start
    while low is not None and not holds(low):
        low = max(low - stride, rungs[0]) if low > rungs[0] else None
    if low is None:
        low = _next_holding(holds, rungs, rungs[0], look_ahead)
    best = None
    while low is not None:
        best = _edge_above(holds, rungs, low, stride)
        low = _next_holding(holds, rungs, best + 1, look_ahead)
    return best


def _edge_above(holds: Callable[[int], bool], rungs: range, low: int, stride: int) -> int:
    """A rung that holds, at or above `low`, and is the last or is followed by one that fails."""
    while (high := min(low + stride, rungs[-1])) > low and holds(high):
        low = high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _next_holding(holds: Callable[[int], bool], rungs: range, failed: int, look_ahead: int) -> int | None:
    beyond = range(failed + 1, min(failed + 1 + look_ahead, rungs.stop))
    return next((rung for rung in beyond if holds(rung)), None)
