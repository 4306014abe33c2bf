"""Whether an open loop is overloaded: its queue grows, where that of a steady state empties again and again."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim_kernels.sim.state import PS_PER_S, Status

# A queue that gains 1% of the arrivals has, by the last quarter, gained this share of them over the first.
_GROWTH_SHARE = 0.005
_LEAST_GROWTH = 5  # requests
_NOISE_DEVIATIONS = 3


class Queue:
    """The requests that are due and have no token yet, over time."""

    def __init__(self, rows: NDArray[Any], due_ps: NDArray[Any]) -> None:
        is_taken = (rows["status"] == Status.DONE) | (rows["status"] == Status.UNFINISHED)
        rows = rows[is_taken]
        self._joins_s = np.sort(due_ps[is_taken]) / PS_PER_S
        self._leaves_s = np.sort(
            np.where(rows["first_token_ps"] > 0, rows["first_token_ps"] / PS_PER_S, np.inf)
        )

    def mean(self, start_s: float, end_s: float) -> float:
        stays_s = np.clip(self._leaves_s, start_s, end_s) - np.clip(self._joins_s, start_s, end_s)
        return float(stays_s.sum() / (end_s - start_s))

    def least(self, start_s: float, end_s: float) -> int:
        first, last = np.searchsorted(self._leaves_s, (start_s, end_s))
        times_s = np.append(self._leaves_s[first:last], start_s)
        joined, left = (
            np.searchsorted(each, times_s, side="right") for each in (self._joins_s, self._leaves_s)
        )
        return int((joined - left).min())


def queue_grows(
    queue: Queue, start_s: float, length_s: float, lead_in_s: float, arrivals: float, is_even: bool
) -> bool:
    """Whether the least of the queue in the window's last quarter is well above its mean early on.

    `arrivals` are the sessions, or lone requests, of the window. Where the load `is_even`, only the last quarter
    tells of a steady state. A recording has peaks of its own, so there any later quarter counts.
    """
    if not length_s:
        return False
    quarter_s = length_s / 4
    standing = max(
        queue.least(start_s + quarter * quarter_s, start_s + (quarter + 1) * quarter_s)
        for quarter in ((3,) if is_even else (1, 2, 3))
    )
    margin = max(_GROWTH_SHARE * arrivals, _LEAST_GROWTH)
    early = queue.mean(start_s, start_s + quarter_s)
    if standing > early + max(margin, _NOISE_DEVIATIONS * math.sqrt(early)):
        return True
    # After a long lead-in, what the window adds is small beside what has gathered before it.
    opening_s = start_s - lead_in_s
    return standing > 2 * queue.mean(opening_s, opening_s + (lead_in_s + length_s) / 4) + margin
