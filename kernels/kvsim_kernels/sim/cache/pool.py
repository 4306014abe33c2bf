"""Pinning, releasing and evicting extents: vLLM's `BlockPool`, a range of blocks at a time.

Free blocks wait in one queue, and allocation takes from its front. Uncached blocks go ahead of all others, since
reusing them loses nothing. Cached blocks go to the back as they are released, so the order is LRU by release
time, and a range that is released from its end erodes from its end. A pool that has a policy sorts them in by
their value instead.
"""

from enum import IntEnum

from kvsim_kernels.jit import kernel, prefetch
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.cache import eviction, ghosts
from kvsim_kernels.sim.cache import order as indexes
from kvsim_kernels.sim.cache.extents import (
    NO_NAMESPACE,
    Caches,
    Pool,
    discard,
    lengthen,
    link_below,
    new_extent,
    set_start,
    shorten,
    unindex,
)
from kvsim_kernels.sim.cache.policy import Rule
from kvsim_kernels.sim.cache.search import can_share_insert_order, search_start
from kvsim_kernels.sim.lists import NIL


class Order(IntEnum):
    """How a released range joins the queue."""

    TAIL_FIRST = 0
    HEAD_FIRST = 1
    FRONT = 2  # added to either: behind only what was released like this since `open_front`


@kernel
def _count_recent(s: Caches, pool: Pool, extent_id: int, blocks: int) -> None:
    policy = s.policies[pool.policy]
    if policy.rule == Rule.ADAPTIVE and indexes.is_recent(s.standings[extent_id]):
        policy.recent_blocks += blocks


@kernel
def _dequeue(s: Caches, pool: Pool, extent_id: int) -> None:
    if pool.policy != NIL and s.standings[extent_id].is_ranked:
        indexes.leave(s, s.policies[pool.policy], extent_id)
        _count_recent(s, pool, extent_id, s.extents[extent_id].start - s.extents[extent_id].end)
    lists.remove(s.extents, pool, extent_id)
    if pool.last_early == extent_id:
        pool.last_early = s.extents[extent_id].previous
    if pool.cursor == extent_id:
        pool.cursor = NIL


@kernel
def _split_standing(s: Caches, lower_id: int, upper_id: int) -> None:
    lower, upper = s.standings[lower_id], s.standings[upper_id]
    upper.rank, upper.tie, upper.used_ps, upper.created_ps = (
        lower.rank,
        lower.tie,
        lower.used_ps,
        lower.created_ps,
    )
    upper.hits, upper.owner, upper.hint, upper.is_fresh = lower.hits, lower.owner, lower.hint, lower.is_fresh
    if s.extents[lower_id].tail_first:
        lower.tie += s.extents[upper_id].end - s.extents[upper_id].start
    else:
        upper.tie += s.extents[lower_id].end - s.extents[lower_id].start
    if lower.is_ranked:
        policy = s.policies[s.pools[s.extents[lower_id].pool].policy]
        indexes.enter(s, policy, upper_id)
        indexes.watch_expiry(s, policy, upper_id, lower_id)


@kernel
def split(s: Caches, extent_id: int, position: int) -> int:
    """Cut an extent in two, in place. The record keeps the lower part; the upper one is returned."""
    lower = s.extents[extent_id]
    upper_id = new_extent(s, lower.pool, lower.namespace, lower.key, position, lower.end)
    upper = s.extents[upper_id]
    upper.insert_order, upper.tag = lower.insert_order, lower.tag
    upper.ref_count, upper.chain = lower.ref_count, lower.chain
    upper.tail_first, upper.copying = lower.tail_first, lower.copying
    upper.above, lower.above = lower.above, upper_id
    if lower.namespace == NO_NAMESPACE:
        lower.end = position
    else:
        higher = lower.higher
        shorten(s, extent_id, position)
        link_below(s, upper_id, higher)
    if lower.ref_count == 0:
        pool = s.pools[lower.pool]
        lists.insert_after(s.extents, pool, lower.previous if lower.tail_first else extent_id, upper_id)
        if not lower.tail_first and pool.last_early == extent_id:
            pool.last_early = upper_id
        if not lower.tail_first and pool.cursor == extent_id:
            pool.cursor = upper_id
    if s.policing.active:
        _split_standing(s, extent_id, upper_id)
    return upper_id


@kernel
def split_range(s: Caches, extent_id: int, start: int, end: int) -> int:
    """Split an extent so that [start, end), which lies within it, is an extent of its own. Returns that one."""
    if s.extents[extent_id].end > end:
        split(s, extent_id, end)
    return split(s, extent_id, start) if s.extents[extent_id].start < start else extent_id


