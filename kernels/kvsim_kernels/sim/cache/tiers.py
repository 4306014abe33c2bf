"""Write-through key-value stores: Mooncake, LMCache and the OffloadingConnector.

A store knows nothing of prefixes, so eviction can leave a hole. It drops the objects whose lease ended first.
A write gives a lease of zero, and a read or an existence check the full lease, so there are two queues, each in
order of expiry. When use passes the watermark, a whole batch goes. Copies to a store take no simulated time.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.cache.extents import (
    Caches,
    bucket_head,
    first_missing,
    first_present,
    index,
    last_present,
    new_extent,
)
from kvsim_kernels.sim.cache.pool import Order, carve, evict_head, pin, unpin
from kvsim_kernels.sim.paths import segment, segment_before, segment_start
from kvsim_kernels.sim.state import NIL


class Store(Record):
    first_shelf: int  # one for each cache group, then one for attention blocks that are keyed part-way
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
    stores_output: bool
    shared: bool  # by several ranks, so that what it holds favours none of them
    load_latency_ps: int
    load_byte_ps: float


class Stores(Caches):
    stores: Table[Store]


@kernel
def _block_bytes(s: Stores, store: Store, shelf: int) -> int:
    return s.groups[store.first_group + (shelf - store.first_shelf) % store.groups].store_bytes


@kernel
def _make_room(s: Stores, store: Store, size_bytes: int) -> None:
    if store.used_bytes + size_bytes <= store.high_bytes:
        return
    written, read = s.pools[store.written_pool], s.pools[store.read_pool]
    while store.used_bytes + size_bytes > store.low_bytes:
        pool = written
        if read.head != NIL and s.extents[read.head].note <= s.run.now_ps:
            if written.head == NIL or s.extents[read.head].note < s.extents[written.head].note:
                pool = read
        if pool.head == NIL:
            return
        block_bytes = _block_bytes(s, store, s.extents[pool.head].shelf)
        excess = store.used_bytes + size_bytes - store.low_bytes
        store.used_bytes -= block_bytes * evict_head(s, pool, -(-excess // block_bytes))


@kernel
def store_put(s: Stores, store: Store, shelf: int, key: int, start: int, end: int) -> None:
    """Write the blocks of [start, end) that are not there yet, as far as leases leave room."""
    block_bytes = _block_bytes(s, store, shelf)
    start = first_missing(s, shelf, key, start, end)
    while start < end:
        stop = first_present(s, shelf, key, start, end)
        _make_room(s, store, (stop - start) * block_bytes)
        stop = min(stop, start + (store.high_bytes - store.used_bytes) // block_bytes)
        if stop <= start:
            return
        at = new_extent(s, store.written_pool, shelf, key, start, stop)
        s.extents[at].note = s.run.now_ps
        index(s, at)
        unpin(s, at, Order.TAIL_FIRST if store.tail_first else Order.HEAD_FIRST)
        store.used_bytes += (stop - start) * block_bytes
        s.run.store_written_bytes += (stop - start) * block_bytes
        start = first_missing(s, shelf, key, stop, end)


@kernel
def store_refresh(s: Stores, store: Store, shelf: int, key: int, start: int, end: int) -> None:
    """Renew the lease of whatever is there of [start, end)."""
    top = bottom = NIL
    at = bucket_head(s, shelf, key)
    while at != NIL and s.extents[at].end > start and end > start:
        extent, lower = s.extents[at], s.extents[at].lower
        if extent.key == key and extent.shelf == shelf and extent.start < end:
            at = carve(s, at, max(start, extent.start), min(end, extent.end))
            pin(s, at)
            piece = s.extents[at]
            piece.pool = store.read_pool if store.lease_ps > 0 else store.written_pool
            piece.note = s.run.now_ps + store.lease_ps
            piece.above, piece.below, s.extents[bottom].below = bottom, NIL, at
            top, bottom, end = (at if top == NIL else top), at, piece.start
        at = lower
    at = top if store.tail_first else bottom
    while at != NIL:
        following = s.extents[at].below if store.tail_first else s.extents[at].above
        unpin(s, at, Order.TAIL_FIRST if store.tail_first else Order.HEAD_FIRST)
        at = following


@kernel
def store_touch_path(s: Stores, store: Store, slot: int, start: int, end: int, write: bool) -> None:
    """Write, or else refresh, a request's attention blocks between two token positions."""
    span = s.groups[store.first_group].span
    end -= end % store.chunk
    start -= start % store.chunk
    if end <= start:
        return
    first, last = segment_before(s, slot, start + 1), segment_before(s, slot, end)
    for step in range(last - first + 1):
        at = last - step if store.tail_first else first + step
        low, high = max(start, segment_start(s, slot, at)) // span, min(end, segment(s, slot, at).end) // span
        if write:
            store_put(s, store, store.first_shelf, segment(s, slot, at).key, low, high)
        else:
            store_refresh(s, store, store.first_shelf, segment(s, slot, at).key, low, high)


@kernel
def cached_run(s: Caches, shelf: int, span: int, slot: int, start: int, end: int) -> int:
    """The first block of a request's path in [start, end) that a shelf lacks, or `end`."""
    at = segment_before(s, slot, (start + 1) * span)
    while start < end:
        stop = min(end, segment(s, slot, at).end // span)
        if stop > start:
            start = first_missing(s, shelf, segment(s, slot, at).key, start, stop)
            if start < stop:
                break
        at += 1
    return min(start, end)


@kernel
def last_cached(s: Caches, shelf: int, span: int, slot: int, start: int, end: int) -> int:
    """One past the last block of a request's path in [start, end) that a shelf has, or `start`."""
    at = segment_before(s, slot, end * span)
    while end > start:
        low = max(start, segment_start(s, slot, at) // span)
        if end > low:
            found = last_present(s, shelf, segment(s, slot, at).key, low, end)
            if found > low:
                return found
            end = low
        at -= 1
    return start


@kernel
def store_read(s: Stores, rank: int, size_bytes: int) -> int:
    """Queue a read of `size_bytes` for each GPU on the rank's host link, and return when it ends."""
    reader = s.ranks[rank]
    store = s.stores[reader.store]
    reader.load_free_ps = max(reader.load_free_ps, s.run.now_ps) + round(size_bytes * store.load_byte_ps)
    s.run.store_read_bytes += size_bytes * s.roles[reader.role].gpus_per_rank
    return reader.load_free_ps + store.load_latency_ps
