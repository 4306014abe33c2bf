"""Extents, and the index that finds them by content.

An extent is a run of cached blocks on one chain. The chain's key and a position stand for a block's hash. A
*namespace* is one cache group of one cache, whose blocks `positions.py` numbers.

Copies of one range may coexist, and a chain may have holes. Its extents are listed by their `end`: a conversation
works at the tip of its chain, so most searches stop after a few entries. Windows and states can leave hundreds of
short extents on a chain, which are visited in turn. A search among those starts where the last one ended, or at an
end of the list if that is nearer.
"""

from kvsim_kernels.jit import Int32, Ints32, Table, kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import scatter
from kvsim_kernels.sim.cache.policy import Policies
from kvsim_kernels.sim.lists import NIL, FreeList, Hashed, Linked, LinkedList, Listed

NO_NAMESPACE = 0
_NAMESPACE_STRIDE = 0x2C1B3C6D


class Extent(Linked):
    """While its `ref_count` is 0, it is linked into its pool's eviction queue."""

    key: int
    insert_order: int  # among copies, a lookup takes the oldest
    tag: int  # the owner's to use; only extents with equal tags merge
    namespace: Int32
    start: Int32
    end: Int32
    chain: Int32
    higher: Int32  # neighbours on the chain
    lower: Int32
    pool: Int32
    ref_count: Int32
    above: Int32  # the piece that was split off its end; valid only inside a range that is still pinned
    below: Int32  # scratch, to walk such pieces downwards
    alias: Int32  # an entry that takes no block and gives this one a second hash; and from that, back
    is_alias: bool
    tail_first: bool  # the end from which it erodes
    copying: bool


class CachedChain(Listed, Hashed):
    """The extents that one namespace has of one chain. It exists while there are any."""

    namespace: Int32
    highest: Int32
    lowest: Int32
    finger: Int32  # where the last long search ended, or NIL
    overlap: Int32  # no extent starts further than this before the end of the one below it


class Pool(LinkedList):
    """Blocks, and the queue in which the free ones wait to be reused."""

    last_early: Int32  # the last extent that jumped the queue
    last_front: Int32
    cursor: Int32  # the extent up to whose last block a scan has come
    policy: Int32  # that sorts the queue; NIL for LRU
    capacity: int
    free: int
    uncached_free: int  # free blocks that cache nothing, ahead of the whole queue


class ExtentAllocator(FreeList):
    insertions: int  # into the index, so far
    bucket_mask: int  # the buckets in use, less one. Few of them stay in the processor's caches


class Caches(Policies):
    extent_allocator: ExtentAllocator
    extents: Table[Extent]
    cached_chains: Table[CachedChain]
    free_cached_chains: FreeList
    buckets: Ints32  # a power of two of them
    pools: Table[Pool]


@kernel
def new_extent(s: Caches, pool: int, namespace: int, key: int, start: int, end: int) -> int:
    """An extent with one reference, not in the index yet."""
    extent_id = lists.new_row(s.extents, s.extent_allocator)
    extent = s.extents[extent_id]
    extent.key, extent.namespace, extent.start, extent.end, extent.pool = key, namespace, start, end, pool
    extent.ref_count = 1
    extent.tag = extent.alias = 0
    extent.is_alias = extent.copying = extent.tail_first = False
    if s.policing.active and pool != NIL:
        standing = s.standings[extent_id]
        standing.created_ps, standing.hits = s.run.now_ps * s.namespaces[namespace].dates, 0
        standing.is_fresh = True
    s.run.extent_operations += 1
    return extent_id


@kernel
def date(s: Caches, extent_id: int, slot: int) -> None:
    """What a request computes dates from its admission, whenever in a jump it gets its hashes."""
    if s.policing.active and s.namespaces[s.extents[extent_id].namespace].dates:
        s.standings[extent_id].created_ps = s.rows[s.requests[slot].row].admitted_ps


@kernel
def can_grow(s: Caches, extent_id: int, slot: int) -> bool:
    """Whether a request's new blocks may join an extent, and so take on its history."""
    if not s.policing.active:
        return True
    standing, namespace = s.standings[extent_id], s.namespaces[s.extents[extent_id].namespace]
    if namespace.most_hits > 0 and (standing.hits > 0 or not standing.is_fresh):
        return False
    return not namespace.dates or standing.created_ps == s.rows[s.requests[slot].row].admitted_ps


@kernel
def discard(s: Caches, extent_id: int) -> None:
    lists.free_row(s.extents, s.extent_allocator, extent_id)


@kernel
def _bucket(s: Caches, namespace: int, key: int) -> int:
    """Keys are made, and used, in sequence, so sixteen in a row have adjacent buckets."""
    return (scatter((key >> 4) + namespace * _NAMESPACE_STRIDE) + key) & s.extent_allocator.bucket_mask


@kernel
def find_chain(s: Caches, namespace: int, key: int) -> int:
    """NIL, which has no extents, if nothing of it is cached."""
    chain_id = int(s.buckets[_bucket(s, namespace, key)])
    while chain_id != NIL and (
        s.cached_chains[chain_id].key != key or s.cached_chains[chain_id].namespace != namespace
    ):
        chain_id = s.cached_chains[chain_id].next_in_bucket
    return chain_id


@kernel
def _double_buckets(s: Caches) -> None:
    buckets = s.extent_allocator.bucket_mask + 1
    s.extent_allocator.bucket_mask += buckets
    for bucket in range(buckets):
        chain_id, s.buckets[bucket] = int(s.buckets[bucket]), NIL
        while chain_id != NIL:
            chain, following = s.cached_chains[chain_id], s.cached_chains[chain_id].next_in_bucket
            lists.add_to_bucket(s.cached_chains, s.buckets, _bucket(s, chain.namespace, chain.key), chain_id)
            chain_id = following


