"""vLLM's own state. A rank has a shelf for each cache group, and one more for its part-keyed attention blocks."""

from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints, Record, Table, kernel
from kvsim_kernels.sim.server import Server
from kvsim_kernels.sim.state import Request

DENSE = -1  # the retention interval that keeps everything


class Tier(IntEnum):
    NONE = 0
    EAGER = 1
    LAZY = 2


class Rules(Record):
    """`VllmOptions` for one role, and what follows from its groups."""

    pool_blocks: int
    threshold: int
    scheduler_block: int  # the least common multiple of the spans
    alignment: int  # hits end on its multiples: the match unit, or the scheduler block
    end_margin: int  # the prompt's checkpoint lies at least this far before its end
    state_span: int  # 0 without a cached state group
    retention: int
    replay: int
    drop_last_block: bool
    checkpoints_before_drop: bool
    mid_chunk_checkpoint: bool
    async_scheduling: bool
    threshold_spares_lone_request: bool
    keeps_aligned_end: bool
    retires_old_states: bool
    has_connector: bool
    tier: int
    defers_output: bool  # an eager tier only reserves blocks for output, and copies it when the request ends
    lazy_depth: int  # blocks that one lazy scan looks at
    host_refresh_on_hit: bool
    host_evicts_tail_first: bool
    host_stores_last_step: bool
    host_continues_attention_hit: bool
    lazy_scans_from_front: bool
    store_continues_hit: bool
    store_renews_at_admission: bool
    store_renews_at_finish: bool
    store_copies_in_step: bool
    lmcache_skips_retried: bool
    decode_slack: (
        int  # the most blocks that a decoding request adds, apart from its attention's steady growth
    )


class GroupRules(Record):
    need: int  # blocks that a hit needs before its end; with `shift`, those after it too
    shift: int  # 1 if drafting makes a hit need the block after its end
    period: int  # retention keeps the last `need` blocks of every so many; 0 if of none
    admission_cap: int  # the most blocks that admission asks for
    draft_states: int  # blocks that a running request keeps for the states of its drafts


class Hold(Record):
    """Blocks [start, end) of a block table, pinned from the start of `extent` on."""

    extent: Int32  # NIL for a recurrent state with no key
    start: Int32
    end: Int32
    previous: Int32
    next: Int32
    offered: bool  # a state that got its key in the step being planned, which an eager tier then copies


class Holding(Record):
    """A request's blocks in one group: [first, allocated). Those that no hold covers have no key.

    A state group has a block only where it has a hold.
    """

    head: Int32
    tail: Int32
    first: Int32
    allocated: Int32
    keyed: Int32  # blocks below this have had their chance of a key
    stored: Int32  # and these, of a copy on the host
    moved_state: Int32  # the extent of a part-way state that it has just left to the cache; offered likewise
    copy_on_write: bool  # its last hold is keyed part-way, so the request has to go on in a copy
    has_draft_states: bool


class Paged(Record):
    """What vLLM knows of a request."""

    quiet_until: int  # a decode step from up to this many computed tokens changes no block
    plain_until: int  # and from up to this many, only the number of its attention blocks
    careful_at: int  # settling a jump has to pass through this position
    fork: int  # where attention KV matched further than the other groups
    resumed_at: int  # the state that it hit on the GPU
    newest_state: int
    in_flight: int  # asynchronous scheduling: tokens of the chunk that the scheduler has not seen end
    hit_end: int
    store_from: int  # it renews a store's keys from here on
    store_written: int  # and has written them up to here; ENDLESS if it writes none
    skips_store: bool  # it will write none once it is admitted
    host_reserved: int  # host blocks that stand for output which is yet to be copied
    copies_step: int  # the last step in which it started a copy to the host
    loading: bool


class Copy(Record):
    """Blocks on their way to the host; or, with a `slot`, a finished request whose host prefix is then refreshed."""

    source: Int32  # the GPU extent that stays pinned meanwhile, if one has to
    target: Int32
    slot: Int32
    next: Int32


class Copies(Record):
    head: int
    tail: int


class Engine(Record):
    """One rank's scheduler."""

    gpu_pool: int
    host_pool: int
    gpu_shelf: int
    host_shelf: int
    passes: int
    empty: bool  # it had no request at all in its last pass
    first_birth: int  # keys from this birth on were given in the step being planned
    stalls: int  # times that a request which ran alone has preempted itself, since the last one finished
    backlog: bool  # the last step that allowed prefill left requests waiting
    frees_blocks: bool  # blocks become free after admission has been tried in this step
    load_bytes: int  # started in the step being planned
    blocking_bytes: int  # loads and stores that the step being planned has to wait for
    scanned_ps: int  # the time of the last lazy scan
    scans: int  # and how many there were at that time
    cursor_copied: bool


class Spares(Record):
    holds_used: int
    free_hold: int
    copies_used: int
    free_copy: int
    max_groups: int


class VllmState(Server):
    rules: Table[Rules]  # for each role
    group_rules: Table[GroupRules]  # for each group
    vllm_engines: Table[Engine]  # for each rank, as are the next three
    copy_sources: Table[Holding]  # part-keyed blocks, which are released once the step is planned
    copying: Table[Copies]  # they end with the step under way
    finishing: Table[Copies]  # of finished requests: they end with the next step
    paged: Table[Paged]  # for each request, as is the next
    host_hits: Table[Holding]  # pinned host blocks, group after group
    holdings: Table[Holding]  # for each request and group
    holds: Table[Hold]
    copies: Table[Copy]
    spares: Spares
    changed: Ints  # scratch: the requests whose blocks changed in the step being planned


@kernel
def holding(s: VllmState, slot: int, group: int) -> Holding:
    return s.holdings[slot * s.spares.max_groups + group]


@kernel
def length(request: Request) -> int:
    return request.prompt + request.generated


@kernel
def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor
