"""Extents, and the index that finds them by content.

An extent is a run of cached blocks on one chain. The chain's key and a position stand for a block's hash. A
*namespace* is one cache group of one cache, whose blocks `positions.py` numbers.

Copies of one range may coexist, and a chain may have holes. A bucket lists its extents by falling `end`: a
conversation works at the tip of its chain, so most searches stop after a few entries. Windows and states can
leave hundreds of short extents on a chain, which are visited in turn. A search among those starts where the last
one ended, or at an end of the bucket if that is nearer.
"""

from kvsim_kernels.jit import Int32, Record, Table, kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.cache.policy import Policies
from kvsim_kernels.sim.lists import NIL, FreeList, Linked, LinkedList
from kvsim_kernels.sim.paths import segment, segment_before, segment_start
from kvsim_kernels.sim.positions import positions_in, token_end
from kvsim_kernels.sim.state import Group

NO_NAMESPACE = 0


class Extent(Linked):
    """While its `ref_count` is 0, it is linked into its pool's eviction queue."""

    key: int
    insert_order: int  # among copies, a lookup takes the oldest
    tag: int  # the owner's to use; only extents with equal tags merge
    namespace: Int32
    start: Int32
    end: Int32
    bucket: Int32
    higher: Int32  # neighbours in the bucket
    lower: Int32
    pool: Int32
    ref_count: Int32
    above: Int32  # the piece that was split off its end; valid only inside a range that is still pinned
    below: Int32  # scratch, to walk such pieces downwards
    alias: Int32  # an entry that takes no block and gives this one a second hash; and from that, back
    is_alias: bool
    tail_first: bool  # the end from which it erodes
    copying: bool


class Bucket(Record):
    highest: Int32
    lowest: Int32
    finger: Int32  # where the last long search ended, or NIL
    overlap: Int32  # no extent starts further than this before the end of the one below it


class Pool(LinkedList):
    """Blocks, and the queue in which the free ones wait to be reused."""

    capacity: int
    free: int
    uncached_free: int  # free blocks that cache nothing, ahead of the whole queue
    last_early: int  # the last extent that jumped the queue
    last_front: int
    cursor: int  # the extent up to whose last block a scan has come
    policy: int  # that sorts the queue; NIL for LRU


class ExtentAllocator(FreeList):
    insertions: int  # into the index, so far
    bucket_mask: int  # the buckets in use, less one. They start few, so that a small run touches little memory
    filled_buckets: int


class Caches(Policies):
    extent_allocator: ExtentAllocator
    extents: Table[Extent]
    buckets: Table[Bucket]  # a power of two of them
    pools: Table[Pool]


@kernel
def new_extent(s: Caches, pool: int, namespace: int, key: int, start: int, end: int) -> int:
    """An extent with one reference, in no bucket yet."""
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
    return (mix(key >> 4, namespace) + key) & s.extent_allocator.bucket_mask


@kernel
def _lowest_past(s: Caches, bucket: Bucket, position: int) -> int:
    """The lowest extent of a bucket that ends after `position`, or NIL."""
    found = bucket.highest
    if found == NIL or s.extents[found].end <= position:
        return NIL
    if found == bucket.lowest or s.extents[s.extents[found].lower].end <= position:
        return found
    if bucket.finger != NIL and position - s.extents[bucket.finger].end < s.extents[found].end - position:
        found = bucket.finger
    if position - s.extents[bucket.lowest].end < s.extents[found].end - position:
        found = bucket.lowest
    while s.extents[found].end <= position:
        found = s.extents[found].higher
        s.run.extent_operations += 1
    while found != bucket.lowest and s.extents[s.extents[found].lower].end > position:
        found = s.extents[found].lower
        s.run.extent_operations += 1
    bucket.finger = found
    return found


@kernel
def _first_under(s: Caches, bucket: Bucket, end: int) -> int:
    found = _lowest_past(s, bucket, end + bucket.overlap - 1)
    return found if found != NIL else bucket.highest


@kernel
def search_start(s: Caches, namespace: int, key: int, end: int) -> int:
    """Where a walk down a chain's bucket can begin, if it wants only extents that start before `end`."""
    return _first_under(s, s.buckets[_bucket(s, namespace, key)], end)


