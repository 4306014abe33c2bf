"""Finding the edge of a cliff with few, noisy probes."""

from collections.abc import Callable

LOOK_AHEAD = 2
"""Rungs past a failure that must fail too before it is believed."""
_FINEST = 100  # sizes that differ by less than one part in this many are not told apart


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


def first_holding(
    holds: Callable[[int], bool],
    rungs: range,
    start: int,
    stride: int = 1,
    is_futile: Callable[[int], bool] = lambda _rung: False,
    patience: int = 0,
) -> int | None:
    """The lowest rung that holds, or None, where rungs hold from an edge up and rung n is about n + 1 in size.

    The search walks from `start` in steps that double from `stride`, and then bisects. It gives up at a rung that
    fails and `is_futile`, which is one whose failure no higher rung would cure. Where noise has frayed the edge, a
    long step may land on another failure, so the first `patience` steps up do not grow.
    """
    low, high = rungs[0] - 1, min(max(start, rungs[0]), rungs[-1])
    while not holds(high):
        if high == rungs[-1] or is_futile(high):
            return None
        low, high = high, min(high + stride, rungs[-1])
        stride, patience = stride if patience > 0 else 2 * stride, patience - 1
    while low < rungs[0] < high:
        lower = max(high - stride, high // 2, rungs[0])
        low, high, stride = (low, lower, 2 * stride) if holds(lower) else (lower, high, stride)
    while high - low > 1 + high // _FINEST:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
