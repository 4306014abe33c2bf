"""Sends each request at its timestamp, however the server is doing."""

from kvsim_kernels._jit import Record, Table, kernel
from kvsim_kernels._sim.clock import NEVER
from kvsim_kernels._sim.drivers.send import Sender, fill_send


class Arrival(Record):
    time_ps: int
    source: int


class OpenLoop(Record):
    sent: int


class OpenLoopState(Sender):
    driver_open_loop: OpenLoop
    driver_arrivals: Table[Arrival]  # in time order


@kernel
def next_ps(s: OpenLoopState) -> int:
    sent = s.driver_open_loop.sent
    return s.driver_arrivals[sent].time_ps if sent < len(s.driver_arrivals) else NEVER


@kernel
def fire(s: OpenLoopState) -> bool:
    fill_send(s, s.driver_arrivals[s.driver_open_loop.sent].source)
    s.driver_open_loop.sent += 1
    return True
