"""The host pool's lazy mode: each step looks at the blocks that are next to be evicted, and copies those."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import NO_NAMESPACE
from kvsim_kernels.sim.cache.pool import allocate, join_uncached, open_front, split_range
from kvsim_kernels.sim.cache.search import first_missing, last_present
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.host import host_gap, start_copy
from kvsim_kernels.sim.paged.state import PagedState

# Empty steps take no time, and copies into a nearly pinned host can evict each other for ever.
MAX_SCANS_AT_ONCE = 16


@kernel
def _leading_part(s: PagedState, rank: int, extent_id: int, blocks: int) -> tuple[int, bool]:
    """Up to `blocks` of an extent's first-evicted blocks, all of which the host has or lacks; and if it lacks them."""
    extent, scheduler = s.extents[extent_id], s.paged_schedulers[rank]
    blocks = min(blocks, extent.end - extent.start)
    if extent.namespace == NO_NAMESPACE:
        return blocks, False
    if not extent.tail_first:
        start, end = host_gap(s, rank, extent_id, extent.start, extent.start + blocks)
        return (end - start, True) if start == extent.start else (start - extent.start, False)
    namespace = extent.namespace - scheduler.gpu_namespace + scheduler.host_namespace
    start = extent.end - blocks
    present = last_present(s, namespace, extent.key, start, extent.end)
    if present < extent.end:
        return extent.end - present, True
    missing = first_missing(s, namespace, extent.key, start, extent.end)
    while missing < extent.end:
        start = host_gap(s, rank, extent_id, missing, extent.end)[1]
        missing = first_missing(s, namespace, extent.key, start, extent.end)
    return extent.end - start, False


@kernel
def scan(s: PagedState, rank: int) -> bool:
    """Start this step's copies. True if the next scan would find nothing new, unless blocks are allocated.

    Mirrors `SimpleCPUOffloadScheduler._prepare_lazy_store_specs`.
    """
    scheduler, rules = s.paged_schedulers[rank], s.paged_rules[s.ranks[rank].role]
    pool, host = s.pools[scheduler.gpu_pool], s.pools[scheduler.host_pool]
    scheduler.scans = scheduler.scans + 1 if scheduler.scanned_ps == s.run.now_ps else 1
    scheduler.scanned_ps = s.run.now_ps
    if scheduler.scans > MAX_SCANS_AT_ONCE:
        return False
    if pool.cursor == NIL and not rules.lazy_scans_from_front:
        open_front(s, scheduler.gpu_pool)  # so that the cursor can rest on an uncached block
    extent_id, depth, room = pool.head, rules.lazy_depth - pool.uncached_free, host.free
    if pool.cursor != NIL:
        extent_id, depth = s.extents[pool.cursor].next, rules.lazy_depth
    last, copied = pool.cursor, False
    while extent_id != NIL and depth > 0 and room > 0:
        blocks, copied = _leading_part(s, rank, extent_id, depth)
        extent = s.extents[extent_id]
        if copied:
            blocks = min(blocks, room)
            room -= blocks
        start = extent.end - blocks if extent.tail_first else extent.start
        last = split_range(s, extent_id, start, start + blocks)
        join_uncached(s, last)
        extent_id = s.extents[last].next
        depth -= blocks
        if copied:
            start_copy(s, rank, s.copying[rank], last, start, start + blocks, True)
    found = host.free - room
    allocate(s, host, found)
    if rules.lazy_scans_from_front:
        return found == 0
    # The cursor stays on the last block seen. If that is being copied, it follows the block to the back of
    # the queue, or is lost if the next scan finds the block still pinned.
    pool.cursor = NIL if copied else last
    scheduler.cursor_copied = copied and not rules.async_scheduling
    return found == 0 and extent_id == NIL
