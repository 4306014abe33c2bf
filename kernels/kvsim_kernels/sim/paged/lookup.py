"""The longest prefix from which a request can resume, in any one cache: the GPU pool, the host pool or the tiers.

It is the longest run of attention blocks, cut back to the last position at which every window group has its
window and every state group its state. If there is none the hit is empty, however much attention KV is there.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.cache.search import cached_run, last_cached
from kvsim_kernels.sim.cache.tiers import last_readable, readable_run
from kvsim_kernels.sim.history import Topic, remembered_prefix
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.block_tables import pin_point, pin_range
from kvsim_kernels.sim.paged.state import BlockTable, GroupRules, HostMode, PagedState
from kvsim_kernels.sim.positions import position_of, positions_in, token_end
from kvsim_kernels.sim.requests import num_tokens
from kvsim_kernels.sim.state import Group, GroupKind


@kernel
def window_hit(
    s: PagedState,
    group: Group,
    rules: GroupRules,
    namespace: int,
    slot: int,
    base: int,
    hit: int,
    alignment: int,
) -> int:
    """The last aligned position up to `hit` whose window is there, as far back as `base`.

    Mirrors `find_longest_cache_hit` of `SlidingWindowManager` and `ChunkedLocalAttentionManager`.
    """
    span = group.span
    if rules.chunked and hit > base:  # the start of a chunk needs nothing
        found = span * readable_run(
            s, namespace, group, slot, max(base, hit - hit % group.window) // span, hit // span
        )
        return max(found - found % alignment, base)
    while hit > base:
        end = hit // span + rules.shift
        start, end = position_of(group, max(base // span, end - rules.need)), position_of(group, end)
        missing = readable_run(s, namespace, group, slot, start, end)
        if missing == end:
            break
        found = last_readable(s, namespace, group, slot, positions_in(group, base), missing)
        hit = token_end(group, found - 1) - rules.shift * span
        hit -= hit % alignment
    return max(hit, base)


@kernel
def _state_hit(s: PagedState, namespace: int, slot: int, base: int, hit: int, alignment: int) -> int:
    """Mirrors `MambaManager.find_longest_cache_hit`."""
    while hit > base:
        found = last_readable(s, namespace, s.points, slot, base, hit)
        hit = found - found % alignment
        if hit == found:
            break
    return max(hit, base)


@kernel
def _attention_hit(
    s: PagedState, role: int, namespace: int, slot: int, base: int, limit: int, alignment: int
) -> int:
    """Mirrors `FullAttentionManager.find_longest_cache_hit`."""
    group = s.groups[s.roles[role].first_group]
    span = group.span
    hit = span * readable_run(s, namespace, group, slot, base // span, limit // span)
    if alignment < span:
        hit = last_readable(
            s, namespace + s.roles[role].groups, s.points, slot, hit, min(hit + span - 1, limit)
        )
    return hit


@kernel
def joint_hit(
    s: PagedState, role_id: int, namespace: int, slot: int, base: int, limit: int, alignment: int
) -> tuple[int, int]:
    """Where a hit that goes on from `base` ends, and where attention KV alone would end it. Both are tokens.

    Mirrors `HybridKVCacheCoordinator.find_longest_cache_hit`.
    """
    role = s.roles[role_id]
    if limit <= base or not role.prefix_caching:
        return base, base
    attention = _attention_hit(s, role_id, namespace, slot, base, limit, alignment)
    if s.group_rules[role.first_group].shift > 0:
        attention -= min(alignment, s.groups[role.first_group].span)
    attention = max(base, attention - attention % alignment)
    hit, agreed, group_id = attention, 1, 0
    while agreed < role.groups and hit > base:
        group_id = group_id % (role.groups - 1) + 1
        group, rules = s.groups[role.first_group + group_id], s.group_rules[role.first_group + group_id]
        found = hit
        if group.cached and group.kind == GroupKind.WINDOW:
            found = min(hit, (limit - rules.shift * group.span) // alignment * alignment)
            found = window_hit(s, group, rules, namespace + group_id, slot, base, found, alignment)
        elif group.cached:
            found = _state_hit(s, namespace + group_id, slot, base, hit, alignment)
        agreed = agreed + 1 if found == hit else 2
        hit = found
    return hit, attention


@kernel
def rank_topic(s: PagedState, rank: int) -> int:
    """The history of the prompts that one rank has computed. A lone rank's is that of all."""
    return Topic.COMPUTED.value if s.roles[s.ranks[rank].role].ranks == 1 else Topic.ON_RANK + rank


