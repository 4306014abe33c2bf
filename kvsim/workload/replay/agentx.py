"""The state of the AgentX driver: the harness's rules, the schedule as tables, and the lanes' start points."""

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kvsim.spec import LoadSpec
from kvsim.trace.columns import offsets_of
from kvsim.trace.trace import Trace, once_per_trace
from kvsim.workload.replay.drivers import GRACE_S
from kvsim.workload.replay.schedule import ReplaySchedule, build_schedule
from kvsim_kernels.jit import Floats, Ints, Table
from kvsim_kernels.sim.drivers.agentx.state import (
    HORIZON_US,
    NO_LANE,
    US_PER_S,
    Cursor,
    Lane,
    Loop,
    Rules,
    Stream,
    Turn,
)
from kvsim_kernels.sim.drivers.agentx.timers import Timer
from kvsim_kernels.sim.drivers.send import Window
from kvsim_kernels.sim.state import NEVER, PS_PER_S

_START_RANGE = (0.25, 0.75)
_MAX_GAP_S = 10
_SYSTEM_CAP_S = 10
_TREE_CAP_S = 300
_PRIMER_LEAD_S = 10
_FAST_FORWARD_S = 600
_DRAIN_S = 1800
_QUOTAS = {"10-per-lane": 10, "timed-600s": NEVER, "primers": 0, "none": 0}
_ROOMY_CURSORS = 2**20  # enough for nearly any run; rows that stay untouched take no memory


def _rules(spec: LoadSpec) -> Rules:
    assert spec.duration_s
    timed, gap_cut = spec.warmup == "timed-600s", spec.pacing == "gap-cut"
    return Rules(
        primers=spec.warmup != "none",
        primer_lead_us=_PRIMER_LEAD_S * US_PER_S,
        quota=_QUOTAS[spec.warmup],
        fast_forward_us=_FAST_FORWARD_S * US_PER_S if timed else HORIZON_US,
        drain_us=_DRAIN_S * US_PER_S,
        resume_after_delay=timed,
        max_pause_us=_MAX_GAP_S * US_PER_S if gap_cut else HORIZON_US,
        tree_cap_us=_TREE_CAP_S * US_PER_S if spec.pacing == "v1" else HORIZON_US,
        system_cap_us=HORIZON_US if gap_cut else _SYSTEM_CAP_S * US_PER_S,
        duration_ps=round(spec.duration_s * PS_PER_S),
        grace_ps=GRACE_S * PS_PER_S,
    )


def _pause_us(pause_ms: Floats) -> Ints:
    return np.rint(np.minimum(pause_ms * 1000.0, HORIZON_US)).astype(np.int64)


@once_per_trace
def schedule_members(trace: Trace, max_gap_s: float) -> dict[str, Any]:
    schedule = build_schedule(trace, max_gap_s)
    streams, rows = schedule.streams, len(schedule.start_ms) + 1
    # A join is a wait for the last turn of a child.
    joined = np.flatnonzero(streams.join_turn >= 0)
    joined = joined[np.argsort(streams.join_turn[joined], kind="stable")]
    joins = np.bincount(streams.join_turn[joined], minlength=rows)
    barriers_before = np.searchsorted(schedule.waiter, np.arange(rows))
    awaited = np.insert(
        schedule.awaited, barriers_before[streams.join_turn[joined]], streams.first_turn[joined + 1] - 1
    )
    children = np.flatnonzero(streams.spawn_turn >= 0)

    turns = Table(Turn, rows)
    turns.array["start_ms"][:-1] = schedule.start_ms
    turns.array["delay_us"][:-1] = _pause_us(schedule.delay_ms)
    turns.array["source"][:-1] = streams.request
    turns.array["stream"][:-1] = streams.stream
    turns.array["first_join"] = first_join = barriers_before + offsets_of(joins[:-1])
    turns.array["first_barrier"] = first_join + joins
    turns.array["first_child"] = offsets_of(np.bincount(streams.spawn_turn[children], minlength=rows - 1))
    table = Table(Stream, len(streams.first_turn))
    table.array["first_turn"] = streams.first_turn
    table.array["spawn_turn"][:-1] = streams.spawn_turn
    table.array["branch_start_ms"][:-1] = schedule.branch_start_ms
    table.array["launch_delay_us"][:-1] = _pause_us(schedule.launch_delay_ms)
    table.array["launched_on_send"][:-1] = schedule.launched_on_send
    return {
        "driver_turns": turns,
        "driver_streams": table,
        "driver_first_stream": streams.first_stream,
        "driver_awaited": awaited,
        "driver_children": children[np.argsort(streams.spawn_turn[children], kind="stable")],
    }


