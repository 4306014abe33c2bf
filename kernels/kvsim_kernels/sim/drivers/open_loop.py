"""Sends each request at its time, or with the reply to the turn before it if that comes later."""

from kvsim_kernels.jit import Int32, Record, Table, kernel
from kvsim_kernels.sim.drivers.send import Sender, fill_send
from kvsim_kernels.sim.state import NEVER

NO_ARRIVAL = -1


class Arrival(Record):
    """Its index is the ticket of its request."""

    time_ps: int  # from the start of its stage
    source: Int32
    earlier_passes: Int32  # over the trace; each is a play of its own
    next_turn: Int32  # the later arrival that waits for the reply to this one
    next_late: Int32
    waits: bool  # the turn before it has no reply yet
    warmup: bool
    opens_stage: bool  # its stage starts when all before it have their replies


class OpenLoop(Record):
    passed: int  # arrivals whose time has come
    # The queue of those that were passed over, and have had their reply since. All are due at `late_ps`.
    late: int
    first_late: int
    last_late: int
    late_ps: int
    in_flight: int
    max_in_flight: int  # past which the client holds arrivals back; 0 is no limit
    freed_ps: int  # the latest reply
    stage_ps: int  # when the current stage started


class OpenLoopState(Sender):
    driver_open_loop: OpenLoop
    driver_arrivals: Table[Arrival]  # in time order


@kernel
def next_ps(s: OpenLoopState) -> int:
    loop = s.driver_open_loop
    if loop.late:
        return loop.late_ps
    if loop.passed == len(s.driver_arrivals) or s.driver_arrivals[loop.passed].opens_stage:
        return NEVER
    if 0 < loop.max_in_flight <= loop.in_flight:
        return NEVER
    return max(loop.stage_ps + s.driver_arrivals[loop.passed].time_ps, loop.freed_ps)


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
    arrival, send = s.driver_arrivals[ticket], s.send
    fill_send(s, arrival.source)
    send.ticket, send.warmup = ticket, arrival.warmup
    send.play += arrival.earlier_passes
    send.conversation += arrival.earlier_passes * len(s.driver_prompts)
    loop.in_flight += 1
    return True


@kernel
def _open_next_stage(s: OpenLoopState, now_ps: int) -> None:
    loop = s.driver_open_loop
    if loop.passed < len(s.driver_arrivals) and s.driver_arrivals[loop.passed].opens_stage:
        s.driver_arrivals[loop.passed].opens_stage = False
        s.driver_window.start_ps += now_ps - loop.stage_ps
        loop.stage_ps = now_ps


@kernel
def complete(s: OpenLoopState, ticket: int, now_ps: int) -> None:
    loop, turn = s.driver_open_loop, s.driver_arrivals[ticket].next_turn
    loop.in_flight -= 1
    loop.freed_ps = now_ps
    if loop.in_flight == 0:
        _open_next_stage(s, now_ps)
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
