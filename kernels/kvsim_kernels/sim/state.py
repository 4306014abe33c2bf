"""The state that both schedulers share: the clock, requests, ranks, workers, and what is recorded of them.

Simulated time is int64 picoseconds, so a jump over many steps equals their sum exactly.
"""

from enum import IntEnum

from kvsim_kernels.jit import Floats, Int32, Ints, Record, State, Table
from kvsim_kernels.sim.lists import FreeList, Linked, LinkedList

PS_PER_S = 10**12
NEVER = 2**63 - 1
HORIZON_PS = 100 * 86_400 * PS_PER_S  # leaves six days of room below NEVER
ACCEPTANCE_BITS = 10  # acceptance lengths are fixed-point, with this many binary places


class SchedulerKind(IntEnum):
    PAGED = 0
    RADIX = 1


class RoleKind(IntEnum):
    BOTH = 0
    PREFILL = 1
    DECODE = 2


class GroupKind(IntEnum):
    FULL = 0
    WINDOW = 1
    STATE = 2


class Status(IntEnum):
    UNFINISHED = 0
    DONE = 1
    OVER_CONTEXT = 2
    OVER_POOL = 3


class RequestRecord(Record):
    """The record of one request. Its computed tokens are split exactly by cause, in the `*_misses` fields."""

    sent_ps: int
    admitted_ps: int
    first_token_ps: int
    finish_ps: int
    load_wait_ps: int  # for its hit to come from a host pool, a store or a disk
    source: Int32
    lane: Int32
    play: Int32
    rank: Int32  # where it was prefilled
    prompt_tokens: Int32
    output_tokens: Int32
    gpu_hit_tokens: Int32
    host_hit_tokens: Int32
    disk_hit_tokens: Int32  # of those
    new_misses: Int32  # no earlier request had computed them
    rounding_misses: Int32  # past the last position at which a hit can end
    checkpoint_misses: Int32  # attention KV was there, but no window or state to resume from
    other_rank_misses: Int32
    evicted_misses: Int32
    recomputed_tokens: Int32
    preemptions: Int32
    status: Int32
    warmup: bool


class Request(Linked):
    """A request on one rank, in at most one queue. Under P/D each has two: a prefill and a decode phase."""

    # What a walk over a batch reads comes first, in one cache line.
    context_ps: int  # what reading its context adds to its next decode step
    prompt: Int32
    output: Int32  # tokens to sample in this phase
    computed: Int32  # tokens whose KV is in place, hits included
    generated: Int32
    carry: Int32  # the fraction of a token accepted so far
    scheduled: Int32  # tokens in the step under way, where a decode counts 1; 0 if it sits the step out
    rank: Int32
    row: Int32
    depth: Int32  # segments in its path
    redo_until: Int32  # tokens that it had computed before a preemption
    next_listed: Int32  # on its rank, if the router counts a shared prefix once
    decoding: bool  # it has sampled a token since its latest admission
    admitted: bool  # its first admission is recorded
    handed_over: bool  # P/D: this phase is ready for the transfer
    holds_binding: bool  # its conversation's affinity cannot lapse before it ends
    ticket: int
    lane: int
    conversation: int
    ready_ps: int  # when the load or transfer that it waits for ends
    disk_tokens: int  # that have been read from a disk for it
    transfer_bytes: int  # P/D, in a decode phase: what it lacks, on one GPU
    peer: int  # its other phase
    routed_prefill: Int32  # the prefill tokens that the router booked for it
    elsewhere: Int32  # tokens of its prompt that another rank held when it arrived


class Segment(Record):
    """The tokens of a request from the end of the segment before up to `end`, which lie on one chain.

    Two requests have the same first n tokens exactly if token n - 1 has the same key in both. The last
    segment holds the unhashed tail and the output: its key is the request's own, and it has no end.
    """

    key: int
    end: int


class Group(Record):
    kind: int
    span: int
    window: int
    cached: bool
    copies: int
    block_bytes: int
    store_bytes: int
    # See `positions.py`.
    period: int  # 0 unless it is packed
    kept: int
    lead: int  # the blocks of the first window that lie before the first token