@kernel
def _new_chain(s: Caches, namespace: int, key: int) -> int:
    if s.extent_allocator.bucket_mask < min(4 * s.free_cached_chains.used, len(s.buckets) - 1):
        _double_buckets(s)
    chain_id = lists.new_row(s.cached_chains, s.free_cached_chains)
    s.cached_chains[chain_id].key, s.cached_chains[chain_id].namespace = key, namespace
    lists.add_to_bucket(s.cached_chains, s.buckets, _bucket(s, namespace, key), chain_id)
    return chain_id


@kernel
def lowest_past(s: Caches, chain: CachedChain, position: int) -> int:
    """The lowest extent of a chain that ends after `position`, or NIL."""
    found = chain.highest
    if s.extents[found].end <= position:  # NIL ends at 0
        return NIL
    if found == chain.lowest or s.extents[s.extents[found].lower].end <= position:
        return found
    if chain.finger != NIL and position - s.extents[chain.finger].end < s.extents[found].end - position:
        found = chain.finger
    if position - s.extents[chain.lowest].end < s.extents[found].end - position:
        found = chain.lowest
    while s.extents[found].end <= position:
        found = s.extents[found].higher
        s.run.extent_operations += 1
    while found != chain.lowest and s.extents[s.extents[found].lower].end > position:
        found = s.extents[found].lower
        s.run.extent_operations += 1
    chain.finger = found
    return found


@kernel
def link_below(s: Caches, extent_id: int, higher: int) -> None:
    """Put an extent on its chain, in order, searching down from `higher`, or from the top if that is NIL."""
    extent = s.extents[extent_id]
    chain = s.cached_chains[extent.chain]
    lower = s.extents[higher].lower if higher != NIL else chain.highest
    while lower != NIL and s.extents[lower].end > extent.end:
        higher, lower = lower, s.extents[lower].lower
    extent.higher, extent.lower = higher, lower
    if higher == NIL:
        chain.highest = extent_id
    else:
        s.extents[higher].lower = extent_id
        chain.overlap = max(chain.overlap, extent.end - s.extents[higher].start)
    if lower == NIL:
        chain.lowest = extent_id
    else:
        s.extents[lower].higher = extent_id
        chain.overlap = max(chain.overlap, s.extents[lower].end - extent.start)


@kernel
def index(s: Caches, extent_id: int) -> None:
    """Make an extent findable, as the youngest copy of its range."""
    extent = s.extents[extent_id]
    s.extent_allocator.insertions += 1
    extent.insert_order = s.extent_allocator.insertions
    extent.chain = find_chain(s, extent.namespace, extent.key)
    if extent.chain == NIL:
        extent.chain = _new_chain(s, extent.namespace, extent.key)
    link_below(s, extent_id, lowest_past(s, s.cached_chains[extent.chain], extent.end))


@kernel
def unindex(s: Caches, extent_id: int) -> None:
    extent = s.extents[extent_id]
    chain = s.cached_chains[extent.chain]
    if chain.finger == extent_id:
        chain.finger = extent.higher
    if extent.higher == NIL:
        chain.highest = extent.lower
    else:
        s.extents[extent.higher].lower = extent.lower
    if extent.lower == NIL:
        chain.lowest = extent.higher
    else:
        s.extents[extent.lower].higher = extent.higher
    if chain.highest == chain.lowest:
        chain.overlap = 0
        if chain.highest == NIL:
            lists.remove_from_bucket(
                s.cached_chains, s.buckets, _bucket(s, extent.namespace, extent.key), extent.chain
            )
            lists.free_row(s.cached_chains, s.free_cached_chains, extent.chain)


@kernel
def _note_overlap(s: Caches, extent: Extent, overlap: int) -> None:
    if overlap > 0:
        s.cached_chains[extent.chain].overlap = max(s.cached_chains[extent.chain].overlap, overlap)


@kernel
def set_start(s: Caches, extent: Extent, start: int) -> None:
    """Lengthen an extent that is in the index downwards."""
    extent.start = start
    if extent.lower != NIL:
        _note_overlap(s, extent, s.extents[extent.lower].end - start)


@kernel
def _relink(s: Caches, extent_id: int, higher: int) -> None:
    unindex(s, extent_id)
    link_below(s, extent_id, higher)


@kernel
def shorten(s: Caches, extent_id: int, end: int) -> None:
    extent = s.extents[extent_id]
    extent.end = end
    if s.extents[extent.lower].end > end:  # NIL ends at 0
        _relink(s, extent_id, extent.higher)


@kernel
def lengthen(s: Caches, extent_id: int, end: int) -> None:
    extent = s.extents[extent_id]
    extent.end, higher = end, extent.higher
    while higher != NIL and s.extents[higher].end < end:
        higher = s.extents[higher].higher
    if higher != extent.higher:
        _relink(s, extent_id, higher)
    elif higher != NIL:
        _note_overlap(s, extent, end - s.extents[higher].start)


@kernel
def add_alias(s: Caches, owner: int, namespace: int, key: int, position: int) -> None:
    """Let a one-block extent be found at a point as well."""
    extent_id = new_extent(s, s.extents[owner].pool, namespace, key, position - 1, position)
    s.extents[extent_id].is_alias = True
    s.extents[extent_id].alias = owner
    s.extents[owner].alias = extent_id
    index(s, extent_id)
