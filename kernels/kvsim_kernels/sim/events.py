"""One binary heap orders events by time, then kind, then when they were posted, so runs are deterministic."""

from enum import IntEnum

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.lists import OutOfRoom
from kvsim_kernels.sim.state import NEVER, Core, Event

_SEQUENCE_BITS = 56


class Kind(IntEnum):
    """A step that starts at some instant sees everything else that happens at that instant."""

    STEP_END = 0  # the subject is a worker
    TRANSFER_END = 1  # a decode phase
    HAND_OVER = 2  # a phase that has become ready for its transfer
    READ_END = 3  # a rank, whose reader fetches from the tiers
    ARRIVAL = 4  # a request, out of the front end
    WAKE = 5  # a worker
    STEP_START = 6  # a worker


@kernel
def _precedes(event: Event, time_ps: int, order: int) -> bool:
    return (event.time_ps < time_ps) | ((event.time_ps == time_ps) & (event.order < order))


@kernel
def _write(event: Event, time_ps: int, order: int, subject: int, epoch: int) -> None:
    event.time_ps = time_ps
    event.order = order
    event.subject = subject
    event.epoch = epoch


@kernel
def post(s: Core, time_ps: int, kind: int, subject: int, epoch: int) -> None:
    place = s.run.events
    if place == len(s.events):
        raise OutOfRoom
    s.run.events += 1
    s.run.sequence += 1
    order = (kind << _SEQUENCE_BITS) | s.run.sequence
    while place > 0:
        parent = s.events[(place - 1) >> 1]
        if _precedes(parent, time_ps, order):
            break
        _write(s.events[place], parent.time_ps, parent.order, parent.subject, parent.epoch)
        place = (place - 1) >> 1
    _write(s.events[place], time_ps, order, subject, epoch)


@kernel
def next_event(s: Core) -> tuple[int, int]:
    """The time and kind of the earliest event; NEVER if there is none."""
    if s.run.events == 0:
        return NEVER, 0
    return s.events[0].time_ps, s.events[0].order >> _SEQUENCE_BITS


@kernel
def pop(s: Core) -> tuple[int, int]:
    """Remove the earliest event, and return its subject and epoch."""
    subject, epoch = s.events[0].subject, s.events[0].epoch
    s.run.events -= 1
    count = s.run.events
    last = s.events[count]
    place = 0
    while 2 * place + 1 < count:
        child = 2 * place + 1
        if child + 1 < count:
            child += _precedes(s.events[child + 1], s.events[child].time_ps, s.events[child].order)
        event = s.events[child]
        if not _precedes(event, last.time_ps, last.order):
            break
        _write(s.events[place], event.time_ps, event.order, event.subject, event.epoch)
        place = child
    _write(s.events[place], last.time_ps, last.order, last.subject, last.epoch)
    return subject, epoch


@kernel
def wake_at(s: Core, worker: int, time_ps: int) -> None:
    """Have the worker schedule at `time_ps`, or at the end of the step that it is in by then."""
    post(s, time_ps, Kind.WAKE, worker, 0)
