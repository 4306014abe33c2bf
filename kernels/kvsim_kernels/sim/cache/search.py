"""What a namespace has of a chain, or of a request's path. No search changes what is cached."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import CachedChain, Caches, find_chain, lowest_past
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_before, segment_start
from kvsim_kernels.sim.positions import positions_in, token_end
from kvsim_kernels.sim.state import Group


@kernel
def _first_under(s: Caches, chain: CachedChain, end: int) -> int:
    found = lowest_past(s, chain, end + chain.overlap - 1)
    return found if found != NIL else chain.highest


@kernel
def search_start(s: Caches, namespace: int, key: int, end: int) -> int:
    """Where a walk down a chain can begin, if it wants only extents that start before `end`."""
    return _first_under(s, s.cached_chains[find_chain(s, namespace, key)], end)


@kernel
def first_missing(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is not cached, or `end`."""
    chain = s.cached_chains[find_chain(s, namespace, key)]
    extent_id = lowest_past(s, chain, start)
    while extent_id != NIL:
        extent = s.extents[extent_id]
        if extent.start <= start:
            start = extent.end
        s.run.extent_operations += 1
        chain.finger = extent_id
        extent_id = extent.higher if extent.end - chain.overlap <= start < end else NIL
    return min(start, end)


@kernel
def first_present(s: Caches, namespace: int, key: int, start: int, end: int) -> int:
    """The first position in [start, end) that is cached, or `end`."""
    chain = s.cached_chains[find_chain(s, namespace, key)]
    extent_id = lowest_past(s, chain, start) if start < end else NIL
    while extent_id != NIL:
        extent = s.extents[extent_id]
        end = min(end, max(start, extent.start))
        s.run.extent_operations += 1
        extent_id = extent.higher if max(start, extent.end - chain.overlap) < end else NIL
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
        if extent.start < end:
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
        if extent.start < end:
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
        if other.insert_order < own.insert_order:
            if other.start <= position:
                covered = max(covered, other.end)
            clear = min(clear, other.start)
        other_id = other.lower
    return covered > position, (covered if covered > position else clear)


@kernel
def can_share_insert_order(s: Caches, first: int, second: int) -> bool:
    """Whether two adjoining extents can become one without changing which copy of any block is oldest."""
    one, other = s.extents[first], s.extents[second]
    if s.cached_chains[one.chain].overlap == 0:
        return True
    start, end = min(one.start, other.start), max(one.end, other.end)
    oldest, youngest = min(one.insert_order, other.insert_order), max(one.insert_order, other.insert_order)
    extent_id = _first_under(s, s.cached_chains[one.chain], end) if oldest < youngest else NIL
    while extent_id != NIL and s.extents[extent_id].end > start:
        extent = s.extents[extent_id]
        if (
            extent.start < end
            and oldest <= extent.insert_order <= youngest
            and extent_id not in (first, second)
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
