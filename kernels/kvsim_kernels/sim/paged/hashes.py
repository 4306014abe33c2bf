"""Giving a request's blocks their keys, which happens when they are scheduled, before they are computed.

Every full attention block gets one. Retention decides for window blocks and states: it keeps those that a hit
would need at the prompt's end, at the request's fork, and at each multiple of its interval.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import add_alias, index, last_present, new_extent, set_end, unindex
from kvsim_kernels.sim.cache.tiers import store_put, store_touch_path
from kvsim_kernels.sim.paged.block_tables import add_hold
from kvsim_kernels.sim.paged.state import GroupRules, Holding, Rules, VllmState, holding
from kvsim_kernels.sim.paths import ENDLESS, key_before, segment, segment_before
from kvsim_kernels.sim.state import NIL, GroupKind


@kernel
def prompt_checkpoint(rules: Rules, prompt: int, alignment: int) -> int:
    return max(0, prompt - rules.end_margin) // alignment * alignment


@kernel
def state_checkpoint(rules: Rules, prompt: int, alignment: int) -> int:
    """Where the prompt's state is kept: a unit earlier if a hit will lose its last one."""
    return max(0, prompt_checkpoint(rules, prompt, alignment) - alignment * rules.checkpoints_before_drop)


@kernel
def next_kept(
    s: VllmState, slot: int, rules: Rules, group: GroupRules, span: int, block: int
) -> tuple[int, int]:
    """The next range of blocks, from `block` on, that retention keeps."""
    if group.period > 0 and group.need >= group.period:
        return block, ENDLESS
    end = ENDLESS
    if group.period > 0:
        end = (max(0, block - group.shift) // group.period + 1) * group.period + group.shift
    prompt = s.requests[slot].prompt
    resent, extended = prompt - max(1, rules.end_margin), prompt * rules.keeps_aligned_end
    if rules.checkpoints_before_drop:
        whole = rules.scheduler_block
        resent, extended = ((prompt - 1) // whole - 1) * whole, (prompt // whole - 1) * whole
    for position in (resent, extended, s.paged[slot].fork):
        boundary = position // rules.alignment * rules.alignment // span + group.shift
        if position > 0 and boundary > block:
            end = min(end, boundary)
    return max(block, end - group.need), end


@kernel
def _wait_for_writes(s: VllmState, slot: int, at: int, written_before: int) -> None:
    """Charge the step with what a prefill has just written of group `at`, if its connector makes it wait."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    if s.rules[role_at].store_copies_in_step and not request.decoding:
        group = s.groups[s.roles[role_at].first_group + at]
        blocks = (s.run.store_written_bytes - written_before) // group.store_bytes
        s.vllm_engines[request.rank].blocking_bytes += blocks * group.block_bytes


@kernel
def _write_through(s: VllmState, slot: int, shelf: int, key: int, start: int, end: int) -> None:
    """Send newly keyed blocks, other than whole attention blocks, to the rank's store."""
    rank = s.ranks[s.requests[slot].rank]
    writes = rank.store != NIL and s.paged[slot].store_written < ENDLESS
    if writes and (key >= 0 or s.stores[rank.store].stores_output):
        offset = shelf - s.vllm_engines[s.requests[slot].rank].gpu_shelf
        written = s.run.store_written_bytes
        store_put(s, s.stores[rank.store], s.stores[rank.store].first_shelf + offset, key, start, end)
        _wait_for_writes(s, slot, offset % s.roles[rank.role].groups, written)


@kernel
def _key_range(s: VllmState, slot: int, table: Holding, shelf: int, span: int, start: int, end: int) -> None:
    engine = s.vllm_engines[s.requests[slot].rank]
    at = segment_before(s, slot, (start + 1) * span)
    while start < end:
        key, stop = segment(s, slot, at).key, min(end, segment(s, slot, at).end // span)
        at += 1
        if stop <= start:
            continue
        hold = s.holds[table.tail]
        last = s.extents[hold.extent]
        grows = table.tail != NIL and hold.end == start and last.end == start and last.key == key
        grows = grows and last.shelf == shelf and last.pins == 1 and last.alias == NIL
        if grows and last_present(s, shelf, key, start, stop) == start:
            set_end(s, hold.extent, stop)
            hold.end = stop
        else:
            extent = new_extent(s, engine.gpu_pool, shelf, key, start, stop)
            index(s, extent)
            add_hold(s, table, table.tail, extent, start, stop)
        if shelf != engine.gpu_shelf:
            _write_through(s, slot, shelf, key, start, stop)
        start = stop


@kernel
def _key_point(s: VllmState, slot: int, shelf: int, position: int) -> int:
    key = key_before(s, slot, position)
    extent = new_extent(s, s.vllm_engines[s.requests[slot].rank].gpu_pool, shelf, key, position - 1, position)
    index(s, extent)
    _write_through(s, slot, shelf, key, position - 1, position)
    return extent


@kernel
def key_attention(s: VllmState, slot: int, tokens: int) -> None:
    """Key the attention blocks that are full at `tokens`, and the block in which the prompt's checkpoint lies."""
    request = s.requests[slot]
    rank, engine = s.ranks[request.rank], s.vllm_engines[request.rank]
    role, rules, table = s.roles[rank.role], s.rules[rank.role], holding(s, slot, 0)
    span = s.groups[role.first_group].span
    full = tokens // span
    tail = prompt_checkpoint(rules, request.prompt, rules.alignment) if rules.alignment < span else 0
    block = tail // span
    if tail % span != 0 and tail <= tokens and block >= table.keyed:
        _key_range(s, slot, table, engine.gpu_shelf, span, table.keyed, block)
        table.keyed = block
        if table.tail == NIL or s.holds[table.tail].end <= block:
            extent = _key_point(s, slot, engine.gpu_shelf + role.groups, tail)
            add_hold(s, table, table.tail, extent, block, block + 1)
        if full > block:
            # The block has filled, and answers to both keys from now on.
            at = s.holds[table.tail].extent
            filled = s.extents[at]
            unindex(s, at)
            add_alias(s, at, filled.shelf, filled.key, tail)
            filled.shelf, filled.key = engine.gpu_shelf, key_before(s, slot, (block + 1) * span)
            filled.start, filled.end = block, block + 1
            index(s, at)
            table.keyed = block + 1
    if full > table.keyed:
        _key_range(s, slot, table, engine.gpu_shelf, span, table.keyed, full)
        table.keyed = full
    if rank.store != NIL:
        store, paged = s.stores[rank.store], s.paged[slot]
        end = tokens if store.stores_output else min(tokens, request.prompt - role.lookahead)
        if end > paged.store_written:
            written = s.run.store_written_bytes
            store_touch_path(s, store, slot, paged.store_written, end, True)
            _wait_for_writes(s, slot, 0, written)
            paged.store_written = end


@kernel
def key_state(s: VllmState, slot: int, at: int, block: int, position: int) -> bool:
    """Key the state that the request holds at `block`, if it holds one there that has no key yet."""
    hold = holding(s, slot, at).head
    while hold != NIL and s.holds[hold].start != block:
        hold = s.holds[hold].next
    if hold == NIL or s.holds[hold].extent != NIL:
        return False
    s.holds[hold].extent = _key_point(s, slot, s.vllm_engines[s.requests[slot].rank].gpu_shelf + at, position)
    s.paged[slot].newest_state = max(s.paged[slot].newest_state, position)
    return True


@kernel
def _key_states(s: VllmState, slot: int, at: int, tokens: int, checkpoint: int) -> None:
    request = s.requests[slot]
    role = s.ranks[request.rank].role
    rules, group, table = s.rules[role], s.group_rules[s.roles[role].first_group + at], holding(s, slot, at)
    span = rules.state_span
    hold = table.head
    while hold != NIL:
        block, position = s.holds[hold].start, 0
        kept = table.keyed <= block < tokens // span
        kept = kept and next_kept(s, slot, rules, group, span, block)[0] == block
        if checkpoint > 0 and s.holds[hold].next == table.tail:
            wanted = checkpoint in (
                state_checkpoint(rules, request.prompt, rules.alignment),
                s.paged[slot].fork,
            )
            position = checkpoint if wanted or (kept and checkpoint % span == 0) else 0
        elif kept and (checkpoint == 0 or hold == table.tail):
            position = (block + 1) * span
        if position > 0 and key_state(s, slot, at, block, position):
            s.holds[hold].offered = True
        hold = s.holds[hold].next
    table.keyed = max(table.keyed, tokens // span)
    if (
        checkpoint == 0
        and tokens % span != 0
        and tokens == state_checkpoint(rules, request.prompt, rules.alignment)
    ):
        if key_state(s, slot, at, tokens // span, tokens):
            table.copy_on_write = True


@kernel
def key_blocks(s: VllmState, slot: int, tokens: int, known: int, checkpoint: int) -> None:
    """Key what is complete at `tokens`, of `known` tokens in all. `checkpoint` is one inside the chunk, or 0."""
    role_at = s.ranks[s.requests[slot].rank].role
    role, rules = s.roles[role_at], s.rules[role_at]
    if not role.prefix_caching:
        return
    whole = tokens - tokens % rules.scheduler_block if rules.alignment == rules.scheduler_block else tokens
    for at in range(role.groups):
        group, group_rules = s.groups[role.first_group + at], s.group_rules[role.first_group + at]
        end = min(tokens, whole + group_rules.shift * group.span * (whole > 0), known - role.lookahead)
        if at == 0:
            key_attention(s, slot, end)
        elif group.cached and group.kind == GroupKind.STATE:
            _key_states(s, slot, at, end, checkpoint)
        elif group.cached:
            table, full = holding(s, slot, at), end // group.span
            shelf = s.vllm_engines[s.requests[slot].rank].gpu_shelf + at
            while table.keyed < full:
                start, stop = next_kept(
                    s, slot, rules, group_rules, group.span, max(table.keyed, table.first)
                )
                table.keyed = min(stop, full)
                if start < table.keyed:
                    _key_range(s, slot, table, shelf, group.span, start, table.keyed)
