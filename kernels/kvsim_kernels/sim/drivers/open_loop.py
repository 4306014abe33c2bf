"""Sends each request at its timestamp, or with the reply to the turn before it if that comes later."""

from kvsim_kernels.jit import Int32, Record, Table, kernel
from kvsim_kernels.sim.drivers.send import Sender, fill_send
from kvsim_kernels.sim.state import NEVER

NO_ARRIVAL = -1


class Arrival(Record):
    """Its index is the ticket of its request."""

    time_ps: int
    source: Int32
    next_turn: Int32  # the later arrival that waits for the reply to this one
    next_late: Int32
    waits: bool  # the turn before it has no reply yet


class OpenLoop(Record):
    passed: int  # arrivals whose time has come
    # The queue of those that were passed over, and have had their reply since. All are due at `late_ps`.
    late: int
    first_late: int
    last_late: int
    late_ps: int


class OpenLoopState(Sender):
    driver_open_loop: OpenLoop
    driver_arrivals: Table[Arrival]  # in time order


@kernel
def next_ps(s: OpenLoopState) -> int:
    loop = s.driver_open_loop
    if loop.late:
        return loop.late_ps
    return s.driver_arrivals[loop.passed].time_ps if loop.passed < len(s.driver_arrivals) else NEVER


@kernel
def fire(s: OpenLoopState) -> bool:
    loop = s.driver_open_loop
    if loop.late:
        ticket = loop.first_late
        loop.first_late = s.driver_arrivals[ticket].next_late
        loop.late -= 1
    else:
        ticket = loop.passed
        loop.passed += 1
        if s.driver_arrivals[ticket].waits:
            return False
    fill_send(s, s.driver_arrivals[ticket].source)
    s.send.ticket = ticket
    return True


@kernel
def complete(s: OpenLoopState, ticket: int, now_ps: int) -> None:
    loop, turn = s.driver_open_loop, s.driver_arrivals[ticket].next_turn
    if turn == NO_ARRIVAL:
        return
    s.driver_arrivals[turn].waits = False
    if turn < loop.passed:
        if loop.late:
            s.driver_arrivals[loop.last_late].next_late = turn
        else:
            loop.first_late = turn
        loop.last_late, loop.late_ps = turn, now_ps
        loop.late += 1
