"""SimpleCPUOffload's lazy mode: each step looks at the blocks that are next to be evicted, and copies those."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import NO_SHELF, first_missing, last_present
from kvsim_kernels.sim.cache.pool import carve, open_front, take
from kvsim_kernels.sim.paged.copies import host_gap, start_copy
from kvsim_kernels.sim.paged.state import VllmState
from kvsim_kernels.sim.state import NIL

# Empty steps take no time, and copies into a nearly pinned host can evict each other for ever.
MAX_SCANS_AT_ONCE = 16


@kernel
def _leading_part(s: VllmState, rank: int, at: int, blocks: int) -> tuple[int, bool]:
    """Up to `blocks` of an extent's first-evicted blocks, all of which the host has or lacks; and if it lacks them."""
    extent, engine = s.extents[at], s.vllm_engines[rank]
    blocks = min(blocks, extent.end - extent.start)
    if extent.shelf == NO_SHELF:
        return blocks, False
    if not extent.tail_first:
        start, end = host_gap(s, rank, at, extent.start, extent.start + blocks)
        return (end - start, True) if start == extent.start else (start - extent.start, False)
    shelf = extent.shelf - engine.gpu_shelf + engine.host_shelf
    start = extent.end - blocks
    present = last_present(s, shelf, extent.key, start, extent.end)
    if present < extent.end:
        return extent.end - present, True
    missing = first_missing(s, shelf, extent.key, start, extent.end)
    while missing < extent.end:
        start = host_gap(s, rank, at, missing, extent.end)[1]
        missing = first_missing(s, shelf, extent.key, start, extent.end)
    return extent.end - start, False


@kernel
def scan(s: VllmState, rank: int) -> bool:
    """Start this step's copies. True if the next scan would find nothing new, unless blocks are allocated."""
    engine, rules = s.vllm_engines[rank], s.rules[s.ranks[rank].role]
    pool, host = s.pools[engine.gpu_pool], s.pools[engine.host_pool]
    engine.scans = engine.scans + 1 if engine.scanned_ps == s.run.now_ps else 1
    engine.scanned_ps = s.run.now_ps
    if engine.scans > MAX_SCANS_AT_ONCE:
        return False
    if pool.cursor == NIL and not rules.lazy_scans_from_front:
        open_front(s, engine.gpu_pool)  # so that the cursor can rest on a blank block
    at, depth, room = pool.head, rules.lazy_depth - pool.blank, host.free
    if pool.cursor != NIL:
        at, depth = s.extents[pool.cursor].later, rules.lazy_depth
    last, copied = pool.cursor, False
    while at != NIL and depth > 0 and room > 0:
        blocks, copied = _leading_part(s, rank, at, depth)
        extent = s.extents[at]
        if copied:
            blocks = min(blocks, room)
            room -= blocks
        start = extent.end - blocks if extent.tail_first else extent.start
        last = carve(s, at, start, start + blocks)
        at = s.extents[last].later
        depth -= blocks
        if copied:
            start_copy(s, rank, s.copying[rank], last, start, start + blocks, True)
    found = host.free - room
    take(s, host, found)
    if rules.lazy_scans_from_front:
        return found == 0
    # The cursor stays on the last block seen. If that is being copied, it follows the block to the back of
    # the queue, or is lost if the next scan finds the block still pinned.
    pool.cursor = NIL if copied else last
    engine.cursor_copied = copied and not rules.async_scheduling
    return found == 0 and at == NIL
