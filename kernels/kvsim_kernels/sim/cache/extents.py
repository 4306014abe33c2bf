"""Extents, and the index that finds them by content.

An extent is a run of cached blocks on one chain. A *shelf* is one cache group of one cache. On most shelves
positions count blocks. On *point* shelves (recurrent states, and attention blocks that are keyed part-way) a
block that ends at token n is the extent [n - 1, n).

Copies of one range may coexist, and a chain may have holes. A bucket lists its extents by falling `end`:
a conversation works at the tip of its chain, so most searches stop after a few entries.
"""

from kvsim_kernels.jit import Int32, Ints32, Record, Table, kernel
from kvsim_kernels.sim.hashing import mix
from kvsim_kernels.sim.state import NIL, Core, OutOfRoom

NO_SHELF = 0


class Extent(Record):
    key: int
    birth: int  # among copies, a lookup takes the oldest
    note: int  # the owner's to use; only extents with equal notes merge
    shelf: Int32
    start: Int32
    end: Int32
    bucket: Int32
    higher: Int32  # neighbours in the bucket
    lower: Int32
    pool: Int32
    earlier: Int32  # neighbours in the pool's eviction queue, while nothing pins it
    later: Int32
    pins: Int32
    above: Int32  # the piece that was split off its end; valid only inside a range that is still pinned
    below: Int32  # scratch, to walk such pieces downwards
    alias: Int32  # an entry that takes no block and gives this one a second key; and from that, back
    is_alias: bool
    tail_first: bool  # the end from which it erodes
    copying: bool


class Pool(Record):
    """Blocks, and the queue in which the free ones wait to be reused."""

    capacity: int
    free: int
    blank: int  # free blocks with no key, ahead of the whole queue
    head: int
    tail: int
    last_early: int  # the last extent that jumped the queue
    last_front: int
    cursor: int  # the extent up to whose last block a scan has come


class Shelving(Record):
    extents_used: int
    free_extent: int
    births: int


class Caches(Core):
    shelving: Shelving
    extents: Table[Extent]
    buckets: Ints32  # a power of two of them
    pools: Table[Pool]


@kernel
def new_extent(s: Caches, pool: int, shelf: int, key: int, start: int, end: int) -> int:
    """An extent with one pin, in no bucket yet."""
    at = s.shelving.free_extent
    if at != NIL:
        s.shelving.free_extent = s.extents[at].later
    else:
        s.shelving.extents_used += 1
        at = s.shelving.extents_used
        if at == len(s.extents):
            raise OutOfRoom
    extent = s.extents[at]
    extent.key, extent.shelf, extent.start, extent.end, extent.pool = key, shelf, start, end, pool
    extent.pins = 1
    extent.note = extent.alias = 0
    extent.is_alias = extent.copying = extent.tail_first = False
    s.run.extent_operations += 1
    return at


@kernel
def discard(s: Caches, at: int) -> None:
    s.extents[at].later = s.shelving.free_extent
    s.shelving.free_extent = at


@kernel
def bucket_head(s: Caches, shelf: int, key: int) -> int:
    return int(s.buckets[mix(key, shelf) & (len(s.buckets) - 1)])


@kernel
def link_below(s: Caches, at: int, higher: int) -> None:
    """Put an extent in its bucket, in order, searching down from `higher`, or from the head if that is NIL."""
    extent = s.extents[at]
    lower = s.extents[higher].lower if higher != NIL else s.buckets[extent.bucket]
    while lower != NIL and s.extents[lower].end > extent.end:
        higher, lower = lower, s.extents[lower].lower
    extent.higher, extent.lower = higher, lower
    if higher == NIL:
        s.buckets[extent.bucket] = at
    else:
        s.extents[higher].lower = at
    if lower != NIL:
        s.extents[lower].higher = at


@kernel
def index(s: Caches, at: int) -> None:
    """Make an extent findable, as the youngest copy of its range."""
    extent = s.extents[at]
    s.shelving.births += 1
    extent.birth = s.shelving.births
    extent.bucket = mix(extent.key, extent.shelf) & (len(s.buckets) - 1)
    link_below(s, at, NIL)


