"""Extents, and the index that finds them by content.

An extent is a run of cached blocks on one chain. The chain's key and a position stand for a block's hash. A
*namespace* is one cache group of one cache. In most, positions count blocks. In *point* namespaces, which are for
recurrent states and partial attention blocks, a block whose hash ends at token n is the extent [n - 1, n).

Copies of one range may coexist, and a chain may have holes. A bucket lists its extents by falling `end`: a
conversation works at the tip of its chain, so most searches stop after a few entries. Windows and states can
leave hundreds of short extents on a chain, which are visited in turn. A search among those starts where the last
one did, and one for the lowest position of some kind goes upwards in doubling strides.
"""

from kvsim_kernels.jit import Int32, Ints32, Table, kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.cache.policy import Policies
from kvsim_kernels.sim.lists import NIL, FreeList, Linked, LinkedList
from kvsim_kernels.sim.paths import segment, segment_before, segment_start

NO_NAMESPACE = 0
_FIRST_STRIDE = 4  # in lengths of the longest extent of a bucket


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
    finger: Int32  # of a bucket's head: where the last search below it began, or NIL
    longest: Int32  # of a bucket's head: no extent in the bucket is longer
    pool: Int32
    ref_count: Int32
    above: Int32  # the piece that was split off its end; valid only inside a range that is still pinned
    below: Int32  # scratch, to walk such pieces downwards
    alias: Int32  # an entry that takes no block and gives this one a second hash; and from that, back
    is_alias: bool
    tail_first: bool  # the end from which it erodes
    copying: bool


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


class Caches(Policies):
    extent_allocator: ExtentAllocator
    extents: Table[Extent]
    buckets: Ints32  # a power of two of them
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
    return (mix(key >> 4, namespace) + key) & (len(s.buckets) - 1)


@kernel
def _head(s: Caches, namespace: int, key: int) -> int:
    return int(s.buckets[_bucket(s, namespace, key)])


@kernel
def _last_past(s: Caches, head_id: int, position: int) -> int:
    """The lowest extent of a bucket that ends after `position`, as its head does."""
    head, found = s.extents[head_id], head_id
    if head.finger != NIL and position - s.extents[head.finger].end < head.end - position:
        found = head.finger
    while s.extents[found].end <= position:
        found = s.extents[found].higher
        s.run.extent_operations += 1
    while s.extents[found].lower != NIL and s.extents[s.extents[found].lower].end > position:
        found = s.extents[found].lower
        s.run.extent_operations += 1
    head.finger = found
    return found


@kernel
def _first_under(s: Caches, head_id: int, end: int) -> int:
    head = s.extents[head_id]
    if head_id == NIL or head.end < end + head.longest:
        return head_id
    return int(s.extents[_last_past(s, head_id, end + head.longest - 1)].lower)


@kernel
def search_start(s: Caches, namespace: int, key: int, end: int) -> int:
    """Where a walk down a chain's bucket can begin, if it wants only extents that start before `end`."""
    return _first_under(s, _head(s, namespace, key), end)


@kernel
def _note_length(s: Caches, extent: Extent) -> None:
    head = s.extents[s.buckets[extent.bucket]]
    head.longest = max(head.longest, extent.end - extent.start)


@kernel
def link_below(s: Caches, extent_id: int, higher: int) -> None:
    """Put an extent in its bucket, in order, searching down from `higher`, or from the head if that is NIL."""
    extent = s.extents[extent_id]
    lower = s.extents[higher].lower if higher != NIL else s.buckets[extent.bucket]
    while lower != NIL and s.extents[lower].end > extent.end:
        higher, lower = lower, s.extents[lower].lower
    extent.higher, extent.lower = higher, lower
    if higher == NIL:
        s.buckets[extent.bucket] = extent_id
        extent.finger, extent.longest = s.extents[lower].finger, s.extents[lower].longest
    else:
        s.extents[higher].lower = extent_id
    if lower != NIL:
        s.extents[lower].higher = extent_id
    _note_length(s, extent)


@kernel
def index(s: Caches, extent_id: int) -> None:
    """Make an extent findable, as the youngest copy of its range."""
    extent = s.extents[extent_id]
    s.extent_allocator.insertions += 1
    extent.insert_order = s.extent_allocator.insertions
    extent.bucket = _bucket(s, extent.namespace, extent.key)
    head_id = s.buckets[extent.bucket]
    is_highest = head_id == NIL or s.extents[head_id].end <= extent.end
    link_below(s, extent_id, NIL if is_highest else _last_past(s, head_id, extent.end))


