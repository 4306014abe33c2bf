"""Sessions that arrive at a rate: each takes a vacant lane, and leaves it when it ends."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.drivers.agentx import tree
from kvsim_kernels.sim.drivers.agentx.state import NO_LANE, PS_PER_US, AgentxState
from kvsim_kernels.sim.state import NEVER


@kernel
def await_arrival(s: AgentxState) -> None:
    loop = s.driver_loop
    is_over = loop.arrived == len(s.driver_arrival_us)
    loop.next_arrival_us = NEVER if is_over else loop.hand_over_us + s.driver_arrival_us[loop.arrived]


@kernel
def arrive(s: AgentxState, now_us: int) -> int:
    """Start the next session, and return its lane. There are as many lanes as could ever be needed."""
    loop = s.driver_loop
    index = loop.first_vacant
    if index == NO_LANE:
        index = loop.lanes
        loop.lanes += 1
    else:
        loop.first_vacant = s.driver_lanes[index].next_vacant
    s.driver_lanes[index].vacant, s.driver_lanes[index].taken_us = False, now_us
    tree.recycle(s, index, now_us)
    loop.arrived += 1
    await_arrival(s)
    return index


@kernel
def leave(s: AgentxState, index: int, now_us: int) -> None:
    loop, lane, window = s.driver_loop, s.driver_lanes[index], s.driver_window
    if lane.vacant:
        return
    lane.vacant, lane.next_vacant = True, loop.first_vacant
    loop.first_vacant = index
    stay_us = min(now_us, window.end_ps // PS_PER_US) - max(lane.taken_us, window.start_ps // PS_PER_US)
    loop.session_us += max(stay_us, 0)
