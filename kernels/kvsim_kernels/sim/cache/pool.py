"""Pinning, releasing and evicting extents: vLLM's `BlockPool`, a range of blocks at a time.

Free blocks wait in one queue, and allocation takes from its front. Uncached blocks go ahead of all others, since
reusing them loses nothing. Cached blocks go to the back as they are released, so the order is LRU by release
time, and a range that is released from its end erodes from its end.
"""

from enum import IntEnum

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.cache.extents import (
    NO_NAMESPACE,
    Caches,
    Pool,
    can_share_insert_order,
    discard,
    link_below,
    new_extent,
    set_end,
    unindex,
)
from kvsim_kernels.sim.lists import NIL


class Order(IntEnum):
    """How a released range joins the queue."""

    TAIL_FIRST = 0
    HEAD_FIRST = 1
    FRONT = 2  # added to either: behind only what was released like this since `open_front`


@kernel
def _dequeue(s: Caches, pool: Pool, extent_id: int) -> None:
    lists.remove(s.extents, pool, extent_id)
    if pool.last_early == extent_id:
        pool.last_early = s.extents[extent_id].previous
    if pool.cursor == extent_id:
        pool.cursor = NIL


@kernel
def split(s: Caches, extent_id: int, position: int) -> int:
    """Cut an extent in two, in place. The record keeps the lower part; the upper one is returned."""
    lower = s.extents[extent_id]
    upper_id = new_extent(s, lower.pool, lower.namespace, lower.key, position, lower.end)
    upper = s.extents[upper_id]
    upper.insert_order, upper.tag = lower.insert_order, lower.tag
    upper.ref_count, upper.bucket = lower.ref_count, lower.bucket
    upper.tail_first, upper.copying = lower.tail_first, lower.copying
    upper.above, lower.above = lower.above, upper_id
    if lower.namespace == NO_NAMESPACE:
        lower.end = position
    else:
        link_below(s, upper_id, lower.higher)
        set_end(s, extent_id, position)
    if lower.ref_count == 0:
        pool = s.pools[lower.pool]
        lists.insert_after(s.extents, pool, lower.previous if lower.tail_first else extent_id, upper_id)
        if not lower.tail_first and pool.last_early == extent_id:
            pool.last_early = upper_id
        if not lower.tail_first and pool.cursor == extent_id:
            pool.cursor = upper_id
    return upper_id


@kernel
def split_range(s: Caches, extent_id: int, start: int, end: int) -> int:
    """Split an extent so that [start, end), which lies within it, is an extent of its own. Returns that one."""
    if s.extents[extent_id].end > end:
        split(s, extent_id, end)
    return split(s, extent_id, start) if s.extents[extent_id].start < start else extent_id


@kernel
def pin(s: Caches, extent_id: int) -> None:
    """Add a reference, which keeps the blocks from eviction. Mirrors `BlockPool.touch`."""
    extent = s.extents[extent_id]
    if extent.ref_count == 0:
        pool = s.pools[extent.pool]
        _dequeue(s, pool, extent_id)
        pool.free -= extent.end - extent.start
    extent.ref_count += 1
    s.run.extent_operations += 1


@kernel
def _merge_into_tail(s: Caches, pool: Pool, extent_id: int) -> bool:
    """Join an extent to the queue's last one if it goes on where that stops, in the same direction."""
    if pool.tail == NIL or pool.tail == pool.last_early or pool.tail == pool.cursor:
        return False
    extent, last = s.extents[extent_id], s.extents[pool.tail]
    if last.key != extent.key or last.namespace != extent.namespace or last.tag != extent.tag:
        return False
    downwards = last.start == extent.end
    if not (downwards or last.end == extent.start) or last.alias != NIL or extent.alias != NIL:
        return False
    if last.end - last.start > 1 and last.tail_first != downwards:
        return False
    if extent.end - extent.start > 1 and extent.tail_first != downwards:
        return False
    if not can_share_insert_order(s, pool.tail, extent_id):
        return False
    unindex(s, extent_id)
    last.tail_first = downwards
    if downwards:
        last.start = extent.start
    else:
        set_end(s, pool.tail, extent.end)
    discard(s, extent_id)
    return True


