"""A request's block tables, as lists of pinned ranges."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import Pool, oldest_copy
from kvsim_kernels.sim.cache.pool import Order, carve, give_back, pin, split, unpin_run
from kvsim_kernels.sim.paged.state import Holding, VllmState
from kvsim_kernels.sim.paths import key_before, segment, segment_before, segment_start
from kvsim_kernels.sim.state import NIL, OutOfRoom


@kernel
def add_hold(s: VllmState, table: Holding, previous: int, extent: int, start: int, end: int) -> None:
    """Insert a hold after `previous`, or first if that is NIL."""
    at = s.spares.free_hold
    if at != NIL:
        s.spares.free_hold = s.holds[at].next
    else:
        s.spares.holds_used += 1
        at = s.spares.holds_used
        if at == len(s.holds):
            raise OutOfRoom
    hold = s.holds[at]
    hold.extent, hold.start, hold.end, hold.previous = extent, start, end, previous
    hold.offered = False
    if previous == NIL:
        hold.next, table.head = table.head, at
    else:
        hold.next, s.holds[previous].next = s.holds[previous].next, at
    if hold.next == NIL:
        table.tail = at
    else:
        s.holds[hold.next].previous = at


@kernel
def piece_at(s: VllmState, at: int, position: int) -> int:
    """Among the pieces of a pinned range from extent `at` up, the one that holds `position`."""
    while s.extents[at].end <= position:
        at = s.extents[at].above
    return at


@kernel
def release_below(s: VllmState, pool: Pool, table: Holding, limit: int, order: int) -> int:
    """Release the held blocks before `limit`, and return how many there were."""
    first, last = table.head, NIL
    while table.head != NIL and s.holds[table.head].start < limit:
        hold = s.holds[table.head]
        if hold.end > limit:
            rest = piece_at(s, hold.extent, limit)
            if s.extents[rest].start < limit:
                rest = split(s, rest, limit)
            add_hold(s, table, table.head, rest, limit, hold.end)
            hold.end = limit
        last, table.head = table.head, hold.next
    if last == NIL:
        return 0
    if table.head == NIL:
        table.tail = NIL
    else:
        s.holds[table.head].previous = NIL
    s.holds[last].next = NIL
    blocks = 0
    at = first if order == Order.HEAD_FIRST else last
    while at != NIL:
        hold = s.holds[at]
        blocks += hold.end - hold.start
        if hold.extent == NIL:
            give_back(pool, 1)
        else:
            unpin_run(s, hold.extent, hold.end - hold.start, order)
        at = hold.next if order == Order.HEAD_FIRST else hold.previous
    s.holds[last].next, s.spares.free_hold = s.spares.free_hold, first
    return blocks


@kernel
def claim_range(
    s: VllmState, table: Holding, shelf: int, span: int, slot: int, start: int, end: int, dry: bool
) -> int:
    """Pin the cached blocks [start, end) of a request's path onto the end of a table.

    A dry run changes nothing, and returns how many of them are free blocks now.
    """
    idle, previous = 0, table.tail
    index = segment_before(s, slot, end * span)
    while end > start:
        low, key = max(start, segment_start(s, slot, index) // span), segment(s, slot, index).key
        while end > low:
            at, reach = oldest_copy(s, shelf, key, low, end)
            if dry:
                idle += end - reach if s.extents[at].pins == 0 else 0
            else:
                at = carve(s, at, reach, end)
                pin(s, at)
                add_hold(s, table, previous, at, reach, end)
            end = reach
        index -= 1
    return idle


@kernel
def point_extent(s: VllmState, shelf: int, slot: int, position: int) -> int:
    """The extent whose block is keyed at this token of a request's path, or NIL."""
    key = key_before(s, slot, position)
    at, _ = oldest_copy(s, shelf, key, position - 1, position)
    return s.extents[at].alias if at != NIL and s.extents[at].is_alias else at


@kernel
def claim_point(
    s: VllmState, table: Holding, shelf: int, span: int, slot: int, position: int, dry: bool
) -> int:
    """As `claim_range`, for the one block that is keyed at a token."""
    at = point_extent(s, shelf, slot, position)
    if dry:
        return int(s.extents[at].pins == 0)
    pin(s, at)
    add_hold(s, table, table.tail, at, (position - 1) // span, (position - 1) // span + 1)
    return 0
