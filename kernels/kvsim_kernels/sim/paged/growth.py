"""Extending a running request by one step, and knowing for how many decode steps that changes nothing."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache.pool import allocate
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.blocks import allocate_slots, blocks_needed, decode_state, release_passed
from kvsim_kernels.sim.paged.exclusive import take_blocks
from kvsim_kernels.sim.paged.hashes import cache_blocks, next_kept, prompt_checkpoint, state_checkpoint
from kvsim_kernels.sim.paged.state import HostMode, PagedState, Rules, block_table
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.requests import num_tokens
from kvsim_kernels.sim.state import GroupKind


@kernel
def checkpoint_inside(rules: Rules, start: int, end: int) -> int:
    """Where the state kernel can leave a checkpoint inside the chunk [start, end), or 0."""
    span = rules.state_span
    if not rules.mid_chunk_checkpoint or span == 0 or ceil_div(end, span) - start // span < 2:
        return 0
    position = state_checkpoint(rules, end, rules.alignment)
    # The chunk has to start on a hashed boundary, and under DCP those are finer than hits.
    return position if start % min(rules.alignment, span) == 0 and start < position else 0


@kernel
def chunk_end(s: PagedState, slot: int, start: int, end: int) -> tuple[int, int]:
    """Cut a prefill chunk back to where a state has to be kept. Also returns a checkpoint inside it, or 0.

    Mirrors `Scheduler._mamba_block_aligned_split`.
    """
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    rules, span = s.paged_rules[role_id], s.paged_rules[role_id].state_span
    last = max(request.prompt, num_tokens(request) - 1)
    if span == 0 or start >= last:
        return end, 0
    if end < last:
        widest = min(s.roles[role_id].chunk, rules.threshold if rules.threshold > 0 else span)
        if end - end % span > start or span <= widest:
            end = max(start, end - end % span)
    next_whole = last_whole = tail = 0
    if end < last or checkpoint_inside(rules, start, last) == 0:
        next_whole = ceil_div(start, span) * span
        last_whole = prompt_checkpoint(rules, num_tokens(request), span) - span * rules.drop_last_block
        unit = min(rules.alignment, span)
        tail = state_checkpoint(rules, request.prompt, unit) if unit < rules.scheduler_block else 0
    fork = s.paged_requests[slot].fork // span * span
    for stop in (next_whole, last_whole, tail if last_whole < tail < request.prompt else 0, fork):
        if start < stop < end:
            end = stop
    return end, checkpoint_inside(rules, start, end) if end >= last or rules.retention != 0 else 0


@kernel
def _attention_change(s: PagedState, slot: int) -> int:
    """The next decode position at which the request takes an attention block, or an eager host pool copies one."""
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    span = s.groups[s.roles[role_id].first_group].span
    change = block_table(s, slot, 0).allocated * span - 2 * s.roles[role_id].drafts
    return (
        min(change, (request.computed // span + 1) * span)
        if s.paged_rules[role_id].host_mode == HostMode.EAGER
        else change
    )


@kernel
def _watch(s: PagedState, slot: int, took_attention: bool) -> None:
    """Find the next decode steps at which the request's blocks change."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    role_id = s.ranks[request.rank].role
    role, rules = s.roles[role_id], s.paged_rules[role_id]
    whole = rules.scheduler_block if rules.alignment == rules.scheduler_block else 1
    change = careful = ENDLESS
    plain = (rules.host_mode != HostMode.EAGER or rules.defers_output) and not rules.stores_output
    for group_id in range(1, role.groups):
        group, table = s.groups[role.first_group + group_id], block_table(s, slot, group_id)
        group_rules = s.group_rules[role.first_group + group_id]
        if group.cached:
            block = next_kept(s, slot, rules, group_rules, table, group.span, table.num_cached)[0]
            end = (block + 1) * group.span
            if group_rules.shift == 0 or block * group.span % whole != 0:
                end = ceil_div(end, whole) * whole
            careful = min(careful, end - 1 + role.lookahead)
        if group.kind == GroupKind.STATE:
            careful = min(careful, table.allocated * group.span - role.drafts)
            if table.head != table.tail:
                end = (s.block_ranges[table.head].start + 1) * group.span
                kept = decode_state(rules, request.prompt, end) >= 0
                careful = min(careful, end + (group.span if kept else 1))
            if table.copy_on_write:
                careful = 0
        elif group_rules.chunked:
            change = min(change, table.allocated * group.span - 2 * role.drafts)
            change = min(change, table.first * group.span + group.window)
        elif table.head != NIL or table.first == 0 or paged.in_flight > 0:
            change = min(change, table.allocated * group.span - 2 * role.drafts)
            change = min(change, (table.first + 1) * group.span + group.window - 1)
        else:
            # The window only swaps one uncached block for another, which can wait. It is at its widest
            # in a step that takes an attention block, and stays so.
            plain = plain and took_attention
    paged.careful_at = careful
    until = min(change, careful) - 1 if s.run.max_jump > 1 or rules.defers_output else 0
    paged.plain_until = until if plain else 0
    paged.quiet_until = min(until, _attention_change(s, slot) - 1)


