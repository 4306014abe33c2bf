"""The radix trees, pools and schedulers. Sizes are in tokens, but a state counts as one."""

from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints, Ints32, Record, Table
from kvsim_kernels.sim.cache.heap import Entry, Heap
from kvsim_kernels.sim.lists import FreeList, Hashed, Linked
from kvsim_kernels.sim.requests import Server
from kvsim_kernels.sim.state import GroupKind

FULL = int(GroupKind.FULL)
WINDOW = int(GroupKind.WINDOW)
STATE = int(GroupKind.STATE)
KINDS = len(GroupKind)
RETIRE_INTERVAL = 128  # a decoding request lets this much window KV go stale before it frees any
RECENT_BATCHES = 16
SLAB_NODES = 32


class WritePolicy(IntEnum):
    NONE = 0
    THROUGH = 1
    SELECTIVE = 2
    BACK = 3


class QueuePolicy(IntEnum):
    FCFS = 0
    LONGEST_PREFIX = 1
    SHORTEST_PREFILL = 2


class Node(Linked):
    """A run of whole pages that is stamped, locked and evicted as one. A root ends at 0.

    Only a leaf's age is ever read. So a path is stamped at its deepest node alone, and a node hands
    `path_stamp` to its parent when it leaves.
    """

    path_stamp: int
    copy_round: Int32  # the latest round of write-back that copied any of its components
    start: Int32
    end: Int32
    parent: Int32
    chain: Int32  # of its last page
    first_child: Int32  # `next` and `previous` are its siblings
    gpu_children: Int32
    ref_count: Int32  # locks on paths that end here
    fetches: Int32  # from a tier, under way and ending here; they keep it on the host
    next_duplicate: Int32  # a ring through the root: see `nodes.list_duplicate`
    previous_duplicate: Int32
    inserted: bool  # a request inserted through it while it had no host copy
    queued: bool  # for write-through
    leaving: bool  # evicted, but its pages are not free until the round of write-back ends
    loading: bool


class NodeStanding(Record):
    """What the policies know of the node that has the same row. The times go with its two stamps."""

    path_used_ps: int
    split_ps: int
    created_ps: int
    inserts: Int32  # requests that have inserted through it, its maker included
    holds_prompt: bool  # of a request that left output under it


class NodeComponent(Record):
    """What one node holds of one kind of cache, at index `node * KINDS + kind`."""

    stamp: int  # its own last use or move between GPU and host; for full KV, when the node was made or split
    locks: Int32  # on a window or a state; a full path is locked through its chains
    evictable: bool  # in the eviction order of the GPU if it is there, and else of the host
    on_gpu: bool
    on_host: bool
    planned: bool  # for the copy to the host that is being put together


class Slab(Record):
    """`SLAB_NODES` consecutive rows of the table of nodes."""

    taken: int  # a bit for each
    count: int


class ChainIndex(Linked, Hashed):
    """The cached pages of one chain on one rank. With these, a path is found and locked with no walk over its nodes.

    A request's lock is an empty chain, whose row is its slot, that branches off where the lock ends.
    """

    rank: Int32
    start: Int32
    end: Int32
    gpu_end: Int32  # its pages before this are on the GPU
    parent: Int32
    tip: Int32  # the node that holds its last page
    gpu_tip: Int32  # and the one that holds the page before `gpu_end`, which may be its parent's
    locked_until: Int32  # the furthest start of the locked chains that branch off it
    first_locked: Int32  # the head of the list of those


class Pool(Record):
    """One kind of cache on one rank, at index `rank * KINDS + kind`. A kind that the model lacks is all 0."""

    size: int
    host_size: int
    reach: int  # how far back from the end of a hit it is needed: the window, or 1 for a state
    group: int
    unit_bytes: float  # of a token or a state, on one GPU
    free: int
    host_free: int
    cached: int  # held by the tree on the GPU; the rest of what is in use belongs to running requests
    locked: int  # of `cached`
    planned: int  # for the copy to the host that is being put together


class Rules(Record):
    """A role's settings."""

    page: int
    write_policy: int
    reclaims_duplicates: bool
    window_lag: int  # a request keeps window KV this far behind its position
    retires_in_prefill: bool
    keeps_forks: bool
    inserts_past_fork: bool
    unmatched_tail: int  # tokens at the end of a prompt that a hit never covers
    replay: int  # tokens before the end of a hit that are run again
    state_grid: int  # prefill can leave a state at multiples of this
    state_interval: int  # and decode at multiples of this
    state_every_chunk: bool
    request_states: int
    prefill_spare: int  # tokens for each request that an allocation evicts beyond its need
    decode_spare: int
    stride: int  # a decoding request takes its pages up to the next multiple of this
    output_reserve: int  # the most of a request's remaining output that admission sets aside
    receiving_slots: int  # P/D: requests that a decoder allocates for, beyond those that it can run
    queue_policy: int
    refreshes_waiting: bool
    looks_up_when_spent: bool
    delayer: bool
    delayer_watermark: float
    fetch_timeout_ps: int  # NEVER if a fetch is never stopped
    fetch_timeout_token_ps: float
    fetch_retries: int
    host_only_stages: bool


