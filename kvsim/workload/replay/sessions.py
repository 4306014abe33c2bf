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
from kvsim.workload.replay.arrivals import arrival_random, arrival_times_us
from kvsim.workload.replay.drivers import GRACE_S
from kvsim_kernels.jit import Floats, Ints, Table
from kvsim_kernels.sim.drivers.agentx.state import HORIZON_US, US_PER_S, Rules, Turn
from kvsim_kernels.sim.state import PS_PER_S

_PRIMER_LEAD_S = 10
_LEAST_DECK = 2**13  # sessions before the order repeats
_TIE_MS = 1e-3  # between requests of one timestamp, so that a lane can start between them


def _rules(spec: LoadSpec) -> Rules:
    assert spec.duration_s and spec.lead_in_s is not None
    return Rules(
        at_rate=spec.rate is not None,
        primers=True,
        primer_lead_us=_PRIMER_LEAD_S * US_PER_S,
        fast_forward_us=HORIZON_US,
        drain_us=HORIZON_US,
        max_pause_us=HORIZON_US,
        tree_cap_us=round(spec.idle_timeout_s * US_PER_S),
        cold_after_cap=True,
        system_cap_us=HORIZON_US,
        lead_in_us=round(spec.lead_in_s * US_PER_S),
        duration_ps=round(spec.duration_s * PS_PER_S),
        grace_ps=0 if spec.rate else GRACE_S * PS_PER_S,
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


def starting_sessions(trace: Trace, spec: LoadSpec) -> int:
    """Those that are under way when a run begins. At a rate, as many as Little's law gives at the recorded pace."""
    if spec.concurrency:
        return spec.concurrency
    assert spec.rate
    return max(round(spec.rate * float(timeline(trace, spec.idle_timeout_s).length_s.mean())), 1)


def sessions_members(trace: Trace, spec: LoadSpec) -> Callable[[int], dict[str, Any]]:
    """Every request of the trace must be on a stream."""
    assert spec.duration_s and spec.lead_in_s is not None
    line = timeline(trace, spec.idle_timeout_s)
    sessions = len(line.session)
    number = np.argsort(np.argsort(line.session))  # in the schedule
    schedule, start_ms = _untied_schedule(trace, spec.idle_timeout_s)
    random = np.random.default_rng(spec.seed)
    # Each session comes once before any comes again, so that a run has the trace's own mix.
    rounds = np.tile(number, (math.ceil(_LEAST_DECK / sessions), 1))
    deck = random.permuted(rounds, axis=1).ravel()
    place, left = _start_points(line, random.permutation(sessions), starting_sessions(trace, spec), random)
    arrival_us = None
    if spec.rate:
        spans_s = spec.lead_in_s, spec.duration_s
        arrival_us = arrival_times_us(spec.rate, spans_s, spec.arrival_cv, arrival_random(spec.seed))
    return lane_members(
        schedule,
        _rules(spec),
        first_session=number[np.searchsorted(line.first, place, side="right") - 1],
        origin_ms=start_ms[line.request[place]] - left * line.gap_s[place] * 1000.0 - _TIE_MS / 2,
        deck=deck,
        arrival_us=arrival_us,
    )
