"""From a trace and a `LoadSpec` to the state of a driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kvsim.spec import Driver, LoadSpec
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.workload.replay.agentx import agentx_members
from kvsim.workload.replay.drivers import GRACE_S, complete_spec, spec_warnings
from kvsim.workload.replay.prompts import SentPrompts, sent_prompts
from kvsim.workload.replay.sessions import sessions_members
from kvsim.workload.replay.streams import split_streams, stream_of_requests, with_orphans_adopted
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.sim.drivers.driver import Choice, DriverKind, DriverState
from kvsim_kernels.sim.drivers.open_loop import NO_ARRIVAL, Arrival
from kvsim_kernels.sim.drivers.send import Window
from kvsim_kernels.sim.drivers.sequential import Sequential
from kvsim_kernels.sim.state import HORIZON_PS, NEVER, PS_PER_S

_KINDS = {
    "sessions": DriverKind.AGENTX,
    "agentx": DriverKind.AGENTX,
    "open-loop": DriverKind.OPEN_LOOP,
    "sequential": DriverKind.SEQUENTIAL,
}
_LANE_MEMBERS = {"sessions": sessions_members, "agentx": agentx_members}
_TYPICAL_TURN_S = 10
_TYPICAL_WARMUP_REQUESTS = 12

_Members = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Load:
    """A trace made ready to send: all that the simulator needs of a workload."""

    driver: Driver  # never "auto"
    concurrency: int | None  # None in an open loop
    duration_s: float | None  # None if the run ends with the trace
    lanes: int
    expected_requests: int  # an estimate where lanes play sessions, since the count depends on the server
    warnings: tuple[str, ...]
    # The prefix tree that the server sees.
    chain_parent: Ints = field(repr=False)
    chain_start: Ints = field(repr=False)
    # For each request of the trace.
    session: Ints = field(repr=False)  # -1 if the trace marks none
    stream: Ints = field(repr=False)
    theoretical_hit_blocks: Ints = field(repr=False)
    listed_blocks: Ints = field(repr=False)
    prompts: SentPrompts = field(repr=False)
    _own_members: Callable[[int], _Members] = field(repr=False)

    def members(self, scale: int = 1) -> _Members:
        """Fresh members of a `DriverState`. After `OutOfRoom`, ask again with a larger scale."""
        common = {"driver_choice": Choice(kind=_KINDS[self.driver]), "driver_prompts": self.prompts.table}
        return DriverState.blank_members() | common | self._own_members(scale)


def _window(spec: LoadSpec) -> Window:
    if spec.duration_s is None:
        return Window(end_ps=NEVER, stop_ps=NEVER)
    end_ps = round(spec.duration_s * PS_PER_S)
    return Window(end_ps=end_ps, stop_ps=end_ps + GRACE_S * PS_PER_S)


def _arrivals(trace: Trace, spec: LoadSpec) -> Table[Arrival]:
    start_s = trace._requests.start_s
    order = np.argsort(start_s, kind="stable")
    if spec.duration_s is not None:
        order = order[start_s[order] < spec.duration_s]
        if not len(order):
            raise InputError(
                f"{trace.name}: its first request comes at {start_s.min():g} s, when workload.duration is over. "
                "Give a longer duration, or none."
            )
    elif start_s.max() * PS_PER_S >= HORIZON_PS:
        raise InputError(
            f"{trace.name} spans {start_s.max() / 86_400:,.0f} days, and a run can last "
            f"{HORIZON_PS // PS_PER_S // 86_400}. Set workload.duration, or check the unit of its timestamps."
        )
    arrivals = Table(Arrival, len(order))
    arrivals.array["source"] = order
    # Whole microseconds first, since a float cannot hold an hour to the picosecond.
    arrivals.array["time_ps"] = np.rint(start_s[order] * 1e6).astype(np.int64) * (PS_PER_S // 10**6)
    stream = stream_of_requests(trace)[order]
    by_stream = np.argsort(stream, kind="stable")
    follows = np.flatnonzero(np.diff(stream[by_stream]) == 0)
    arrivals.array["next_turn"] = NO_ARRIVAL
    arrivals.array["next_turn"][by_stream[follows]] = by_stream[follows + 1]
    arrivals.array["waits"][by_stream[follows + 1]] = True
    return arrivals


def _single_pass(trace: Trace, spec: LoadSpec, _scale: int) -> _Members:
    if spec.concurrency is None:
        return {"driver_window": _window(spec), "driver_arrivals": _arrivals(trace, spec)}
    return {"driver_window": _window(spec), "driver_sequential": Sequential(free_slots=spec.concurrency)}


def _check_playable(trace: Trace) -> list[str]:
    played = len(split_streams(trace).request)
    if not played:
        raise InputError(
            f"{trace.name}: no session has a request outside its subagents, so there is nothing to start from. "
            'Add top-level requests, or set workload.driver = "sessions".'
        )
    dropped = (
        f"{trace.name}: {len(trace) - played:,} requests are not replayed. They belong to subagents that come "
        "before any request of their session's main agent, and the AgentX harness drops those too."
    )
    return [dropped] * (played < len(trace))


def build_load(trace: Trace, spec: LoadSpec, max_context_tokens: int | None = None) -> Load:
    """Without `max_context_tokens`, nothing is compacted."""
    given, spec = spec, complete_spec(trace, spec)
    warnings = spec_warnings(trace, given, spec.driver)
    if trace._sessions and spec.driver != "agentx":
        trace = with_orphans_adopted(trace) or trace
    if spec.driver in _LANE_MEMBERS:
        assert spec.concurrency and spec.duration_s
        warnings += _check_playable(trace)
        lanes, own_members = spec.concurrency, _LANE_MEMBERS[spec.driver](trace, spec)
        expected_requests = lanes * (_TYPICAL_WARMUP_REQUESTS + int(spec.duration_s / _TYPICAL_TURN_S))
    else:
        lanes, own_members = 1, partial(_single_pass, trace, spec)
        expected_requests = len(trace) if spec.concurrency else len(_arrivals(trace, spec))
    # Lengths that the user has stated are never changed.
    compacts = spec.overflow == "compact" and trace._kind != "synthetic"
    prompts = sent_prompts(
        trace,
        spec.driver,
        spec.fork_effect,
        spec.output_tokens or 1,
        max_context_tokens if compacts else None,
    )
    return Load(
        driver=spec.driver,
        concurrency=spec.concurrency,
        duration_s=spec.duration_s,
        lanes=lanes,
        expected_requests=expected_requests,
        warnings=tuple(warnings),
        chain_parent=prompts.chains.parent,
        chain_start=prompts.chains.start_tokens,
        session=session_of_requests(trace),
        stream=stream_of_requests(trace),
        theoretical_hit_blocks=prompts.theoretical_hit_blocks,
        listed_blocks=prompts.listed_blocks,
        prompts=prompts,
        _own_members=own_members,
    )