@kernel
def _enqueue_early(s: Caches, pool: Pool, previous: int, extent_id: int) -> None:
    lists.insert_after(s.extents, pool, previous, extent_id)
    if pool.last_early == previous:
        pool.last_early = extent_id


@kernel
def open_front(s: Caches, pool_id: int) -> None:
    """Prepare to release cached blocks ahead of everything, uncached blocks included."""
    pool = s.pools[pool_id]
    if pool.uncached_free > 0:
        uncached = new_extent(s, pool_id, NO_NAMESPACE, 0, 0, pool.uncached_free)
        s.extents[uncached].ref_count = pool.uncached_free = 0
        _enqueue_early(s, pool, NIL, uncached)
    pool.last_front = NIL


@kernel
def unpin(s: Caches, extent_id: int, order: int) -> None:
    """Drop a reference. With the last, the blocks join the queue. Mirrors `BlockPool.free_blocks`."""
    extent = s.extents[extent_id]
    extent.ref_count -= 1
    s.run.extent_operations += 1
    if extent.ref_count > 0:
        return
    pool = s.pools[extent.pool]
    pool.free += extent.end - extent.start
    extent.tail_first = order % Order.FRONT == Order.TAIL_FIRST
    if order >= Order.FRONT:
        _enqueue_early(s, pool, pool.last_front, extent_id)
        pool.last_front = extent_id
    elif not _merge_into_tail(s, pool, extent_id):
        lists.push_back(s.extents, pool, extent_id)


@kernel
def unpin_run(s: Caches, extent_id: int, blocks: int, order: int) -> None:
    """Release `blocks` pinned blocks from the start of an extent, which others may have split since."""
    upwards = order % Order.FRONT == Order.HEAD_FIRST
    top = NIL
    while blocks > 0:
        extent = s.extents[extent_id]
        blocks -= extent.end - extent.start
        extent.below, top, extent_id = top, extent_id, extent.above
        if upwards:
            unpin(s, top, order)
    while top != NIL and not upwards:
        extent_id, top = top, s.extents[top].below
        unpin(s, extent_id, order)


@kernel
def demote(s: Caches, extent_id: int) -> None:
    """Move a free extent ahead of all cached blocks that joined the queue in the usual way.

    Mirrors `BlockPool.deprioritize_blocks`.
    """
    if s.extents[extent_id].ref_count == 0:
        pool = s.pools[s.extents[extent_id].pool]
        _dequeue(s, pool, extent_id)
        _enqueue_early(s, pool, pool.last_early, extent_id)


@kernel
def evict_head(s: Caches, pool: Pool, blocks: int) -> int:
    """Drop up to `blocks` blocks of the queue's first extent, and return how many that was."""
    extent_id = pool.head
    extent = s.extents[extent_id]
    s.run.extent_operations += 1
    if blocks < extent.end - extent.start:
        if extent.tail_first:
            set_end(s, extent_id, extent.end - blocks)
        else:
            extent.start += blocks
        return blocks
    _dequeue(s, pool, extent_id)
    if extent.namespace != NO_NAMESPACE:
        unindex(s, extent_id)
    if extent.alias != NIL:
        unindex(s, extent.alias)
        discard(s, extent.alias)
    discard(s, extent_id)
    return extent.end - extent.start


@kernel
def allocate(s: Caches, pool: Pool, blocks: int) -> None:
    """Allocate blocks, which the caller has checked are free. Mirrors `BlockPool.get_new_blocks`."""
    pool.free -= blocks
    uncached = min(blocks, pool.uncached_free)
    pool.uncached_free -= uncached
    blocks -= uncached
    while blocks > 0:
        blocks -= evict_head(s, pool, blocks)


@kernel
def free(pool: Pool, blocks: int) -> None:
    """Release uncached blocks."""
    pool.free += blocks
    pool.uncached_free += blocks
