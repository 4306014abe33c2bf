"""From a trace and the workload's settings to the state of a load driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvsim._errors import InputError
from kvsim.simulation._load_agentx import agentx_members
from kvsim.simulation._load_spec import GRACE_S, Driver, LoadSpec, complete_spec, spec_warnings
from kvsim.trace._plan_memo import once_per_trace
from kvsim.trace._plan_paths import seen_blocks
from kvsim.trace._plan_prompts import Prompts, replayed_hit_blocks, replayed_prompts
from kvsim.trace._plan_streams import session_of_requests, split_streams
from kvsim.trace._trace import Trace
from kvsim_kernels._jit import Ints, Table
from kvsim_kernels._sim.clock import HORIZON_PS, NEVER, PS_PER_S
from kvsim_kernels._sim.drivers.driver import Choice, DriverKind, DriverState
from kvsim_kernels._sim.drivers.open_loop import Arrival
from kvsim_kernels._sim.drivers.send import Prompt, Window
from kvsim_kernels._sim.drivers.sequential import Sequential

_KINDS = {"agentx": DriverKind.AGENTX, "open-loop": DriverKind.OPEN_LOOP, "sequential": DriverKind.SEQUENTIAL}
_TYPICAL_TURN_S = 10
_TYPICAL_WARMUP_REQUESTS = 12

_Members = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Load:
    driver: Driver  # never "auto"
    concurrency: int | None  # None in an open loop
    duration_s: float | None  # None if the run ends with the trace
    lanes: int
    expected_requests: int  # an estimate under `agentx`, where the count depends on the server
    warnings: tuple[str, ...]
    # The prefix tree that the server sees.
    chain_parent: Ints = field(repr=False)
    chain_start: Ints = field(repr=False)
    # For each request of the trace.
    session: Ints = field(repr=False)  # -1 if the trace marks none
    stream: Ints = field(repr=False)
    theoretical_hit_blocks: Ints = field(repr=False)
    listed_blocks: Ints = field(repr=False)
    _prompts: Table[Prompt] = field(repr=False)
    _own_members: Callable[[int], _Members] = field(repr=False)

    def members(self, scale: int = 1) -> _Members:
        """Fresh members of a `DriverState`. After `OutOfRoom`, ask again with a larger scale."""
        common = {"driver_choice": Choice(kind=_KINDS[self.driver]), "driver_prompts": self._prompts}
        return DriverState.blank_members() | common | self._own_members(scale)


@once_per_trace
def _stream_of_requests(trace: Trace) -> Ints:
    """A request that is on no stream gets a number of its own."""
    stream = np.arange(len(trace))
    if trace._sessions:
        streams = split_streams(trace)
        stream += len(streams.session)
        stream[streams.request] = streams.stream
    return stream


@once_per_trace
def _recorded_prompts(trace: Trace) -> Prompts:
    return Prompts(trace._chains, np.zeros(len(trace), np.int64))


@once_per_trace
def _prompt_table(trace: Trace, prompts: Prompts) -> Table[Prompt]:
    table = Table(Prompt, len(trace))
    table.array["leaf"] = prompts.chains.leaf
    table.array["hashed_tokens"] = prompts.chains.hashed_tokens
    table.array["shared_tokens"] = prompts.shared_tokens
    table.array["prompt_tokens"] = np.maximum(trace._requests.input_tokens, 1)
    table.array["output_tokens"] = np.maximum(trace._requests.output_tokens, 1)
    table.array["stream"] = _stream_of_requests(trace)
    return table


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
    return arrivals


def _single_pass(trace: Trace, spec: LoadSpec) -> tuple[Ints, Callable[[int], _Members]]:
    """The order in which the trace is sent, and what makes the driver's own members."""
    if spec.concurrency is None:
        arrivals = _arrivals(trace, spec)
        return arrivals.array["source"], lambda _: {
            "driver_window": _window(spec),
            "driver_arrivals": arrivals,
        }
    slots = spec.concurrency
    return np.arange(len(trace)), lambda _: {
        "driver_window": _window(spec),
        "driver_sequential": Sequential(free_slots=slots),
    }


def build_load(trace: Trace, spec: LoadSpec) -> Load:
    given, spec = spec, complete_spec(trace, spec)
    warnings = spec_warnings(trace, given, spec.driver)
    if spec.driver == "agentx":
        assert spec.concurrency and spec.duration_s
        lanes, own_members = spec.concurrency, agentx_members(trace, spec)
        prompts, hit_blocks = replayed_prompts(trace, spec.fork_effect), replayed_hit_blocks(trace)
        expected_requests = lanes * (_TYPICAL_WARMUP_REQUESTS + int(spec.duration_s / _TYPICAL_TURN_S))
        if dropped := len(trace) - len(split_streams(trace).request):
            warnings.append(
                f"{trace.name}: {dropped:,} requests are not replayed. They belong to subagents that come before "
                "any request of their session's main agent, and the AgentX harness drops those too."
            )
    else:
        order, own_members = _single_pass(trace, spec)
        prompts, hit_blocks = _recorded_prompts(trace), seen_blocks(trace, order)
        lanes, expected_requests = 1, len(order)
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
        stream=_stream_of_requests(trace),
        theoretical_hit_blocks=hit_blocks,
        listed_blocks=trace._requests.listed_blocks,
        _prompts=_prompt_table(trace, prompts),
        _own_members=own_members,
    )
