"""Admitting one request: the lookup in each cache, the test that its whole prompt fits, and its first blocks."""

from enum import IntEnum

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links, lists
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache.backlog import next_end_ps, pinned
from kvsim_kernels.sim.cache.pool import Order
from kvsim_kernels.sim.cache.search import last_cached
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.block_tables import point_extent
from kvsim_kernels.sim.paged.blocks import allocate_slots, blocks_needed, first_needed, release_passed
from kvsim_kernels.sim.paged.capacity import pending_from, promised_blocks
from kvsim_kernels.sim.paged.connector import open_request, record_refusal
from kvsim_kernels.sim.paged.exclusive import onboard
from kvsim_kernels.sim.paged.growth import checkpoint_inside, chunk_end
from kvsim_kernels.sim.paged.hashes import cache_blocks
from kvsim_kernels.sim.paged.host import pin_host_hit, refresh_host, release_host_hit
from kvsim_kernels.sim.paged.loads import defers_load, start_load, store_hit
from kvsim_kernels.sim.paged.lookup import joint_hit, partial_hit, pin_hit, window_hit
from kvsim_kernels.sim.paged.state import HostMode, PagedState, await_time, block_table
from kvsim_kernels.sim.positions import position_of
from kvsim_kernels.sim.requests import add_decode, add_prefill, await_transfer, num_tokens, record_admission
from kvsim_kernels.sim.state import NEVER, GroupKind, RoleKind


class Refusal(IntEnum):
    """Why a request stays where it is. Otherwise admission returns the tokens of budget that it took."""

    NO_BLOCKS = -1
    NOT_NOW = -2
    DEFERRED = -3  # those behind it may pass


@kernel
def _only_attention_diverges(s: PagedState, slot: int, attention: int) -> bool:
    """Whether the GPU has each window at the end of its attention KV, and no state beyond that."""
    request = s.requests[slot]
    role_id, namespace = s.ranks[request.rank].role, s.paged_schedulers[request.rank].gpu_namespace
    for group_id in range(1, s.roles[role_id].groups):
        group_row = s.roles[role_id].first_group + group_id
        group, rules = s.groups[group_row], s.group_rules[group_row]
        if group.kind == GroupKind.STATE:
            if (
                last_cached(s, namespace + group_id, s.points, slot, attention, num_tokens(request) - 1)
                > attention
            ):
                return False
        elif (
            group.cached
            and window_hit(s, group, rules, namespace + group_id, slot, 0, attention, group.span) < attention
        ):
            return False
    return True


@kernel
def _look_up(s: PagedState, slot: int, limit: int) -> tuple[int, int, int]:
    """Where the GPU hit ends, where the whole hit ends, and how far any cache has attention KV.

    Mirrors `KVCacheManager.get_computed_blocks` and `get_num_new_matched_tokens`.
    """
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    rules = s.paged_rules[rank.role]
    gpu, attention = joint_hit(
        s, rank.role, s.paged_schedulers[request.rank].gpu_namespace, slot, 0, limit, rules.alignment
    )
    paged.fork, paged.reads_below = attention if attention > gpu else 0, False
    paged.near_to = paged.found_to = 0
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
    if request.peer != NIL and s.roles[rank.role].kind == RoleKind.DECODE:
        paged.fork *= local == gpu
        return base, request.prompt, attention
    hit = beyond = 0
    if rules.host_mode != HostMode.NONE:
        release_host_hit(s, request.rank, s.host_hits[slot])
        hit, beyond = pin_host_hit(s, request.rank, slot, s.host_hits[slot], base, limit)
    elif rank.first_tier != NIL:
        hit, beyond = store_hit(s, slot, base, limit)
    attention = max(attention, beyond)
    if hit <= local:
        base = hit = paged.resumed_at = gpu
    elif local > gpu:
        paged.fork = 0
    return (0, 0, attention) if hit <= rules.replay else (base, hit, attention)


