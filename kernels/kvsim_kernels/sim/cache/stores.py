"""What one key-value store holds: putting a run of blocks in, making room for it, and renewing what is there.

A store knows nothing of prefixes, so eviction can leave a hole. It drops the objects whose lease ended first. A
write gives a lease of zero, and a touch the full lease, so there are two queues, each in order of expiry. When
use passes the watermark, a whole batch goes. A policy sorts the first queue, which a range joins when its lease ends.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache import ghosts
from kvsim_kernels.sim.cache.extents import Caches, index, new_extent
from kvsim_kernels.sim.cache.order import is_recent
from kvsim_kernels.sim.cache.policy import Rule
from kvsim_kernels.sim.cache.pool import (
    Order,
    cut_at,
    evict_head,
    next_victim,
    pin,
    put_back,
    release_ranked,
    split_range,
    unpin,
)
from kvsim_kernels.sim.cache.search import missing_run, search_start
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_before, segment_start


class Store(Record):
    first_namespace: int  # one for each cache group, then one for partial attention blocks
    first_group: int
    groups: int
    written_pool: int
    read_pool: int
    capacity_bytes: int
    high_bytes: int
    low_bytes: int  # what a round of eviction leaves
    used_bytes: int
    chunk: int  # tokens; a multiple of the attention block
    keyed_tokens: int  # so many attention tokens share one key: a chunk, or under a radix tree a page
    # A store that evicts by the clock: when it next looks, the fill at which it acts, and the share that goes.
    sweep_ps: int
    sweep_period_ps: int
    sweep_fill: float
    sweep_ratio: float
    lease_ps: int
    threshold: int  # a block is written once it has been offered so often
    offers: int  # the ghosts that count those; NIL without a threshold
    tail_first: bool
    appends_head_first: bool  # although it renews tail first
    shared: bool  # by several ranks, so that what it holds favours none of them


class Stores(Caches):
    stores: Table[Store]


@kernel
def block_bytes(s: Stores, store: Store, namespace: int) -> int:
    return s.groups[store.first_group + (namespace - store.first_namespace) % store.groups].store_bytes


@kernel
def end_leases(s: Stores, store: Store) -> None:
    """Hand what no lease protects any more to the store's policy, as used until then."""
    read = s.pools[store.read_pool]
    while read.head != NIL and s.extents[read.head].tag <= s.run.now_ps:
        extent_id = read.head
        extent = s.extents[extent_id]
        pin(s, extent_id)
        extent.pool = store.written_pool
        release_ranked(s, extent_id, extent.tail_first, extent.tag)


