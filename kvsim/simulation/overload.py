"""Whether an open loop is overloaded: its queue grows, where that of a steady state empties again and again."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation.simulate import Outcome
from kvsim.workload.replay.load import Load
from kvsim_kernels.sim.state import PS_PER_S, Status

# A queue that gains 1% of the arrivals has, by the last quarter, gained this share of them over the first.
_GROWTH_SHARE = 0.005
_LEAST_GROWTH = 5  # requests
_NOISE_DEVIATIONS = 3


class Queue:
    """The requests that are due and have no token yet, over time."""

    def __init__(self, rows: NDArray[Any], due_ps: NDArray[Any]) -> None:
        is_taken = (rows["status"] == Status.DONE) | (rows["status"] == Status.UNFINISHED)
        first_ps = rows["first_token_ps"][is_taken]
        self._joins_s = np.sort(due_ps[is_taken]) / PS_PER_S
        self._leaves_s = np.sort(np.where(first_ps > 0, first_ps / PS_PER_S, np.inf))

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


def is_overloaded(outcome: Outcome, load: Load) -> bool | None:
    """Whether the least of the queue in a late quarter of the window is well above its mean early on.

    None in a closed loop.
    """
    spec, rows = load.spec, outcome.rows
    if spec.concurrency:
        return None
    queue = Queue(rows, _due_ps(outcome, load))
    if not spec.rate:
        # A recording has peaks and silences of its own. Its quarters hold equal numbers of requests, and each counts.
        measured = rows.compress(~rows["warmup"])
        edges_s = (
            np.quantile(measured["sent_ps"] / PS_PER_S, np.linspace(0, 1, 5))
            if len(measured)
            else np.zeros(5)
        )
        quarters = [(start, end) for start, end in pairwise(edges_s) if end > start]
        session = load.session[measured["source"]]
        arrivals = len(np.unique(session)) if (session >= 0).all() else len(session)
        return any(_has_grown(queue, quarters[0], quarter, arrivals) for quarter in quarters[1:])
    assert spec.duration_s and spec.lead_in_s is not None
    start_s, length_s, arrivals = outcome.window_s[0], spec.duration_s, round(spec.rate * spec.duration_s)
    last = start_s + 0.75 * length_s, start_s + length_s
    if _has_grown(queue, (start_s, start_s + length_s / 4), last, arrivals):
        return True
    # After a long lead-in, what the window adds is small beside what has gathered before it.
    whole = list(pairwise(np.linspace(start_s - spec.lead_in_s, start_s + length_s, 5).tolist()))
    if queue.least(*last) > 2 * queue.mean(*whole[0]) + _margin(arrivals):
        return True
    # A session that waits sends nothing more, so a queue of sessions leaps at first and then grows slowly.
    return spec.driver == "sessions" and _has_grown(queue, whole[1], whole[3], arrivals)


def _margin(arrivals: int) -> float:
    """`arrivals` are the window's sessions, or lone requests."""
    return max(_GROWTH_SHARE * arrivals, _LEAST_GROWTH)


def _has_grown(
    queue: Queue, early_s: tuple[float, float], late_s: tuple[float, float], arrivals: int
) -> bool:
    early = queue.mean(*early_s)
    return queue.least(*late_s) > early + max(_margin(arrivals), _NOISE_DEVIATIONS * math.sqrt(early))


def _due_ps(outcome: Outcome, load: Load) -> NDArray[Any]:
    """When each request would have been sent, had the client no limit of its own. Earlier stages do not matter."""
    spec, sent_ps, s = load.spec, outcome.rows["sent_ps"], outcome.state
    if not (spec.rate and spec.max_in_flight and spec.driver == "open-loop"):
        return sent_ps
    stage_ps = s.driver_open_loop.stage_ps
    return np.where(
        sent_ps < stage_ps, sent_ps, stage_ps + s.driver_arrivals.array["time_ps"][: len(sent_ps)]
    )
