"""The plan that the lanes play, and how far each has got. Times are whole microseconds."""

from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints, Record, Table
from kvsim_kernels.sim.drivers.agentx.timers import Timer
from kvsim_kernels.sim.drivers.send import Sender
from kvsim_kernels.sim.state import HORIZON_PS

PS_PER_US = US_PER_S = 10**6
HORIZON_US = HORIZON_PS // PS_PER_US
NO_CURSOR = NO_LANE = -1


class Phase(IntEnum):
    SETUP = 0
    PRIMERS = 1
    FAST_FORWARD = 2
    MEASURE = 3


class Stage(IntEnum):
    UNLAUNCHED = 0
    WAITING = 1  # for its timer, for another stream, or for the next phase
    IN_FLIGHT = 2
    DONE = 3


class Turn(Record):
    """Each `first_*` starts a range that ends where the next begins. The table has one more row for that."""

    start_ms: float  # as recorded
    delay_us: int
    source: Int32
    stream: Int32
    first_join: Int32  # in `driver_awaited`
    first_barrier: Int32  # likewise
    first_child: Int32  # in `driver_children`


class Stream(Record):
    branch_start_ms: float
    launch_delay_us: int
    first_turn: Int32
    spawn_turn: Int32
    launched_on_send: bool


class Cursor(Record):
    """A stream in a lane's tree. Its index is the ticket of its requests."""

    lane: Int32
    turn: Int32  # the first that has not completed
    stage: Int32
    first_waiter: Int32  # the cursors that wait for a turn of this one
    next_waiter: Int32
    forced: bool  # its turn waits for nothing


class Lane(Record):
    origin_ms: float  # the recorded instant at which its tree was entered
    session: int  # its first is given
    first_stream: int
    streams: int
    first_cursor: int
    room: int  # cursors that it owns
    play: int
    first_conversation: int
    live: int  # streams that are launched and not done
    in_flight: int
    quota: int  # requests left to fast-forward
    skipped_us: int  # by the tree cap
    barren: bool  # the tree was played from its start, and all of it so far was refused
    vacant: bool
    next_vacant: int
    taken_us: int  # when its session arrived


class Rules(Record):
    """A cap or a limit that is off is `HORIZON_US`."""

    at_rate: bool  # sessions arrive by `driver_arrival_us`, and a lane whose session ends stays vacant
    primers: bool
    primer_lead_us: int
    quota: int  # requests that each lane fast-forwards
    fast_forward_us: int
    drain_us: int
    resume_after_delay: bool  # at the hand-over, a stream pauses for its delay and not for the skipped time
    max_pause_us: int  # at the hand-over
    tree_cap_us: int
    cold_after_cap: bool  # a tree that reaches its cap goes on as a new play
    system_cap_us: int
    lead_in_us: int  # from the hand-over to the window: played at the recorded pace, and not measured
    duration_ps: int
    grace_ps: int


class Loop(Record):
    lanes: int  # that have been used; at first, those that are given a session
    first_vacant: int
    arrived: int
    next_arrival_us: int
    hand_over_us: int
    session_us: int  # the time that the sessions which have left spent in the window
    phase: int
    next_phase_us: int
    fast_forward_end_us: int
    lanes_with_quota: int
    sessions_taken: int
    plays: int
    conversations: int
    cursors: int
    in_flight: int
    idle_since_us: int
    skipped_us: int  # by the system cap
    barren_sessions: int  # in this phase


class AgentxState(Sender):
    driver_turns: Table[Turn]
    driver_streams: Table[Stream]  # and one more row
    driver_first_stream: Ints  # for each session, and one more entry
    driver_deck: Ints  # sessions, in the order that lanes take them after their first, wrapping around
    driver_arrival_us: Ints  # from the hand-over
    driver_awaited: Ints  # turns
    driver_children: Ints  # streams
    driver_rules: Rules
    driver_loop: Loop
    driver_lanes: Table[Lane]
    driver_cursors: Table[Cursor]
    driver_barren_phase: Ints  # for each session: the latest phase in which a tree of it ended barren
    # A cap moves all of a lane's timers, or of all lanes, at once: by adding to a `skipped_us`.
    driver_cursor_timers: Table[Timer]  # a tournament for each lane: time + both skips
    driver_lane_timers: Table[Timer]  # each lane's earliest: time + the loop's skip
    driver_idle_timers: Table[Timer]  # when each lane reaches the tree cap
