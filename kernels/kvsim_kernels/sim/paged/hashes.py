"""Caching a request's blocks: they get their hashes when they are scheduled, before they are computed.

Every full attention block gets one. Retention decides for window blocks and states: it keeps those that a hit
would need at the prompt's end, at the request's fork, and at each multiple of its interval.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import add_alias, can_grow, date, index, lengthen, new_extent, unindex
from kvsim_kernels.sim.cache.search import last_present
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.block_tables import add_range
from kvsim_kernels.sim.paged.connector import write_attention, write_side_blocks
from kvsim_kernels.sim.paged.state import BlockTable, GroupRules, PagedState, Rules, block_table
from kvsim_kernels.sim.paths import ENDLESS, key_before, segment, segment_before
from kvsim_kernels.sim.positions import position_of, positions_in, token_end
from kvsim_kernels.sim.state import Group, GroupKind


@kernel
def prompt_checkpoint(rules: Rules, prompt: int, alignment: int) -> int:
    return max(0, prompt - rules.end_margin) // alignment * alignment


@kernel
def state_checkpoint(rules: Rules, prompt: int, alignment: int) -> int:
    """Where the prompt's state is kept: a unit earlier if a hit will lose its last one."""
    return max(0, prompt_checkpoint(rules, prompt, alignment) - alignment * rules.checkpoints_before_drop)