@kernel
def link_below(s: Caches, extent_id: int, higher: int) -> None:
    """Put an extent in its bucket, in order, searching down from `higher`, or from the top if that is NIL."""
    extent = s.extents[extent_id]
    bucket = s.buckets[extent.bucket]
    lower = s.extents[higher].lower if higher != NIL else bucket.highest
    while lower != NIL and s.extents[lower].end > extent.end:
        higher, lower = lower, s.extents[lower].lower
    extent.higher, extent.lower = higher, lower
    if higher == NIL:
        bucket.highest = extent_id
        s.extent_allocator.filled_buckets += lower == NIL
    else:
        s.extents[higher].lower = extent_id
        bucket.overlap = max(bucket.overlap, extent.end - s.extents[higher].start)
    if lower == NIL:
        bucket.lowest = extent_id
    else:
        s.extents[lower].higher = extent_id
        bucket.overlap = max(bucket.overlap, s.extents[lower].end - extent.start)


@kernel
def index(s: Caches, extent_id: int) -> None:
    """Make an extent findable, as the youngest copy of its range."""
    extent = s.extents[extent_id]
    s.extent_allocator.insertions += 1
    extent.insert_order = s.extent_allocator.insertions
    extent.bucket = _bucket(s, extent.namespace, extent.key)
    link_below(s, extent_id, _lowest_past(s, s.buckets[extent.bucket], extent.end))


@kernel
def unindex(s: Caches, extent_id: int) -> None:
    extent = s.extents[extent_id]
    bucket = s.buckets[extent.bucket]
    if bucket.finger == extent_id:
        bucket.finger = extent.higher
    if extent.higher == NIL:
        bucket.highest = extent.lower
    else:
        s.extents[extent.higher].lower = extent.lower
    if extent.lower == NIL:
        bucket.lowest = extent.higher
    else:
        s.extents[extent.lower].higher = extent.higher
    if bucket.highest == bucket.lowest:
        bucket.overlap = 0
        s.extent_allocator.filled_buckets -= bucket.highest == NIL


@kernel
def spread_buckets(s: Caches) -> None:
    """Double the buckets once a quarter are filled. No walk over one may be under way."""
    allocator, buckets = s.extent_allocator, s.extent_allocator.bucket_mask + 1
    if 4 * allocator.filled_buckets < buckets or buckets == len(s.buckets):
        return
    allocator.bucket_mask, allocator.filled_buckets = 2 * buckets - 1, 0
    for bucket_id in range(buckets):
        bucket = s.buckets[bucket_id]
        extent_id = bucket.lowest
        bucket.highest = bucket.lowest = bucket.finger = bucket.overlap = 0
        while extent_id != NIL:
            extent, higher = s.extents[extent_id], s.extents[extent_id].higher
            extent.bucket = _bucket(s, extent.namespace, extent.key)
            link_below(s, extent_id, NIL)
            extent_id = higher


@kernel
def _note_overlap(s: Caches, extent: Extent, overlap: int) -> None:
    if overlap > 0:
        s.buckets[extent.bucket].overlap = max(s.buckets[extent.bucket].overlap, overlap)


@kernel
def set_start(s: Caches, extent: Extent, start: int) -> None:
    """Lengthen an extent that is in a bucket downwards."""
    extent.start = start
    if extent.lower != NIL:
        _note_overlap(s, extent, s.extents[extent.lower].end - start)


@kernel
def set_end(s: Caches, extent_id: int, end: int) -> None:
    extent = s.extents[extent_id]
    higher, is_longer = extent.higher, end > extent.end
    extent.end = end
    while is_longer and higher != NIL and s.extents[higher].end < end:
        higher = s.extents[higher].higher
    if higher != extent.higher or (
        not is_longer and extent.lower != NIL and s.extents[extent.lower].end > end
    ):
        unindex(s, extent_id)
        link_below(s, extent_id, higher)
    elif is_longer and higher != NIL:
        _note_overlap(s, extent, end - s.extents[higher].start)


@kernel
def add_alias(s: Caches, owner: int, namespace: int, key: int, position: int) -> None:
    """Let a one-block extent be found at a point as well."""
    extent_id = new_extent(s, s.extents[owner].pool, namespace, key, position - 1, position)
    s.extents[extent_id].is_alias = True
    s.extents[extent_id].alias = owner
    s.extents[owner].alias = extent_id
    index(s, extent_id)


