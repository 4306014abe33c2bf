"""A host pool that holds only what the GPU pool has let go, as TensorRT-LLM's secondary pool does.

A block moves down when its GPU slot is taken, and back up when a request hits it. Both pools share their
namespaces, so an extent keeps its place in the index, and only its `pool` says where it is.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.cache.pool import Order, allocate, choose_victim, free, pin, split_range, unpin
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.state import PagedState, block_table


@kernel
def _offload(s: PagedState, rank_id: int, blocks: int) -> None:
    """Move cached blocks down until `blocks` are empty on the GPU. Mirrors `WindowBlockManager::getFreeBlock`."""
    rank, scheduler = s.ranks[rank_id], s.paged_schedulers[rank_id]
    role, gpu, host = s.roles[rank.role], s.pools[scheduler.gpu_pool], s.pools[scheduler.host_pool]
    while gpu.uncached_free < blocks:
        extent_id, count = choose_victim(s, gpu, min(blocks - gpu.uncached_free, host.free))
        extent = s.extents[extent_id]
        order = Order.TAIL_FIRST.value if extent.tail_first else Order.HEAD_FIRST.value
        start = extent.end - count if extent.tail_first else extent.start
        group = s.groups[role.first_group + (extent.namespace - scheduler.gpu_namespace) % role.groups]
        rank.host_written += count * group.block_bytes
        extent_id = split_range(s, extent_id, start, start + count)
        pin(s, extent_id)
        free(gpu, count)
        allocate(s, host, count)
        s.extents[extent_id].pool = scheduler.host_pool
        if s.policing.active:
            s.standings[extent_id].is_fresh = True
        unpin(s, extent_id, order)


@kernel
def take_blocks(s: PagedState, rank: int, blocks: int) -> None:
    """Allocate GPU blocks, which the caller has checked are free."""
    if s.paged_rules[s.ranks[rank].role].exclusive_host:
        _offload(s, rank, blocks)
    allocate(s, s.pools[s.paged_schedulers[rank].gpu_pool], blocks)


@kernel
def onboard(s: PagedState, slot: int) -> int:
    """Bring the blocks of a hit that has just been pinned to the GPU. Returns how many were attention blocks.

    Mirrors `WindowBlockManager::onboardBlock`.
    """
    rank_id = s.requests[slot].rank
    rank, scheduler = s.ranks[rank_id], s.paged_schedulers[rank_id]
    role = s.roles[rank.role]
    blocks = attention_blocks = 0
    for group_id in range(role.groups):
        range_id = block_table(s, slot, group_id).head
        while range_id != NIL:
            held = s.block_ranges[range_id]
            if s.extents[held.extent].pool == scheduler.host_pool:
                s.extents[held.extent].pool = scheduler.gpu_pool
                if s.policing.active:
                    s.standings[held.extent].is_fresh = True
                blocks += held.end - held.start
                rank.host_read += (held.end - held.start) * s.groups[role.first_group + group_id].block_bytes
            range_id = held.next
        if group_id == 0:
            attention_blocks = blocks
    free(s.pools[scheduler.host_pool], blocks)
    take_blocks(s, rank_id, blocks)
    return attention_blocks


@kernel
def wait_for_moves(s: PagedState, rank_id: int, read_bytes: int, written_bytes: int) -> None:
    """A step that prefills waits for its moves, which run in both directions at once.

    Mirrors `KVCacheTransferManager::syncTransfers`. The block or two that a decode step moves take no time.
    """
    rank = s.ranks[rank_id]
    if rank.prefill_tokens == 0:
        return
    end_ps = s.run.now_ps
    for writes in range(2):
        route = s.routes[rank.host_write_route if writes else rank.host_read_route]
        links.add_to_batch(route, written_bytes if writes else read_bytes, 0)
        end_ps = max(end_ps, links.send(s, route)) if route.gpu_bytes > 0 else end_ps
    rank.blocked_ps += end_ps - s.run.now_ps
    slot = s.running[rank_id].tail if read_bytes > 0 else NIL
    while slot != NIL and s.rows[s.requests[slot].row].admitted_ps == s.run.now_ps:
        row = s.rows[s.requests[slot].row]
        row.load_wait_ps += (end_ps - s.run.now_ps) * (row.host_hit_tokens > 0)
        slot = s.requests[slot].previous
