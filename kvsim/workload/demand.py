"""From a trace's sessions and a number of daily users to the load at the peak, by Little's law."""

from typing import Any

import numpy as np

from kvsim.spec import IDLE_TIMEOUT_S
from kvsim.trace.sessions import has_one_clock, timeline
from kvsim.trace.trace import Trace
from kvsim_kernels.jit import Floats

DAY_S = 86_400
USUAL_PEAK_FACTOR = 3.0
"""An assumption: a day's traffic falls evenly in eight hours."""
_HOUR_S = 3_600
_WHOLE_DAY_S = 23 * _HOUR_S  # a day's log seldom has a request in its first and last second


def trace_demand(trace: Trace) -> dict[str, Any]:
    """What the trace itself says. An arrival is a session, or a request where it marks none."""
    start_s = trace._requests.start_s
    demand: dict[str, Any] = dict.fromkeys(
        ("mean_session_s", "rate", "peak_rate", "peak_factor", "mean_live_sessions", "peak_live_sessions")
    )
    arrivals_s = start_s
    if trace._sessions:
        line = timeline(trace, IDLE_TIMEOUT_S)
        demand["mean_session_s"] = float(line.length_s.mean())
        arrivals_s = start_s[line.request[line.first[:-1]]]
    demand["requests_per_arrival"] = len(trace) / len(arrivals_s)
    if not has_one_clock(trace):
        return demand
    span_s = float(np.ptp(arrivals_s))  # a few long sessions can go on far past the last arrival
    demand["rate"] = len(arrivals_s) / span_s
    if span_s >= 2 * _HOUR_S:
        demand["peak_rate"] = _most_within(np.sort(arrivals_s), _HOUR_S) / _HOUR_S
    if span_s >= _WHOLE_DAY_S:
        # Over whole days, so that the quiet night before the first request and after the last counts too.
        days = max(np.ceil(span_s / DAY_S - 1 / 24), 1)
        demand["peak_factor"] = float(demand["peak_rate"] / (len(arrivals_s) / (days * DAY_S)))
    if trace._sessions:
        # A session is live from each request to its next, up to the timeout, and after its last until the reply.
        is_last = np.zeros(len(trace), bool)
        is_last[line.first[1:] - 1] = True
        stays_s = np.roll(line.gap_s, -1)
        stays_s[is_last] = line.slot_s[line.first[:-1]]
        from_s = start_s[line.request]
        until_s = np.where(is_last, from_s + stays_s, np.minimum(from_s + stays_s, np.roll(from_s, -1)))
        from_s, until_s = np.sort(from_s), np.sort(until_s)
        live = np.searchsorted(from_s, from_s, "right") - np.searchsorted(until_s, from_s + 1e-6, "right")
        last_s = arrivals_s.max()
        demand["mean_live_sessions"] = float(
            (np.minimum(until_s, last_s) - np.minimum(from_s, last_s)).sum() / span_s
        )
        demand["peak_live_sessions"] = int(live.max())
    return demand


def _most_within(times_s: Floats, length_s: float) -> int:
    return int((np.searchsorted(times_s, times_s + length_s) - np.arange(len(times_s))).max())


def peak_load(
    demand: dict[str, Any], daily_users: float, per_user: float, peak_factor: float | None
) -> dict[str, Any]:
    """`per_user` is a user's arrivals in a day, and `peak_factor` the busiest hour's rate over the day's mean."""
    basis = "given" if peak_factor else "from the trace" if demand["peak_factor"] else "assumed"
    peak_factor = peak_factor or demand["peak_factor"] or USUAL_PEAK_FACTOR
    rate = daily_users * per_user / DAY_S * peak_factor
    return {
        "daily_users": daily_users,
        "per_user": per_user,
        "peak_factor": peak_factor,
        "peak_factor_basis": basis,
        "rate": rate,
        "requests_per_s": rate * demand["requests_per_arrival"],
        "live_sessions": demand["mean_session_s"] and rate * demand["mean_session_s"],
    }
