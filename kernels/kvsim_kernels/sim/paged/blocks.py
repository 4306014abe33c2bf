"""A request's blocks in all cache groups: how many it needs, taking them, and letting them go.

A window group keeps only the blocks that its window still covers. A state group has a block only where a step
ended, and lets it go once the next exists.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import Pool, index, unindex
from kvsim_kernels.sim.cache.pool import Order, give_back, take
from kvsim_kernels.sim.paged.block_tables import add_hold, release_below
from kvsim_kernels.sim.paged.hashes import key_state
from kvsim_kernels.sim.paged.lineage import retire_states
from kvsim_kernels.sim.paged.state import DENSE, Holding, Rules, VllmState, ceil_div, holding, length
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.state import NIL, Group, GroupKind


@kernel
def first_needed(group: Group, tokens: int) -> int:
    """The first block that a request still reads, once it has computed `tokens`."""
    if group.kind == GroupKind.FULL:
        return 0
    return max(0, tokens - (group.window - 1 if group.kind == GroupKind.WINDOW else 1)) // group.span


@kernel
def decode_state(rules: Rules, prompt: int, tokens: int) -> int:
    """The block of the last whole state reached in decode, which is kept in case the request ends; or -1."""
    if rules.state_span == 0 or not rules.keeps_aligned_end or rules.retention == DENSE:
        return -1
    block = tokens // rules.state_span - 1
    return block if block >= prompt // rules.state_span else -1


@kernel
def _release(s: VllmState, pool: Pool, group: Group, table: Holding, limit: int, order: int) -> None:
    held = release_below(s, pool, table, limit, order) if table.head != NIL else 0
    if group.kind != GroupKind.STATE:
        give_back(pool, (min(limit, table.allocated) - table.first) * group.copies - held)
        table.first, table.allocated = limit, max(table.allocated, limit)


@kernel
def release_passed(s: VllmState, slot: int, tokens: int, order: int) -> None:
    """Release the window blocks and states that are of no use after `tokens`."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    role, pool = s.roles[role_at], s.pools[s.vllm_engines[request.rank].gpu_pool]
    for at in range(1, role.groups):
        group, table = s.groups[role.first_group + at], holding(s, slot, at)
        limit = first_needed(group, tokens)
        if group.kind == GroupKind.STATE and group.cached:
            kept = decode_state(s.rules[role_at], request.prompt, tokens)
            limit = kept if kept >= 0 else limit
        if limit > table.first:
            _release(s, pool, group, table, limit, order)


@kernel
def blocks_needed(s: VllmState, slot: int, tokens: int, spare: int, checkpoint: int, capped: bool) -> int:
    """The new blocks for `tokens` tokens and `spare` draft slots. Admission asks with `capped` windows."""
    role = s.roles[s.ranks[s.requests[slot].rank].role]
    blocks = 0
    for at in range(role.groups):
        group, table = s.groups[role.first_group + at], holding(s, slot, at)
        blocks += table.copy_on_write
        if group.kind == GroupKind.STATE:
            blocks += tokens > table.allocated * group.span
            if group.cached:
                blocks += checkpoint > 0 and ceil_div(tokens, group.span) - 1 > table.allocated
            blocks += 0 if table.has_draft_states else s.group_rules[role.first_group + at].draft_states
        elif tokens + spare > table.allocated * group.span:
            end = ceil_div(tokens + spare, group.span)
            if capped:
                end = min(end, s.group_rules[role.first_group + at].admission_cap)
            blocks += max(0, end - table.allocated) * group.copies
    return blocks


@kernel
def _copy_on_write(s: VllmState, slot: int, number: int, group: Group, table: Holding) -> None:
    """Go on in a fresh block. The part-keyed one stays pinned until the step is planned."""
    rank, hold = s.requests[slot].rank, s.holds[table.tail]
    sources = s.copy_sources[rank]
    previous = sources.tail
    while previous != NIL and s.holds[previous].start > number:  # they are released group by group
        previous = s.holds[previous].previous
    add_hold(s, sources, previous, hold.extent, number, number + 1)
    table.copy_on_write = False
    if group.kind == GroupKind.STATE:
        if s.extents[hold.extent].end == s.paged[slot].newest_state:
            # Its own state: the key moves to the copy, which exists only after this step.
            unindex(s, hold.extent)
            index(s, hold.extent)
            table.moved_state = hold.extent
        hold.extent = NIL
    else:
        at = table.tail
        table.tail = hold.previous
        if table.tail == NIL:
            table.head = NIL
        else:
            s.holds[table.tail].next = NIL
        hold.next, s.spares.free_hold = s.spares.free_hold, at


@kernel
def allocate(s: VllmState, slot: int, blocks: int, tokens: int, spare: int, checkpoint: int) -> None:
    """Take the `blocks` that `blocks_needed` gave for the same arguments."""
    rank = s.requests[slot].rank
    role = s.roles[s.ranks[rank].role]
    take(s, s.pools[s.vllm_engines[rank].gpu_pool], blocks)
    for at in range(role.groups):
        group, table = s.groups[role.first_group + at], holding(s, slot, at)
        if table.copy_on_write:
            _copy_on_write(s, slot, at, group, table)
        if group.kind == GroupKind.STATE:
            table.has_draft_states = True
            end = ceil_div(tokens, group.span)
            for block in range(max(table.allocated, end - 1 - (checkpoint > 0 and group.cached)), end):
                add_hold(s, table, table.tail, NIL, block, block + 1)
                table.allocated = end
        elif tokens + spare > table.allocated * group.span:
            table.allocated = ceil_div(tokens + spare, group.span)


@kernel
def release_all(s: VllmState, slot: int, finished: bool) -> None:
    """Release a request's blocks, group after group, each from its end."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    role, rules, pool = s.roles[role_at], s.rules[role_at], s.pools[s.vllm_engines[request.rank].gpu_pool]
    for at in range(role.groups):
        group, table = s.groups[role.first_group + at], holding(s, slot, at)
        if group.kind == GroupKind.STATE:
            kept = decode_state(rules, request.prompt, request.computed) if group.cached else -1
            if kept >= 0 and (kept + 1) * group.span <= length(request) - role.lookahead:
                key_state(s, slot, at, kept, (kept + 1) * group.span)
            if finished and group.cached and rules.retires_old_states:
                retire_states(s, slot, at)
            give_back(pool, s.group_rules[role.first_group + at].draft_states * table.has_draft_states)
        _release(s, pool, group, table, ENDLESS, Order.TAIL_FIRST)
