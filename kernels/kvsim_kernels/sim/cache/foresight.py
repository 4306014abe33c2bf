"""When a cached position will next be needed, for the policies that know the future.

Python lists, for each chain and session, the turns whose prompts pass through it. Here each play of a session
is followed, so that turns which have been admitted drop out. A trace that is sent once counts as one session, and
its turns are due in the order of sending. Lanes' turns are due at a time, which the recorded pauses predict.
"""

import math
from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints32, Record, Table, kernel
from kvsim_kernels.sim.drivers.send import Send
from kvsim_kernels.sim.lists import NIL, OutOfRoom
from kvsim_kernels.sim.paths import ENDLESS, lay_path
from kvsim_kernels.sim.state import PS_PER_S, Core

NEVER_DUE = math.inf
UNCLAIMED = 1e12  # due only if a session that has not begun, or a fork, turns out to want it
SCRATCH_SLOT = 0  # no request has it
_MOST_PLAYS = 16  # of a prefix that more sessions share, the soonest of so many is soon enough


class Stage(IntEnum):
    CLOSED = 0
    WAITING = 1
    RUNNING = 2


class FutureTurn(Record):
    """The turns of a stream are consecutive."""

    start_s: float  # as recorded
    pause_s: float  # after the reply to the turn before it
    session: Int32
    stream: Int32  # within its session
    opens_stream: bool
    # As in `Prompt`.
    leaf: Int32
    hashed_tokens: Int32
    shared_tokens: Int32
    prompt_tokens: Int32


class Use(Record):
    turn: Int32
    reach: Int32  # the position up to which it can hit the chain
    longer: Int32  # the next use of its list that reaches further, or the list's end


class UseList(Record):
    """One session's uses of one chain, in recorded order, up to the next list's first. There is one more row."""

    first: Int32
    session: Int32
    place: Int32  # among the session's lists


class FutureSession(Record):
    streams: Int32
    lists: Int32
    first_play: Int32  # of those under way


class Play(Record):
    session: Int32
    next: Int32
    first_progress: int
    first_cursor: int
    mark_s: float  # streams that were recorded before this, and have not begun, never will
    marked_s: float  # when it got there
    is_live: bool


class Progress(Record):
    """Of a stream in a play."""

    following: Int32  # the turn after the last one sent; 0 before the first
    stage: Int32  # of that one
    time_s: float  # of its send, or of its reply


class Outlook(Record):
    active: bool
    by_order: bool
    max_pause_s: float  # the driver cuts a longer one short
    leaves_after_max_pause: bool  # and then goes on as another play
    lookahead: int
    latest: float  # the furthest place in the order that has been sent
    waiting: int
    progress_used: int
    cursors_used: int
    # The use that `next_use` found last.
    play: int
    turn: int


class Foresight(Core):
    outlook: Outlook
    future_turns: Table[FutureTurn]
    future_sessions: Table[FutureSession]
    turn_of_source: Ints32
    uses: Table[Use]
    use_lists: Table[UseList]
    first_use_list: Ints32  # at 2c, of the part of chain c that all plays share, and at 2c + 1, of the rest
    plays: Table[Play]
    lane_plays: Ints32
    progress: Table[Progress]
    use_cursors: Ints32  # for each play and list: how many uses are over
    foreseen_send: Send


@kernel
def _progress(s: Foresight, play: Play, turn: int) -> Progress:
    return s.progress[play.first_progress + s.future_turns[turn].stream]


@kernel
def _place_in_order(s: Foresight, play_id: int, turn: int) -> float:
    return float((play_id - 1) * len(s.future_turns) + turn)


@kernel
def _end_play(s: Foresight, play_id: int) -> None:
    play = s.plays[play_id]
    session = s.future_sessions[play.session]
    play.is_live = False
    if session.first_play == play_id:
        session.first_play = play.next
    else:
        before = s.plays[session.first_play]
        while before.next != play_id:
            before = s.plays[before.next]
        before.next = play.next


@kernel
def _begin_play(s: Foresight, play_id: int, lane: int, turn: FutureTurn) -> None:
    outlook, play, session = s.outlook, s.plays[play_id], s.future_sessions[turn.session]
    if not outlook.by_order and s.lane_plays[lane] != NIL:
        _end_play(s, s.lane_plays[lane])
    s.lane_plays[lane] = play_id
    play.session, play.is_live, play.mark_s, play.marked_s = (
        turn.session,
        True,
        turn.start_s,
        s.run.now_ps / PS_PER_S,
    )
    play.next, session.first_play = session.first_play, play_id
    play.first_progress, play.first_cursor = outlook.progress_used, outlook.cursors_used
    outlook.progress_used += session.streams
    outlook.cursors_used += session.lists
    if outlook.progress_used > len(s.progress) or outlook.cursors_used > len(s.use_cursors):
        raise OutOfRoom


@kernel
def _set_stage(s: Foresight, progress: Progress, stage: int) -> None:
    s.outlook.waiting += int(stage == Stage.WAITING) - int(progress.stage == Stage.WAITING)
    progress.stage = stage


@kernel
def note_send(s: Foresight, send: Send) -> None:
    if not s.outlook.active:
        return
    if send.play >= len(s.plays):
        raise OutOfRoom
    turn_id, now_s = s.turn_of_source[send.source], s.run.now_ps / PS_PER_S
    turn, play = s.future_turns[turn_id], s.plays[send.play]
    if not play.is_live:
        _begin_play(s, send.play, send.lane, turn)
    progress = _progress(s, play, turn_id)
    is_entry = progress.following == 0 and not turn.opens_stream
    if (turn.stream == 0 or is_entry) and turn.start_s > play.mark_s:
        play.mark_s, play.marked_s = turn.start_s, now_s
    progress.following, progress.time_s = turn_id + 1, now_s
    _set_stage(s, progress, Stage.WAITING)
    s.outlook.latest = max(s.outlook.latest, _place_in_order(s, send.play, turn_id))


