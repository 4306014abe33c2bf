"""The streams of one lane's tree: their timers, launches, waits and ends."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.drivers.agentx.state import NO_CURSOR, AgentxState, Cursor, Lane, Phase, Stage
from kvsim_kernels.sim.drivers.agentx.timers import Timer, clear_timers, set_timer
from kvsim_kernels.sim.lists import OutOfRoom
from kvsim_kernels.sim.state import NEVER


@kernel
def ticket_of(lane: Lane, stream: int) -> int:
    return lane.first_cursor + stream - lane.first_stream


@kernel
def end_turn(s: AgentxState, lane: Lane, ticket: int) -> int:
    """The turn after the last of a cursor's stream."""
    return s.driver_streams[lane.first_stream + ticket - lane.first_cursor + 1].first_turn


@kernel
def earliest(s: AgentxState, lane: Lane) -> Timer:
    return s.driver_cursor_timers[2 * lane.first_cursor + 1]


@kernel
def publish(s: AgentxState, index: int) -> None:
    """Enter a lane's earliest timer among those of all lanes. Follows every change to its timers."""
    lane = s.driver_lanes[index]
    due_us = earliest(s, lane).due_us
    if due_us != NEVER:
        due_us -= lane.skipped_us
    set_timer(s.driver_lane_timers, 0, len(s.driver_lanes), index, due_us)


@kernel
def schedule(s: AgentxState, lane: Lane, ticket: int, due_us: int) -> None:
    if due_us != NEVER:
        due_us += lane.skipped_us + s.driver_loop.skipped_us
    set_timer(s.driver_cursor_timers, 2 * lane.first_cursor, lane.streams, ticket - lane.first_cursor, due_us)


@kernel
def schedule_after(s: AgentxState, lane: Lane, ticket: int, now_us: int, delay_us: int) -> None:
    """Recorded pauses hold only in the measured window."""
    schedule(s, lane, ticket, now_us + (delay_us if s.driver_loop.phase == Phase.MEASURE else 0))


@kernel
def make_live(lane: Lane, cursor: Cursor) -> None:
    cursor.stage = Stage.WAITING.value
    lane.live += 1


@kernel
def renew_play(s: AgentxState, lane: Lane) -> None:
    s.driver_loop.plays += 1
    lane.play = s.driver_loop.plays


@kernel
def take_session(s: AgentxState, index: int, session: int) -> None:
    """Give a lane a tree of the session, with no stream launched."""
    loop, lane = s.driver_loop, s.driver_lanes[index]
    lane.session = session
    lane.first_stream = s.driver_first_stream[lane.session]
    lane.streams = s.driver_first_stream[lane.session + 1] - lane.first_stream
    renew_play(s, lane)
    lane.first_conversation = loop.conversations + 1
    loop.conversations += lane.streams
    lane.skipped_us = 0
    if lane.streams > lane.room:
        # Doubling keeps all that a lane ever takes under four times its largest tree.
        lane.first_cursor, lane.room = loop.cursors, max(lane.streams, 2 * lane.room)
        loop.cursors += lane.room
        if loop.cursors > len(s.driver_cursors):
            raise OutOfRoom
    clear_timers(s.driver_cursor_timers, 2 * lane.first_cursor, lane.streams)
    for stream in range(lane.first_stream, lane.first_stream + lane.streams):
        cursor = s.driver_cursors[ticket_of(lane, stream)]
        cursor.lane, cursor.turn = index, s.driver_streams[stream].first_turn
        cursor.stage = Stage.UNLAUNCHED.value
        cursor.first_waiter, cursor.forced = NO_CURSOR, False


@kernel
def recycle(s: AgentxState, index: int, now_us: int) -> None:
    """Start the next session from its first request."""
    take_session(s, index, s.driver_deck[s.driver_loop.sessions_taken % len(s.driver_deck)])
    s.driver_loop.sessions_taken += 1
    lane = s.driver_lanes[index]
    root = s.driver_cursors[lane.first_cursor]
    lane.origin_ms, lane.barren = s.driver_turns[root.turn].start_ms, True
    make_live(lane, root)
    schedule(s, lane, lane.first_cursor, now_us)


@kernel
def launch_children(s: AgentxState, lane: Lane, turn: int, on_send: bool, now_us: int) -> None:
    for place in range(s.driver_turns[turn].first_child, s.driver_turns[turn + 1].first_child):
        stream, ticket = s.driver_streams[s.driver_children[place]], ticket_of(lane, s.driver_children[place])
        if stream.launched_on_send == on_send and s.driver_cursors[ticket].stage == Stage.UNLAUNCHED:
            make_live(lane, s.driver_cursors[ticket])
            schedule_after(s, lane, ticket, now_us, stream.launch_delay_us)


@kernel
def blocker(s: AgentxState, lane: Lane, first: int, end: int) -> int:
    """A cursor that has yet to complete one of these entries of `driver_awaited`."""
    for place in range(first, end):
        ticket = ticket_of(lane, s.driver_turns[s.driver_awaited[place]].stream)
        cursor = s.driver_cursors[ticket]
        if cursor.turn <= s.driver_awaited[place] and cursor.stage != Stage.DONE:
            return ticket
    return NO_CURSOR


@kernel
def wake_waiters(s: AgentxState, lane: Lane, cursor: Cursor, now_us: int) -> None:
    while cursor.first_waiter != NO_CURSOR:
        schedule(s, lane, cursor.first_waiter, now_us)
        cursor.first_waiter = s.driver_cursors[cursor.first_waiter].next_waiter


@kernel
def abandon_unlaunched(s: AgentxState, lane: Lane, now_us: int) -> None:
    for ticket in range(lane.first_cursor, lane.first_cursor + lane.streams):
        cursor = s.driver_cursors[ticket]
        if cursor.stage == Stage.UNLAUNCHED:
            cursor.stage = Stage.DONE.value
            wake_waiters(s, lane, cursor, now_us)


@kernel
def break_deadlock(s: AgentxState, lane: Lane, now_us: int) -> None:
    """Let the earliest turn go. Streams can wait for each other where a recording is out of order."""
    chosen, chosen_ms = NO_CURSOR, 0.0
    for ticket in range(lane.first_cursor, lane.first_cursor + lane.streams):
        cursor = s.driver_cursors[ticket]
        wake_waiters(s, lane, cursor, now_us)
        start_ms = s.driver_turns[cursor.turn].start_ms
        if cursor.stage == Stage.WAITING and (chosen == NO_CURSOR or start_ms < chosen_ms):
            chosen, chosen_ms = ticket, start_ms
    s.driver_cursors[chosen].forced = True
