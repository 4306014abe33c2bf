"""Which rank of a role a request goes to.

A router chooses among *targets*: single ranks, or, if it is not DP-aware, whole workers, whose engine then
picks the rank. A target is named by its first rank.
"""

from enum import IntEnum

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.bookings import book, unshared_tokens
from kvsim_kernels.sim.clock import NEVER
from kvsim_kernels.sim.engines import Engines, cached_prefix
from kvsim_kernels.sim.hashing import mix
from kvsim_kernels.sim.history import Topic, note, note_prompt, noted_prefix
from kvsim_kernels.sim.state import Duty, Engine, Role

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
    VLLM_INTERNAL = 7


class Router(Record):
    policy: int
    target_ranks: int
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
    tokens, last_rank = noted_prefix(s, Topic.ROUTED + role, slot, s.run.now_ps - router.guess_ttl_ps)
    return router.overlap_credit * tokens if last_rank == rank else 0.0


@kernel
def _kv_cost(s: Routing, router: Router, role_at: int, target: int, slot: int) -> float:
    """Dynamo's: the prefill that a target would have ahead of it, and the tokens that it would hold."""
    duty, prompt = s.roles[role_at].duty, s.requests[slot].prompt
    held = queued = 0
    added, overlap = prompt, 0.0
    for at in range(target, target + router.target_ranks):
        rank = s.ranks[at]
        held += rank.active_tokens
        queued += rank.queued_prefill
        added = min(added, unshared_tokens(s, rank, slot))
        if duty != Duty.DECODE:
            overlap = max(overlap, _overlap(s, router, role_at, at, slot))
    cost = float(held + added) if duty != Duty.PREFILL else 0.0
    if duty != Duty.DECODE:
        cost += router.prefill_load_scale * max(0.0, queued + prompt - overlap)
    return cost


@kernel
def _load(s: Routing, policy: int, target: int, ranks: int) -> float:
    load = 0.0
    for at in range(target, target + ranks):
        rank = s.ranks[at]
        load += rank.active_tokens if policy == Policy.LEAST_TOKENS else rank.active_requests
        if policy == Policy.VLLM_INTERNAL:
            queued = s.waiting[at].count + s.parked[at].count
            load += queued * _QUEUE_PENALTY * max(0.0, rank.reported_usage - _PENALTY_ONSET)
    return load


@kernel
def _cheapest(s: Routing, router: Router, role_at: int, slot: int) -> int:
    """The target with the lowest load or cost. Ties go round in turn, but cache-aware takes the first."""
    role = s.roles[role_at]
    turn = 0 if router.policy == Policy.CACHE_AWARE else router.choices
    best, lowest = 0, 0.0
    for step in range(role.ranks // router.target_ranks):
        target = role.first_rank + (turn + step) * router.target_ranks % role.ranks
        if router.policy == Policy.KV_COST:
            cost = _kv_cost(s, router, role_at, target, slot)
        else:
            cost = _load(s, router.policy, target, router.target_ranks)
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
def _choose(s: Routing, router: Router, role_at: int, slot: int) -> int:
    role, request = s.roles[role_at], s.requests[slot]
    targets = role.ranks // router.target_ranks
    router.choices += 1
    if router.policy == Policy.ROUND_ROBIN:
        return role.first_rank + (router.choices - 1) % targets * router.target_ranks
    if router.policy == Policy.RANDOM or router.policy == Policy.CONSISTENT_HASH:
        draw = router.choices if router.policy == Policy.RANDOM else request.conversation
        return role.first_rank + mix(mix(draw, role_at), s.run.random) % targets * router.target_ranks
    if router.policy == Policy.CACHE_AWARE and not _unbalanced(s, router, role):
        # This router remembers what it sent where, and never hears of an eviction.
        tokens, rank = noted_prefix(s, Topic.ROUTED + role_at, slot, 0)
        if tokens > router.cache_threshold * request.prompt:
            return rank - (rank - role.first_rank) % router.target_ranks
    return _cheapest(s, router, role_at, slot)


@kernel
def _bound_target(s: Routing, router: Router, role_at: int, slot: int) -> int:
    """The target of the request's conversation, which is chosen anew if its affinity has lapsed."""
    request = s.requests[slot]
    binding = note(s, Topic.BOUND + role_at, request.conversation, request.lane)
    if binding.end == 0 or s.run.now_ps - binding.time_ps > router.affinity_ps:
        binding.end, binding.rank = 1, _choose(s, router, role_at, slot)
    request.holds_binding = not router.affinity_from_send
    binding.time_ps = NEVER if request.holds_binding else s.run.now_ps
    return int(binding.rank)


@kernel
def _deal(s: Routing, target: int) -> int:
    """The rank that an engine picks for itself, blind to the cache."""
    worker = s.workers[s.ranks[target].worker]
    worker.dealt += 1
    if s.roles[worker.role].engine == Engine.SGLANG:
        return target + (worker.dealt - 1) % worker.ranks
    best, lowest = 0, 0.0
    for step in range(worker.ranks):
        at = target + (worker.dealt + step) % worker.ranks
        load = _load(s, Policy.VLLM_INTERNAL, at, 1)
        if step == 0 or load < lowest:
            best, lowest = at, load
    return best


@kernel
def route(s: Routing, role_at: int, slot: int) -> None:
    """Set the request's rank, and book its load there."""
    role, router, request = s.roles[role_at], s.routers[role_at], s.requests[slot]
    request.rank = role.first_rank
    if role.ranks > 1:
        if router.affinity_ps > 0:
            target = _bound_target(s, router, role_at, slot)
        else:
            target = _choose(s, router, role_at, slot)
        request.rank = target if router.target_ranks == 1 else _deal(s, target)
        if router.policy == Policy.KV_COST and role.duty != Duty.DECODE:
            overlap = _overlap(s, router, role_at, request.rank, slot)
            request.routed_prefill = max(0, request.prompt - int(overlap))
        if router.policy == Policy.CACHE_AWARE or not router.kv_events:
            note_prompt(s, Topic.ROUTED + role_at, slot)
    # Dynamo does not assume that a decoder reuses blocks.
    book(s, slot, role.ranks > 1 and router.policy == Policy.KV_COST and role.duty == Duty.BOTH)