@kernel
def unindex(s: Caches, extent_id: int) -> None:
    extent = s.extents[extent_id]
    head = s.extents[s.buckets[extent.bucket]]
    if head.finger == extent_id:
        head.finger = extent.higher
    if extent.higher == NIL:
        s.buckets[extent.bucket] = extent.lower
    else:
        s.extents[extent.higher].lower = extent.lower
    if extent.lower != NIL:
        lower = s.extents[extent.lower]
        lower.higher, lower.finger, lower.longest = extent.higher, head.finger, head.longest


@kernel
def set_start(s: Caches, extent: Extent, start: int) -> None:
    """Lengthen an extent that is in a bucket downwards."""
    extent.start = start
    _note_length(s, extent)


@kernel
def set_end(s: Caches, extent_id: int, end: int) -> None:
    extent = s.extents[extent_id]
    extent.end, higher = end, extent.higher
    _note_length(s, extent)
    while higher != NIL and s.extents[higher].end < end:
        higher = s.extents[higher].higher
    if higher != extent.higher or (extent.lower != NIL and s.extents[extent.lower].end > end):
        unindex(s, extent_id)
        link_below(s, extent_id, higher)


@kernel
def add_alias(s: Caches, owner: int, namespace: int, key: int, position: int) -> None:
    """Let a one-block extent be found at a point as well."""
    extent_id = new_extent(s, s.extents[owner].pool, namespace, key, position - 1, position)
    s.extents[extent_id].is_alias = True
    s.extents[extent_id].alias = owner
    s.extents[owner].alias = extent_id
    index(s, extent_id)


@kernel
def _first_gap(s: Caches, head_id: int, namespace: int, key: int, start: int, end: int) -> int:
    missing = covered_from = end
    extent_id = _first_under(s, head_id, end)
    while extent_id != NIL and s.extents[extent_id].end > start and covered_from > start:
        extent = s.extents[extent_id]
        if extent.key == key and extent.namespace == namespace:
            if extent.end < covered_from:
                missing = extent.end
            covered_from = min(covered_from, extent.start)
        extent_id = extent.lower
        s.run.extent_operations += 1
    return start if covered_from > start else missing


@kernel
def first_missing(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is not cached, or `end`."""
    head_id = _head(s, namespace, key)
    stride = _FIRST_STRIDE * s.extents[head_id].longest
    while start < end and head_id != NIL:
        stop = min(end, start + stride)
        start = _first_gap(s, head_id, namespace, key, start, stop)
        if start < stop:
            break
        stride *= 2
    return min(start, end)


@kernel
def first_present(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is cached, or `end`."""
    head_id = _head(s, namespace, key)
    stride = _FIRST_STRIDE * s.extents[head_id].longest
    while start < end and head_id != NIL and s.extents[head_id].end > start:
        found = stop = min(end, start + stride)
        extent_id = _first_under(s, head_id, stop)
        while extent_id != NIL and s.extents[extent_id].end > start:
            extent = s.extents[extent_id]
            if extent.key == key and extent.namespace == namespace:
                found = min(found, max(start, extent.start))
            extent_id = extent.lower
            s.run.extent_operations += 1
        if found < stop:
            return found
        start, stride = stop, 2 * stride
    return end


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
def cached_run(s: Caches, namespace: int, span: int, slot: int, start: int, end: int) -> int:
    """The first block of a request's path in [start, end) that a namespace lacks, or `end`."""
    segment_id = segment_before(s, slot, (start + 1) * span)
    while start < end:
        stop = min(end, segment(s, slot, segment_id).end // span)
        if stop > start:
            start = first_missing(s, namespace, segment(s, slot, segment_id).key, start, stop)
            if start < stop:
                break
        segment_id += 1
    return min(start, end)


@kernel
def last_cached(s: Caches, namespace: int, span: int, slot: int, start: int, end: int) -> int:
    """One past the last block of a request's path in [start, end) that a namespace has, or `start`."""
    segment_id = segment_before(s, slot, end * span)
    while end > start:
        low = max(start, segment_start(s, slot, segment_id) // span)
        if end > low:
            found = last_present(s, namespace, segment(s, slot, segment_id).key, low, end)
            if found > low:
                return found
            end = low
        segment_id -= 1
    return start