class RadixRequest(Record):
    """What a request holds, by its slot: a locked path, and pages of its own from there to `allocated`."""

    last_node: int  # the node at which its lock ends; NIL if it holds nothing
    window_locked_from: int
    allocated: int
    retired: int  # it has given up its window KV before this position
    fork: int  # full KV matched up to here, but could not be resumed from; 0 if not
    has_inserted: bool
    reserved: int  # tokens that admission keeps for it, beyond `allocated`
    matched: int  # its hit at the latest lookup; -1 before the first
    priority: int  # the least goes first
    fetches: int  # attempts so far, without the retries
    retries: int
    retry_step: int  # of its worker, at which it asks again; 0 if it does not
    asked_tokens: int  # by its fetch under way; 0 if it waits aside only for a latency
    fetch_low: int  # the page from which that fetch makes the hit longer
    fetch_anchor: int  # and the one from which it reads full KV
    fetch_high: int
    fetched: int
    deadline_ps: int
    latency_ps: int
    aside_ps: int  # since when it has waited outside the queue
    has_waited: bool  # for the latency of the host's link
    is_loading: bool  # from the host, in the step under way
    synced_step: int  # the rank's decode step at which the request's own counts were last brought up to date
    decoded_from: int  # the position that its first decode step wrote
    due: int  # the position at which it next gives up window KV and takes pages


class Scheduler(Record):
    """For each rank."""

    root: int
    reserved: int
    chunked: int  # the request that is part of the way through its prompt
    decodes: int  # the requests that decode, which come first in the running queue
    decode_context_ps: int
    decode_steps: int
    arrivals: int  # at the back of the waiting queue, and not yet looked up in the tiers
    fetching_tokens: int  # that the fetches under way asked for
    retry_step: int  # the first of its waiting requests'; 0 if there is none
    retrying: int  # at least as many as have one
    reader_busy: bool
    reading: int  # the request whose pages the reader reads; NIL if that has given up
    read_to: int  # the page at which they end
    read_from_disk: int  # tokens
    read_end_ps: int
    reads_last: bool
    unpinned_ps: int  # admission failed for pages that are pinned until then; 0 if not
    sending: int  # P/D: prefilled requests whose KV is still on its way
    stalled: bool  # admission failed, and nothing has happened since that could change the answer
    short_of_window: bool  # and that was why
    ready: bool  # admission would succeed, but the delayer holds it back
    queue_passes: int  # that have looked at a waiting request; a full batch makes none
    # The prefill batch being formed.
    batch: int
    batch_tokens: int  # that it evicts for
    batch_window: int
    chunk_left: int


class Pace(Record):
    """For each worker: what holds prefill back on all its ranks."""

    steps: int
    interval_left: int
    delayed_steps: int
    delaying: bool  # in the step under way
    batches: int  # prefill batches so far


class RadixShared(Record):
    """What all the trees share."""

    clock: int
    nodes: int
    last_slab: int
    planned: int  # entries in `planned_components`
    leaving: int  # entries in `leaving_nodes`
    leaving_tokens: int
    copy_round: int
    queued: int  # nodes that wait for write-through


class RadixState(Server):
    radix_shared: RadixShared
    radix_rules: Table[Rules]
    paces: Table[Pace]
    radix_schedulers: Table[Scheduler]
    radix_pools: Table[Pool]
    radix_requests: Table[RadixRequest]
    nodes: Table[Node]
    components: Table[NodeComponent]
    node_standings: Table[NodeStanding]
    tree_policies: Ints32  # for rank r: the GPU's at 2r, and the host's at 2r + 1. They order full KV alone
    slabs: Table[Slab]
    chains: Table[ChainIndex]
    free_chains: FreeList
    chain_buckets: Ints32  # a power of two of them
    victims: Table[Heap]  # for each pool p: the GPU's at 2p, and the host's at 2p + 1
    milestones: Table[Heap]  # for each rank: its decoding requests, by the next step that needs them
    heap_entries: Table[Entry]
    component_places: Ints32
    request_places: Ints32
    recent_batches: Ints  # for each worker, a ring of the sizes of its latest prefill batches
    # Scratch.
    path_nodes: Ints32
    planned_components: Ints32
    leaving_nodes: Ints32
