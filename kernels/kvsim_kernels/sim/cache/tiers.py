"""The chain of tiers below a rank's own pools, such as Mooncake's, LMCache's or the OffloadingConnector's.

A *store* is a key-value store that one or more ranks share. A *tier* is one rank's way to a store, and names the
tier below it. Schedulers use four operations. `match` and `read` act on one tier: the one with the longest hit
serves a request, and in a tie the nearest. `touch` and `write` act on a tier and all below it.

A store knows nothing of prefixes, so eviction can leave a hole. It drops the objects whose lease ended first. A
write gives a lease of zero, and a touch the full lease, so there are two queues, each in order of expiry. When
use passes the watermark, a whole batch goes. What is written can be read at once.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache.extents import (
    Caches,
    bucket_head,
    cached_run,
    first_missing,
    first_present,
    index,
    new_extent,
)
from kvsim_kernels.sim.cache.pool import Order, evict_head, pin, split_range, unpin
from kvsim_kernels.sim.links import Link, Links
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_before, segment_start
from kvsim_kernels.sim.state import Rank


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
    lease_ps: int
    tail_first: bool
    shared: bool  # by several ranks, so that what it holds favours none of them


class Tier(Record):
    store: int
    link: int  # between the store and the rank's GPUs
    below: int  # the next tier, or NIL


class Tiers(Caches, Links):
    stores: Table[Store]
    tiers: Table[Tier]


@kernel
def store_of(s: Tiers, tier_id: int) -> Store:
    return s.stores[s.tiers[tier_id].store]


@kernel
def link_of(s: Tiers, tier_id: int) -> Link:
    return s.links[s.tiers[tier_id].link]


@kernel
def _block_bytes(s: Tiers, store: Store, namespace: int) -> int:
    return s.groups[store.first_group + (namespace - store.first_namespace) % store.groups].store_bytes


@kernel
def _make_room(s: Tiers, store: Store, size_bytes: int) -> None:
    if store.used_bytes + size_bytes <= store.high_bytes:
        return
    written, read = s.pools[store.written_pool], s.pools[store.read_pool]
    while store.used_bytes + size_bytes > store.low_bytes:
        pool = written
        if read.head != NIL and s.extents[read.head].tag <= s.run.now_ps:
            if written.head == NIL or s.extents[read.head].tag < s.extents[written.head].tag:
                pool = read
        if pool.head == NIL:
            return
        block_bytes = _block_bytes(s, store, s.extents[pool.head].namespace)
        excess = store.used_bytes + size_bytes - store.low_bytes
        store.used_bytes -= block_bytes * evict_head(s, pool, ceil_div(excess, block_bytes))


@kernel
def _put(s: Tiers, store: Store, namespace: int, key: int, start: int, end: int) -> None:
    """Write the blocks of [start, end) that are not there yet, as far as leases leave room."""
    block_bytes = _block_bytes(s, store, namespace)
    start = first_missing(s, namespace, key, start, end)
    while start < end:
        stop = first_present(s, namespace, key, start, end)
        _make_room(s, store, (stop - start) * block_bytes)
        stop = min(stop, start + (store.high_bytes - store.used_bytes) // block_bytes)
        if stop <= start:
            return
        extent_id = new_extent(s, store.written_pool, namespace, key, start, stop)
        s.extents[extent_id].tag = s.run.now_ps
        index(s, extent_id)
        unpin(s, extent_id, Order.TAIL_FIRST if store.tail_first else Order.HEAD_FIRST)
        store.used_bytes += (stop - start) * block_bytes
        s.run.store_written_bytes += (stop - start) * block_bytes
        start = first_missing(s, namespace, key, stop, end)


@kernel
def _renew(s: Tiers, store: Store, namespace: int, key: int, start: int, end: int) -> None:
    """Renew the lease of whatever is there of [start, end)."""
    top = bottom = NIL
    extent_id = bucket_head(s, namespace, key)
    while extent_id != NIL and s.extents[extent_id].end > start and end > start:
        extent, lower = s.extents[extent_id], s.extents[extent_id].lower
        if extent.key == key and extent.namespace == namespace and extent.start < end:
            extent_id = split_range(s, extent_id, max(start, extent.start), min(end, extent.end))
            pin(s, extent_id)
            piece = s.extents[extent_id]
            piece.pool = store.read_pool if store.lease_ps > 0 else store.written_pool
            piece.tag = s.run.now_ps + store.lease_ps
            piece.above, piece.below, s.extents[bottom].below = bottom, NIL, extent_id
            top, bottom, end = (extent_id if top == NIL else top), extent_id, piece.start
        extent_id = lower
    extent_id = top if store.tail_first else bottom
    while extent_id != NIL:
        following = s.extents[extent_id].below if store.tail_first else s.extents[extent_id].above
        unpin(s, extent_id, Order.TAIL_FIRST if store.tail_first else Order.HEAD_FIRST)
        extent_id = following


@kernel
def _visit_path(s: Tiers, store: Store, slot: int, start: int, end: int, writes: bool) -> None:
    """Write, or else renew, a request's attention blocks between two token positions, in whole chunks."""
    span = s.groups[store.first_group].span
    end -= end % store.chunk
    start -= start % store.chunk
    if end <= start:
        return
    first, last = segment_before(s, slot, start + 1), segment_before(s, slot, end)
    for step in range(last - first + 1):
        segment_id = last - step if store.tail_first else first + step
        part = segment(s, slot, segment_id)
        low, high = max(start, segment_start(s, slot, segment_id)) // span, min(end, part.end) // span
        if writes:
            _put(s, store, store.first_namespace, part.key, low, high)
        else:
            _renew(s, store, store.first_namespace, part.key, low, high)


