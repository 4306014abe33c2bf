"""Which rank of a role a request goes to.

A router chooses among *targets*: single ranks, or, if it is not DP-aware, whole workers, whose engine then
picks the rank. A target is named by its first rank.
"""

from enum import IntEnum

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.engines import Engines, cached_prefix
from kvsim_kernels.sim.history import Topic, remember, remember_prompt, remembered_prefix
from kvsim_kernels.sim.requests import book, unshared_tokens
from kvsim_kernels.sim.state import NEVER, Role, RoleKind

# vLLM's balancer counts a waiting request this much more for each unit of KV use above the onset.
_QUEUE_PENALTY = 6.0
_PENALTY_ONSET = 0.5


class Policy(IntEnum):
    ROUND_ROBIN = 0
    RANDOM = 1
    CONSISTENT_HASH = 2
    LEAST_LOADED = 3
    LEAST_TOKENS = 4
    CACHE_AWARE = 5
    KV_COST = 6
    QUEUE_WEIGHTED = 7  # vLLM's own balancer


class Router(Record):
    policy: int
    target_ranks: int
    rank_policy: int  # how a worker that is a target picks its rank
    affinity_ps: int
    affinity_from_send: bool
    kv_events: bool
    guess_ttl_ps: int
    prefill_load_scale: float
    overlap_credit: float
    host_credit: float
    cache_threshold: float
    balance_absolute: int
    balance_relative: float
    choices: int


class Routing(Engines):
    routers: Table[Router]  # for each role


@kernel
def _overlap(s: Routing, router: Router, role: int, rank: int, slot: int) -> float:
    """The tokens of a prompt that a KV router takes a rank to have."""
    if router.kv_events:
        gpu, host = cached_prefix(s, rank, slot)
        return router.overlap_credit * gpu + router.host_credit * host
    tokens, last_rank = remembered_prefix(s, Topic.ROUTED + role, slot, s.run.now_ps - router.guess_ttl_ps)
    return router.overlap_credit * tokens if last_rank == rank else 0.0


@kernel
def _kv_cost(s: Routing, router: Router, role_id: int, target: int, slot: int) -> float:
    """Dynamo's: the prefill that a target would have ahead of it, and the tokens that it would hold."""
    role_kind, prompt = s.roles[role_id].kind, s.requests[slot].prompt
    held = queued = 0
    added, overlap = prompt, 0.0
    for rank_id in range(target, target + router.target_ranks):
        rank = s.ranks[rank_id]
        held += rank.active_tokens
        queued += rank.queued_prefill
        added = min(added, unshared_tokens(s, rank, slot))
        if role_kind != RoleKind.DECODE:
            overlap = max(overlap, _overlap(s, router, role_id, rank_id, slot))
    cost = float(held + added) if role_kind != RoleKind.PREFILL else 0.0
    if role_kind != RoleKind.DECODE:
        cost += router.prefill_load_scale * max(0.0, queued + prompt - overlap)
    return cost


@kernel
def _load(s: Routing, policy: int, target: int, ranks: int) -> float:
    load = 0.0
    for rank_id in range(target, target + ranks):
        rank = s.ranks[rank_id]
        load += rank.active_tokens if policy == Policy.LEAST_TOKENS else rank.active_requests
        if policy == Policy.QUEUE_WEIGHTED:
            queued = s.waiting[rank_id].count + s.waiting_for_kv[rank_id].count
            load += queued * _QUEUE_PENALTY * max(0.0, rank.reported_usage - _PENALTY_ONSET)
    return load


