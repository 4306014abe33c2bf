"""The steps from one phase to the next: start points, primers, fast-forward and the hand-over."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.drivers.agentx import arrivals, tree
from kvsim_kernels.sim.drivers.agentx.state import (
    HORIZON_US,
    NO_CURSOR,
    PS_PER_US,
    AgentxState,
    Cursor,
    Lane,
    Phase,
    Stage,
)
from kvsim_kernels.sim.drivers.agentx.timers import clear_timers, set_timer
from kvsim_kernels.sim.state import NEVER


@kernel
def _pause_us(pause_ms: float) -> int:
    return int(min(max(pause_ms * 1000.0 + 0.5, 0.0), HORIZON_US))


@kernel
def _enter_session(s: AgentxState, index: int) -> None:
    """Put a lane at its start point, as if the recording had been played up to there."""
    lane = s.driver_lanes[index]
    tree.take_session(s, index, lane.session)
    root = s.driver_cursors[lane.first_cursor]
    for number in range(lane.first_stream, lane.first_stream + lane.streams):
        stream, ticket = s.driver_streams[number], tree.ticket_of(lane, number)
        cursor, end = s.driver_cursors[ticket], tree.end_turn(s, lane, ticket)
        while cursor.turn < end and s.driver_turns[cursor.turn].start_ms < lane.origin_ms:
            cursor.turn += 1
        if cursor.turn == end:
            cursor.stage = Stage.DONE.value
        elif stream.spawn_turn < root.turn or stream.branch_start_ms <= lane.origin_ms:
            tree.make_live(lane, cursor)


@kernel
def _prime(s: AgentxState, lane: Lane, ticket: int) -> None:
    """Step back to the turn before the start point. The longer ago that was, the sooner it goes."""
    cursor, rules = s.driver_cursors[ticket], s.driver_rules
    if cursor.turn > s.driver_streams[s.driver_turns[cursor.turn].stream].first_turn:
        cursor.turn -= 1
        lead_us = _pause_us(lane.origin_ms - s.driver_turns[cursor.turn].start_ms)
        tree.schedule(s, lane, ticket, max(rules.primer_lead_us - lead_us, 0))


@kernel
def _opening_pause_us(s: AgentxState, lane: Lane, cursor: Cursor) -> int:
    turn, rules = s.driver_turns[cursor.turn], s.driver_rules
    if not rules.resume_after_delay:
        return _pause_us(turn.start_ms - lane.origin_ms)
    opens_stream = cursor.turn == s.driver_streams[turn.stream].first_turn
    return 0 if opens_stream else min(turn.delay_us, rules.max_pause_us)


@kernel
def _shortest_pause_us(s: AgentxState) -> int:
    """Over the streams that can go at the hand-over. A root that waits for children cannot."""
    shortest_us = HORIZON_US
    for index in range(s.driver_loop.lanes):
        lane = s.driver_lanes[index]
        for ticket in range(lane.first_cursor, lane.first_cursor + lane.streams):
            cursor = s.driver_cursors[ticket]
            turn = s.driver_turns[cursor.turn]
            waiting = cursor.stage == Stage.WAITING
            if waiting and tree.blocker(s, lane, turn.first_join, turn.first_barrier) == NO_CURSOR:
                shortest_us = min(shortest_us, _opening_pause_us(s, lane, cursor))
    return shortest_us


@kernel
def watch_idle_tree(s: AgentxState, index: int, now_us: int) -> None:
    """Start or stop the clock of the tree cap."""
    lane = s.driver_lanes[index]
    watched = s.driver_loop.phase == Phase.MEASURE and lane.live > 0 and lane.in_flight == 0
    due_us = now_us + s.driver_rules.tree_cap_us if watched else NEVER
    set_timer(s.driver_idle_timers, 0, len(s.driver_lanes), index, due_us)


@kernel
def _start_phase(s: AgentxState, now_us: int) -> None:
    """Set the timer of every waiting stream."""
    phase = s.driver_loop.phase
    shortest_us = _shortest_pause_us(s)
    for index in range(s.driver_loop.lanes):
        lane = s.driver_lanes[index]
        lane.quota, lane.barren = s.driver_rules.quota, False
        for ticket in range(lane.first_cursor, lane.first_cursor + lane.streams):
            cursor = s.driver_cursors[ticket]
            cursor.first_waiter = NO_CURSOR
            if cursor.stage == Stage.WAITING and phase == Phase.PRIMERS:
                _prime(s, lane, ticket)
            elif cursor.stage == Stage.WAITING:
                pause_us = max(_opening_pause_us(s, lane, cursor) - shortest_us, 0)
                tree.schedule_after(s, lane, ticket, now_us, pause_us)
        tree.publish(s, index)
        watch_idle_tree(s, index, now_us)


@kernel
def next_phase(s: AgentxState, now_us: int) -> None:
    loop, rules, lanes = s.driver_loop, s.driver_rules, s.driver_loop.lanes
    if loop.phase == Phase.SETUP:
        clear_timers(s.driver_lane_timers, 0, len(s.driver_lanes))
        clear_timers(s.driver_idle_timers, 0, len(s.driver_lanes))
        for index in range(lanes):
            _enter_session(s, index)
    loop.next_phase_us, loop.barren_sessions = NEVER, 0
    if loop.phase == Phase.SETUP and rules.primers:
        loop.phase = Phase.PRIMERS.value
    elif loop.phase == Phase.PRIMERS and rules.quota:
        loop.phase, loop.lanes_with_quota = Phase.FAST_FORWARD.value, lanes
        loop.fast_forward_end_us = now_us + rules.fast_forward_us
        loop.next_phase_us = loop.fast_forward_end_us + rules.drain_us
    else:
        loop.phase, loop.idle_since_us = Phase.MEASURE.value, now_us
        window = s.driver_window
        window.start_ps = (now_us + rules.lead_in_us) * PS_PER_US
        window.end_ps = window.start_ps + rules.duration_ps
        window.stop_ps = window.end_ps + rules.grace_ps
        loop.hand_over_us = now_us
        arrivals.await_arrival(s)
    for index in range(lanes):
        if s.driver_lanes[index].live == 0 and rules.at_rate:
            arrivals.leave(s, index, now_us)
        elif s.driver_lanes[index].live == 0:
            tree.recycle(s, index, now_us)
    _start_phase(s, now_us)
    if loop.phase == Phase.PRIMERS and s.driver_lane_timers[1].due_us != NEVER:
        loop.skipped_us = s.driver_lane_timers[1].due_us  # the first primer goes at once