@kernel
def keyed_blocks(
    s: Stores, store: Store, slot: int, segment_id: int, start: int, end: int
) -> tuple[int, int]:
    """Those of a path's attention blocks [start, end) that lie under one segment's key.

    A chunk is one object, named by its last token. Prompts that part inside it share none of it.
    """
    unit, span = store.keyed_tokens, s.groups[store.first_group].span
    low, high = segment_start(s, slot, segment_id), segment(s, slot, segment_id).end
    return max(start, (low - low % unit) // span), min(end, (high - high % unit) // span)


@kernel
def _evict(s: Stores, store: Store, left_bytes: int) -> None:
    """Until at most `left_bytes` are used, or leases protect the rest."""
    written, read = s.pools[store.written_pool], s.pools[store.read_pool]
    if written.policy != NIL:
        end_leases(s, store)
    while store.used_bytes > left_bytes:
        pool = written
        if read.head != NIL and s.extents[read.head].tag <= s.run.now_ps:
            if written.head == NIL or s.extents[read.head].tag < s.extents[written.head].tag:
                pool = read
        if pool.head == NIL:
            return
        each_bytes = block_bytes(s, store, s.extents[next_victim(s, pool)].namespace)
        store.used_bytes -= each_bytes * evict_head(
            s, pool, ceil_div(store.used_bytes - left_bytes, each_bytes)
        )


@kernel
def make_room(s: Stores, store: Store, size_bytes: int) -> None:
    if store.used_bytes + size_bytes > store.high_bytes:
        _evict(s, store, store.low_bytes - size_bytes)


@kernel
def sweep(s: Stores, store: Store) -> None:
    """Do the rounds of eviction that have fallen due. Nothing has used the store since, so they need no event.

    Mirrors LMCache's `L1EvictionController.eviction_loop`.
    """
    group = s.groups[store.first_group]
    chunk_bytes = store.chunk // group.span * group.store_bytes
    while store.sweep_ps <= s.run.now_ps:
        before_bytes = store.used_bytes
        if before_bytes / store.capacity_bytes >= store.sweep_fill and store.sweep_ratio > 0:
            chunks = max(1, int(before_bytes // chunk_bytes * store.sweep_ratio))
            _evict(s, store, before_bytes - chunks * chunk_bytes)
        if store.used_bytes == before_bytes:
            store.sweep_ps = s.run.now_ps - s.run.now_ps % store.sweep_period_ps
        store.sweep_ps += store.sweep_period_ps


@kernel
def offer(s: Stores, store: Store, namespace: int, key: int, start: int, end: int) -> None:
    """Count a request's offer of blocks. It comes before any of them is written."""
    if store.offers != NIL:
        ghosts.count_offer(s, s.ghosts[store.offers], namespace, key, start, end, store.threshold)


@kernel
def next_wanted(s: Stores, store: Store, namespace: int, key: int, start: int, end: int) -> tuple[int, int]:
    """The first run of [start, end) that the store lacks and would take. It is empty, at `end`, if there is none."""
    if store.offers != NIL:
        return ghosts.next_offered(s, s.ghosts[store.offers], namespace, key, start, end, store.threshold)
    return missing_run(s, namespace, key, start, end)


@kernel
def _shield(s: Stores, store: Store, slot: int, key: int, start: int, end: int, shielded: int) -> int:
    """Take what is there of a chain's attention blocks out of the queue, onto a list. Returns its new head."""
    policy = s.policies[s.pools[store.written_pool].policy]
    cut_at(s, store.first_namespace, key, start)
    cut_at(s, store.first_namespace, key, end)
    extent_id = search_start(s, store.first_namespace, key, end)
    while extent_id != NIL and s.extents[extent_id].end > start:
        extent, standing = s.extents[extent_id], s.standings[extent_id]
        if extent.start < end and standing.is_ranked:
            pin(s, extent_id)
            if is_recent(standing):
                standing.owner = slot
                policy.recent_blocks += extent.end - extent.start  # it still counts
            extent.below, shielded = shielded, extent_id
        extent_id = extent.lower
    return shielded


@kernel
def offer_path(s: Stores, store: Store, slot: int, start: int, end: int) -> None:
    """As `offer`, for a request's attention blocks between two token positions, which are multiples of the chunk.

    The OffloadingConnector's ARC makes room for a whole offer at once, and not at the cost of any block in it.
    Mirrors `CPUOffloadingManager._prepare_store`.
    """
    policy, namespace = s.policies[s.pools[store.written_pool].policy], store.first_namespace
    is_adaptive = policy.rule == Rule.ADAPTIVE and policy.follows_requests
    if not is_adaptive and store.offers == NIL:
        return
    span = s.groups[store.first_group].span
    first, last = segment_before(s, slot, start + 1), segment_before(s, slot, end)
    for segment_id in range(first, last + 1):
        low, high = keyed_blocks(s, store, slot, segment_id, start // span, end // span)
        offer(s, store, namespace, segment(s, slot, segment_id).key, low, high)
    if not is_adaptive:
        return
    ghosts.end_returns(s, policy)
    blocks, shielded = 0, NIL
    for segment_id in range(last, first - 1, -1):
        part = segment(s, slot, segment_id)
        low, high = keyed_blocks(s, store, slot, segment_id, start // span, end // span)
        if low < high:
            shielded = _shield(s, store, slot, part.key, low, high, shielded)
        while low < high:  # the last run first
            run = next_wanted(s, store, namespace, part.key, low, high)
            following = next_wanted(s, store, namespace, part.key, run[1], high)
            while following[0] < high:
                run, following = following, next_wanted(s, store, namespace, part.key, following[1], high)
            ghosts.recall(s, policy, namespace, part.key, run[0], run[1], True)
            blocks += run[1] - run[0]
            high = run[0] if run[0] < high else low
    if blocks > 0:
        make_room(s, store, blocks * block_bytes(s, store, namespace))
    while shielded != NIL:
        extent_id, shielded = shielded, s.extents[shielded].below
        if is_recent(s.standings[extent_id]):
            policy.recent_blocks -= s.extents[extent_id].end - s.extents[extent_id].start
        put_back(s, extent_id)


@kernel
def insert(s: Stores, store: Store, namespace: int, key: int, start: int, end: int, slot: int) -> int:
    """Put a run of missing blocks in, as far as leases leave room, and return where that ends.

    `slot` is the request that offered it by `offer_path`, or NIL.
    """
    policy, each_bytes = s.policies[s.pools[store.written_pool].policy], block_bytes(s, store, namespace)
    if policy.rule == Rule.ADAPTIVE:
        ghosts.end_returns(s, policy)
        ghosts.recall(s, policy, namespace, key, start, end, True)
    make_room(s, store, (end - start) * each_bytes)
    end = min(end, start + (store.high_bytes - store.used_bytes) // each_bytes)
    if end <= start:
        return start
    extent_id = new_extent(s, store.written_pool, namespace, key, start, end)
    s.extents[extent_id].tag = s.run.now_ps
    index(s, extent_id)
    policy.writer = slot if policy.rule == Rule.ADAPTIVE and policy.follows_requests else NIL
    tail_first = store.tail_first and not store.appends_head_first
    unpin(s, extent_id, Order.TAIL_FIRST if tail_first else Order.HEAD_FIRST)
    policy.writer = NIL
    store.used_bytes += (end - start) * each_bytes
    return end


@kernel
def renew(s: Stores, store: Store, namespace: int, key: int, start: int, end: int) -> None:
    """Renew the lease of whatever is there of [start, end)."""
    renew_in_order(s, store, namespace, key, start, end, store.tail_first)


@kernel
def renew_in_order(
    s: Stores, store: Store, namespace: int, key: int, start: int, end: int, tail_first: bool
) -> None:
    top = bottom = NIL
    extent_id = search_start(s, namespace, key, end)
    while extent_id != NIL and s.extents[extent_id].end > start and end > start:
        extent, lower = s.extents[extent_id], s.extents[extent_id].lower
        if extent.start < end:
            extent_id = split_range(s, extent_id, max(start, extent.start), min(end, extent.end))
            pin(s, extent_id)
            piece = s.extents[extent_id]
            piece.pool = store.read_pool if store.lease_ps > 0 else store.written_pool
            piece.tag = s.run.now_ps + store.lease_ps
            piece.above, piece.below, s.extents[bottom].below = bottom, NIL, extent_id
            top, bottom, end = (extent_id if top == NIL else top), extent_id, piece.start
        extent_id = lower
    extent_id = top if tail_first else bottom
    while extent_id != NIL:
        following = s.extents[extent_id].below if tail_first else s.extents[extent_id].above
        unpin(s, extent_id, Order.TAIL_FIRST if tail_first else Order.HEAD_FIRST)
        extent_id = following
