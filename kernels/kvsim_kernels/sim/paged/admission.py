"""Admitting one request: the lookup in each tier, the test that its whole prompt fits, and its first blocks."""

from enum import IntEnum

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.pool import Order
from kvsim_kernels.sim.cache.tiers import last_cached, store_read
from kvsim_kernels.sim.clock import NEVER
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.paged.block_tables import point_extent
from kvsim_kernels.sim.paged.blocks import allocate, blocks_needed, first_needed, release_passed
from kvsim_kernels.sim.paged.connector import load_in_step, note_refusal, open_request, store_hit
from kvsim_kernels.sim.paged.growth import checkpoint_inside, chunk_end
from kvsim_kernels.sim.paged.hashes import key_blocks
from kvsim_kernels.sim.paged.host import pin_host_hit, refresh_host, release_host_hit
from kvsim_kernels.sim.paged.lookup import claim_hit, joint_hit, window_hit
from kvsim_kernels.sim.paged.state import Tier, VllmState, ceil_div, holding, length
from kvsim_kernels.sim.queues import push_back, remove
from kvsim_kernels.sim.requests import add_decode, add_prefill, await_transfer, record_admission
from kvsim_kernels.sim.state import NIL, Duty, GroupKind


class Refusal(IntEnum):
    """Why a request stays where it is. Otherwise admission returns the tokens of budget that it took."""

    NO_BLOCKS = -1
    NOT_NOW = -2


@kernel
def _only_attention_diverges(s: VllmState, slot: int, attention: int) -> bool:
    """Whether the GPU has each window at the end of its attention KV, and no state beyond that."""
    request = s.requests[slot]
    role_at, shelf = s.ranks[request.rank].role, s.vllm_engines[request.rank].gpu_shelf
    for at in range(1, s.roles[role_at].groups):
        number = s.roles[role_at].first_group + at
        group, rules = s.groups[number], s.group_rules[number]
        if group.kind == GroupKind.STATE:
            if last_cached(s, shelf + at, 1, slot, attention, length(request) - 1) > attention:
                return False
        elif (
            group.cached
            and window_hit(s, group, rules, shelf + at, slot, 0, attention, group.span) < attention
        ):
            return False
    return True


@kernel
def _look_up(s: VllmState, slot: int) -> tuple[int, int, int]:
    """Where the GPU hit ends, where the whole hit ends, and how far any tier has attention KV."""
    request, paged = s.requests[slot], s.paged[slot]
    rank = s.ranks[request.rank]
    rules, limit = s.rules[rank.role], length(request) - 1
    gpu, attention = joint_hit(
        s, rank.role, s.vllm_engines[request.rank].gpu_shelf, slot, 0, limit, rules.alignment
    )
    paged.fork = attention if attention > gpu else 0
    local = gpu
    if (
        rules.host_continues_attention_hit
        and rules.has_connector
        and rules.state_span > 0
        and gpu < attention
    ):
        local = attention if _only_attention_diverges(s, slot, attention) else gpu
    base = local - local % rules.scheduler_block
    paged.resumed_at = gpu if gpu <= base else 0
    if request.peer != NIL and s.roles[rank.role].duty == Duty.DECODE:
        paged.fork *= local == gpu
        return base, request.prompt, attention
    hit = beyond = 0
    if rules.tier != Tier.NONE:
        release_host_hit(s, request.rank, s.host_hits[slot])
        hit, beyond = pin_host_hit(s, request.rank, slot, s.host_hits[slot], base, limit)
    elif rank.store != NIL:
        hit, beyond = store_hit(s, slot, base, limit)
    attention = max(attention, beyond)
    if hit <= local:
        base = hit = paged.resumed_at = gpu
    elif local > gpu:
        paged.fork = 0
    return (0, 0, attention) if hit <= rules.replay else (base, hit, attention)