class Role(Record):
    scheduler: int
    kind: int
    first_rank: int
    ranks: int
    first_group: int
    groups: int
    gpus_per_rank: int
    first_process: int  # of its front end
    processes: int
    streams_transfer: bool  # P/D: the decoder allocates first, and prefill sends chunk by chunk
    plans_ahead: bool  # its next step is planned when the one before starts
    max_running: int
    chunk: int
    prefill_interval: int
    prefix_caching: bool
    lookahead: int  # a block's hash covers this many tokens after it, so segments end that much earlier
    drafts: int
    acceptance: int  # fixed-point tokens a decode step


class Rank(Record):
    worker: Int32
    role: Int32
    first_tier: Int32  # the nearest tier below its own pools; NIL if it uses none
    host_read_route: Int32  # from its own host pool
    host_write_route: Int32
    transfer_route: Int32  # P/D
    unwritten: Int32  # the backlog of GPU memory that finished requests pin until their writes end
    target: Int32  # the number, within its role, of what a router picks to reach it
    copies_end_ps: int  # of those that the planned step has started, if the scheduler has to see that end
    peak_usage: float
    # Totals of its own host pool, in bytes on one GPU.
    host_written: int
    host_read: int
    # The step under way.
    prefill_chunks: Int32
    decodes: Int32
    prefill_tokens: int
    prefill_context: int
    prefill_pairs: int
    decode_context_ps: int
    stall_ps: int  # host copies that overlap the step, which lasts at least this long
    blocked_ps: int  # host copies that the step has to wait for first
    # What vLLM's balancer sees, as of the last step that prefilled or changed the batch.
    reported_usage: float  # of its GPU pool
    reported_requests: int


class RankLoad(Record):
    """What a router has booked on a rank. It reads that of all ranks for each request, so it is kept apart."""

    tokens: int
    queued_prefill: int
    requests: Int32
    first_listed: Int32


class Worker(Record):
    role: Int32
    first_rank: Int32
    ranks: Int32
    busy: bool
    start_pending: bool
    choices: int  # requests for which its engine has picked the rank
    step: int  # steps finished so far
    epoch: int  # tells the live end-of-step event from one that an arrival overtook
    started_ps: int
    steps: int  # in the jump under way
    first_step_ps: int
    stalled_ps: int  # the part of that step for which it only waits for copies that overlap it
    growth_ps: int  # each step of the jump takes this much longer than the one before


class Event(Record):
    time_ps: int
    order: int  # kind, then sequence number
    subject: int
    epoch: int


class Globals(Record):
    now_ps: int
    timer_ps: int  # `driver_next_ps`, as of the driver's last change
    measuring: bool
    max_context: int
    max_depth: int  # the most segments in a path
    max_groups: int  # the most cache groups of a role
    max_jump: int  # 1 runs every step singly
    rows: int
    events: int
    sequence: int
    random: int
    transferred_bytes: int
    store_read_bytes: int
    store_written_bytes: int
    disk_read_bytes: int
    disk_written_bytes: int
    disk_dropped_bytes: int  # that a disk had no room for
    busy_since_ps: int  # the links' busy times count from here
    # Counts of work that do not depend on the machine.
    event_count: int
    extent_operations: int


class Core(State):
    run: Globals
    roles: Table[Role]
    groups: Table[Group]
    points: Group
    workers: Table[Worker]
    ranks: Table[Rank]
    rank_loads: Table[RankLoad]
    inboxes: Table[LinkedList]  # for each worker: requests that came too late for the step that is planned
    waiting: Table[LinkedList]  # for each rank, as are the next two
    waiting_for_kv: Table[LinkedList]  # requests that hold blocks and wait for a load or a transfer
    running: Table[LinkedList]
    requests: Table[Request]
    free_requests: FreeList
    segments: Table[Segment]  # `max_depth` for each request
    chain_parent: Ints
    chain_start: Ints
    events: Table[Event]
    rows: Table[RequestRecord]
    # The next three are empty unless the run records where its time goes.
    term_clocks: Floats  # for each worker and term: picoseconds before the jump under way
    term_rates: Floats  # and each term's share of that jump
    row_terms: Floats  # for each row and term: picoseconds before its first token, then after