@kernel
def extend(s: PagedState, slot: int) -> bool:
    """The short way to `grow` a decoding request: only count its blocks. False if that will not do.

    No other request can hit its output, so those blocks need to be cached only once it ends or is preempted.
    """
    request, paged = s.requests[slot], s.paged_requests[slot]
    if request.computed > paged.plain_until:
        return False
    role_id, scheduler = s.ranks[request.rank].role, s.paged_schedulers[request.rank]
    table = block_table(s, slot, 0)
    span, pool = s.groups[s.roles[role_id].first_group].span, s.pools[scheduler.gpu_pool]
    blocks = ceil_div(request.computed + 1 + 2 * s.roles[role_id].drafts, span) - table.allocated
    if blocks > pool.free:
        return False
    take_blocks(s, request.rank, blocks)
    table.allocated += blocks
    if s.paged_rules[role_id].defers_output:
        host = s.pools[scheduler.host_pool]
        blocks = min(host.free, request.computed // span - table.stored - paged.host_reserved)
        allocate(s, host, blocks)
        paged.host_reserved += blocks
    paged.quiet_until = min(paged.plain_until, _attention_change(s, slot) - 1)
    return True


@kernel
def grow(s: PagedState, slot: int, tokens: int, checkpoint: int, order: int) -> bool:
    """Find blocks for the request's next `tokens` tokens, and cache them. False if the pool is short.

    Mirrors `KVCacheManager.allocate_slots`.
    """
    request, paged = s.requests[slot], s.paged_requests[slot]
    role = s.roles[s.ranks[request.rank].role]
    if role.groups > 1:
        if (
            request.decoding
            and role.lookahead > 0
            and s.paged_rules[s.ranks[request.rank].role].retention != 0
        ):
            # Accepted drafts are cached before they pass.
            cache_blocks(s, slot, request.computed, request.computed + 1, 0)
        release_passed(s, slot, request.computed - paged.in_flight, order)
    end = request.computed + tokens
    blocks = blocks_needed(s, slot, end, role.drafts, checkpoint, False)
    if blocks > s.pools[s.paged_schedulers[request.rank].gpu_pool].free:
        return False
    attention_blocks = block_table(s, slot, 0).allocated
    allocate_slots(s, slot, blocks, end, role.drafts, checkpoint)
    known = request.computed + 1 if request.decoding else num_tokens(request)
    cache_blocks(s, slot, min(end, known), known, checkpoint)
    if request.decoding:
        _watch(s, slot, block_table(s, slot, 0).allocated > attention_blocks)
    paged.in_flight = (
        tokens if s.paged_rules[s.ranks[request.rank].role].async_scheduling and not request.decoding else 0
    )
    return True