@kernel
def cut_at(s: Caches, namespace: int, key: int, position: int) -> None:
    """Split every copy that spans a position of a chain."""
    extent_id = search_start(s, namespace, key, position)
    while extent_id != NIL and s.extents[extent_id].end > position:
        extent = s.extents[extent_id]
        if extent.start < position:
            extent_id = split(s, extent_id, position)
        extent_id = s.extents[extent_id].lower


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
def _merge(s: Caches, pool: Pool, last_id: int, extent_id: int) -> bool:
    """Join an extent to one in the queue if it goes on where that stops, in the same direction."""
    if last_id == NIL or last_id == pool.last_early or last_id == pool.cursor:
        return False
    extent, last = s.extents[extent_id], s.extents[last_id]
    if last.chain != extent.chain or last.tag != extent.tag:
        return False
    downwards = last.start == extent.end
    if not (downwards or last.end == extent.start) or last.alias != NIL or extent.alias != NIL:
        return False
    if last.end - last.start > 1 and last.tail_first != downwards:
        return False
    if extent.end - extent.start > 1 and extent.tail_first != downwards:
        return False
    if s.policing.active:
        one, other = s.standings[last_id], s.standings[extent_id]
        if one.hits != other.hits or one.created_ps != other.created_ps or one.is_fresh != other.is_fresh:
            return False
    if not can_share_insert_order(s, last_id, extent_id):
        return False
    unindex(s, extent_id)
    last.tail_first = downwards
    if downwards:
        set_start(s, last, extent.start)
    else:
        lengthen(s, last_id, extent.end)
    discard(s, extent_id)
    return True


@kernel
def _sort_in(s: Caches, pool: Pool, extent_id: int, merges: bool) -> None:
    """Queue an extent by the rank and the tie that it has."""
    policy = s.policies[pool.policy]
    previous = indexes.place_for(s, pool, extent_id)
    policy.reorders |= previous != pool.tail
    _count_recent(s, pool, extent_id, s.extents[extent_id].end - s.extents[extent_id].start)
    if not (merges and eviction.follows_on(s, previous, extent_id) and _merge(s, pool, previous, extent_id)):
        lists.insert_after(s.extents, pool, previous, extent_id)
        indexes.enter(s, policy, extent_id)
        indexes.watch_expiry(s, policy, extent_id, policy.newest)
        indexes.note_place(s, extent_id)


@kernel
def set_rank(s: Caches, extent_id: int, rank: int) -> None:
    """Move a ranked extent without counting that as a use."""
    extent, standing = s.extents[extent_id], s.standings[extent_id]
    pool = s.pools[extent.pool]
    policy, older = s.policies[pool.policy], standing.older if standing.can_expire else NIL
    _dequeue(s, pool, extent_id)
    standing.rank = rank
    _count_recent(s, pool, extent_id, extent.end - extent.start)
    lists.insert_after(s.extents, pool, indexes.place_for(s, pool, extent_id), extent_id)
    indexes.enter(s, policy, extent_id)
    indexes.watch_expiry(s, policy, extent_id, older)
    s.run.extent_operations += 1


@kernel
def put_back(s: Caches, extent_id: int) -> None:
    """Undo the one `pin` of an extent that was ranked, as if it had never left the queue."""
    extent = s.extents[extent_id]
    extent.ref_count = 0
    s.pools[extent.pool].free += extent.end - extent.start
    _sort_in(s, s.pools[extent.pool], extent_id, False)


@kernel
def release_ranked(s: Caches, extent_id: int, tail_first: bool, used_ps: int) -> None:
    """Drop the last reference to an extent of a pool that has a policy. Blocks with different futures part."""
    extent = s.extents[extent_id]
    pool, standing = s.pools[extent.pool], s.standings[extent_id]
    pool.free += extent.end - extent.start
    if standing.is_fresh and s.policies[pool.policy].rule == Rule.ADAPTIVE:
        ghosts.recall(
            s, s.policies[pool.policy], extent.namespace, extent.key, extent.start, extent.end, tail_first
        )
    standing.is_fresh = False
    extent.ref_count, extent.tail_first, extent.below = 1, tail_first, NIL
    top = extent_id
    until = eviction.appraise(s, pool.policy, top, used_ps)
    while until < s.extents[top].end:
        below, top = top, split(s, top, until)
        s.extents[top].below = below
        until = eviction.appraise(s, pool.policy, top, used_ps)
    s.extents[top].above = NIL
    piece = top if tail_first else extent_id
    while piece != NIL:
        following = s.extents[piece].below if tail_first else s.extents[piece].above
        s.extents[piece].ref_count = 0
        eviction.break_tie(s, pool.policy, piece)
        _sort_in(s, pool, piece, True)
        piece = following


@kernel
def _enqueue_early(s: Caches, pool: Pool, previous: int, extent_id: int) -> None:
    lists.insert_after(s.extents, pool, previous, extent_id)
    if pool.last_early == previous:
        pool.last_early = extent_id


