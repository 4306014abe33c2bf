"""Which rank of a role a request goes to.

A router chooses among *targets*: single ranks, or, if it is not DP-aware, whole workers, whose engine then
picks the rank. A target is named by its first rank.
"""

import math
from enum import IntEnum

from kvsim_kernels.jit import Floats, Ints, Record, Table, kernel
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.engines import Engines, cached_prefix, most_cached
from kvsim_kernels.sim.history import (
    RANK_CLASSES,
    Topic,
    bound_prefixes,
    remember,
    remember_prompt,
    remembered_prefix,
)
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.requests import book, unshared_tokens
from kvsim_kernels.sim.state import NEVER, Role, RoleKind

# vLLM's balancer counts a waiting request this much more for each unit of KV use above the onset.
_QUEUE_PENALTY = 6.0
_PENALTY_ONSET = 0.5
_ROUNDING_MARGIN = 1 + 1e-6  # keeps a bound above a sum of products, however those are rounded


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
    # For each class of ranks, bounds on what one of them has of the prompt that is being routed.
    most_shared: Ints
    most_overlap: Floats


@kernel
def _target_of(router: Router, role: Role, rank: int) -> int:
    return rank - (rank - role.first_rank) % router.target_ranks


@kernel
def _guess(s: Routing, router: Router, role: int, slot: int) -> tuple[float, int]:
    """Without KV events: the overlap of the one rank that is taken to have any, and that rank."""
    tokens, rank = remembered_prefix(s, Topic.ROUTED + role, slot, s.run.now_ps - router.guess_ttl_ps)
    return router.overlap_credit * tokens, rank


@kernel
def _overlap(s: Routing, router: Router, role: int, rank: int, slot: int) -> float:
    """The tokens of a prompt that a KV router takes a rank to have."""
    if router.kv_events:
        gpu, host = cached_prefix(s, rank, slot)
        return router.overlap_credit * gpu + router.host_credit * host
    overlap, last_rank = _guess(s, router, role, slot)
    return overlap if last_rank == rank else 0.0


@kernel
def _bound_overlaps(s: Routing, router: Router, role_id: int, slot: int) -> None:
    """A rank can only hold what it has been sent."""
    bound_prefixes(s, Topic.ROUTED + role_id, slot, s.most_shared)
    credit = max(router.overlap_credit, router.host_credit * _ROUNDING_MARGIN)
    tokens, overlap = -1, 0.0
    for rank_class in range(len(s.most_shared)):
        if router.kv_events and s.most_shared[rank_class] != tokens:
            tokens = s.most_shared[rank_class]
            overlap = credit * most_cached(s, role_id, slot, tokens)
        s.most_overlap[rank_class] = overlap
    if not router.kv_events:
        overlap, rank = _guess(s, router, role_id, slot)
        s.most_overlap[max(0, rank) % RANK_CLASSES] = overlap


@kernel
def _kv_cost(router: Router, role_kind: int, held: int, prefill: int, overlap: float) -> float:
    """Dynamo's: the prefill that a target would have ahead of it, and the tokens that it would hold."""
    cost = float(held) if role_kind != RoleKind.PREFILL else 0.0
    if role_kind != RoleKind.DECODE:
        cost += router.prefill_load_scale * max(0.0, prefill - overlap)
    return cost


@kernel
def _target_cost(s: Routing, router: Router, role_id: int, target: int, slot: int) -> float:
    role_kind, prompt = s.roles[role_id].kind, s.requests[slot].prompt
    held = queued = 0
    added, overlap = prompt, 0.0
    for rank_id in range(target, target + router.target_ranks):
        load = s.rank_loads[rank_id]
        held += load.tokens
        queued += load.queued_prefill
        added = min(added, unshared_tokens(s, load, slot))
        if role_kind != RoleKind.DECODE:
            overlap = max(overlap, _overlap(s, router, role_id, rank_id, slot))
    return _kv_cost(router, role_kind, held + added, queued + prompt, overlap)


