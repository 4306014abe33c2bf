"""The four operations through which the event loop sees whichever driver is in use."""

from enum import IntEnum

from kvsim_kernels.jit import Record, kernel
from kvsim_kernels.sim.drivers import open_loop, sequential
from kvsim_kernels.sim.drivers.agentx import loop as agentx
from kvsim_kernels.sim.drivers.agentx.state import AgentxState
from kvsim_kernels.sim.state import NEVER


class DriverKind(IntEnum):
    OPEN_LOOP = 0
    SEQUENTIAL = 1
    AGENTX = 2


class Choice(Record):
    kind: int


class DriverState(AgentxState, open_loop.OpenLoopState, sequential.SequentialState):
    driver_choice: Choice


@kernel
def driver_next_ps(s: DriverState) -> int:
    """When the earliest timer is due, or NEVER. A completion can change the answer."""
    if s.driver_choice.kind == DriverKind.AGENTX:
        due_ps = agentx.next_ps(s)
    elif s.driver_choice.kind == DriverKind.OPEN_LOOP:
        due_ps = open_loop.next_ps(s)
    else:
        due_ps = sequential.next_ps(s)
    return due_ps if due_ps < s.driver_window.end_ps else NEVER


@kernel
def driver_fire(s: DriverState, now_ps: int) -> bool:
    """Handle the earliest timer, which is due. True if that put a request in `s.send`."""
    if s.driver_choice.kind == DriverKind.AGENTX:
        return agentx.fire(s, now_ps)
    if s.driver_choice.kind == DriverKind.OPEN_LOOP:
        return open_loop.fire(s)
    return sequential.fire(s)


@kernel
def driver_complete(s: DriverState, ticket: int, now_ps: int, ok: bool) -> None:
    """Report that a request has finished, or, if not `ok`, that the server refused it."""
    if s.driver_choice.kind == DriverKind.AGENTX:
        agentx.complete(s, ticket, now_ps, ok)
    elif s.driver_choice.kind == DriverKind.OPEN_LOOP:
        open_loop.complete(s, ticket, now_ps)
    else:
        sequential.complete(s, now_ps)


@kernel
def driver_window_ps(s: DriverState) -> tuple[int, int]:
    """The start of the measured window, and its end with the grace. Each is NEVER while unknown."""
    return s.driver_window.start_ps, s.driver_window.stop_ps
