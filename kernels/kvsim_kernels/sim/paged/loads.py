"""Bringing a request's hit from the tiers to the GPU.

A hit that needs a disk is *staged* where the disk cannot reach the GPU: the request stays in the queue with no GPU
blocks, others pass it, and once the data is in DRAM it is looked up and loaded like any other. The DRAM's room caps
such a hit. Under a connector that copies inside the step, the whole batch waits for both reads instead.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.cache.search import oldest_copy
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.lookup import joint_hit
from kvsim_kernels.sim.paged.state import PagedState, await_time
from kvsim_kernels.sim.paths import key_before
from kvsim_kernels.sim.positions import position_of
from kvsim_kernels.sim.requests import record_disk_hit
from kvsim_kernels.sim.state import GroupKind

# What was staged can be lost again while the request queues. The engine then asks again without end, and can livelock.
_MOST_STAGINGS = 16


@kernel
def _find(s: PagedState, slot: int, base: int, limit: int) -> tuple[int, int]:
    """As `joint_hit`, over all tiers. Sets the request's `near_to` and `reads_below`."""
    rank, paged = s.ranks[s.requests[slot].rank], s.paged_requests[slot]
    rules, tier_id = s.paged_rules[rank.role], rank.first_tier
    store, below_id = tiers.store_of(s, tier_id), s.tiers[tier_id].below
    alignment = rules.alignment if store.chunk <= rules.scheduler_block else store.chunk
    first = base - base % store.chunk
    looks_twice = below_id != NIL and s.tiers[below_id].staged and not rules.store_copies_in_step
    start = first if rules.store_continues_hit or rules.store_trusts_gpu_hit or looks_twice else 0
    near, attention = joint_hit(s, rank.role, tiers.view_of(tier_id, False), slot, start, limit, alignment)
    paged.near_to = near
    if below_id == NIL:
        return near, attention
    below = s.tiers[below_id]
    is_staged = paged.stagings > 0 and paged.staged_from <= base and not below.promotes
    if is_staged:
        limit = min(limit, paged.staged_to)
    elif below.staged and paged.stagings == _MOST_STAGINGS:
        return near, attention
    elif below.staged and not s.tiers[tier_id].whole_batches:
        group = s.groups[store.first_group]
        limit = min(limit, first + tiers.room_bytes(s, tier_id) // group.store_bytes * group.span)
    namespace = tiers.view_of(tier_id, True)
    if store.appends_head_first:  # its lookup leaves DRAM at the first miss, and does not come back
        namespace, start = tiers.view_of(below_id, False), near
    whole, further = joint_hit(s, rank.role, namespace, slot, start, limit, alignment)
    if whole > near and s.tiers[tier_id].whole_batches and not is_staged:
        if tiers.missing_bytes(s, tier_id, slot, first, whole) > tiers.room_bytes(s, tier_id):
            return near, attention
    paged.reads_below = whole > near and not is_staged
    return max(near, whole), max(attention, further)


@kernel
def store_hit(s: PagedState, slot: int, base: int, limit: int) -> tuple[int, int]:
    """What the tiers can load for a request whose GPU hit ends at `base`, as `_find`. Sets its `found_to`."""
    rank, paged = s.ranks[s.requests[slot].rank], s.paged_requests[slot]
    role, rules = s.roles[rank.role], s.paged_rules[rank.role]
    is_whole = rules.store_serves_whole_prompt and role.groups == 1 and role.drafts == 0
    paged.found_to, attention = _find(s, slot, base, limit + is_whole)
    chunk = tiers.store_of(s, rank.first_tier).chunk
    if rules.store_continues_hit and chunk > rules.scheduler_block and paged.found_to - base < chunk:
        return base, min(attention, limit)  # the OffloadingConnector loads no less than a chunk
    return min(paged.found_to, limit), min(attention, limit)


@kernel
def _gather_attention(s: PagedState, slot: int, local: int, total: int) -> int:
    """Whole chunks are read. Returns the tokens of [local, total) among them."""
    rank, paged = s.ranks[s.requests[slot].rank], s.paged_requests[slot]
    tier_id, store = rank.first_tier, tiers.store_of(s, rank.first_tier)
    group, span = s.groups[store.first_group], s.groups[store.first_group].span
    first, end = (local - local % store.chunk) // span, paged.found_to // span
    if store.appends_head_first:
        tiers.gather_all(s, tier_id, slot, max(first, paged.near_to // span), end)
        return min(total, end * span) - max(local, paged.near_to - paged.near_to % span)
    tiers.gather(s, tier_id, slot, 0, group, first, local // span)
    tokens = span * tiers.gather(s, tier_id, slot, 0, group, local // span, total // span)
    return tokens + total % span * tiers.gather(s, tier_id, slot, 0, group, total // span, end)


@kernel
def _gather(s: PagedState, slot: int, base: int, hit: int) -> None:
    """Batch the reads of all that a hit over tokens [base, hit) needs from below the first store."""
    request, found_to = s.requests[slot], s.paged_requests[slot].found_to
    rank = s.ranks[request.rank]
    tier_id, role, rules = rank.first_tier, s.roles[rank.role], s.paged_rules[rank.role]
    store, span = tiers.store_of(s, tier_id), s.groups[role.first_group].span
    first, promotes = base - base % store.chunk, s.tiers[s.tiers[tier_id].below].promotes
    # The OffloadingConnector does not hold the part that it found in DRAM. That is the next to be evicted, so the
    # room for the rest is often made at its cost, and it is then read too.
    loses_own = promotes and rules.store_continues_hit and role.groups == 1
    if promotes and not loses_own and not store.appends_head_first:
        tiers.touch_path(s, tier_id, slot, first, hit)
    tokens = more = _gather_attention(s, slot, base, hit)
    while loses_own and more > 0 and tokens < hit - base:
        more = _gather_attention(s, slot, base, hit)
        tokens += more
    request.disk_tokens += tokens
    if found_to % span != 0:
        request.disk_tokens += (
            hit % span * tiers.gather(s, tier_id, slot, role.groups, s.points, hit - 1, hit)
        )
    base = first
    for group_id in range(1, role.groups):
        group = s.groups[role.first_group + group_id]
        if group.cached and group.kind == GroupKind.STATE:
            tiers.gather(s, tier_id, slot, group_id, s.points, hit - 1, hit)
        elif group.cached:
            window = s.group_rules[role.first_group + group_id]
            first = (
                max(base, hit - (hit % group.window if window.chunked else group.window - 1)) // group.span
            )
            end = hit // group.span + window.shift * (not window.chunked)
            tiers.gather(
                s, tier_id, slot, group_id, group, position_of(group, first), position_of(group, end)
            )


@kernel
def _ends_on_host(s: PagedState, slot: int, hit: int) -> bool:
    """For an exclusive host pool. A prefix leaves the GPU from its end."""
    request = s.requests[slot]
    scheduler = s.paged_schedulers[request.rank]
    span = s.groups[s.roles[s.ranks[request.rank].role].first_group].span
    blocks = hit // span
    last = oldest_copy(s, scheduler.gpu_namespace, key_before(s, slot, blocks * span), blocks - 1, blocks)[0]
    return last != NIL and s.extents[last].pool == scheduler.host_pool


@kernel
def defers_load(s: PagedState, slot: int, local: int, total: int) -> bool:
    """Have a request wait in the queue, if its hit has to be staged, or if its latency would stall a whole step."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    rules, tier_id = s.paged_rules[rank.role], rank.first_tier
    reads_below = paged.reads_below and total > local
    ready_ps = s.run.now_ps
    if rules.exclusive_host:
        latency_ps = s.routes[rank.host_read_route].latency_ps
        ready_ps += latency_ps * (latency_ps > 0 and paged.deferred_ps == 0 and _ends_on_host(s, slot, local))
    elif rules.store_copies_in_step:
        ready_ps += tiers.latency_ps(s, tier_id, reads_below) * (total > local and paged.deferred_ps == 0)
    elif reads_below and s.tiers[s.tiers[tier_id].below].staged:
        _gather(s, slot, local, total)
        paged.stagings, paged.staged_from, paged.staged_to = paged.stagings + 1, local, paged.found_to
        ready_ps = tiers.send_gathered(s, tier_id, rank, False)[0]
        ready_ps = max(ready_ps + tiers.latency_ps(s, s.tiers[tier_id].below, True), s.run.now_ps + 1)
    if ready_ps == s.run.now_ps:
        return False
    paged.deferred_ps = ready_ps
    s.rows[request.row].load_wait_ps += ready_ps - s.run.now_ps
    await_time(s, request.rank, ready_ps)
    return True


@kernel
def start_load(s: PagedState, slot: int, local: int, total: int, size_bytes: int) -> int:
    """Read a hit of `size_bytes` on each GPU. Returns when it has arrived, unless the step waits for it."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    tier_id, blocking = rank.first_tier, s.paged_rules[rank.role].store_copies_in_step
    end_ps, blocked_ps = s.run.now_ps, rank.blocked_ps
    if s.tiers[tier_id].is_disk:
        request.disk_tokens += total - local
    if paged.reads_below:
        _gather(s, slot, local, total)
        end_ps, below_bytes = tiers.send_gathered(s, tier_id, rank, blocking)
        size_bytes -= 0 if s.tiers[s.tiers[tier_id].below].staged else below_bytes
    end_ps = max(end_ps, tiers.read(s, tier_id, rank, size_bytes, blocking))
    end_ps += tiers.latency_ps(s, tier_id, paged.reads_below)
    s.rows[request.row].load_wait_ps += rank.blocked_ps - blocked_ps if blocking else end_ps - s.run.now_ps
    record_disk_hit(s, slot)
    return end_ps