@kernel
def partial_hit(s: PagedState, slot: int, hit: int, limit: int) -> int:
    """The tokens past a hit of whole blocks that can be copied from a block which starts alike.

    That block leaves a cache just before the one under it, so it is taken to be there as long as that is. Mirrors
    `KVCacheBlock::findMatchingBlock`.
    """
    rank = s.requests[slot].rank
    seen = min(remembered_prefix(s, rank_topic(s, rank), slot, 0)[0], limit)
    return seen - hit if 0 < seen - hit < s.paged_rules[s.ranks[rank].role].alignment else 0


@kernel
def pin_hit(
    s: PagedState,
    table: BlockTable,
    role_id: int,
    group_id: int,
    namespace: int,
    slot: int,
    base: int,
    hit: int,
    dry: bool,
) -> int:
    """Pin what one group contributes to a hit over tokens [base, hit). A dry run counts its free blocks."""
    role = s.roles[role_id]
    group = s.groups[role.first_group + group_id]
    if hit <= base or not group.cached:
        return 0
    if group.kind == GroupKind.STATE:
        return pin_point(s, table, namespace + group_id, group.span, slot, hit, dry)
    start = base // group.span
    if group.kind == GroupKind.WINDOW:
        is_chunked = s.group_rules[role.first_group + group_id].chunked
        start = max(start, (hit - (hit % group.window if is_chunked else group.window - 1)) // group.span)
    start, end = position_of(group, start), positions_in(group, hit)
    idle = pin_range(s, table, namespace + group_id, group, slot, start, end, dry)
    if hit % group.span != 0:
        idle += _pin_tail(s, table, namespace, role.groups, group, slot, hit, dry)
    return idle


@kernel
def _pin_tail(
    s: PagedState,
    table: BlockTable,
    namespace: int,
    groups: int,
    group: Group,
    slot: int,
    hit: int,
    dry: bool,
) -> int:
    """Pin the attention block in which a hit ends: the one that the lookup found, whose hash ends there or later."""
    span = group.span
    block, limit = hit // span, num_tokens(s.requests[slot]) - 1
    if (block + 1) * span <= limit and cached_run(s, namespace, group, slot, block, block + 1) > block:
        return pin_range(s, table, namespace, group, slot, block, block + 1, dry)
    position = last_cached(
        s, namespace + groups, s.points, slot, hit - 1, max(hit, min((block + 1) * span - 1, limit))
    )
    if position < hit:  # only a lookup that ran past `limit` can have found the whole block
        return pin_range(s, table, namespace, group, slot, block, block + 1, dry)
    return pin_point(s, table, namespace + groups, span, slot, position, dry)


@kernel
def cached_prefix(s: PagedState, rank: int, slot: int) -> tuple[int, int]:
    role, scheduler = s.ranks[rank].role, s.paged_schedulers[rank]
    group = s.groups[s.roles[role].first_group]
    blocks = (s.requests[slot].prompt - 1) // group.span
    gpu = host = cached_run(s, scheduler.gpu_namespace, group, slot, 0, blocks)
    if s.paged_rules[role].host_mode != HostMode.NONE:
        host = cached_run(s, scheduler.host_namespace, group, slot, gpu, blocks)
    else:
        tier_id = s.ranks[rank].first_tier
        while tier_id != NIL:
            if not tiers.store_of(s, tier_id).shared:
                host = max(host, tiers.match(s, tier_id, False, slot, gpu, blocks))
            tier_id = s.tiers[tier_id].below
    return gpu * group.span, (host - gpu) * group.span