@kernel
def note_stage(s: Foresight, slot: int, stage: int) -> None:
    """A request that is preempted waits again, and so needs its prompt and its output once more."""
    if s.outlook.active:
        row = s.rows[s.requests[slot].row]
        progress = _progress(s, s.plays[row.play], s.turn_of_source[row.source])
        _set_stage(s, progress, stage)
        if stage == Stage.CLOSED:
            progress.time_s = s.run.now_ps / PS_PER_S


@kernel
def present(s: Foresight) -> float:
    """What is due no later than this should have been sent by now."""
    return s.outlook.latest if s.outlook.by_order else s.run.now_ps / PS_PER_S


@kernel
def _due(s: Foresight, play_id: int, turn_id: int) -> float:
    outlook, play, turn = s.outlook, s.plays[play_id], s.future_turns[turn_id]
    progress, now_s = _progress(s, play, turn_id), s.run.now_ps / PS_PER_S
    is_sent = turn_id < progress.following
    if is_sent and (turn_id + 1 < progress.following or progress.stage != Stage.WAITING):
        return NEVER_DUE
    if outlook.by_order:
        return _place_in_order(s, play_id, turn_id)
    if is_sent:
        return progress.time_s
    if progress.following == 0:
        return (
            max(now_s, play.marked_s + turn.start_s - play.mark_s)
            if turn.start_s >= play.mark_s
            else NEVER_DUE
        )
    following = s.future_turns[progress.following]
    if following.pause_s > outlook.max_pause_s and outlook.leaves_after_max_pause:
        return UNCLAIMED
    reply_s = progress.time_s if progress.stage == Stage.CLOSED else now_s
    return (
        max(now_s, reply_s + min(following.pause_s, outlook.max_pause_s)) + turn.start_s - following.start_s
    )


@kernel
def _is_over(s: Foresight, play: Play, turn_id: int) -> bool:
    progress = _progress(s, play, turn_id)
    if progress.following == 0:
        return not s.outlook.by_order and s.future_turns[turn_id].start_s < play.mark_s
    return turn_id + int(progress.stage != Stage.CLOSED) < progress.following


@kernel
def _first_use(s: Foresight, play_id: int, list_id: int, position: int) -> tuple[float, int]:
    """When a play's first turn that is still to come and reaches `position` is due, and its use."""
    play, first, end = s.plays[play_id], s.use_lists[list_id].first, s.use_lists[list_id + 1].first
    cursor = play.first_cursor + s.use_lists[list_id].place
    use_id = first + s.use_cursors[cursor]
    while use_id < end and _is_over(s, play, s.uses[use_id].turn):
        use_id += 1
    s.use_cursors[cursor] = use_id - first
    while use_id < end:
        s.run.extent_operations += 1
        use = s.uses[use_id]
        due = _due(s, play_id, use.turn) if use.reach >= position else NEVER_DUE
        if due < NEVER_DUE:
            return due, use_id
        use_id = use_id + 1 if use.reach >= position else use.longer
    return NEVER_DUE, end


@kernel
def _own_list(s: Foresight, chain: int, session: int) -> int:
    low, high = s.first_use_list[2 * chain + 1], s.first_use_list[2 * chain + 2] - 1
    while low < high:
        middle = (low + high) // 2
        if s.use_lists[middle].session < session:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _found(s: Foresight, play_id: int, use_id: int) -> int:
    s.outlook.play, s.outlook.turn = play_id, s.uses[use_id].turn
    return s.uses[use_id].reach


@kernel
def next_use(s: Foresight, key: int, position: int) -> tuple[float, int]:
    """When the block of a chain that ends at a token is next due, and up to which token that answer holds."""
    s.outlook.play = NIL
    if key < 0:
        row = s.rows[-1 - key]
        return _due(s, row.play, s.turn_of_source[row.source]), ENDLESS
    play_id, chain = key // len(s.chain_start), key % len(s.chain_start)
    if play_id != NIL:
        if s.plays[play_id].is_live:
            due, use_id = _first_use(s, play_id, _own_list(s, chain, s.plays[play_id].session), position)
            if due < NEVER_DUE:
                return due, _found(s, play_id, use_id)
        return NEVER_DUE, ENDLESS
    soonest, reach, plays = UNCLAIMED, ENDLESS, 0
    for list_id in range(s.first_use_list[2 * chain], s.first_use_list[2 * chain + 1]):
        play_id = s.future_sessions[s.use_lists[list_id].session].first_play
        while play_id != NIL:
            due, use_id = _first_use(s, play_id, list_id, position)
            plays += due < UNCLAIMED
            if due < soonest:
                soonest, reach = due, _found(s, play_id, use_id)
            if plays == _MOST_PLAYS:
                return soonest, reach
            play_id = s.plays[play_id].next
    return soonest, reach


@kernel
def lay_found_path(s: Foresight) -> int:
    """Give `SCRATCH_SLOT` the path of the turn that `next_use` found. Returns its longest hit; 0 if it found none."""
    if s.outlook.play == NIL:
        return 0
    send, turn = s.foreseen_send, s.future_turns[s.outlook.turn]
    send.play, send.leaf, send.prompt_tokens = s.outlook.play, turn.leaf, turn.prompt_tokens
    send.hashed_tokens, send.shared_tokens = turn.hashed_tokens, turn.shared_tokens
    lay_path(s, SCRATCH_SLOT, send, s.outlook.lookahead)
    return min(turn.prompt_tokens - 1, turn.hashed_tokens - s.outlook.lookahead)
