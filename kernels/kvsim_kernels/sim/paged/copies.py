"""Copies from the GPU to SimpleCPUOffload's host pool. They take no time, but end only with a step.

Until then the source stays pinned, and the target has no key. Both are then released in the order in which
they were copied: ascending from a block table, and in eviction order from the free queue.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import add_alias, first_missing, first_present, index, new_extent
from kvsim_kernels.sim.cache.pool import Order, carve, pin, take, unpin, unpin_run
from kvsim_kernels.sim.paged.state import Copies, Tier, VllmState
from kvsim_kernels.sim.state import NIL, OutOfRoom


@kernel
def add_copy(s: VllmState, copies: Copies, source: int, target: int, slot: int) -> None:
    at = s.spares.free_copy
    if at != NIL:
        s.spares.free_copy = s.copies[at].next
    else:
        s.spares.copies_used += 1
        at = s.spares.copies_used
        if at == len(s.copies):
            raise OutOfRoom
    copy = s.copies[at]
    copy.source, copy.target, copy.slot, copy.next = source, target, slot, NIL
    if copies.head == NIL:
        copies.head = at
    else:
        s.copies[copies.tail].next = at
    copies.tail = at


@kernel
def host_gap(s: VllmState, rank: int, source: int, start: int, end: int) -> tuple[int, int]:
    """The first stretch of a GPU extent's [start, end) that the host lacks. It is empty if there is none."""
    engine, extent = s.vllm_engines[rank], s.extents[source]
    shelf = extent.shelf - engine.gpu_shelf + engine.host_shelf
    start = first_missing(s, shelf, extent.key, start, end)
    return start, (first_present(s, shelf, extent.key, start, end) if start < end else end)


@kernel
def start_copy(
    s: VllmState, rank: int, copies: Copies, source: int, start: int, end: int, pinned: bool
) -> None:
    """The caller takes the host blocks afterwards. A source whose holder outlasts the copy need not be pinned."""
    engine, extent, role = s.vllm_engines[rank], s.extents[source], s.roles[s.ranks[rank].role]
    offset = extent.shelf - engine.gpu_shelf
    target = new_extent(s, engine.host_pool, engine.host_shelf + offset, extent.key, start, end)
    s.extents[target].tail_first = s.rules[s.ranks[rank].role].tier == Tier.LAZY and extent.tail_first
    s.ranks[rank].host_written += (end - start) * s.groups[
        role.first_group + offset % role.groups
    ].block_bytes
    if pinned or extent.alias != NIL:
        source = carve(s, source, start, end)
        pin(s, source)
        s.extents[source].copying = True
    else:
        source = NIL
    add_copy(s, copies, source, target, NIL)


@kernel
def copy_block(s: VllmState, rank: int, copies: Copies, source: int, keyed: int) -> bool:
    """Copy a one-block extent at once, unless the host is getting it, is pinned full, or has the key of `keyed`."""
    extent, key, host = s.extents[source], s.extents[keyed], s.pools[s.vllm_engines[rank].host_pool]
    if extent.copying or host.free == 0 or host_gap(s, rank, keyed, key.start, key.end)[0] == key.end:
        return False
    take(s, host, 1)
    start_copy(s, rank, copies, source, extent.start, extent.end, True)
    return True


@kernel
def end_copy(s: VllmState, rank: int, source: int, target: int, to_front: bool) -> None:
    engine, copied = s.vllm_engines[rank], s.extents[target]
    blocks = copied.end - copied.start
    order = Order.TAIL_FIRST.value if copied.tail_first else Order.HEAD_FIRST.value
    index(s, target)
    if source != NIL:
        if s.extents[source].alias != NIL:
            alias = s.extents[s.extents[source].alias]
            add_alias(s, target, alias.shelf - engine.gpu_shelf + engine.host_shelf, alias.key, alias.end)
        at = source
        s.extents[at].copying = False
        while s.extents[at].end - s.extents[source].start < blocks:
            at = s.extents[at].above
            s.extents[at].copying = False
        unpin_run(s, source, blocks, order + Order.FRONT * to_front)
    unpin(s, target, order)
