"""A request's blocks in all cache groups: how many it needs, taking them, and letting them go.

A window group keeps only the blocks that its window still covers. A state group has a block only where a step
ended, and lets it go once the next exists.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache.extents import Pool, index, unindex
from kvsim_kernels.sim.cache.pool import Order, demote, free
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.block_tables import add_range, drop_range, point_extent, release_below
from kvsim_kernels.sim.paged.exclusive import take_blocks
from kvsim_kernels.sim.paged.hashes import cache_state
from kvsim_kernels.sim.paged.state import DENSE, BlockTable, GroupRules, PagedState, Rules, block_table
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.positions import position_of
from kvsim_kernels.sim.requests import num_tokens
from kvsim_kernels.sim.state import Group, GroupKind

# A state's extent has its place in its conversation as its tag.
_UNTRACKED = 0
_FALLBACK = -1
_FIRST_TIP = 1  # a later tip's tag is this plus the position of the state before it


@kernel
def _state_extent(s: PagedState, namespace: int, slot: int, position: int) -> int:
    return point_extent(s, namespace, slot, position) if position > 0 else NIL


@kernel
def _retire_states(s: PagedState, slot: int, group_id: int) -> None:
    """Record that a request has ended normally, so that the states which it supersedes are evicted first.

    When turn k ends, the state of turn k - 1 stays as a fallback, and that of turn k - 2 jumps the eviction
    queue. A fork is exempt, and so is a state from which a second request resumed. Tags written to the NIL extent
    are never read. Mirrors `MambaManager._deprioritize_superseded_state`.
    """
    paged, rank = s.paged_requests[slot], s.requests[slot].rank
    namespace = s.paged_schedulers[rank].gpu_namespace + group_id
    s.extents[_state_extent(s, namespace, slot, paged.fork)].tag = _UNTRACKED
    if paged.newest_state in (0, paged.resumed_at, paged.fork):
        return
    tip = s.extents[_state_extent(s, namespace, slot, paged.newest_state)]
    resumed = _state_extent(s, namespace, slot, paged.resumed_at)
    tag = s.extents[resumed].tag if resumed != NIL else _UNTRACKED
    if tag in (_UNTRACKED, _FALLBACK):
        s.extents[resumed].tag, tip.tag = _UNTRACKED, _FIRST_TIP
        return
    s.extents[resumed].tag, tip.tag = _FALLBACK, _FIRST_TIP + paged.resumed_at
    stale = _state_extent(s, namespace, slot, tag - _FIRST_TIP)
    if stale != NIL:
        if s.extents[stale].tag not in (_UNTRACKED, _FIRST_TIP):
            demote(s, stale)
        s.extents[stale].tag = _UNTRACKED


@kernel
def first_needed(group: Group, rules: GroupRules, tokens: int) -> int:
    """The first block that a request still reads, once it has computed `tokens`. Mirrors `get_num_skipped_tokens`."""
    if group.kind == GroupKind.FULL:
        return 0
    if rules.chunked:
        return (tokens - tokens % group.window) // group.span
    return max(0, tokens - (group.window - 1 if group.kind == GroupKind.WINDOW else 1)) // group.span


@kernel
def decode_state(rules: Rules, prompt: int, tokens: int) -> int:
    """The block of the last whole state reached in decode, which is kept in case the request ends; or -1."""
    if rules.state_span == 0 or not rules.keeps_aligned_end or rules.retention == DENSE:
        return -1
    block = tokens // rules.state_span - 1
    return block if block >= prompt // rules.state_span else -1


@kernel
def _release(s: PagedState, pool: Pool, group: Group, table: BlockTable, limit: int, order: int) -> None:
    held = release_below(s, pool, table, position_of(group, limit), order) if table.head != NIL else 0
    if group.kind != GroupKind.STATE:
        free(pool, (min(limit, table.allocated) - table.first) * group.copies - held)
        table.first, table.allocated = limit, max(table.allocated, limit)


@kernel
def release_passed(s: PagedState, slot: int, tokens: int, order: int) -> None:
    """Release the window blocks and states that are of no use after `tokens`.

    Mirrors `KVCacheManager.remove_skipped_blocks`.
    """
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    role, pool = s.roles[role_id], s.pools[s.paged_schedulers[request.rank].gpu_pool]
    for group_id in range(1, role.groups):
        group, table = s.groups[role.first_group + group_id], block_table(s, slot, group_id)
        limit = first_needed(group, s.group_rules[role.first_group + group_id], tokens)
        if group.kind == GroupKind.STATE and group.cached:
            kept = decode_state(s.paged_rules[role_id], request.prompt, tokens)
            limit = kept if kept >= 0 else limit
        if limit > table.first:
            _release(s, pool, group, table, limit, order)


@kernel
def blocks_needed(s: PagedState, slot: int, tokens: int, spare: int, checkpoint: int, capped: bool) -> int:
    """The new blocks for `tokens` tokens and `spare` draft slots. Admission asks with `capped` windows.

    Mirrors `KVCacheCoordinator.get_num_blocks_to_allocate`.
    """
    role = s.roles[s.ranks[s.requests[slot].rank].role]
    blocks = 0
    for group_id in range(role.groups):
        group, table = s.groups[role.first_group + group_id], block_table(s, slot, group_id)
        blocks += table.copy_on_write
        if group.kind == GroupKind.STATE:
            blocks += tokens > table.allocated * group.span
            if group.cached:
                blocks += checkpoint > 0 and ceil_div(tokens, group.span) - 1 > table.allocated
            blocks += 0 if table.has_draft_states else s.group_rules[role.first_group + group_id].draft_states
        elif tokens + spare > table.allocated * group.span:
            end = ceil_div(tokens + spare, group.span)
            if capped:
                end = min(end, s.group_rules[role.first_group + group_id].admission_cap)
            blocks += max(0, end - table.allocated) * group.copies
    return blocks


@kernel
def _copy_on_write(s: PagedState, slot: int, group_id: int, group: Group, table: BlockTable) -> None:
    """Go on in a fresh block. The partial one stays pinned until the step is planned."""
    rank, held = s.requests[slot].rank, s.block_ranges[table.tail]
    sources = s.copy_sources[rank]
    previous = sources.tail
    while previous != NIL and s.block_ranges[previous].start > group_id:  # they are released group by group
        previous = s.block_ranges[previous].previous
    add_range(s, sources, previous, held.extent, group_id, group_id + 1)
    table.copy_on_write = False
    if group.kind == GroupKind.STATE:
        if s.extents[held.extent].end == s.paged_requests[slot].newest_state:
            # Its own state: the hash moves to the copy, which exists only after this step.
            unindex(s, held.extent)
            index(s, held.extent)
            table.moved_state = held.extent
        held.extent = NIL
    else:
        drop_range(s, table, table.tail)


@kernel
def allocate_slots(s: PagedState, slot: int, blocks: int, tokens: int, spare: int, checkpoint: int) -> None:
    """Take the `blocks` that `blocks_needed` gave for the same arguments.

    Mirrors `KVCacheCoordinator.allocate_new_blocks`.
    """
    rank = s.requests[slot].rank
    role = s.roles[s.ranks[rank].role]
    take_blocks(s, rank, blocks)
    for group_id in range(role.groups):
        group, table = s.groups[role.first_group + group_id], block_table(s, slot, group_id)
        if table.copy_on_write:
            _copy_on_write(s, slot, group_id, group, table)
        if group.kind == GroupKind.STATE:
            table.has_draft_states = True
            end = ceil_div(tokens, group.span)
            for block in range(max(table.allocated, end - 1 - (checkpoint > 0 and group.cached)), end):
                add_range(s, table, table.tail, NIL, block, block + 1)
                table.allocated = end
        elif tokens + spare > table.allocated * group.span:
            table.allocated = ceil_div(tokens + spare, group.span)


@kernel
def release_all(s: PagedState, slot: int, finished: bool) -> None:
    """Release a request's blocks, group after group, each from its end. Mirrors `KVCacheManager.free`."""
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    role, rules = s.roles[role_id], s.paged_rules[role_id]
    pool = s.pools[s.paged_schedulers[request.rank].gpu_pool]
    for group_id in range(role.groups):
        group, table = s.groups[role.first_group + group_id], block_table(s, slot, group_id)
        if group.kind == GroupKind.STATE:
            kept = decode_state(rules, request.prompt, request.computed) if group.cached else -1
            if kept >= 0 and (kept + 1) * group.span <= num_tokens(request) - role.lookahead:
                cache_state(s, slot, group_id, kept, (kept + 1) * group.span)
            if finished and group.cached and rules.retires_old_states:
                _retire_states(s, slot, group_id)
            free(pool, s.group_rules[role.first_group + group_id].draft_states * table.has_draft_states)
        _release(s, pool, group, table, ENDLESS, Order.TAIL_FIRST)