@kernel
def _lay_out(s: VllmState, slot: int, local: int, total: int) -> None:
    """Set the block tables as they will be once the GPU hit is pinned."""
    role_at = s.ranks[s.requests[slot].rank].role
    role = s.roles[role_at]
    for at in range(role.groups):
        group, table = s.groups[role.first_group + at], holding(s, slot, at)
        hit = local if group.cached and (group.kind != GroupKind.STATE or total == local) else 0
        first = first_needed(group, total)
        table.first = 0 if group.kind == GroupKind.STATE else first
        table.allocated = max(table.first, ceil_div(hit, group.span))
        table.keyed = max(first, hit // group.span)
        table.copy_on_write = hit % group.span != 0
        table.has_draft_states = False
        table.stored = table.moved_state = 0
        if not s.rules[role_at].host_stores_last_step:
            table.stored = max(0, total - 1) if group.kind == GroupKind.STATE else first


@kernel
def _claim(s: VllmState, slot: int, local: int, total: int, dry: bool) -> int:
    rank = s.requests[slot].rank
    role_at = s.ranks[rank].role
    idle = 0
    for at in range(s.roles[role_at].groups):
        group = s.groups[s.roles[role_at].first_group + at]
        base = first_needed(group, total) * group.span
        table, shelf = holding(s, slot, at), s.vllm_engines[rank].gpu_shelf
        if group.kind != GroupKind.STATE or total == local:
            idle += claim_hit(s, table, role_at, at, shelf, slot, base, local, dry)
        elif dry:  # the engine counts the state that it hit even where a load replaces it
            idle += claim_hit(s, table, role_at, at, shelf, slot, 0, s.paged[slot].resumed_at, dry)
    return idle


@kernel
def _state_is_unborn(s: VllmState, slot: int, position: int) -> bool:
    """Whether the step being planned is the one that computes the state at which a hit ends."""
    rank = s.requests[slot].rank
    role, engine = s.roles[s.ranks[rank].role], s.vllm_engines[rank]
    for at in range(1, role.groups):
        if s.groups[role.first_group + at].kind == GroupKind.STATE:
            state = point_extent(s, engine.gpu_shelf + at, slot, position)
            if state != NIL and s.extents[state].birth >= engine.first_birth:
                return True
    return False


@kernel
def _prompt_needs(s: VllmState, slot: int, start: int, spare: int) -> int:
    """The blocks that admission expects the rest of a prompt to take."""
    request = s.requests[slot]
    checkpoint = checkpoint_inside(s.rules[s.ranks[request.rank].role], start, length(request))
    return blocks_needed(s, slot, length(request), spare, checkpoint, True)


@kernel
def _reserved(s: VllmState, rank: int) -> int:
    """What parked requests and unfinished prefills have yet to allocate. A load has to leave room for it."""
    role = s.roles[s.ranks[rank].role]
    blocks = spare = 0
    if role.drafts > 0 and s.rules[s.ranks[rank].role].keeps_aligned_end:
        spare = 1 + 2 * role.drafts  # the slots of a first decode step, the new request's too
        for at in range(role.first_group, role.first_group + role.groups):
            if s.groups[at].kind != GroupKind.STATE:
                blocks += ceil_div(spare, s.groups[at].span) * s.groups[at].copies
    for queue in range(2):
        slot = s.parked[rank].head if queue == 0 else s.running[rank].head
        while slot != NIL:
            request = s.requests[slot]
            if not request.decoding:
                blocks += _prompt_needs(s, slot, request.computed, spare)
            slot = request.next
    return blocks


@kernel
def _missing_bytes(s: VllmState, slot: int, total: int, transfer: bool) -> int:
    """What each GPU has to receive, for the request to go on from `total`."""
    role = s.roles[s.ranks[s.requests[slot].rank].role]
    size_bytes = 0
    for at in range(role.groups):
        group = s.groups[role.first_group + at]
        if group.cached or transfer:
            missing = ceil_div(total, group.span) - holding(s, slot, at).allocated
            size_bytes += (1 if group.kind == GroupKind.STATE else missing) * group.block_bytes * group.copies
    return size_bytes


@kernel
def _park(s: VllmState, slot: int, total: int) -> None:
    """Take blocks for a load or a transfer, and wait for it with no share of the token budget."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    transfer = request.peer != NIL and s.roles[rank.role].duty == Duty.DECODE
    size_bytes = _missing_bytes(s, slot, total, transfer)
    allocate(s, slot, blocks_needed(s, slot, total, 0, 0, False), total, 0, 0)
    request.computed, request.ready_ps, s.paged[slot].loading = total, NEVER, True
    push_back(s, s.parked[request.rank], slot)
    if transfer:
        await_transfer(s, slot, size_bytes)
    elif s.rules[rank.role].tier != Tier.NONE:
        s.vllm_engines[request.rank].load_bytes += size_bytes
    else:
        request.ready_ps = store_read(s, request.rank, size_bytes)
        wake_at(s, rank.worker, request.ready_ps)


@kernel
def _run(s: VllmState, slot: int, start: int, end: int, checkpoint: int) -> None:
    """Allocate and key the first chunk, [start, end), and join the batch."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    drafts = s.roles[role_at].drafts
    reach = max(end, request.computed)  # a replayed window lies inside the hit
    allocate(s, slot, blocks_needed(s, slot, reach, drafts, checkpoint, False), reach, drafts, checkpoint)
    key_blocks(s, slot, reach, length(request), checkpoint)
    push_back(s, s.running[request.rank], slot)
    request.computed = start
    s.paged[slot].quiet_until = s.paged[slot].plain_until = 0
    s.paged[slot].in_flight = end - start if s.rules[role_at].async_scheduling else 0
    if s.roles[role_at].duty == Duty.DECODE and start == request.prompt - 1:
        # The token after a transfer is computed as one more decode.
        request.context_ps = s.costs[role_at].decode_context * start
        add_decode(s.ranks[request.rank], request)
    else:
        add_prefill(s, slot, end - start)


@kernel
def admit(s: VllmState, slot: int, budget: int, throttled: bool) -> int:
    """Try to start, or to park, the request at the head of the waiting queue."""
    request, paged = s.requests[slot], s.paged[slot]
    rank, engine = s.ranks[request.rank], s.vllm_engines[request.rank]
    role, rules, pool = s.roles[rank.role], s.rules[rank.role], s.pools[engine.gpu_pool]
    local, total, attention = _look_up(s, slot)
    start = end = total
    checkpoint = reserved = spare = 0
    parks = total > local and not rules.store_copies_in_step
    if parks:
        reserved = _reserved(s, request.rank)
    else:
        start, spare = max(0, total - rules.replay), role.drafts
        end, checkpoint = chunk_end(s, slot, start, min(length(request), start + budget))
        if end == start or (throttled and start < length(request) - 1):
            return Refusal.NOT_NOW.value
    if rules.state_span > 0 and local > 0 and _state_is_unborn(s, slot, local):
        return Refusal.NOT_NOW.value
    _lay_out(s, slot, local, total)
    whole = _prompt_needs(s, slot, total, 0)
    blocks = max(whole, blocks_needed(s, slot, max(end, total), spare, checkpoint, False) + reserved)
    # Counting the hit's free blocks can be spared where even a hit of nothing but free blocks would fit.
    bound = ceil_div(local, s.groups[role.first_group].span) + rules.decode_slack
    if blocks + bound > pool.free and blocks + _claim(s, slot, local, total, True) > pool.free:
        note_refusal(s, slot)
        return Refusal.NO_BLOCKS.value

    remove(s, s.waiting[request.rank], slot)
    _claim(s, slot, local, total, False)
    granule = max(rules.alignment, s.groups[role.first_group].span) * (1 + rules.drop_last_block)
    record_admission(s, slot, local, total - local, attention, granule)
    paged.newest_state = 0
    refresh_host(s, request.rank, slot, local - local % rules.scheduler_block)
    if rank.store != NIL:
        open_request(s, slot, local, total)
    if parks:
        _park(s, slot, total)
        return 0
    if total > local:
        load_in_step(s, request.rank, _missing_bytes(s, slot, total, False))
    release_host_hit(s, request.rank, s.host_hits[slot])
    request.computed = total
    _run(s, slot, start, end, checkpoint)
    return end - start


@kernel
def resume(s: VllmState, slot: int, budget: int, throttled: bool) -> int:
    """Try to start a parked request whose blocks have arrived. They get their keys in any case."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    pool, drafts = s.pools[s.vllm_engines[request.rank].gpu_pool], s.roles[role_at].drafts
    key_blocks(s, slot, request.computed, length(request), 0)
    start = length(request) - 1
    if request.computed < length(request):
        start = max(0, request.computed - s.rules[role_at].replay)
    end, checkpoint = chunk_end(s, slot, start, min(length(request), start + budget))
    if end == start or (throttled and start < length(request) - 1):
        return Refusal.NOT_NOW.value
    release_passed(s, slot, start, Order.TAIL_FIRST)
    whole = _prompt_needs(s, slot, start, 0)
    if max(whole, blocks_needed(s, slot, max(end, request.computed), drafts, checkpoint, False)) > pool.free:
        return Refusal.NO_BLOCKS.value
    remove(s, s.parked[request.rank], slot)
    _run(s, slot, start, end, checkpoint)
    return end - start if s.roles[role_at].duty != Duty.DECODE else max(end - start, 1 + drafts)
