"""Sends and completions, and the idle caps that follow them."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.drivers.agentx import arrivals, tree
from kvsim_kernels.sim.drivers.agentx.phases import next_phase, watch_idle_tree
from kvsim_kernels.sim.drivers.agentx.state import (
    HORIZON_US,
    NO_CURSOR,
    PS_PER_US,
    AgentxState,
    Lane,
    Phase,
    Stage,
)
from kvsim_kernels.sim.drivers.send import fill_send
from kvsim_kernels.sim.state import NEVER


@kernel
def _next_turn_us(s: AgentxState) -> int:
    due_us = s.driver_lane_timers[1].due_us
    return NEVER if due_us == NEVER else due_us - s.driver_loop.skipped_us


@kernel
def next_ps(s: AgentxState) -> int:
    loop = s.driver_loop
    due_us = min(loop.next_phase_us, loop.next_arrival_us, _next_turn_us(s), s.driver_idle_timers[1].due_us)
    return due_us * PS_PER_US if due_us < HORIZON_US else NEVER


@kernel
def _may_send(s: AgentxState, lane: Lane, now_us: int) -> bool:
    loop = s.driver_loop
    return loop.phase != Phase.FAST_FORWARD or (lane.quota > 0 and now_us < loop.fast_forward_end_us)


@kernel
def _count_warmup(s: AgentxState, lane: Lane, now_us: int) -> None:
    """The drain limit runs from the last request of the whole warm-up."""
    loop, rules = s.driver_loop, s.driver_rules
    if loop.phase == Phase.FAST_FORWARD:
        lane.quota -= 1
        loop.lanes_with_quota -= lane.quota == 0
    if rules.quota == 0 or (loop.phase == Phase.FAST_FORWARD and loop.lanes_with_quota == 0):
        loop.next_phase_us = now_us + rules.drain_us


@kernel
def _send(s: AgentxState, ticket: int, now_us: int) -> None:
    loop, cursor, send = s.driver_loop, s.driver_cursors[ticket], s.send
    lane = s.driver_lanes[cursor.lane]
    fill_send(s, s.driver_turns[cursor.turn].source)
    send.ticket, send.lane, send.play = ticket, cursor.lane, lane.play
    send.conversation = lane.first_conversation + ticket - lane.first_cursor
    send.warmup = now_us * PS_PER_US < s.driver_window.start_ps
    if loop.phase != Phase.MEASURE:
        send.output_tokens = 1
        _count_warmup(s, lane, now_us)
    cursor.stage, cursor.forced = Stage.IN_FLIGHT.value, False
    lane.in_flight += 1
    loop.in_flight += 1
    watch_idle_tree(s, cursor.lane, now_us)
    tree.launch_children(s, lane, cursor.turn, True, now_us)


@kernel
def _try_turn(s: AgentxState, index: int, now_us: int) -> bool:
    """Send the lane's earliest turn, unless it has to wait for another stream or for the hand-over."""
    lane = s.driver_lanes[index]
    ticket = lane.first_cursor + tree.earliest(s, lane).owner
    tree.schedule(s, lane, ticket, NEVER)
    if not _may_send(s, lane, now_us):
        return False
    cursor = s.driver_cursors[ticket]
    if s.driver_loop.phase != Phase.PRIMERS and not cursor.forced:
        first, end = s.driver_turns[cursor.turn].first_join, s.driver_turns[cursor.turn + 1].first_join
        awaited = tree.blocker(s, lane, first, end)
        if awaited != NO_CURSOR:
            cursor.next_waiter = s.driver_cursors[awaited].first_waiter
            s.driver_cursors[awaited].first_waiter = ticket
            return False
    _send(s, ticket, now_us)
    return True


@kernel
def _settle(s: AgentxState, index: int, now_us: int) -> None:
    """After any change to a lane, see that time goes on: in the lane, in the warm-up, under the system cap."""
    loop, lane = s.driver_loop, s.driver_lanes[index]
    stuck = lane.live > 0 and lane.in_flight == 0 and tree.earliest(s, lane).due_us == NEVER
    if stuck and loop.phase != Phase.PRIMERS and _may_send(s, lane, now_us):
        tree.break_deadlock(s, lane, now_us)
    tree.publish(s, index)
    if loop.in_flight == 0:
        due_us = _next_turn_us(s)
        if loop.phase == Phase.MEASURE and due_us != NEVER:
            latest_us = max(now_us, loop.idle_since_us + s.driver_rules.system_cap_us)
            loop.skipped_us += max(due_us - latest_us, 0)
        elif loop.phase != Phase.MEASURE and due_us == NEVER:
            loop.next_phase_us = now_us


@kernel
def fire(s: AgentxState, now_ps: int) -> bool:
    loop, now_us = s.driver_loop, ceil_div(now_ps, PS_PER_US)
    index, sent = 0, False
    if loop.next_phase_us <= now_us:
        next_phase(s, now_us)
    elif _next_turn_us(s) <= now_us:
        index = s.driver_lane_timers[1].owner
        sent = _try_turn(s, index, now_us)
    elif loop.next_arrival_us <= now_us:
        index = arrivals.arrive(s, now_us)
    else:
        # The idle timer stays due until the tree sends, so a turn that a barrier holds leads here again.
        index = s.driver_idle_timers[1].owner
        lane = s.driver_lanes[index]
        lane.skipped_us = tree.earliest(s, lane).due_us - loop.skipped_us - now_us
        if s.driver_rules.cold_after_cap:
            tree.renew_play(s, lane)
    _settle(s, index, now_us)
    return sent


@kernel
def _end_tree(s: AgentxState, index: int, now_us: int) -> None:
    """Recycle the lane, unless every session is refused outright: that would loop without time passing."""
    loop, lane = s.driver_loop, s.driver_lanes[index]
    if lane.barren and s.driver_barren_phase[lane.session] != loop.phase:
        s.driver_barren_phase[lane.session] = loop.phase
        loop.barren_sessions += 1
    if loop.barren_sessions < len(s.driver_barren_phase):
        tree.recycle(s, index, now_us)


@kernel
def complete(s: AgentxState, ticket: int, now_ps: int, ok: bool) -> None:
    loop, cursor, now_us = s.driver_loop, s.driver_cursors[ticket], ceil_div(now_ps, PS_PER_US)
    index = cursor.lane
    lane = s.driver_lanes[index]
    lane.in_flight -= 1
    loop.in_flight -= 1
    loop.idle_since_us = now_us
    lane.barren = lane.barren and not ok
    # A stream outlives a refusal in the warm-up, so that the measured window meets the refusal too.
    refused = not ok and loop.phase == Phase.MEASURE
    if not refused:
        tree.launch_children(s, lane, cursor.turn, False, now_us)
    elif ticket == lane.first_cursor:
        tree.abandon_unlaunched(s, lane, now_us)
    cursor.turn += 1
    if refused or cursor.turn == tree.end_turn(s, lane, ticket):
        cursor.stage = Stage.DONE.value
        lane.live -= 1
    else:
        cursor.stage = Stage.WAITING.value
        if loop.phase != Phase.PRIMERS:
            tree.schedule_after(s, lane, ticket, now_us, s.driver_turns[cursor.turn].delay_us)
    tree.wake_waiters(s, lane, cursor, now_us)
    if lane.live == 0 and s.driver_rules.at_rate:
        arrivals.leave(s, index, now_us)
    elif lane.live == 0:
        _end_tree(s, index, now_us)
    watch_idle_tree(s, index, now_us)
    _settle(s, index, now_us)