@kernel
def _lay_out(s: PagedState, slot: int, local: int, total: int) -> None:
    """Set the block tables as they will be once the GPU hit is pinned."""
    role_id = s.ranks[s.requests[slot].rank].role
    role = s.roles[role_id]
    for group_id in range(role.groups):
        group, table = s.groups[role.first_group + group_id], block_table(s, slot, group_id)
        hit = local if group.cached and (group.kind != GroupKind.STATE or total == local) else 0
        first = first_needed(group, s.group_rules[role.first_group + group_id], total)
        table.first = 0 if group.kind == GroupKind.STATE else first
        table.allocated = max(table.first, ceil_div(hit, group.span))
        table.num_cached = max(first, hit // group.span)
        table.copy_on_write = hit % group.span != 0
        table.has_draft_states = False
        table.stored = table.moved_state = table.kept_until = 0
        if not s.paged_rules[role_id].host_stores_last_step:
            table.stored = max(0, total - 1) if group.kind == GroupKind.STATE else position_of(group, first)


@kernel
def _pin_gpu_hit(s: PagedState, slot: int, local: int, total: int, dry: bool) -> int:
    """Mirrors `KVCacheCoordinator.allocate_new_computed_blocks`."""
    rank = s.requests[slot].rank
    role_id = s.ranks[rank].role
    idle = 0
    for group_id in range(s.roles[role_id].groups):
        group_row = s.roles[role_id].first_group + group_id
        group = s.groups[group_row]
        base = first_needed(group, s.group_rules[group_row], total) * group.span
        table, namespace = block_table(s, slot, group_id), s.paged_schedulers[rank].gpu_namespace
        if group.kind != GroupKind.STATE or total == local:
            idle += pin_hit(s, table, role_id, group_id, namespace, slot, base, local, dry)
        elif dry:  # the engine counts the state that it hit even where a load replaces it
            idle += pin_hit(
                s, table, role_id, group_id, namespace, slot, 0, s.paged_requests[slot].resumed_at, dry
            )
    return idle


@kernel
def _state_is_pending(s: PagedState, slot: int, position: int) -> bool:
    """Whether the step being planned is the one that computes the state at which a hit ends."""
    rank = s.requests[slot].rank
    role, scheduler = s.roles[s.ranks[rank].role], s.paged_schedulers[rank]
    for group_id in range(1, role.groups):
        if s.groups[role.first_group + group_id].kind == GroupKind.STATE:
            state = point_extent(s, scheduler.gpu_namespace + group_id, slot, position)
            if state != NIL and s.extents[state].insert_order >= scheduler.first_insert_order:
                return True
    return False


@kernel
def _prompt_needs(s: PagedState, slot: int, start: int, spare: int) -> int:
    """The blocks that admission expects the rest of a prompt to take."""
    request = s.requests[slot]
    checkpoint = checkpoint_inside(s.paged_rules[s.ranks[request.rank].role], start, num_tokens(request))
    return blocks_needed(s, slot, num_tokens(request), spare, checkpoint, True)


@kernel
def _reserved(s: PagedState, rank: int) -> int:
    """What unfinished prefills and requests that wait for KV have yet to allocate. A load must leave room for it.

    Mirrors `Scheduler._inflight_prefill_reserved_blocks`.
    """
    role = s.roles[s.ranks[rank].role]
    blocks = spare = 0
    if role.drafts > 0 and s.paged_rules[s.ranks[rank].role].keeps_aligned_end:
        spare = 1 + 2 * role.drafts  # the slots of a first decode step, the new request's too
        for group_row in range(role.first_group, role.first_group + role.groups):
            if s.groups[group_row].kind != GroupKind.STATE:
                blocks += ceil_div(spare, s.groups[group_row].span) * s.groups[group_row].copies
    for queue in range(2):
        slot = s.waiting_for_kv[rank].head if queue == 0 else s.running[rank].head
        while slot != NIL:
            request = s.requests[slot]
            if not request.decoding:
                blocks += _prompt_needs(s, slot, request.computed, spare)
            slot = request.next
    return blocks


@kernel
def _missing_bytes(s: PagedState, slot: int, total: int, transfer: bool) -> int:
    """What each GPU has to receive, for the request to go on from `total`."""
    role = s.roles[s.ranks[s.requests[slot].rank].role]
    size_bytes = 0
    for group_id in range(role.groups):
        group = s.groups[role.first_group + group_id]
        if group.cached or transfer:
            missing = ceil_div(total, group.span) - block_table(s, slot, group_id).allocated
            size_bytes += (1 if group.kind == GroupKind.STATE else missing) * group.block_bytes * group.copies
    return size_bytes


@kernel
def _wait_for_kv(s: PagedState, slot: int, local: int, total: int) -> None:
    """Take blocks for a load or a transfer, and wait for it with no share of the token budget."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    transfer = request.peer != NIL and s.roles[rank.role].kind == RoleKind.DECODE
    size_bytes = _missing_bytes(s, slot, total, transfer)
    allocate_slots(s, slot, blocks_needed(s, slot, total, 0, 0, False), total, 0, 0)
    request.computed, request.ready_ps, s.paged_requests[slot].loading = total, NEVER, True
    lists.push_back(s.requests, s.waiting_for_kv[request.rank], slot)
    if transfer:
        await_transfer(s, slot, size_bytes)
    elif s.paged_rules[rank.role].host_mode != HostMode.NONE:
        rank.host_read += size_bytes
        links.add_to_batch(s.routes[rank.host_read_route], size_bytes, 0)
    else:
        request.ready_ps = start_load(s, slot, local, total, size_bytes)
        wake_at(s, rank.worker, request.ready_ps)


@kernel
def _run(s: PagedState, slot: int, start: int, end: int, checkpoint: int) -> None:
    """Allocate and cache the first chunk, [start, end), and join the batch."""
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    drafts = s.roles[role_id].drafts
    reach = max(end, request.computed)  # a replayed window lies inside the hit
    allocate_slots(
        s, slot, blocks_needed(s, slot, reach, drafts, checkpoint, False), reach, drafts, checkpoint
    )
    cache_blocks(s, slot, reach, num_tokens(request), checkpoint)
    lists.push_back(s.requests, s.running[request.rank], slot)
    request.computed = start
    s.paged_requests[slot].quiet_until = s.paged_requests[slot].plain_until = 0
    s.paged_requests[slot].in_flight = end - start if s.paged_rules[role_id].async_scheduling else 0
    if s.roles[role_id].kind == RoleKind.DECODE and start == request.prompt - 1:
        # The token after a transfer is computed as one more decode.
        request.context_ps = s.costs[role_id].decode_context * start
        add_decode(s.ranks[request.rank], request)
    else:
        add_prefill(s, slot, end - start)


@kernel
def admit(s: PagedState, slot: int, budget: int, throttled: bool) -> int:
    """Try to start a waiting request, or to have it wait for its KV."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank, scheduler = s.ranks[request.rank], s.paged_schedulers[request.rank]
    role, rules, pool = s.roles[rank.role], s.paged_rules[rank.role], s.pools[scheduler.gpu_pool]
    if paged.deferred_ps > s.run.now_ps:
        return Refusal.DEFERRED.value
    limit = num_tokens(request) - 1
    if rules.caches_after_prefill:
        pending = pending_from(s, slot)
        if pending < limit and rules.defers_shared_prefix:
            return Refusal.DEFERRED.value
        limit = min(limit, pending)
    local, total, attention = _look_up(s, slot, limit)
    if (rank.first_tier != NIL or rules.exclusive_host) and defers_load(s, slot, local, total):
        return Refusal.DEFERRED.value
    start = end = total
    checkpoint = spare = copied = 0
    waits_for_kv = total > local and not rules.store_copies_in_step
    if not waits_for_kv:
        copied = partial_hit(s, slot, total, limit) if rules.partial_hits else 0
        start, spare = max(0, total - rules.replay) + copied, role.drafts
        if rules.whole_prompts and budget < num_tokens(request) - start <= role.chunk:
            return Refusal.NOT_NOW.value  # only a preempted request can have outgrown a step
        end, checkpoint = chunk_end(s, slot, start, min(num_tokens(request), start + budget))
        if end == start or (throttled and start < num_tokens(request) - 1):
            return Refusal.NOT_NOW.value
    if rules.state_span > 0 and local > 0 and _state_is_pending(s, slot, local):
        return Refusal.NOT_NOW.value
    _lay_out(s, slot, local, total)
    whole = _prompt_needs(s, slot, total, 0)
    blocks = blocks_needed(s, slot, max(end, total), spare, checkpoint, False)
    if waits_for_kv and max(whole, blocks) <= pool.free:  # or else it is refused in any case
        blocks += _reserved(s, request.rank)
    blocks = max(whole, blocks)
    if rules.reserves_output:
        blocks = max(blocks, promised_blocks(s, slot))
    unwritten = pinned(s, s.backlogs[rank.unwritten])
    blocks += unwritten
    # Counting the hit's free blocks can be spared where even a hit of nothing but free blocks would fit.
    bound = ceil_div(local, s.groups[role.first_group].span) + rules.decode_slack
    if blocks + bound > pool.free and blocks + _pin_gpu_hit(s, slot, local, total, True) > pool.free:
        record_refusal(s, slot)
        if unwritten > 0:
            await_time(s, request.rank, next_end_ps(s, s.backlogs[rank.unwritten]))
        return Refusal.NO_BLOCKS.value

    lists.remove(s.requests, s.waiting[request.rank], slot)
    _pin_gpu_hit(s, slot, local, total, False)
    granule = max(rules.alignment, s.groups[role.first_group].span) * (1 + rules.drop_last_block)
    gpu = local + copied
    if rules.exclusive_host:
        moved = onboard(s, slot)
        if moved > 0:  # a prefix leaves the GPU from its end
            gpu = max(0, ceil_div(local, s.groups[role.first_group].span) - moved)
            gpu *= s.groups[role.first_group].span
    record_admission(s, slot, gpu, total + copied - gpu, attention, granule)
    paged.deferred_ps = paged.stagings = 0
    paged.newest_state, paged.first_computed = 0, max(total, attention)
    refresh_host(s, request.rank, slot, local - local % rules.scheduler_block)
    if rank.first_tier != NIL:
        open_request(s, slot, local, total)
    if waits_for_kv:
        _wait_for_kv(s, slot, local, total)
        return 0
    if total > local:
        start_load(s, slot, local, total, _missing_bytes(s, slot, total, False))
    release_host_hit(s, request.rank, s.host_hits[slot])
    request.computed = total
    _run(s, slot, start, end, checkpoint)
    return end - start


@kernel
def resume(s: PagedState, slot: int, budget: int, throttled: bool) -> int:
    """Try to start a request whose KV has arrived. Those blocks are cached in any case.

    Mirrors `Scheduler._update_waiting_for_remote_kv`.
    """
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    pool, drafts = s.pools[s.paged_schedulers[request.rank].gpu_pool], s.roles[role_id].drafts
    cache_blocks(s, slot, request.computed, num_tokens(request), 0)
    start = num_tokens(request) - 1
    if request.computed < num_tokens(request):
        start = max(0, request.computed - s.paged_rules[role_id].replay)
    end, checkpoint = chunk_end(s, slot, start, min(num_tokens(request), start + budget))
    if end == start or (throttled and start < num_tokens(request) - 1):
        return Refusal.NOT_NOW.value
    release_passed(s, slot, start, Order.TAIL_FIRST)
    whole = _prompt_needs(s, slot, start, 0)
    if max(whole, blocks_needed(s, slot, max(end, request.computed), drafts, checkpoint, False)) > pool.free:
        return Refusal.NO_BLOCKS.value
    lists.remove(s.requests, s.waiting_for_kv[request.rank], slot)
    _run(s, slot, start, end, checkpoint)
    return end - start if s.roles[role_id].kind != RoleKind.DECODE else max(end - start, 1 + drafts)