@kernel
def unindex(s: Caches, at: int) -> None:
    extent = s.extents[at]
    if extent.higher == NIL:
        s.buckets[extent.bucket] = extent.lower
    else:
        s.extents[extent.higher].lower = extent.lower
    if extent.lower != NIL:
        s.extents[extent.lower].higher = extent.higher


@kernel
def set_end(s: Caches, at: int, end: int) -> None:
    extent = s.extents[at]
    extent.end, higher = end, extent.higher
    while higher != NIL and s.extents[higher].end < end:
        higher = s.extents[higher].higher
    if higher != extent.higher or (extent.lower != NIL and s.extents[extent.lower].end > end):
        unindex(s, at)
        link_below(s, at, higher)


@kernel
def add_alias(s: Caches, owner: int, shelf: int, key: int, position: int) -> None:
    """Let a one-block extent be found at a point as well."""
    at = new_extent(s, s.extents[owner].pool, shelf, key, position - 1, position)
    s.extents[at].is_alias = True
    s.extents[at].alias = owner
    s.extents[owner].alias = at
    index(s, at)


@kernel
def first_missing(s: Caches, shelf: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is not cached, or `end`."""
    missing = covered_from = end
    at = bucket_head(s, shelf, key)
    while at != NIL and s.extents[at].end > start and covered_from > start:
        extent = s.extents[at]
        if extent.key == key and extent.shelf == shelf:
            if extent.end < covered_from:
                missing = extent.end
            covered_from = min(covered_from, extent.start)
        at = extent.lower
        s.run.extent_operations += 1
    return start if covered_from > start else missing


@kernel
def first_present(s: Caches, shelf: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is cached, or `end`."""
    at = bucket_head(s, shelf, key)
    while at != NIL and s.extents[at].end > start:
        extent = s.extents[at]
        if extent.key == key and extent.shelf == shelf:
            end = min(end, max(start, extent.start))
        at = extent.lower
        s.run.extent_operations += 1
    return end


@kernel
def last_present(s: Caches, shelf: int, key: int, start: int, end: int) -> int:
    """One past the last position in [start, end) that is cached, or `start`."""
    at = bucket_head(s, shelf, key)
    while at != NIL and s.extents[at].end > start:
        extent = s.extents[at]
        if extent.key == key and extent.shelf == shelf and extent.start < end:
            return min(end, extent.end)
        at = extent.lower
        s.run.extent_operations += 1
    return start


@kernel
def oldest_copy(s: Caches, shelf: int, key: int, start: int, end: int) -> tuple[int, int]:
    """The extent that serves position `end - 1`, or NIL, and how far down towards `start` it stays oldest."""
    best = NIL
    at = bucket_head(s, shelf, key)
    while at != NIL and s.extents[at].end > start:
        extent = s.extents[at]
        if extent.end < end and best == NIL:
            break
        if extent.key == key and extent.shelf == shelf and extent.start < end:
            older = best == NIL or extent.birth < s.extents[best].birth
            if older and extent.end >= end:
                best = at
            elif older:
                start = extent.end
        if best != NIL and extent.end < end:
            start = max(start, s.extents[best].start)
        at = extent.lower
        s.run.extent_operations += 1
    return best, (max(start, s.extents[best].start) if best != NIL else start)


@kernel
def can_share_birth(s: Caches, first: int, second: int) -> bool:
    """Whether two adjoining extents can become one without changing which copy of any block is oldest."""
    one, other = s.extents[first], s.extents[second]
    start, end = min(one.start, other.start), max(one.end, other.end)
    oldest, youngest = min(one.birth, other.birth), max(one.birth, other.birth)
    at = s.buckets[one.bucket] if oldest < youngest else NIL
    while at != NIL and s.extents[at].end > start:
        extent = s.extents[at]
        overlaps = extent.key == one.key and extent.shelf == one.shelf and extent.start < end
        if overlaps and oldest <= extent.birth <= youngest and at != first and at != second:
            return False
        at = extent.lower
    return True