@kernel
def first_missing(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is not cached, or `end`."""
    bucket = s.buckets[_bucket(s, namespace, key)]
    extent_id = _lowest_past(s, bucket, start)
    while extent_id != NIL:
        extent = s.extents[extent_id]
        if extent.key == key and extent.namespace == namespace and extent.start <= start:
            start = extent.end
        s.run.extent_operations += 1
        bucket.finger = extent_id
        extent_id = extent.higher if extent.end - bucket.overlap <= start < end else NIL
    return min(start, end)


@kernel
def first_present(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is cached, or `end`."""
    bucket = s.buckets[_bucket(s, namespace, key)]
    extent_id = _lowest_past(s, bucket, start) if start < end else NIL
    while extent_id != NIL:
        extent = s.extents[extent_id]
        if extent.key == key and extent.namespace == namespace:
            end = min(end, max(start, extent.start))
        s.run.extent_operations += 1
        extent_id = extent.higher if max(start, extent.end - bucket.overlap) < end else NIL
    return end


@kernel
def missing_run(s: Caches, namespace: int, key: int, start: int, end: int) -> tuple[int, int]:
    """The first stretch of [start, end) that is not cached. It is empty, at `end`, if there is none."""
    start = first_missing(s, namespace, key, start, end)
    return start, first_present(s, namespace, key, start, end)


@kernel
def last_present(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """One past the last position in [start, end) that is cached, or `start`."""
    extent_id = search_start(s, namespace, key, end)
    while extent_id != NIL and s.extents[extent_id].end > start:
        extent = s.extents[extent_id]
        if extent.key == key and extent.namespace == namespace and extent.start < end:
            return min(end, extent.end)
        extent_id = extent.lower
        s.run.extent_operations += 1
    return start


@kernel
def oldest_copy(s: Caches, namespace: int, key: int, start: int, end: int) -> tuple[int, int]:
    """The extent that serves position `end - 1`, or NIL, and how far down towards `start` it stays oldest."""
    best = NIL
    extent_id = search_start(s, namespace, key, end)
    while extent_id != NIL and s.extents[extent_id].end > start:
        extent = s.extents[extent_id]
        if extent.end < end and best == NIL:
            break
        if extent.key == key and extent.namespace == namespace and extent.start < end:
            older = best == NIL or extent.insert_order < s.extents[best].insert_order
            if older and extent.end >= end:
                best = extent_id
            elif older:
                start = extent.end
        if best != NIL and extent.end < end:
            start = max(start, s.extents[best].start)
        extent_id = extent.lower
        s.run.extent_operations += 1
    return best, (max(start, s.extents[best].start) if best != NIL else start)


@kernel
def older_copy(s: Caches, extent_id: int, position: int) -> tuple[bool, int]:
    """Whether a lookup of one of an extent's positions would find another copy, and up to where that stays so."""
    own = s.extents[extent_id]
    covered, clear = position, own.end
    other_id = search_start(s, own.namespace, own.key, own.end)
    while other_id != NIL and s.extents[other_id].end > position:
        other = s.extents[other_id]
        if (
            other.key == own.key
            and other.namespace == own.namespace
            and other.insert_order < own.insert_order
        ):
            if other.start <= position:
                covered = max(covered, other.end)
            clear = min(clear, other.start)
        other_id = other.lower
    return covered > position, (covered if covered > position else clear)


@kernel
def can_share_insert_order(s: Caches, first: int, second: int) -> bool:
    """Whether two adjoining extents can become one without changing which copy of any block is oldest."""
    one, other = s.extents[first], s.extents[second]
    start, end = min(one.start, other.start), max(one.end, other.end)
    oldest, youngest = min(one.insert_order, other.insert_order), max(one.insert_order, other.insert_order)
    extent_id = _first_under(s, s.buckets[one.bucket], end) if oldest < youngest else NIL
    while extent_id != NIL and s.extents[extent_id].end > start:
        extent = s.extents[extent_id]
        overlaps = extent.key == one.key and extent.namespace == one.namespace and extent.start < end
        if (
            overlaps
            and oldest <= extent.insert_order <= youngest
            and extent_id != first
            and extent_id != second
        ):
            return False
        extent_id = extent.lower
    return True


@kernel
def cached_run(s: Caches, namespace: int, group: Group, slot: int, start: int, end: int) -> int:
    """The first position of a request's path in [start, end) that a namespace lacks, or `end`."""
    segment_id = segment_before(s, slot, token_end(group, start))
    while start < end:
        stop = min(end, positions_in(group, segment(s, slot, segment_id).end))
        if stop > start:
            start = first_missing(s, namespace, segment(s, slot, segment_id).key, start, stop)
            if start < stop:
                break
        segment_id += 1
    return min(start, end)


@kernel
def last_cached(s: Caches, namespace: int, group: Group, slot: int, start: int, end: int) -> int:
    """One past the last position of a request's path in [start, end) that a namespace has, or `start`."""
    segment_id = segment_before(s, slot, token_end(group, end - 1))
    while end > start:
        low = max(start, positions_in(group, segment_start(s, slot, segment_id)))
        if end > low:
            found = last_present(s, namespace, segment(s, slot, segment_id).key, low, end)
            if found > low:
                return found
            end = low
        segment_id -= 1
    return start