@kernel
def _cheapest(
    s: Routing, policy: int, slot: int, first: int, ranks: int, target_ranks: int, turn: int
) -> int:
    """The target with the lowest load or cost among `ranks` ranks. A tie goes to the first, counted from `turn`."""
    role_id = s.ranks[first].role
    best, lowest = 0, 0.0
    for step in range(ranks // target_ranks):
        target = first + (turn + step) * target_ranks % ranks
        if policy == Policy.KV_COST:
            cost = _kv_cost(s, s.routers[role_id], role_id, target, slot)
        else:
            cost = _load(s, policy, target, target_ranks)
        if step == 0 or cost < lowest:
            best, lowest = target, cost
    return best


@kernel
def _unbalanced(s: Routing, router: Router, role: Role) -> bool:
    least, most = float(NEVER), 0.0
    for target in range(role.first_rank, role.first_rank + role.ranks, router.target_ranks):
        load = _load(s, router.policy, target, router.target_ranks)
        least, most = min(least, load), max(most, load)
    return most - least > router.balance_absolute and most > least * router.balance_relative


@kernel
def _choose(s: Routing, router: Router, role_id: int, slot: int) -> int:
    role, request = s.roles[role_id], s.requests[slot]
    targets = role.ranks // router.target_ranks
    router.choices += 1
    if router.policy == Policy.ROUND_ROBIN:
        return role.first_rank + (router.choices - 1) % targets * router.target_ranks
    if router.policy == Policy.RANDOM or router.policy == Policy.CONSISTENT_HASH:
        draw = router.choices if router.policy == Policy.RANDOM else request.conversation
        return role.first_rank + mix(mix(draw, role_id), s.run.random) % targets * router.target_ranks
    if router.policy == Policy.CACHE_AWARE and not _unbalanced(s, router, role):
        # This router remembers what it sent where, and never hears of an eviction.
        tokens, rank = remembered_prefix(s, Topic.ROUTED + role_id, slot, 0)
        if tokens > router.cache_threshold * request.prompt:
            return rank - (rank - role.first_rank) % router.target_ranks
    turn = 0 if router.policy == Policy.CACHE_AWARE else router.choices
    return _cheapest(s, router.policy, slot, role.first_rank, role.ranks, router.target_ranks, turn)


@kernel
def _bound_target(s: Routing, router: Router, role_id: int, slot: int) -> int:
    """The target of the request's conversation, which is chosen anew if its affinity has lapsed."""
    request = s.requests[slot]
    binding = remember(s, Topic.BOUND + role_id, request.conversation, request.lane)
    if binding.end == 0 or s.run.now_ps - binding.time_ps > router.affinity_ps:
        binding.end, binding.rank = 1, _choose(s, router, role_id, slot)
    request.holds_binding = not router.affinity_from_send
    binding.time_ps = NEVER if request.holds_binding else s.run.now_ps
    return int(binding.rank)


@kernel
def _pick_rank(s: Routing, router: Router, target: int, slot: int) -> int:
    """The rank that a worker's engine picks for itself, blind to the cache."""
    worker = s.workers[s.ranks[target].worker]
    worker.choices += 1
    if router.rank_policy == Policy.ROUND_ROBIN:
        return target + (worker.choices - 1) % worker.ranks
    return _cheapest(s, router.rank_policy, slot, target, worker.ranks, 1, worker.choices)


@kernel
def route(s: Routing, role_id: int, slot: int) -> None:
    """Set the request's rank, and book its load there."""
    role, router, request = s.roles[role_id], s.routers[role_id], s.requests[slot]
    request.rank = role.first_rank
    if role.ranks > 1:
        if router.affinity_ps > 0:
            target = _bound_target(s, router, role_id, slot)
        else:
            target = _choose(s, router, role_id, slot)
        request.rank = target if router.target_ranks == 1 else _pick_rank(s, router, target, slot)
        if router.policy == Policy.KV_COST and role.kind != RoleKind.DECODE:
            overlap = _overlap(s, router, role_id, request.rank, slot)
            request.routed_prefill = max(0, request.prompt - int(overlap))
        if router.policy == Policy.CACHE_AWARE or not router.kv_events:
            remember_prompt(s, Topic.ROUTED + role_id, slot)
    # Dynamo does not assume that a decoder reuses blocks.
    book(s, slot, role.ranks > 1 and router.policy == Policy.KV_COST and role.kind == RoleKind.BOTH)
