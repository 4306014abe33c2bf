"""Ranges that are remembered without their KV: ARC's ghost lists, and the offers that a store threshold counts.

They are extents of no pool, in namespaces of their own. An extent's tag is its count of offers.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.cache.extents import (
    Caches,
    discard,
    index,
    lengthen,
    new_extent,
    set_start,
    shorten,
    unindex,
)
from kvsim_kernels.sim.cache.policy import Ghosts, Policy
from kvsim_kernels.sim.cache.search import first_missing, first_present, search_start
from kvsim_kernels.sim.lists import NIL

_SINGLE_STEPS = 64  # of ARC's target, so that it rounds as the engine's where a small cache would show that


@kernel
def _find(s: Caches, ghosts: Ghosts, namespace: int, key: int, start: int, end: int, highest: bool) -> int:
    """The highest or the lowest ghost that overlaps [start, end), or NIL."""
    namespace += ghosts.namespace_offset
    found, extent_id = NIL, search_start(s, namespace, key, end)
    while extent_id != NIL and s.extents[extent_id].end > start and not (highest and found != NIL):
        extent = s.extents[extent_id]
        if extent.start < end:
            found = extent_id
        extent_id = extent.lower
        s.run.extent_operations += 1
    return found if start < end else NIL


@kernel
def _add(s: Caches, ghosts: Ghosts, previous: int, namespace: int, key: int, start: int, end: int) -> int:
    extent_id = new_extent(s, NIL, namespace, key, start, end)
    index(s, extent_id)
    lists.insert_after(s.extents, ghosts, previous, extent_id)
    return extent_id


@kernel
def _cut(s: Caches, ghosts: Ghosts, extent_id: int, start: int, end: int) -> None:
    """Forget [start, end), which lies within a ghost."""
    extent = s.extents[extent_id]
    ghosts.blocks -= end - start
    if extent.start < start:
        if end < extent.end:
            previous = extent.previous if extent.tail_first else extent_id
            upper = s.extents[_add(s, ghosts, previous, extent.namespace, extent.key, end, extent.end)]
            upper.tag, upper.tail_first = extent.tag, extent.tail_first
        shorten(s, extent_id, start)
    elif end < extent.end:
        extent.start = end
    else:
        lists.remove(s.extents, ghosts, extent_id)
        unindex(s, extent_id)
        discard(s, extent_id)


@kernel
def forget(s: Caches, ghosts: Ghosts, namespace: int, key: int, start: int, end: int) -> None:
    extent_id = _find(s, ghosts, namespace, key, start, end, True)
    while extent_id != NIL:
        low, high = max(start, s.extents[extent_id].start), min(end, s.extents[extent_id].end)
        _cut(s, ghosts, extent_id, low, high)
        extent_id = _find(s, ghosts, namespace, key, start, low, True)


@kernel
def remember(
    s: Caches, ghosts: Ghosts, namespace: int, key: int, start: int, end: int, tail_first: bool, count: int
) -> None:
    """Make a range that is not among the ghosts their newest, and forget the oldest beyond their capacity."""
    namespace += ghosts.namespace_offset
    last = s.extents[ghosts.tail]
    goes_on = ghosts.tail != NIL and last.key == key and last.namespace == namespace and last.tag == count
    if goes_on and last.tail_first and tail_first and last.start == end:
        set_start(s, last, start)
    elif goes_on and not last.tail_first and not tail_first and last.end == start:
        lengthen(s, ghosts.tail, end)
    else:
        made = s.extents[_add(s, ghosts, ghosts.tail, namespace, key, start, end)]
        made.tag, made.tail_first = count, tail_first
    ghosts.blocks += end - start
    while ghosts.blocks > max(0, ghosts.capacity - ghosts.returning):
        oldest = s.extents[ghosts.head]
        blocks = min(oldest.end - oldest.start, ghosts.blocks + ghosts.returning - ghosts.capacity)
        low = oldest.end - blocks if oldest.tail_first else oldest.start
        _cut(s, ghosts, ghosts.head, low, low + blocks)


@kernel
def end_returns(s: Caches, policy: Policy) -> None:
    s.ghosts[policy.first_ghosts].returning = s.ghosts[policy.first_ghosts + 1].returning = 0


@kernel
def recall(
    s: Caches, policy: Policy, namespace: int, key: int, start: int, end: int, downwards: bool
) -> None:
    """ARC learns that a range is cached again: each ghost in it moves the target towards its own segment.

    Mirrors `ARCCachePolicy.on_store_miss`.
    """
    recent, frequent = s.ghosts[policy.first_ghosts], s.ghosts[policy.first_ghosts + 1]
    while True:
        one = _find(s, recent, namespace, key, start, end, downwards)
        other = _find(s, frequent, namespace, key, start, end, downwards)
        if one == NIL and other == NIL:
            return
        was_recent = other == NIL or (one != NIL and (s.extents[one].end > s.extents[other].end) == downwards)
        own, rival = (
            s.ghosts[policy.first_ghosts + 1 - was_recent],
            s.ghosts[policy.first_ghosts + was_recent],
        )
        extent_id = one if was_recent else other
        low, high = max(start, s.extents[extent_id].start), min(end, s.extents[extent_id].end)
        step = max(1.0, (rival.blocks + rival.returning) / (own.blocks + own.returning))
        limit = float(own.capacity // policy.unit_blocks)
        units = high // policy.unit_blocks - low // policy.unit_blocks
        singly = min(units, _SINGLE_STEPS)
        step = step if was_recent else -step
        policy.target += (units - singly) * step
        for _ in range(singly):
            policy.target = max(0.0, min(policy.target + step, limit))
        _cut(s, own, extent_id, low, high)
        own.returning += high - low


@kernel
def count_offer(s: Caches, ghosts: Ghosts, namespace: int, key: int, start: int, end: int, most: int) -> None:
    """Mirrors `CPUOffloadingManager._record_accesses`."""
    while start < end:
        extent_id, count = _find(s, ghosts, namespace, key, start, end, False), 1
        stop = end if extent_id == NIL else s.extents[extent_id].start
        if stop <= start:
            stop, count = min(end, s.extents[extent_id].end), min(most, s.extents[extent_id].tag + 1)
            _cut(s, ghosts, extent_id, start, stop)
        remember(s, ghosts, namespace, key, start, stop, False, count)
        start = stop


@kernel
def next_offered(
    s: Caches, ghosts: Ghosts, namespace: int, key: int, start: int, end: int, count: int
) -> tuple[int, int]:
    """The first stretch of [start, end) that has been offered `count` times, and is not cached. It may be empty."""
    low = high = end
    while start < end:
        extent_id = _find(s, ghosts, namespace, key, start, end, False)
        if extent_id == NIL:
            break
        ghost = s.extents[extent_id]
        first, start = max(start, ghost.start), min(end, ghost.end)
        if low < end and (first > high or ghost.tag < count):
            break
        if ghost.tag >= count:
            if low == end:
                low = first_missing(s, namespace, key, first, start)
                low = end if low == start else low
            high = start
    return low, (first_present(s, namespace, key, low, high) if low < end else end)
