"""What the policies of a rank's pools and stores do when a request arrives, and when it is admitted.

There are no timers. Time-outs take effect in the first step that is planned after an arrival, before any lookup.
That step is never inside a jump, so jumps stay exact.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import round_down
from kvsim_kernels.sim.cache import eviction, ghosts, stores
from kvsim_kernels.sim.cache.extents import Pool
from kvsim_kernels.sim.cache.foresight import present
from kvsim_kernels.sim.cache.order import is_recent
from kvsim_kernels.sim.cache.policy import Level, Policy, Rule, group_of, is_pinned, rank_of, unpinned
from kvsim_kernels.sim.cache.pool import cut_at, drop, pin, release_ranked, set_rank
from kvsim_kernels.sim.cache.search import search_start
from kvsim_kernels.sim.cache.stores import Stores
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_start
from kvsim_kernels.sim.positions import positions_in

_WAITING_PER_REVIEW = (
    64  # all that waiting requests need is overdue, so a long queue is gone through less often
)


@kernel
def _expire(s: Stores, level: Level, pool: Pool, policy: Policy) -> None:
    while policy.oldest != NIL and s.standings[policy.oldest].used_ps < s.run.now_ps - policy.ttl_ps:
        extent_id = policy.oldest
        extent = s.extents[extent_id]
        if policy.keeps_expired:
            set_rank(s, extent_id, unpinned(s.standings[extent_id].rank))
            continue
        blocks = drop(s, pool, extent_id, extent.end - extent.start)
        if level.store == NIL:
            pool.uncached_free += blocks
        else:
            s.stores[level.store].used_bytes -= blocks * stores.block_bytes(
                s, s.stores[level.store], extent.namespace
            )


@kernel
def looks_again(s: Stores, policy: Policy) -> bool:
    """Whether it is time to see if what was due has been served elsewhere, or from another level, or is late."""
    policy.reviews += 1
    if policy.rule != Rule.NEXT_USE or policy.reviews * _WAITING_PER_REVIEW < s.outlook.waiting:
        return False
    policy.reviews = 0
    return True


@kernel
def _reappraise_overdue(s: Stores, pool: Pool) -> None:
    overdue, taken = rank_of(-present(s), False), NIL
    while s.standings[pool.tail].is_ranked and s.standings[pool.tail].rank >= overdue:
        extent_id = pool.tail
        pin(s, extent_id)
        s.extents[extent_id].below, taken = taken, extent_id
    while taken != NIL:
        extent_id, taken = taken, s.extents[taken].below
        release_ranked(s, extent_id, True, s.run.now_ps)


@kernel
def review(s: Stores, rank: int) -> None:
    for level_id in range(s.first_level[rank], s.first_level[rank + 1]):
        level = s.levels[level_id]
        pool = s.pools[level.pool]
        if pool.policy == NIL:
            continue
        policy = s.policies[pool.policy]
        if level.store != NIL:
            stores.end_leases(s, s.stores[level.store])
        elif policy.rule == Rule.ADAPTIVE:
            ghosts.end_returns(s, policy)
        _expire(s, level, pool, policy)
        if looks_again(s, policy):
            _reappraise_overdue(s, pool)


@kernel
def _count(s: Stores, namespace: int, key: int, start: int, end: int, owner: int) -> None:
    cut_at(s, namespace, key, start)
    cut_at(s, namespace, key, end)
    extent_id = search_start(s, namespace, key, end)
    while extent_id != NIL and s.extents[extent_id].end > start:
        extent, standing = s.extents[extent_id], s.standings[extent_id]
        if extent.start < end and not extent.is_alias:
            policy_id = s.pools[extent.pool].policy
            standing.hits = min(standing.hits + 1, s.namespaces[namespace].most_hits)
            if standing.is_ranked and s.policies[policy_id].rule != Rule.ADAPTIVE:
                rank = standing.rank
                if s.policies[policy_id].rule != Rule.NEXT_USE:
                    rank = eviction.rank_by_standing(s, policy_id, extent_id, extent.end, is_pinned(rank))
                if rank != standing.rank:
                    set_rank(s, extent_id, rank)
            elif standing.is_ranked and owner != NIL and is_recent(standing):
                standing.owner = owner
        s.run.extent_operations += 1
        extent_id = extent.lower


@kernel
def _count_path(s: Stores, namespace: int, slot: int, start: int, end: int, owner: int) -> None:
    group, unit = group_of(s, s.namespaces[namespace]), s.namespaces[namespace].keyed_tokens
    for segment_id in range(s.requests[slot].depth - 1):
        part = segment(s, slot, segment_id)
        low = positions_in(group, max(start, round_down(segment_start(s, slot, segment_id), unit)))
        high = positions_in(group, min(end, round_down(part.end, unit)))
        if low < high:
            _count(s, namespace, part.key, low, high, owner)


@kernel
def count_hits(s: Stores, slot: int, gpu_hit: int, host_hit: int) -> None:
    """All that a rank's caches have of a prompt gets a hit, at its first admission. ARC acts on it at the next use."""
    request = s.requests[slot]
    for level_id in range(s.first_level[request.rank], s.first_level[request.rank + 1]):
        level = s.levels[level_id]
        loads = host_hit > 0 and s.policies[s.pools[level.pool].policy].follows_requests
        for namespace in range(level.first_namespace, level.first_namespace + level.namespaces):
            if s.namespaces[namespace].most_hits > 0:
                start = gpu_hit * loads
                if loads and namespace == level.first_namespace:
                    start += host_hit
                    _count_path(s, namespace, slot, gpu_hit, start, slot)
                _count_path(s, namespace, slot, start, request.prompt, NIL)


@kernel
def reorders(s: Stores, rank: int) -> bool:
    """Whether one of a rank's policies may put a release ahead of what is there, so that no jump can put it off."""
    for level_id in range(s.first_level[rank], s.first_level[rank + 1]):
        if s.policies[s.pools[s.levels[level_id].pool].policy].reorders:
            return True
    return False
