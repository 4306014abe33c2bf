"""From a trace and the workload's settings to the state of a load driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kvsim._errors import InputError
from kvsim.trace._trace import Trace
from kvsim_kernels._jit import Ints, Table
from kvsim_kernels._sim.clock import NEVER, PS_PER_S
from kvsim_kernels._sim.drivers.driver import Choice, DriverKind
from kvsim_kernels._sim.drivers.open_loop import Arrival, OpenLoop
from kvsim_kernels._sim.drivers.send import Prompt, Send, Window
from kvsim_kernels._sim.drivers.sequential import Sequential

Driver = Literal["auto", "agentx", "open-loop", "sequential"]
Pacing = Literal["v1", "no-tree-cap", "gap-cut"]
Warmup = Literal["10-per-lane", "timed-600s", "primers", "none"]

GRACE_S = 30


@dataclass(frozen=True)
class LoadSpec:
    driver: Driver = "auto"
    concurrency: int | None = None
    duration_s: float | None = None
    """None means an hour under `agentx`, and the whole trace under the other drivers."""
    seed: int = 42
    pacing: Pacing = "v1"
    warmup: Warmup = "10-per-lane"
    fork_effect: bool = True
    """Whether a fork's prompt matches its parent's only up to the first difference in message roles."""


@dataclass(frozen=True, eq=False)
class Load:
    driver: Driver  # never "auto"
    concurrency: int | None  # None in an open loop
    duration_s: float | None  # None if the run ends with the trace
    lanes: int
    expected_requests: int  # an estimate under `agentx`, where the count depends on the server
    warnings: tuple[str, ...]
    members: Callable[[], dict[str, Any]] = field(repr=False)
    """Makes fresh members of a `DriverState`."""
    # The prefix tree that the server sees.
    chain_parent: Ints = field(repr=False)
    chain_start: Ints = field(repr=False)
    # For each request of the trace.
    session: Ints = field(repr=False)  # -1 if the trace marks none
    stream: Ints = field(repr=False)
    theoretical_hit_blocks: Ints = field(repr=False)
    listed_blocks: Ints = field(repr=False)


def build_load(trace: Trace, spec: LoadSpec) -> Load:
    requests, chains, sessions = trace._requests, trace._chains, trace._sessions
    driver = spec.driver
    if driver == "auto":
        driver = "open-loop" if spec.concurrency is None else "agentx" if sessions else "sequential"
    if driver == "agentx":
        raise InputError("the agentx driver is not built yet")
    session = np.full(len(trace), -1)
    if sessions:
        session = np.repeat(np.arange(len(sessions.id)), np.diff(sessions.first_request))
    stream = session if sessions else np.arange(len(trace))
    prompts = Table(Prompt, len(trace))
    prompts.array["leaf"] = chains.leaf
    prompts.array["hashed_tokens"] = chains.hashed_tokens
    prompts.array["prompt_tokens"] = np.maximum(requests.input_tokens, 1)
    prompts.array["output_tokens"] = np.maximum(requests.output_tokens, 1)
    prompts.array["stream"] = stream
    arrivals = Table(Arrival, len(trace))
    arrivals.array["source"] = order = np.argsort(requests.start_s, kind="stable")
    arrivals.array["time_ps"] = np.rint(requests.start_s[order] * 1e6).astype(np.int64) * 10**6
    end_ps = stop_ps = NEVER
    if spec.duration_s is not None:
        end_ps = round(spec.duration_s * PS_PER_S)
        stop_ps = end_ps + GRACE_S * PS_PER_S

    def members() -> dict[str, Any]:
        kind = DriverKind.OPEN_LOOP if driver == "open-loop" else DriverKind.SEQUENTIAL
        return {
            "send": Send(),
            "driver_prompts": prompts,
            "driver_window": Window(end_ps=end_ps, stop_ps=stop_ps),
            "driver_choice": Choice(kind=kind),
            "driver_open_loop": OpenLoop(),
            "driver_arrivals": arrivals,
            "driver_sequential": Sequential(free_slots=spec.concurrency or 1),
        }

    return Load(
        driver=driver,
        concurrency=None if driver == "open-loop" else spec.concurrency or 1,
        duration_s=spec.duration_s,
        lanes=1,
        expected_requests=len(trace),
        warnings=(),
        members=members,
        chain_parent=chains.parent,
        chain_start=chains.start_tokens,
        session=session,
        stream=stream,
        theoretical_hit_blocks=np.zeros(len(trace), np.int64),
        listed_blocks=requests.listed_blocks,
    )
