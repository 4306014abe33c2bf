"""The state of the `sessions` driver: lanes in their steady state, and a shuffled deck of all sessions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kvsim.spec import LoadSpec
from kvsim.trace.columns import ranges, run_heads
from kvsim.trace.sessions import Timeline, timeline
from kvsim.trace.trace import Trace, once_per_trace
from kvsim.workload.replay.agentx import lane_members, schedule_members
from kvsim.workload.replay.drivers import GRACE_S
from kvsim_kernels.jit import Floats, Ints, Table
from kvsim_kernels.sim.drivers.agentx.state import HORIZON_US, US_PER_S, Rules, Turn
from kvsim_kernels.sim.state import PS_PER_S

_LEAD_IN_SHARE = 0.05  # of the window, at least
_PRIMER_LEAD_S = 10
_LEAST_DECK = 2**13  # sessions before the order repeats
_TIE_MS = 1e-3  # between requests of one timestamp, so that a lane can start between them


def _rules(line: Timeline, spec: LoadSpec) -> Rules:
    assert spec.duration_s
    # No reuse spans more than the longest pause, so after that long the cache has forgotten how the run began.
    lead_in_s = max(line.gap_s.max(), _LEAD_IN_SHARE * spec.duration_s)
    return Rules(
        primers=True,
        primer_lead_us=_PRIMER_LEAD_S * US_PER_S,
        fast_forward_us=HORIZON_US,
        drain_us=HORIZON_US,
        max_pause_us=HORIZON_US,
        tree_cap_us=round(spec.idle_timeout_s * US_PER_S),
        cold_after_cap=True,
        system_cap_us=HORIZON_US,
        lead_in_us=round(lead_in_s * US_PER_S),
        duration_ps=round(spec.duration_s * PS_PER_S),
        grace_ps=GRACE_S * PS_PER_S,
    )


@once_per_trace
def _untied_schedule(trace: Trace, idle_timeout_s: float) -> tuple[dict[str, Any], Floats]:
    """The schedule's members, and each request's start on their clock."""
    line, members = timeline(trace, idle_timeout_s), schedule_members(trace, math.inf)
    start_ms = trace._requests.start_s * 1000.0
    start_ms[line.request] += _TIE_MS * (np.arange(len(trace)) - run_heads(line.first))
    turns = Table(Turn, len(members["driver_turns"]))
    turns.array[:] = members["driver_turns"].array
    turns.array["start_ms"][:-1] = start_ms[turns.array["source"][:-1]]
    return members | {"driver_turns": turns}, start_ms


def _start_points(
    line: Timeline, sessions: Ints, lanes: int, random: np.random.Generator
) -> tuple[Ints, Floats]:
    """For each lane, the place in `line` of its next request, and the share of the gap that is left before it.

    The points are evenly spaced over the time of all sessions, as a glance at a running system would find them:
    more often in a long session than in a short one, and mostly in a pause.
    """
    places = ranges(line.first[sessions], np.diff(line.first)[sessions])
    ends_s = np.cumsum(line.slot_s[places])
    points_s = (np.arange(lanes) + random.random(lanes)) * (ends_s[-1] / lanes)
    at = np.minimum(np.searchsorted(ends_s, points_s), len(places) - 1)
    return places[at], (ends_s[at] - points_s) / line.slot_s[places[at]]


def sessions_members(trace: Trace, spec: LoadSpec) -> Callable[[int], dict[str, Any]]:
    """Every request of the trace must be on a stream."""
    assert spec.concurrency
    line = timeline(trace, spec.idle_timeout_s)
    sessions = len(line.session)
    number = np.argsort(np.argsort(line.session))  # in the schedule
    schedule, start_ms = _untied_schedule(trace, spec.idle_timeout_s)
    random = np.random.default_rng(spec.seed)
    # Each session comes once before any comes again, so that a run has the trace's own mix.
    rounds = np.tile(number, (math.ceil(_LEAST_DECK / sessions), 1))
    deck = random.permuted(rounds, axis=1).ravel()
    place, left = _start_points(line, random.permutation(sessions), spec.concurrency, random)
    return lane_members(
        schedule,
        _rules(line, spec),
        first_session=number[np.searchsorted(line.first, place, side="right") - 1],
        origin_ms=start_ms[line.request[place]] - left * line.gap_s[place] * 1000.0 - _TIE_MS / 2,
        deck=deck,
    )
