"""From a trace and a `LoadSpec` to the state of a driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvsim.spec import Driver, LoadSpec
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.workload.replay.agentx import agentx_members
from kvsim.workload.replay.arrivals import arrivals_in
from kvsim.workload.replay.drivers import GRACE_S, at_pace, complete_spec, spec_warnings
from kvsim.workload.replay.open_loop import arrivals_of, open_loop_window
from kvsim.workload.replay.prompts import SentPrompts, sent_prompts
from kvsim.workload.replay.sessions import sessions_members, starting_sessions
from kvsim.workload.replay.streams import split_streams, stream_of_requests, with_orphans_adopted
from kvsim_kernels.jit import Ints
from kvsim_kernels.sim.drivers.driver import Choice, DriverKind, DriverState
from kvsim_kernels.sim.drivers.open_loop import OpenLoop
from kvsim_kernels.sim.drivers.send import Window
from kvsim_kernels.sim.drivers.sequential import Sequential
from kvsim_kernels.sim.state import NEVER, PS_PER_S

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

    spec: LoadSpec  # with its driver chosen and its defaults filled in
    lanes: int  # the most that can be used
    width: int  # a guess at the sessions or requests that are under way at once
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

    @property
    def driver(self) -> Driver:
        return self.spec.driver

    @property
    def concurrency(self) -> int | None:
        """None in an open loop."""
        return self.spec.concurrency

    @property
    def duration_s(self) -> float | None:
        """None if the run ends with the trace."""
        return self.spec.duration_s

    @property
    def is_steady_rate(self) -> bool:
        """Whether the window is cut from a run at a rate that is under way. Its requests then finish after it."""
        spec = self.spec
        return bool(spec.rate and (spec.driver == "sessions" or (spec.lead_in_s and not spec.stages)))

    def members(self, scale: int = 1) -> _Members:
        """Fresh members of a `DriverState`. After `OutOfRoom`, ask again with a larger scale."""
        common = {"driver_choice": Choice(kind=_KINDS[self.driver]), "driver_prompts": self.prompts.table}
        return DriverState.blank_members() | common | self._own_members(scale)


def _open_loop(trace: Trace, spec: LoadSpec, _scale: int) -> _Members:
    return {
        "driver_window": open_loop_window(spec),
        "driver_arrivals": arrivals_of(trace, spec),
        "driver_open_loop": OpenLoop(max_in_flight=(spec.rate and spec.max_in_flight) or 0),
    }


def _sequential(spec: LoadSpec, _scale: int) -> _Members:
    assert spec.concurrency
    loop = Sequential(
        free_slots=spec.concurrency,
        warmup_requests=spec.warmup_requests or 0,
        duration_ps=round((spec.duration_s or 0) * PS_PER_S),
        grace_ps=GRACE_S * PS_PER_S,
    )
    return {"driver_window": Window(end_ps=NEVER, stop_ps=NEVER), "driver_sequential": loop}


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
    trace = at_pace(trace, spec)
    if trace._sessions and spec.driver != "agentx":
        trace = with_orphans_adopted(trace) or trace
    if spec.driver in _LANE_MEMBERS:
        assert trace._sessions and spec.duration_s
        warnings += _check_playable(trace)
        lanes = width = starting_sessions(trace, spec)
        own_members = _LANE_MEMBERS[spec.driver](trace, spec)
        expected_requests = lanes * (_TYPICAL_WARMUP_REQUESTS + int(spec.duration_s / _TYPICAL_TURN_S))
        if spec.rate:
            lanes += arrivals_in(spec.rate, spec.lead_in_s or 0) + arrivals_in(spec.rate, spec.duration_s)
            expected_requests = lanes * len(trace) // len(trace._sessions.id)
    elif spec.concurrency:
        lanes, width, expected_requests, own_members = (
            1,
            spec.concurrency,
            len(trace),
            partial(_sequential, spec),
        )
    else:
        arrivals = len(arrivals_of(trace, spec))
        lanes, width, expected_requests, own_members = 1, 1, arrivals, partial(_open_loop, trace, spec)
    prompts = sent_prompts(
        trace,
        spec.driver,
        spec.fork_effect,
        spec.output_tokens or 1,
        max_context_tokens if spec.overflow == "compact" else None,
    )
    return Load(
        spec=spec,
        lanes=lanes,
        width=width,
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
