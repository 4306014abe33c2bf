"""Pinning, releasing and evicting extents.

Free blocks wait in one queue, and allocation takes from its front. Blocks with no key go ahead of all others,
since reusing them loses nothing. Keyed blocks go to the back as they are released, so the order is LRU by
release time, and a range that is released from its end erodes from its end.
"""

from enum import IntEnum

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import (
    NO_SHELF,
    Caches,
    Pool,
    can_share_birth,
    discard,
    link_below,
    new_extent,
    set_end,
    unindex,
)
from kvsim_kernels.sim.state import NIL


class Order(IntEnum):
    """How a released range joins the queue."""

    TAIL_FIRST = 0
    HEAD_FIRST = 1
    FRONT = 2  # added to either: behind only what was released like this since `open_front`


@kernel
def _enqueue_after(s: Caches, pool: Pool, earlier: int, at: int) -> None:
    extent = s.extents[at]
    extent.earlier = earlier
    if earlier == NIL:
        extent.later = pool.head
        pool.head = at
    else:
        extent.later = s.extents[earlier].later
        s.extents[earlier].later = at
    if extent.later == NIL:
        pool.tail = at
    else:
        s.extents[extent.later].earlier = at


@kernel
def _dequeue(s: Caches, pool: Pool, at: int) -> None:
    extent = s.extents[at]
    if extent.earlier == NIL:
        pool.head = extent.later
    else:
        s.extents[extent.earlier].later = extent.later
    if extent.later == NIL:
        pool.tail = extent.earlier
    else:
        s.extents[extent.later].earlier = extent.earlier
    if pool.last_early == at:
        pool.last_early = extent.earlier
    if pool.cursor == at:
        pool.cursor = NIL


@kernel
def split(s: Caches, at: int, position: int) -> int:
    """Cut an extent in two, in place. The record keeps the lower part; the upper one is returned."""
    lower = s.extents[at]
    upper_at = new_extent(s, lower.pool, lower.shelf, lower.key, position, lower.end)
    upper = s.extents[upper_at]
    upper.birth, upper.note, upper.pins, upper.bucket = lower.birth, lower.note, lower.pins, lower.bucket
    upper.tail_first, upper.copying = lower.tail_first, lower.copying
    upper.above, lower.above = lower.above, upper_at
    if lower.shelf == NO_SHELF:
        lower.end = position
    else:
        link_below(s, upper_at, lower.higher)
        set_end(s, at, position)
    if lower.pins == 0:
        pool = s.pools[lower.pool]
        _enqueue_after(s, pool, lower.earlier if lower.tail_first else at, upper_at)
        if not lower.tail_first and pool.last_early == at:
            pool.last_early = upper_at
        if not lower.tail_first and pool.cursor == at:
            pool.cursor = upper_at
    return upper_at


@kernel
def carve(s: Caches, at: int, start: int, end: int) -> int:
    """The extent that is exactly [start, end), which lies within extent `at`."""
    if s.extents[at].end > end:
        split(s, at, end)
    return split(s, at, start) if s.extents[at].start < start else at


@kernel
def pin(s: Caches, at: int) -> None:
    extent = s.extents[at]
    if extent.pins == 0:
        pool = s.pools[extent.pool]
        _dequeue(s, pool, at)
        pool.free -= extent.end - extent.start
    extent.pins += 1
    s.run.extent_operations += 1


@kernel
def _merge_into_tail(s: Caches, pool: Pool, at: int) -> bool:
    """Join an extent to the queue's last one if it goes on where that stops, in the same direction."""
    if pool.tail == NIL or pool.tail == pool.last_early or pool.tail == pool.cursor:
        return False
    extent, last = s.extents[at], s.extents[pool.tail]
    if last.key != extent.key or last.shelf != extent.shelf or last.note != extent.note:
        return False
    downwards = last.start == extent.end
    if not (downwards or last.end == extent.start) or last.alias != NIL or extent.alias != NIL:
        return False
    if last.end - last.start > 1 and last.tail_first != downwards:
        return False
    if extent.end - extent.start > 1 and extent.tail_first != downwards:
        return False
    if not can_share_birth(s, pool.tail, at):
        return False
    unindex(s, at)
    last.tail_first = downwards
    if downwards:
        last.start = extent.start
    else:
        set_end(s, pool.tail, extent.end)
    discard(s, at)
    return True


@kernel
def _enqueue_early(s: Caches, pool: Pool, earlier: int, at: int) -> None:
    _enqueue_after(s, pool, earlier, at)
    if pool.last_early == earlier:
        pool.last_early = at


@kernel
def open_front(s: Caches, pool_at: int) -> None:
    """Prepare to release keyed blocks ahead of everything, blank blocks included."""
    pool = s.pools[pool_at]
    if pool.blank > 0:
        blanks = new_extent(s, pool_at, NO_SHELF, 0, 0, pool.blank)
        s.extents[blanks].pins = pool.blank = 0
        _enqueue_early(s, pool, NIL, blanks)
    pool.last_front = NIL


@kernel
def unpin(s: Caches, at: int, order: int) -> None:
    extent = s.extents[at]
    extent.pins -= 1
    s.run.extent_operations += 1
    if extent.pins > 0:
        return
    pool = s.pools[extent.pool]
    pool.free += extent.end - extent.start
    extent.tail_first = order % Order.FRONT == Order.TAIL_FIRST
    if order >= Order.FRONT:
        _enqueue_early(s, pool, pool.last_front, at)
        pool.last_front = at
    elif not _merge_into_tail(s, pool, at):
        _enqueue_after(s, pool, pool.tail, at)


@kernel
def unpin_run(s: Caches, at: int, blocks: int, order: int) -> None:
    """Release `blocks` pinned blocks from the start of extent `at`, which others may have split since."""
    upwards = order % Order.FRONT == Order.HEAD_FIRST
    top = NIL
    while blocks > 0:
        extent = s.extents[at]
        blocks -= extent.end - extent.start
        extent.below, top, at = top, at, extent.above
        if upwards:
            unpin(s, top, order)
    while top != NIL and not upwards:
        at, top = top, s.extents[top].below
        unpin(s, at, order)


@kernel
def demote(s: Caches, at: int) -> None:
    """Move a free extent ahead of all keyed blocks that joined the queue in the usual way."""
    if s.extents[at].pins == 0:
        pool = s.pools[s.extents[at].pool]
        _dequeue(s, pool, at)
        _enqueue_early(s, pool, pool.last_early, at)


@kernel
def evict_head(s: Caches, pool: Pool, blocks: int) -> int:
    """Drop up to `blocks` blocks of the queue's first extent, and return how many that was."""
    at = pool.head
    extent = s.extents[at]
    s.run.extent_operations += 1
    if blocks < extent.end - extent.start:
        if extent.tail_first:
            set_end(s, at, extent.end - blocks)
        else:
            extent.start += blocks
        return blocks
    _dequeue(s, pool, at)
    if extent.shelf != NO_SHELF:
        unindex(s, at)
    if extent.alias != NIL:
        unindex(s, extent.alias)
        discard(s, extent.alias)
    discard(s, at)
    return extent.end - extent.start


@kernel
def take(s: Caches, pool: Pool, blocks: int) -> None:
    """Allocate blocks, which the caller has checked are free."""
    pool.free -= blocks
    blank = min(blocks, pool.blank)
    pool.blank -= blank
    blocks -= blank
    while blocks > 0:
        blocks -= evict_head(s, pool, blocks)


@kernel
def give_back(pool: Pool, blocks: int) -> None:
    """Release blocks that have no key."""
    pool.free += blocks
    pool.blank += blocks