@functools.lru_cache(maxsize=2**14)  # the points of a sweep share their lanes
def start_draw(seed: int, session_id: str, lane: int) -> float:
    """Where in its range a lane starts, from 0 to 1. The same draw as the harness makes."""
    digest = hashlib.sha256(f"{seed}:{session_id}:{lane}".encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest[:8], "big")).random()


def _start_points_ms(trace: Trace, schedule: ReplaySchedule, seed: int, lanes: int) -> Floats:
    assert trace._sessions
    roots = schedule.streams.first_stream[:-1]
    taken = np.arange(lanes) % len(roots)
    first_ms = np.minimum.reduceat(schedule.start_ms, schedule.streams.first_turn[roots])[taken]
    last_ms = np.maximum.reduceat(schedule.start_ms, schedule.streams.first_turn[roots])[taken]
    low_ms, high_ms = (first_ms + share * (last_ms - first_ms) for share in _START_RANGE)
    sessions = schedule.streams.session[roots[taken]].tolist()
    draws = [start_draw(seed, trace._sessions.id[session], lane) for lane, session in enumerate(sessions)]
    return low_ms + (high_ms - low_ms) * draws


def agentx_members(trace: Trace, spec: LoadSpec) -> Callable[[int], dict[str, Any]]:
    assert spec.concurrency
    lanes, max_gap_s = spec.concurrency, _MAX_GAP_S if spec.pacing == "gap-cut" else math.inf
    schedule = build_schedule(trace, max_gap_s)
    sessions = len(schedule.streams.first_stream) - 1
    return lane_members(
        schedule_members(trace, max_gap_s),
        _rules(spec),
        first_session=np.arange(lanes) % sessions,
        origin_ms=_start_points_ms(trace, schedule, spec.seed, lanes),
        deck=(lanes + np.arange(sessions)) % sessions,
    )


def lane_members(
    schedule: dict[str, Any],
    rules: Rules,
    first_session: Ints,
    origin_ms: Floats,
    deck: Ints,
    arrival_us: Ints | None = None,
) -> Callable[[int], dict[str, Any]]:
    """What makes fresh members of an `AgentxState`, with tables of a given scale."""
    arrival_us = np.empty(0, np.int64) if arrival_us is None else arrival_us
    taken, tree_streams = len(first_session), np.diff(schedule["driver_first_stream"])
    lanes = taken + len(arrival_us)
    mean_cursors = taken * math.ceil(tree_streams.mean())
    likely_cursors = max(_ROOMY_CURSORS, min(8 * mean_cursors, 2 * _ROOMY_CURSORS + mean_cursors))

    def members(scale: int) -> dict[str, Any]:
        cursors = min(scale * likely_cursors, 4 * lanes * int(tree_streams.max()))
        lane_table = Table(Lane, lanes)
        lane_table.array["session"][:taken] = first_session
        lane_table.array["origin_ms"][:taken] = origin_ms
        return schedule | {
            "driver_window": Window(start_ps=NEVER, end_ps=NEVER, stop_ps=NEVER),
            "driver_rules": rules,
            "driver_deck": deck,
            "driver_arrival_us": arrival_us,
            "driver_loop": Loop(lanes=taken, first_vacant=NO_LANE, next_arrival_us=NEVER),
            "driver_lanes": lane_table,
            "driver_cursors": Table(Cursor, cursors),
            "driver_barren_phase": np.zeros(len(tree_streams), np.int64),
            "driver_cursor_timers": Table(Timer, 2 * cursors),
            "driver_lane_timers": Table(Timer, 2 * lanes),
            "driver_idle_timers": Table(Timer, 2 * lanes),
        }

    return members
