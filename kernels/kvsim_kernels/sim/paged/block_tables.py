"""A request's block tables, as lists of pinned ranges."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.cache.extents import Pool
from kvsim_kernels.sim.cache.pool import Order, free, pin, split, split_range, unpin_run
from kvsim_kernels.sim.cache.search import oldest_copy
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.state import BlockTable, PagedState
from kvsim_kernels.sim.paths import key_before, segment, segment_before, segment_start
from kvsim_kernels.sim.positions import positions_in, token_end
from kvsim_kernels.sim.state import Group


@kernel
def add_range(s: PagedState, table: BlockTable, previous: int, extent: int, start: int, end: int) -> None:
    """Insert a range after `previous`, or first if that is NIL."""
    range_id = lists.new_row(s.block_ranges, s.free_ranges)
    held = s.block_ranges[range_id]
    held.extent, held.start, held.end, held.offered = extent, start, end, False
    lists.insert_after(s.block_ranges, table, previous, range_id)


@kernel
def drop_range(s: PagedState, table: BlockTable, range_id: int) -> None:
    """Take a range out of its table. Its blocks are the caller's to release."""
    lists.remove(s.block_ranges, table, range_id)
    lists.free_row(s.block_ranges, s.free_ranges, range_id)


@kernel
def piece_at(s: PagedState, extent_id: int, position: int) -> int:
    """Among the pieces of a pinned range from this extent up, the one that holds `position`."""
    while s.extents[extent_id].end <= position:
        extent_id = s.extents[extent_id].above
    return extent_id


@kernel
def release_below(s: PagedState, pool: Pool, table: BlockTable, limit: int, order: int) -> int:
    """Release the blocks of the table's ranges before the position `limit`, and return how many there were."""
    range_id, last = table.head, NIL
    while range_id != NIL and s.block_ranges[range_id].start < limit:
        held = s.block_ranges[range_id]
        if held.end > limit:
            rest = piece_at(s, held.extent, limit)
            if s.extents[rest].start < limit:
                rest = split(s, rest, limit)
            add_range(s, table, range_id, rest, limit, held.end)
            held.end = limit
        last, range_id = range_id, held.next
    blocks = 0
    while last != NIL:
        range_id = table.head if order == Order.HEAD_FIRST else last
        held = s.block_ranges[range_id]
        if range_id == last:
            last = held.previous
        blocks += held.end - held.start
        if held.extent == NIL:
            free(pool, 1)
        else:
            unpin_run(s, held.extent, held.end - held.start, order)
        drop_range(s, table, range_id)
    return blocks


@kernel
def pin_range(
    s: PagedState, table: BlockTable, namespace: int, group: Group, slot: int, start: int, end: int, dry: bool
) -> int:
    """Pin the cached positions [start, end) of a request's path onto the end of a table.

    A dry run changes nothing, and returns how many of them are free blocks now.
    """
    idle, previous = 0, table.tail
    index = segment_before(s, slot, token_end(group, end - 1))
    while end > start:
        low, key = max(start, positions_in(group, segment_start(s, slot, index))), segment(s, slot, index).key
        while end > low:
            extent_id, reach = oldest_copy(s, namespace, key, low, end)
            if dry:
                idle += end - reach if s.extents[extent_id].ref_count == 0 else 0
            else:
                extent_id = split_range(s, extent_id, reach, end)
                pin(s, extent_id)
                add_range(s, table, previous, extent_id, reach, end)
            end = reach
        index -= 1
    return idle


@kernel
def point_extent(s: PagedState, namespace: int, slot: int, position: int) -> int:
    """The extent of the block whose hash ends at this token of a request's path, or NIL."""
    key = key_before(s, slot, position)
    extent_id, _ = oldest_copy(s, namespace, key, position - 1, position)
    return s.extents[extent_id].alias if extent_id != NIL and s.extents[extent_id].is_alias else extent_id


@kernel
def pin_point(
    s: PagedState, table: BlockTable, namespace: int, span: int, slot: int, position: int, dry: bool
) -> int:
    """As `pin_range`, for the one block whose hash ends at a token."""
    extent_id = point_extent(s, namespace, slot, position)
    if dry:
        return int(s.extents[extent_id].ref_count == 0)
    pin(s, extent_id)
    add_range(s, table, table.tail, extent_id, (position - 1) // span, (position - 1) // span + 1)
    return 0
