"""The state that every engine shares: requests, ranks, workers, and what is recorded of them.

Slot 0 of each table of linked records is unused, so that 0 means "none" and zeroed memory is a valid start.
"""

from enum import IntEnum

from kvsim_kernels.jit import Floats, Int32, Ints, Record, State, Table

NIL = 0
ACCEPTANCE_BITS = 10  # acceptance lengths are fixed-point, with this many binary places
TERMS = 14  # room for the parts of a step's time that a run records


class OutOfRoom(Exception):
    """A table is full. Runs are deterministic, so Python starts again with larger tables."""


class Engine(IntEnum):
    VLLM = 0
    SGLANG = 1


class Duty(IntEnum):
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


class Row(Record):
    """The record of one request. Its computed tokens are split exactly by cause, in the `*_misses` fields."""

    sent_ps: int
    admitted_ps: int
    first_token_ps: int
    finish_ps: int
    source: Int32
    lane: Int32
    play: Int32
    rank: Int32  # where it was prefilled
    prompt_tokens: Int32
    output_tokens: Int32
    gpu_hit_tokens: Int32
    host_hit_tokens: Int32
    new_misses: Int32  # no earlier request had computed them
    rounding_misses: Int32  # past the last position at which a hit can end
    checkpoint_misses: Int32  # attention KV was there, but no window or state to resume from
    other_rank_misses: Int32
    evicted_misses: Int32
    recomputed_tokens: Int32
    preemptions: Int32
    status: Int32
    warmup: bool


class Request(Record):
    """A request on one rank. Under P/D each has two of these, a prefill leg and a decode leg."""

    next: int
    prompt: int
    output: int  # tokens to sample on this leg
    computed: int  # tokens whose KV is in place, hits included
    generated: int
    carry: int  # the fraction of a token accepted so far
    scheduled: int  # tokens in the step under way, where a decode counts 1; 0 if it sits the step out
    context_ps: int  # what reading its context adds to its next decode step
    decoding: bool  # it has sampled a token since its latest admission
    admitted: bool  # its first admission is recorded
    previous: int
    rank: int
    row: int
    ticket: int
    lane: int
    conversation: int
    depth: int  # segments in its path
    redo_until: int  # tokens that it had computed before a preemption
    ready_ps: int  # when the load or transfer that it waits for ends
    peer: int  # its other leg
    handed_over: bool  # P/D: this leg is ready for the transfer
    transfer_bytes: int  # P/D, on a decode leg: what it lacks, on one GPU
    routed_prefill: int  # the prefill tokens that the router booked for it
    next_listed: int  # on its rank, if the router counts a shared prefix once
    holds_binding: bool  # its conversation's affinity cannot lapse before it ends
    elsewhere: int  # tokens of its prompt that another rank held when it arrived


class Segment(Record):
    """The tokens of a request from the end of the segment before up to `end`, which lie on one chain.

    Two requests have the same first n tokens exactly if token n - 1 has the same key in both. The last
    segment holds the unhashed tail and the output: its key is the request's own, and it has no end.
    """

    key: int
    end: int


class Queue(Record):
    head: int
    tail: int
    count: int


class Group(Record):
    kind: int
    span: int
    window: int
    cached: bool
    copies: int
    block_bytes: int
    store_bytes: int


class Role(Record):
    engine: int
    duty: int
    first_rank: int
    ranks: int
    first_group: int
    groups: int
    gpus_per_rank: int
    first_process: int  # of its front end
    processes: int
    plans_ahead: bool  # its next step is planned when the one before starts
    max_running: int
    chunk: int
    prefill_interval: int
    prefix_caching: bool
    lookahead: int  # a block's key covers this many tokens after it, so segments end that much earlier
    drafts: int
    acceptance: int  # fixed-point tokens a decode step
    load_latency_ps: int
    load_byte_ps: float  # the host link, for each byte on one GPU


class Rank(Record):
    worker: int
    role: int
    store: int  # NIL if it uses none
    peak_usage: float
    # The step under way.
    prefill_tokens: int
    prefill_chunks: int
    prefill_context: int
    prefill_pairs: int
    decodes: int
    decode_context_ps: int
    stall_ps: int  # host copies that overlap the step, which lasts at least this long
    blocked_ps: int  # host copies that the step has to wait for first
    # Links.
    load_free_ps: int
    transfer_free_ps: int
    # Totals of its own host tier, in bytes on one GPU.
    host_written: int
    host_read: int
    # What a router sees.
    active_requests: int
    active_tokens: int
    queued_prefill: int
    first_listed: int
    reported_usage: float  # of its GPU pool, when it last prefilled or its batch changed
    reported_requests: int


class Worker(Record):
    role: int
    first_rank: int
    ranks: int
    dealt: int  # requests for which its engine has picked the rank
    step: int  # steps finished so far
    busy: bool
    start_pending: bool
    epoch: int  # tells the live end-of-step event from one that an arrival overtook
    started_ps: int
    steps: int  # in the jump under way
    first_step_ps: int
    growth_ps: int  # each step of the jump takes this much longer than the one before


class Event(Record):
    time_ps: int
    order: int  # kind, then sequence number
    subject: int
    epoch: int


class Run(Record):
    now_ps: int
    measuring: bool
    max_context: int
    max_depth: int
    max_jump: int  # 1 runs every step singly
    rows: int
    requests_used: int
    free_request: int
    events: int
    sequence: int
    random: int
    transfer_latency_ps: int
    transfer_byte_ps: float
    transferred_bytes: int
    store_read_bytes: int
    store_written_bytes: int
    # Counts of work that do not depend on the machine.
    event_count: int
    extent_operations: int


class Core(State):
    run: Run
    roles: Table[Role]
    groups: Table[Group]
    workers: Table[Worker]
    ranks: Table[Rank]
    inboxes: Table[Queue]  # for each worker: requests that came too late for the step that is planned
    waiting: Table[Queue]  # for each rank, as are the next two
    parked: Table[Queue]  # requests that hold blocks and wait for a load or a transfer
    running: Table[Queue]
    requests: Table[Request]
    segments: Table[Segment]  # `max_depth` for each request
    chain_parent: Ints
    chain_start: Ints
    events: Table[Event]
    rows: Table[Row]
    # The next three are empty unless the run records where its time goes.
    term_clocks: Floats  # for each worker and term: picoseconds before the jump under way
    term_rates: Floats  # and each term's share of that jump
    row_terms: Floats  # for each row and term: picoseconds before its first token, then after