@kernel
def match(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> int:
    """The first of a request's attention blocks in [start, end) that a tier lacks, or `end`. It changes nothing.

    Which windows and states a hit needs is the scheduler's rule. It looks for them in the store's namespaces.
    """
    store = store_of(s, tier_id)
    return cached_run(s, store.first_namespace, s.groups[store.first_group].span, slot, start, end)


@kernel
def touch(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> None:
    """Count one group's blocks [start, end) of a chain as used, wherever they are."""
    while tier_id != NIL:
        store = store_of(s, tier_id)
        _renew(s, store, store.first_namespace + group_id, key, start, end)
        tier_id = s.tiers[tier_id].below


@kernel
def touch_path(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> None:
    """As `touch`, for a request's attention blocks between two token positions."""
    while tier_id != NIL:
        _visit_path(s, store_of(s, tier_id), slot, start, end, False)
        tier_id = s.tiers[tier_id].below


@kernel
def read(s: Tiers, tier_id: int, rank: Rank, size_bytes: int, blocking: bool) -> int:
    """Bring `size_bytes` to each of a rank's GPUs, and return when its request can be scheduled.

    That is at once for a `blocking` read, since the step waits instead.
    """
    s.run.store_read_bytes += size_bytes * s.roles[rank.role].gpus_per_rank
    if blocking:
        links.add_blocking_read(link_of(s, tier_id), rank, size_bytes)
        return s.run.now_ps
    return links.queue_read(link_of(s, tier_id), s.run.now_ps, size_bytes)


@kernel
def write(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> int:
    """Write one group's blocks [start, end) of a chain, wherever they are missing.

    Returns the bytes that the first of the tiers took.
    """
    first_id, before_bytes, first_bytes = tier_id, s.run.store_written_bytes, 0
    while tier_id != NIL:
        store = store_of(s, tier_id)
        _put(s, store, store.first_namespace + group_id, key, start, end)
        if tier_id == first_id:
            first_bytes = s.run.store_written_bytes - before_bytes
        tier_id = s.tiers[tier_id].below
    return first_bytes


@kernel
def write_path(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> int:
    """As `write`, for a request's attention blocks between two token positions."""
    first_id, before_bytes, first_bytes = tier_id, s.run.store_written_bytes, 0
    while tier_id != NIL:
        _visit_path(s, store_of(s, tier_id), slot, start, end, True)
        if tier_id == first_id:
            first_bytes = s.run.store_written_bytes - before_bytes
        tier_id = s.tiers[tier_id].below
    return first_bytes
