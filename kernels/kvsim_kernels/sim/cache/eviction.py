"""A pool's policy at work: what an extent is worth when it is released, and which extent leaves next."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import round_down, round_up
from kvsim_kernels.sim.cache import ghosts, order
from kvsim_kernels.sim.cache.extents import Caches, Pool
from kvsim_kernels.sim.cache.foresight import NEVER_DUE, SCRATCH_SLOT, UNCLAIMED, lay_found_path, next_use
from kvsim_kernels.sim.cache.policy import Rule, group_of, is_pinned, rank_of, value_of
from kvsim_kernels.sim.cache.search import last_cached, older_copy, search_start
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import ENDLESS, segment
from kvsim_kernels.sim.state import NEVER, PS_PER_S


@kernel
def _due(s: Caches, extent_id: int, spares_copies: bool) -> tuple[float, int]:
    """When an extent's first block is next needed, and the block up to which the same holds.

    A request needs only the last checkpoint on its path, and only one copy of a block.
    """
    extent = s.extents[extent_id]
    namespace, until = s.namespaces[extent.namespace], extent.end
    group = group_of(s, namespace)
    if spares_copies:
        is_spare, end = older_copy(s, extent_id, extent.start)
        until = min(until, end)
        if is_spare:
            return NEVER_DUE, until
    due, reach = next_use(s, extent.key, round_up((extent.start + 1) * group.span, namespace.keyed_tokens))
    until = min(until, round_down(reach, namespace.keyed_tokens) // group.span)
    if namespace.checkpoint > 0 and due < UNCLAIMED:
        end = lay_found_path(s) // group.span
        needed = (
            last_cached(s, extent.namespace, group, SCRATCH_SLOT, extent.start, end) - namespace.checkpoint
        )
        if extent.start < needed:
            return UNCLAIMED, min(until, needed)
    return due, until


@kernel
def value_of_due(due: float, used_ps: int) -> float:
    return -due + (used_ps / PS_PER_S if due == UNCLAIMED else 0.0)


@kernel
def rank_by_standing(s: Caches, policy_id: int, extent_id: int, end: int, pins: bool) -> int:
    """The rank of an extent's blocks up to `end`."""
    extent, standing = s.extents[extent_id], s.standings[extent_id]
    span = group_of(s, s.namespaces[extent.namespace]).span
    value = value_of(
        s,
        policy_id,
        standing.used_ps,
        standing.created_ps,
        standing.hits,
        extent.start * span,
        end * span,
        standing.hint,
        extent.key >= 0,
    )
    return rank_of(value, pins)


@kernel
def appraise(s: Caches, policy_id: int, extent_id: int, used_ps: int) -> int:
    """Rank the first blocks of an extent that has been used. Returns where those that have one future end."""
    policy, standing = s.policies[policy_id], s.standings[extent_id]
    due, until = NEVER_DUE, s.extents[extent_id].end
    if policy.foresees:
        due, until = _due(s, extent_id, policy.rule == Rule.NEXT_USE and policy.holds_copies)
    standing.used_ps, standing.hint, standing.owner = (
        used_ps * policy.reads_time,
        due < UNCLAIMED,
        policy.writer,
    )
    if policy.rule == Rule.NEXT_USE:
        standing.rank = rank_of(value_of_due(due, used_ps), False)
    else:
        standing.rank = rank_by_standing(s, policy_id, extent_id, until, standing.hint and policy.ttl_ps > 0)
    return until


@kernel
def break_tie(s: Caches, policy_id: int, extent_id: int) -> None:
    """Equals leave in the order of their release. What one request will need leaves from its end."""
    policy, extent, standing = s.policies[policy_id], s.extents[extent_id], s.standings[extent_id]
    if policy.rule == Rule.NEXT_USE and standing.hint:
        extent.tail_first, standing.tie = True, -((extent.namespace << 32) + extent.end)
    else:
        standing.tie = policy.clock
        policy.clock += extent.end - extent.start


@kernel
def follows_on(s: Caches, first: int, second: int) -> bool:
    """Whether a ranked extent could take in the one behind it, as far as its policy can tell them apart."""
    one, other, extent = s.standings[first], s.standings[second], s.extents[first]
    is_next = one.is_ranked and one.rank == other.rank and one.tie + extent.end - extent.start == other.tie
    return is_next and one.used_ps == other.used_ps and one.hint == other.hint and one.owner == other.owner


@kernel
def _deepest_owned(s: Caches, oldest: int) -> int:
    """A running request ages as its oldest chunk, but gives up its deepest. Mirrors `ARCCachePolicy.evict`."""
    slot, namespace = s.standings[oldest].owner, s.extents[oldest].namespace
    for segment_id in range(s.requests[slot].depth - 1, -1, -1):
        key = segment(s, slot, segment_id).key
        extent_id = search_start(s, namespace, key, ENDLESS)
        while extent_id != NIL:
            extent, standing = s.extents[extent_id], s.standings[extent_id]
            is_alike = (
                standing.is_ranked and standing.owner == slot and standing.rank == s.standings[oldest].rank
            )
            if is_alike:
                return extent_id
            extent_id = extent.lower
    return oldest


@kernel
def adaptive_victim(s: Caches, pool: Pool) -> tuple[int, int]:
    """ARC's next victim, and the most blocks that it takes before it chooses again."""
    policy, head = s.policies[pool.policy], s.standings[pool.head]
    if not (head.is_ranked and order.is_recent(head)):
        return pool.head, NEVER
    frequent = s.extents[order.last_up_to(s, pool, head.rank, NEVER)].next
    excess = NEVER
    if frequent != NIL and is_pinned(s.standings[frequent].rank) == is_pinned(head.rank):
        excess = policy.recent_blocks - (int(policy.target) - 1) * policy.unit_blocks
        if excess <= 0:
            return frequent, NEVER
    return (pool.head if head.owner == NIL else _deepest_owned(s, pool.head)), excess


@kernel
def leave_ghost(s: Caches, pool: Pool, extent_id: int, blocks: int) -> None:
    """ARC remembers the first `blocks` of an extent, which are about to leave."""
    policy, extent = s.policies[pool.policy], s.extents[extent_id]
    start = extent.end - blocks if extent.tail_first else extent.start
    for ghosts_id in range(policy.first_ghosts, policy.first_ghosts + 2):  # another copy may have left one
        ghosts.forget(s, s.ghosts[ghosts_id], extent.namespace, extent.key, start, start + blocks)
    own = s.ghosts[policy.first_ghosts + 1 - order.is_recent(s.standings[extent_id])]
    ghosts.remember(s, own, extent.namespace, extent.key, start, start + blocks, extent.tail_first, 0)
