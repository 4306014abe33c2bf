"""The longest prefix from which a request can resume, in any one cache: the GPU pool, the host tier or a store.

It is the longest run of attention blocks, cut back to the last position at which every window group has its
window and every state group its state. If there is none the hit is empty, however much attention KV is there.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.tiers import cached_run, last_cached
from kvsim_kernels.sim.paged.block_tables import claim_point, claim_range
from kvsim_kernels.sim.paged.state import GroupRules, Holding, Tier, VllmState
from kvsim_kernels.sim.state import NIL, Group, GroupKind


@kernel
def window_hit(
    s: VllmState, group: Group, rules: GroupRules, shelf: int, slot: int, base: int, hit: int, alignment: int
) -> int:
    """The last aligned position up to `hit` whose window is there, as far back as `base`."""
    span = group.span
    while hit > base:
        end = hit // span + rules.shift
        start = max(base // span, end - rules.need)
        missing = cached_run(s, shelf, span, slot, start, end)
        if missing == end:
            break
        hit = (last_cached(s, shelf, span, slot, base // span, missing) - rules.shift) * span
        hit -= hit % alignment
    return max(hit, base)


@kernel
def _state_hit(s: VllmState, shelf: int, slot: int, base: int, hit: int, alignment: int) -> int:
    while hit > base:
        found = last_cached(s, shelf, 1, slot, base, hit)
        hit = found - found % alignment
        if hit == found:
            break
    return max(hit, base)


@kernel
def _attention_hit(
    s: VllmState, role: int, shelf: int, slot: int, base: int, limit: int, alignment: int
) -> int:
    span = s.groups[s.roles[role].first_group].span
    hit = span * cached_run(s, shelf, span, slot, base // span, limit // span)
    if alignment < span:
        hit = last_cached(s, shelf + s.roles[role].groups, 1, slot, hit, min(hit + span - 1, limit))
    return hit


@kernel
def joint_hit(
    s: VllmState, role_at: int, shelf: int, slot: int, base: int, limit: int, alignment: int
) -> tuple[int, int]:
    """Where a hit that goes on from `base` ends, and where attention KV alone would end it. Both are tokens."""
    role = s.roles[role_at]
    if limit <= base or not role.prefix_caching:
        return base, base
    attention = _attention_hit(s, role_at, shelf, slot, base, limit, alignment)
    if s.group_rules[role.first_group].shift > 0:
        attention -= min(alignment, s.groups[role.first_group].span)
    attention = max(base, attention - attention % alignment)
    hit, agreed, at = attention, 1, 0
    while agreed < role.groups and hit > base:
        at = at % (role.groups - 1) + 1
        group, rules = s.groups[role.first_group + at], s.group_rules[role.first_group + at]
        found = hit
        if group.cached and group.kind == GroupKind.WINDOW:
            found = min(hit, (limit - rules.shift * group.span) // alignment * alignment)
            found = window_hit(s, group, rules, shelf + at, slot, base, found, alignment)
        elif group.cached:
            found = _state_hit(s, shelf + at, slot, base, hit, alignment)
        agreed = agreed + 1 if found == hit else 2
        hit = found
    return hit, attention


@kernel
def claim_hit(
    s: VllmState, table: Holding, role_at: int, at: int, shelf: int, slot: int, base: int, hit: int, dry: bool
) -> int:
    """Pin what group `at` contributes to a hit over tokens [base, hit). A dry run counts its free blocks."""
    role = s.roles[role_at]
    group = s.groups[role.first_group + at]
    if hit <= base or not group.cached:
        return 0
    if group.kind == GroupKind.STATE:
        return claim_point(s, table, shelf + at, group.span, slot, hit, dry)
    start = base // group.span
    if group.kind == GroupKind.WINDOW:
        start = max(start, (hit - group.window + 1) // group.span)
    idle = claim_range(s, table, shelf + at, group.span, slot, start, hit // group.span, dry)
    if hit % group.span != 0:
        idle += _claim_tail(s, table, shelf, role.groups, group.span, slot, hit, dry)
    return idle


@kernel
def _claim_tail(
    s: VllmState, table: Holding, shelf: int, groups: int, span: int, slot: int, hit: int, dry: bool
) -> int:
    """Pin the attention block in which a hit ends: the one that the attention lookup found, keyed at or past it."""
    block, limit = hit // span, s.requests[slot].prompt + s.requests[slot].generated - 1
    if (block + 1) * span <= limit and cached_run(s, shelf, span, slot, block, block + 1) > block:
        return claim_range(s, table, shelf, span, slot, block, block + 1, dry)
    position = last_cached(s, shelf + groups, 1, slot, hit - 1, max(hit, min((block + 1) * span - 1, limit)))
    if position < hit:  # only a lookup that ran past `limit` can have found the whole block
        return claim_range(s, table, shelf, span, slot, block, block + 1, dry)
    return claim_point(s, table, shelf + groups, span, slot, position, dry)


@kernel
def cached_prefix(s: VllmState, rank: int, slot: int) -> tuple[int, int]:
    role, engine = s.ranks[rank].role, s.vllm_engines[rank]
    span = s.groups[s.roles[role].first_group].span
    blocks = (s.requests[slot].prompt - 1) // span
    gpu = host = cached_run(s, engine.gpu_shelf, span, slot, 0, blocks)
    if s.rules[role].tier != Tier.NONE:
        host = cached_run(s, engine.host_shelf, span, slot, gpu, blocks)
    elif s.ranks[rank].store != NIL and not s.stores[s.ranks[rank].store].shared:
        host = cached_run(s, s.stores[s.ranks[rank].store].first_shelf, span, slot, gpu, blocks)
    return gpu * span, (host - gpu) * span