@kernel
def join_uncached(s: Caches, extent_id: int) -> None:
    """Let uncached blocks in the queue take in those just ahead of them. A cursor on those is lost."""
    extent, previous = s.extents[extent_id], s.extents[extent_id].previous
    if previous != NIL and s.extents[previous].namespace == extent.namespace == NO_NAMESPACE:
        extent.start, extent.end = (
            0,
            extent.end - extent.start + s.extents[previous].end - s.extents[previous].start,
        )
        _dequeue(s, s.pools[extent.pool], previous)
        discard(s, previous)


@kernel
def open_front(s: Caches, pool_id: int) -> None:
    """Prepare to release cached blocks ahead of everything, uncached blocks included."""
    pool = s.pools[pool_id]
    if pool.uncached_free > 0:
        uncached = new_extent(s, pool_id, NO_NAMESPACE, 0, 0, pool.uncached_free)
        s.extents[uncached].chain = NIL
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
    if pool.policy != NIL and order < Order.FRONT:
        release_ranked(s, extent_id, order == Order.TAIL_FIRST, s.run.now_ps)
        return
    pool.free += extent.end - extent.start
    extent.tail_first = order % Order.FRONT == Order.TAIL_FIRST
    if order >= Order.FRONT:
        _enqueue_early(s, pool, pool.last_front, extent_id)
        pool.last_front = extent_id
    elif not _merge(s, pool, pool.tail, extent_id):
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
def next_victim(s: Caches, pool: Pool) -> int:
    """The extent that `evict_head` would take from, or NIL."""
    if pool.policy != NIL and s.policies[pool.policy].rule == Rule.ADAPTIVE:
        return eviction.adaptive_victim(s, pool)[0]
    return pool.head


@kernel
def choose_victim(s: Caches, pool: Pool, blocks: int) -> tuple[int, int]:
    """The next victim, and how many of `blocks` it gives. The caller has to take those from the pool."""
    if pool.policy == NIL or s.policies[pool.policy].rule != Rule.ADAPTIVE:
        return pool.head, min(blocks, s.extents[pool.head].end - s.extents[pool.head].start)
    extent_id, most = eviction.adaptive_victim(s, pool)
    blocks = min(blocks, most, s.extents[extent_id].end - s.extents[extent_id].start)
    if s.standings[extent_id].is_ranked:
        eviction.leave_ghost(s, pool, extent_id, blocks)
    return extent_id, blocks


@kernel
def evict_head(s: Caches, pool: Pool, blocks: int) -> int:
    """Drop up to `blocks` blocks of the next victim, and return how many that was."""
    extent_id, blocks = choose_victim(s, pool, blocks)
    return drop(s, pool, extent_id, blocks)


@kernel
def _erode(s: Caches, extent_id: int, blocks: int) -> None:
    extent = s.extents[extent_id]
    if extent.tail_first:
        shorten(s, extent_id, extent.end - blocks)
    else:
        extent.start += blocks
    s.run.extent_operations += 1


@kernel
def drop(s: Caches, pool: Pool, extent_id: int, blocks: int) -> int:
    """Take up to `blocks` blocks of a queued extent out of the cache, and return how many that was."""
    extent = s.extents[extent_id]
    if blocks < extent.end - extent.start:
        _erode(s, extent_id, blocks)
        if pool.policy != NIL and s.standings[extent_id].is_ranked:
            s.standings[extent_id].tie += blocks
            _count_recent(s, pool, extent_id, -blocks)
        return blocks
    s.run.extent_operations += 1
    _dequeue(s, pool, extent_id)
    if extent.namespace != NO_NAMESPACE:
        unindex(s, extent_id)
    if extent.alias != NIL:
        unindex(s, extent.alias)
        discard(s, extent.alias)
    following = s.extents[extent.next]
    prefetch(s.extents, following.next)
    prefetch(s.cached_chains, following.chain)
    if pool.policy != NIL:
        prefetch(s.standings, following.next)
    discard(s, extent_id)
    return extent.end - extent.start


@kernel
def _evict(s: Caches, pool: Pool, blocks: int) -> None:
    while blocks > 0:
        blocks -= evict_head(s, pool, blocks)


@kernel
def allocate(s: Caches, pool: Pool, blocks: int) -> None:
    """Allocate blocks, which the caller has checked are free. Mirrors `BlockPool.get_new_blocks`."""
    pool.free -= blocks
    uncached = min(blocks, pool.uncached_free)
    pool.uncached_free -= uncached
    blocks -= uncached
    if blocks > 0:
        if pool.policy == NIL and blocks < s.extents[pool.head].end - s.extents[pool.head].start:
            _erode(s, pool.head, blocks)
        else:
            _evict(s, pool, blocks)


@kernel
def free(pool: Pool, blocks: int) -> None:
    """Release uncached blocks."""
    pool.free += blocks
    pool.uncached_free += blocks