@kernel
def _kept_until(s: PagedState, slot: int, rules: Rules, group: GroupRules, span: int, block: int) -> int:
    end = ENDLESS
    if group.period > 0:
        end = (max(0, block - group.shift) // group.period + 1) * group.period + group.shift
    prompt = s.requests[slot].prompt
    resent, extended = prompt - max(1, rules.end_margin), prompt * rules.keeps_aligned_end
    if rules.checkpoints_before_drop:
        whole = rules.scheduler_block
        resent, extended = ((prompt - 1) // whole - 1) * whole, (prompt // whole - 1) * whole
    for position in (resent, extended, s.paged_requests[slot].fork):
        boundary = position // rules.alignment * rules.alignment // span + group.shift
        if position > 0 and boundary > block:
            end = min(end, boundary)
    return end


@kernel
def next_kept(
    s: PagedState, slot: int, rules: Rules, group: GroupRules, table: BlockTable, span: int, block: int
) -> tuple[int, int]:
    """The next range of blocks, from `block` on, that retention keeps. Mirrors `reachable_block_mask`."""
    if group.period > 0 and group.need >= group.period:
        return block, ENDLESS
    if not table.kept_from <= block < table.kept_until:
        table.kept_from, table.kept_until = block, _kept_until(s, slot, rules, group, span, block)
    return max(block, table.kept_until - group.need), table.kept_until


@kernel
def _cache_range(
    s: PagedState, slot: int, table: BlockTable, namespace: int, group: Group, start: int, end: int
) -> None:
    scheduler = s.paged_schedulers[s.requests[slot].rank]
    segment_id = segment_before(s, slot, token_end(group, start))
    while start < end:
        key, stop = (
            segment(s, slot, segment_id).key,
            min(end, positions_in(group, segment(s, slot, segment_id).end)),
        )
        segment_id += 1
        if stop <= start:
            continue
        held = s.block_ranges[table.tail]
        last = s.extents[held.extent]
        grows = table.tail != NIL and held.end == start and last.end == start and last.key == key
        grows = grows and last.namespace == namespace and last.ref_count == 1 and last.alias == NIL
        if grows and can_grow(s, held.extent, slot) and last_present(s, namespace, key, start, stop) == start:
            lengthen(s, held.extent, stop)
            held.end = stop
        else:
            extent = new_extent(s, scheduler.gpu_pool, namespace, key, start, stop)
            date(s, extent, slot)
            index(s, extent)
            add_range(s, table, table.tail, extent, start, stop)
        if namespace != scheduler.gpu_namespace:
            write_side_blocks(s, slot, namespace, key, start, stop)
        start = stop


@kernel
def _cache_point(s: PagedState, slot: int, namespace: int, position: int) -> int:
    key = key_before(s, slot, position)
    extent = new_extent(
        s, s.paged_schedulers[s.requests[slot].rank].gpu_pool, namespace, key, position - 1, position
    )
    date(s, extent, slot)
    index(s, extent)
    write_side_blocks(s, slot, namespace, key, position - 1, position)
    return extent


@kernel
def cache_attention(s: PagedState, slot: int, tokens: int) -> None:
    """Cache the attention blocks that are full at `tokens`, and the block in which the prompt's checkpoint lies.

    Mirrors `FullAttentionManager.cache_blocks`.
    """
    request = s.requests[slot]
    rank, scheduler = s.ranks[request.rank], s.paged_schedulers[request.rank]
    role, rules, table = s.roles[rank.role], s.paged_rules[rank.role], block_table(s, slot, 0)
    group, span = s.groups[role.first_group], s.groups[role.first_group].span
    full = tokens // span
    tail = prompt_checkpoint(rules, request.prompt, rules.alignment) if rules.alignment < span else 0
    block = tail // span
    if tail % span != 0 and tail <= tokens and block >= table.num_cached:
        _cache_range(s, slot, table, scheduler.gpu_namespace, group, table.num_cached, block)
        table.num_cached = block
        if table.tail == NIL or s.block_ranges[table.tail].end <= block:
            extent = _cache_point(s, slot, scheduler.gpu_namespace + role.groups, tail)
            add_range(s, table, table.tail, extent, block, block + 1)
        if full > block:
            # The block has filled, and answers to both hashes from now on.
            extent_id = s.block_ranges[table.tail].extent
            filled = s.extents[extent_id]
            unindex(s, extent_id)
            add_alias(s, extent_id, filled.namespace, filled.key, tail)
            filled.namespace, filled.key = scheduler.gpu_namespace, key_before(s, slot, (block + 1) * span)
            filled.start, filled.end = block, block + 1
            index(s, extent_id)
            table.num_cached = block + 1
    if full > table.num_cached:
        _cache_range(s, slot, table, scheduler.gpu_namespace, group, table.num_cached, full)
        table.num_cached = full
    write_attention(s, slot, tokens)


@kernel
def cache_state(s: PagedState, slot: int, group_id: int, block: int, position: int) -> bool:
    """Cache the state that the request holds at `block`, if it holds one there that is not cached yet."""
    range_id = block_table(s, slot, group_id).head
    while range_id != NIL and s.block_ranges[range_id].start != block:
        range_id = s.block_ranges[range_id].next
    if range_id == NIL or s.block_ranges[range_id].extent != NIL:
        return False
    s.block_ranges[range_id].extent = _cache_point(
        s, slot, s.paged_schedulers[s.requests[slot].rank].gpu_namespace + group_id, position
    )
    s.paged_requests[slot].newest_state = max(s.paged_requests[slot].newest_state, position)
    return True


@kernel
def _cache_states(s: PagedState, slot: int, group_id: int, tokens: int, checkpoint: int) -> None:
    request = s.requests[slot]
    role = s.ranks[request.rank].role
    rules, group = s.paged_rules[role], s.group_rules[s.roles[role].first_group + group_id]
    table = block_table(s, slot, group_id)
    span = rules.state_span
    range_id = table.head
    while range_id != NIL:
        block, position = s.block_ranges[range_id].start, 0
        kept = table.num_cached <= block < tokens // span
        kept = kept and next_kept(s, slot, rules, group, table, span, block)[0] == block
        if checkpoint > 0 and s.block_ranges[range_id].next == table.tail:
            wanted = checkpoint in (
                state_checkpoint(rules, request.prompt, rules.alignment),
                s.paged_requests[slot].fork,
            )
            position = checkpoint if wanted or (kept and checkpoint % span == 0) else 0
        elif kept and (checkpoint == 0 or range_id == table.tail):
            position = (block + 1) * span
        if position > 0 and cache_state(s, slot, group_id, block, position):
            s.block_ranges[range_id].offered = True
        range_id = s.block_ranges[range_id].next
    table.num_cached = max(table.num_cached, tokens // span)
    if (
        checkpoint == 0
        and tokens % span != 0
        and tokens == state_checkpoint(rules, request.prompt, rules.alignment)
    ):
        if cache_state(s, slot, group_id, tokens // span, tokens):
            table.copy_on_write = True


@kernel
def cache_blocks(s: PagedState, slot: int, tokens: int, known: int, checkpoint: int) -> None:
    """Cache what is complete at `tokens`, of `known` tokens in all. `checkpoint` is one inside the chunk, or 0.

    Mirrors `KVCacheManager.cache_blocks`.
    """
    role_id = s.ranks[s.requests[slot].rank].role
    role, rules = s.roles[role_id], s.paged_rules[role_id]
    if not role.prefix_caching:
        return
    whole = tokens - tokens % rules.scheduler_block if rules.alignment == rules.scheduler_block else tokens
    for group_id in range(role.groups):
        group, group_rules = s.groups[role.first_group + group_id], s.group_rules[role.first_group + group_id]
        end = min(tokens, whole + group_rules.shift * group.span * (whole > 0), known - role.lookahead)
        if group_id == 0:
            cache_attention(s, slot, end)
        elif group.cached and group.kind == GroupKind.STATE:
            _cache_states(s, slot, group_id, end, checkpoint)
        elif group.cached:
            table, full = block_table(s, slot, group_id), end // group.span
            namespace = s.paged_schedulers[s.requests[slot].rank].gpu_namespace + group_id
            while table.num_cached < full:
                start, stop = next_kept(
                    s, slot, rules, group_rules, table, group.span, max(table.num_cached, table.first)
                )
                keeps_all = group.period > 0 and stop >= group.period  # that have a position
                table.num_cached = full if keeps_all else min(stop, full)
                start, stop = position_of(group, start), position_of(group, table.num_cached)
                if start < stop:
                    _cache_range(s, slot, table, namespace, group, start, stop)
