"""The paged scheduler's state.

Each cache has a namespace for each cache group, and one more for *partial* attention blocks: those that are
cached under the hash of a token inside them.
"""

from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints, Record, Table, kernel
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.lists import FreeList, Linked, LinkedList
from kvsim_kernels.sim.requests import Server

DENSE = -1  # the retention interval that keeps everything


class HostMode(IntEnum):
    NONE = 0
    EAGER = 1
    LAZY = 2


class Rules(Record):
    """`PagedOptions` for one role, and what follows from its groups."""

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
    host_mode: int
    defers_output: bool  # an eager host pool only reserves blocks for output, and copies it at the end
    lazy_depth: int  # blocks that one lazy scan looks at
    host_refresh_on_hit: bool
    host_evicts_tail_first: bool
    host_stores_last_step: bool
    host_continues_attention_hit: bool
    lazy_scans_from_front: bool
    stores_output: bool
    store_continues_hit: bool
    store_renews_at_admission: bool
    store_renews_at_finish: bool
    store_copies_in_step: bool
    store_skips_retried: bool
    store_trusts_gpu_hit: bool
    store_renews_hit_only: bool
    store_serves_whole_prompt: bool
    whole_prompts: bool
    reserves_output: bool
    reserved_output: int
    admits_when_idle: bool
    batch_wait_steps: int
    batch_wait_tokens: int
    caches_after_prefill: bool
    defers_shared_prefix: bool
    partial_hits: bool
    loads_take_slots: bool
    exclusive_host: bool  # `host_mode` is then NONE
    decode_slack: int  # the most blocks that a decoding request adds, beyond attention's steady growth


class GroupRules(Record):
    need: int  # blocks that a hit needs before its end; with `shift`, those after it too
    shift: int  # 1 if drafting makes a hit need the block after its end
    period: int  # retention keeps the last `need` blocks of every so many; 0 if of none
    chunked: bool  # its window does not slide, but starts at the last multiple of its length
    admission_cap: int  # the most blocks that admission asks for
    draft_states: int  # blocks that a running request keeps for the states of its drafts


class BlockRange(Linked):
    """Positions [start, end) of a block table, pinned from the start of `extent` on. A state has its block's number."""

    extent: Int32  # NIL for a recurrent state that is not cached
    start: Int32
    end: Int32
    offered: bool  # a state cached in the step being planned, which an eager host pool then copies


class BlockTable(LinkedList):
    """A request's blocks in one group, [first, allocated), as a list of ranges. Blocks outside those are uncached.

    A state group has a block only where it has a range.
    """

    first: Int32
    allocated: Int32
    num_cached: Int32  # blocks below this have had their chance to be cached
    stored: Int32  # and the positions below this, to be copied to the host
    kept_from: Int32  # `next_kept` gives the same end, `kept_until`, for all blocks from here to there
    kept_until: Int32
    moved_state: Int32  # the extent of a partial state that it has just left to the cache; offered likewise
    copy_on_write: bool  # its last block is cached as partial, so the request has to go on in a copy
    has_draft_states: bool


class PagedRequest(Record):
    """What the paged scheduler knows of a request."""

    quiet_until: Int32  # a decode step from up to this many computed tokens changes no block
    plain_until: Int32  # and from up to this many, only the number of its attention blocks
    careful_at: Int32  # settling a jump has to pass through this position
    fork: Int32  # where attention KV matched further than the other groups
    resumed_at: Int32  # the state that it hit on the GPU
    newest_state: Int32
    first_computed: Int32  # where the first block starts that no cache had at its admission
    in_flight: Int32  # asynchronous scheduling: tokens of the chunk that the scheduler has not seen end
    host_reserved: Int32  # host blocks that stand for output which is yet to be copied
    loading: bool
    reads_below: bool  # its hit needs more than the first tier
    is_writing: bool  # to the tiers, in the step under way
    skips_store: bool  # it will write none once it is admitted
    copies_step: int  # the last step in which it started a copy to the host
    output_bytes: int  # of its copies to the host that take their time on the link when it ends
    deferred_ps: int  # it waits in the queue until then, for a disk or a latency; 0 if it has not had to
    written_ps: int  # when its latest write to the tiers ends
    hit_end: Int32
    near_to: Int32  # where the first tier's own hit ended at its latest lookup
    found_to: Int32  # and that of all tiers, which the GPU's may pass
    stagings: int  # since it was last admitted; the latest was of the tokens between the next two
    staged_from: Int32
    staged_to: Int32
    store_from: int  # it touches the tiers' blocks from here on
    store_written: Int32  # and has written them up to here; ENDLESS if it writes none
    store_offered: Int32  # its attention blocks up to here are written when it ends, if they are not yet


class Copy(Linked):
    """Blocks on their way to the host; or, with a `slot`, a finished request whose host prefix is then refreshed."""

    source: Int32  # the GPU extent that stays pinned meanwhile, if one has to
    target: Int32
    slot: Int32
    end_ps: int  # once it has outlasted its step


class Scheduler(Record):
    """One rank's scheduler."""

    gpu_pool: Int32
    host_pool: Int32
    gpu_namespace: Int32
    host_namespace: Int32
    stalls: Int32  # times that a request which ran alone has preempted itself, since the last one finished
    empty: bool  # it had no request at all in its last pass
    backlog: bool  # the last step that allowed prefill left requests waiting
    frees_blocks: bool  # blocks become free after admission has been tried in this step
    cursor_copied: bool
    passes: int
    first_insert_order: int  # extents from this one on were cached in the step being planned
    held_until: int  # the step at which prompts that are held back start in any case; 0 if none is
    sent_bytes: int  # of `host_written`, what has been put on the link or set aside
    awaits_ps: int  # the latest time for which it has asked to be woken
    scanned_ps: int  # the time of the last lazy scan
    scans: int  # and how many there were at that time


class PagedState(Server):
    paged_rules: Table[Rules]  # for each role
    group_rules: Table[GroupRules]  # for each group
    paged_schedulers: Table[Scheduler]  # for each rank, as are the next four
    copy_sources: Table[BlockTable]  # partial blocks, which are released once the step is planned
    copying: Table[LinkedList]  # they end with the step under way
    late: Table[LinkedList]  # or else with the step in which the link has carried them
    finishing: Table[LinkedList]  # of finished requests: they end with the next step
    paged_requests: Table[PagedRequest]  # for each request, as is the next
    host_hits: Table[BlockTable]  # pinned host blocks, group after group
    block_tables: Table[BlockTable]  # for each request and group
    block_ranges: Table[BlockRange]
    free_ranges: FreeList
    copies: Table[Copy]
    free_copies: FreeList
    changed: Ints  # scratch: the requests whose blocks changed in the step being planned


@kernel
def block_table(s: PagedState, slot: int, group: int) -> BlockTable:
    return s.block_tables[slot * s.run.max_groups + group]


@kernel
def await_time(s: PagedState, rank: int, time_ps: int) -> None:
    """Something that a request waits for ends at `time_ps`, so until then an idle rank is not deadlocked."""
    s.paged_schedulers[rank].awaits_ps = max(s.paged_schedulers[rank].awaits_ps, time_ps)
    wake_at(s, s.ranks[rank].worker, time_ps)
