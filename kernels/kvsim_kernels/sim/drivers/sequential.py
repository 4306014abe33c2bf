"""Sends the requests in file order, each as soon as fewer than a fixed number are in flight."""

from kvsim_kernels.jit import Record, kernel
from kvsim_kernels.sim.drivers.send import Sender, fill_send
from kvsim_kernels.sim.state import NEVER


class Sequential(Record):
    sent: int
    free_slots: int
    freed_ps: int
    warmup_requests: int  # the window opens with the request after them
    duration_ps: int  # 0 for the whole trace
    grace_ps: int


class SequentialState(Sender):
    driver_sequential: Sequential


@kernel
def next_ps(s: SequentialState) -> int:
    loop = s.driver_sequential
    return loop.freed_ps if loop.free_slots > 0 and loop.sent < len(s.driver_prompts) else NEVER


@kernel
def fire(s: SequentialState) -> bool:
    loop = s.driver_sequential
    fill_send(s, loop.sent)
    s.send.warmup = loop.sent < loop.warmup_requests
    if loop.sent == loop.warmup_requests:
        window = s.driver_window
        window.start_ps = loop.freed_ps
        if loop.duration_ps:
            window.end_ps = window.start_ps + loop.duration_ps
            window.stop_ps = window.end_ps + loop.grace_ps
    loop.sent += 1
    loop.free_slots -= 1
    return True


@kernel
def complete(s: SequentialState, now_ps: int) -> None:
    s.driver_sequential.free_slots += 1
    s.driver_sequential.freed_ps = now_ps