@kernel
def _least_cost(s: Routing, router: Router, role_kind: int, target: int, prompt: int) -> float:
    """A lower bound on `_target_cost` that takes no lookup."""
    held = queued = shared = 0
    overlap = 0.0
    for rank_id in range(target, target + router.target_ranks):
        load, rank_class = s.rank_loads[rank_id], rank_id % RANK_CLASSES
        held += load.tokens
        queued += load.queued_prefill
        shared = max(shared, s.most_shared[rank_class] * (load.first_listed != NIL))
        overlap = max(overlap, s.most_overlap[rank_class])
    return _kv_cost(router, role_kind, held + prompt - shared, queued + prompt, overlap)


@kernel
def _cheapest(s: Routing, router: Router, role_id: int, slot: int) -> int:
    """The target with the lowest `_kv_cost`. A tie goes to the first, counted from the router's turn."""
    role, prompt = s.roles[role_id], s.requests[slot].prompt
    likely, likely_cost = (
        -1,
        math.inf,
    )  # the target that last had most of the prompt, which rules most others out
    if role.kind != RoleKind.DECODE:
        _bound_overlaps(s, router, role_id, slot)
        last_rank = remembered_prefix(s, Topic.ROUTED + role_id, slot, 0)[1]
        if last_rank >= 0:
            likely = _target_of(router, role, last_rank)
            likely_cost = _target_cost(s, router, role_id, likely, slot)
    end, lowest = role.first_rank + role.ranks, math.inf
    best = target = role.first_rank + router.choices * router.target_ranks % role.ranks
    for _ in range(role.ranks // router.target_ranks):
        least = _least_cost(s, router, role.kind, target, prompt)
        if least <= likely_cost and least < lowest:
            cost = likely_cost if target == likely else _target_cost(s, router, role_id, target, slot)
            if cost < lowest:
                best, lowest = target, cost
        target = target + router.target_ranks if target + router.target_ranks < end else role.first_rank
    return best


@kernel
def _load(s: Routing, policy: int, target: int, ranks: int) -> float:
    load = 0.0
    for rank_id in range(target, target + ranks):
        booked = s.rank_loads[rank_id]
        load += booked.tokens if policy == Policy.LEAST_TOKENS else booked.requests
        if policy == Policy.QUEUE_WEIGHTED:
            queued = s.waiting[rank_id].count + s.waiting_for_kv[rank_id].count
            if queued > 0:
                load += queued * _QUEUE_PENALTY * max(0.0, s.ranks[rank_id].reported_usage - _PENALTY_ONSET)
    return load


@kernel
def _least_loaded(s: Routing, policy: int, first: int, ranks: int, target_ranks: int, turn: int) -> int:
    """The target with the lowest load among `ranks` ranks. A tie goes to the first, counted from `turn`."""
    best = target = first + turn * target_ranks % ranks
    lowest = math.inf
    for _ in range(ranks // target_ranks):
        load = _load(s, policy, target, target_ranks)
        if load < lowest:
            best, lowest = target, load
        target = target + target_ranks if target + target_ranks < first + ranks else first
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
            return _target_of(router, role, rank)
    if router.policy == Policy.KV_COST:
        return _cheapest(s, router, role_id, slot)
    turn = 0 if router.policy == Policy.CACHE_AWARE else router.choices
    return _least_loaded(s, router.policy, role.first_rank, role.ranks, router.target_ranks, turn)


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
def _pick_rank(s: Routing, router: Router, target: int) -> int:
    """The rank that a worker's engine picks for itself, blind to the cache."""
    worker = s.workers[s.ranks[target].worker]
    worker.choices += 1
    if router.rank_policy == Policy.ROUND_ROBIN:
        return target + (worker.choices - 1) % worker.ranks
    return _least_loaded(s, router.rank_policy, target, worker.ranks, 1, worker.choices)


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
        request.rank = target if router.target_ranks == 1 else _pick_rank(s, router, target)
        weighs_overlap = router.policy == Policy.KV_COST and role.kind != RoleKind.DECODE
        if weighs_overlap:
            overlap = _overlap(s, router, role_id, request.rank, slot)
            request.routed_prefill = max(0, request.prompt - int(overlap))
        if weighs_overlap or router.policy == Policy.CACHE_AWARE or not router.kv_events:
            remember_prompt(s, Topic.ROUTED + role_id, slot)
    # Dynamo does not assume that a decoder reuses blocks.
    book(s, slot, role.ranks > 1 and router.policy == Policy.KV_COST and role.kind == RoleKind.BOTH)
