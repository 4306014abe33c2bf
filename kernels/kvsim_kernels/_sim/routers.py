"""Which rank of a role a request goes to."""

from enum import IntEnum

from kvsim_kernels._jit import Record, Table, kernel
from kvsim_kernels._sim.clock import NEVER
from kvsim_kernels._sim.engines import Engines, cached_prefix
from kvsim_kernels._sim.hashing import mix
from kvsim_kernels._sim.notes import Topic, note, note_prompt, noted_prefix
from kvsim_kernels._sim.state import Duty, Role

HOST_OVERLAP_CREDIT = 0.75  # Dynamo's weight for a block in DRAM against one on the GPU


class Policy(IntEnum):
    ROUND_ROBIN = 0
    RANDOM = 1
    CONSISTENT_HASH = 2
    LEAST_LOADED = 3
    LEAST_TOKENS = 4
    CACHE_AWARE = 5
    KV_COST = 6


class Router(Record):
    policy: int
    affinity_ps: int
    kv_events: bool
    guess_ttl_ps: int
    prefill_load_scale: float
    overlap_credit: float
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
        return router.overlap_credit * gpu + HOST_OVERLAP_CREDIT * host
    tokens, last_rank = noted_prefix(s, Topic.ROUTED + role, slot, s.run.now_ps - router.guess_ttl_ps)
    return router.overlap_credit * tokens if last_rank == rank else 0.0


@kernel
def _cheapest(s: Routing, router: Router, role_at: int, slot: int) -> int:
    """The rank with the lowest load or cost. Ties go round in turn, so that idle ranks share the work."""
    role = s.roles[role_at]
    best, lowest = 0, 0.0
    for step in range(role.ranks):
        at = role.first_rank + (router.choices + step) % role.ranks
        rank = s.ranks[at]
        cost = float(rank.active_requests)
        if router.policy == Policy.LEAST_TOKENS:
            cost = float(rank.active_tokens)
        elif router.policy == Policy.KV_COST:
            cost = float(rank.active_tokens) if role.duty != Duty.PREFILL else 0.0
            if role.duty != Duty.DECODE:
                prefill = (
                    rank.queued_prefill + s.requests[slot].prompt - _overlap(s, router, role_at, at, slot)
                )
                cost += router.prefill_load_scale * max(0.0, prefill)
        if step == 0 or cost < lowest:
            best, lowest = at, cost
    return best


@kernel
def _unbalanced(s: Routing, router: Router, role: Role) -> bool:
    least, most = NEVER, 0
    for at in range(role.first_rank, role.first_rank + role.ranks):
        least, most = min(least, s.ranks[at].active_requests), max(most, s.ranks[at].active_requests)
    return most - least > router.balance_absolute and most > least * router.balance_relative


@kernel
def _choose(s: Routing, router: Router, role_at: int, slot: int) -> int:
    role, request = s.roles[role_at], s.requests[slot]
    router.choices += 1
    if router.policy == Policy.ROUND_ROBIN:
        return role.first_rank + (router.choices - 1) % role.ranks
    if router.policy == Policy.RANDOM or router.policy == Policy.CONSISTENT_HASH:
        draw = router.choices if router.policy == Policy.RANDOM else request.conversation
        return role.first_rank + mix(mix(draw, role_at), s.run.random) % role.ranks
    if router.policy == Policy.CACHE_AWARE and not _unbalanced(s, router, role):
        # This router remembers what it sent where, and never hears of an eviction.
        tokens, rank = noted_prefix(s, Topic.ROUTED + role_at, slot, 0)
        if tokens > router.cache_threshold * request.prompt:
            return rank
    return _cheapest(s, router, role_at, slot)


@kernel
def route(s: Routing, role_at: int, slot: int) -> None:
    """Set the request's rank, and book its load there."""
    role, router, request = s.roles[role_at], s.routers[role_at], s.requests[slot]
    request.rank = role.first_rank
    if role.ranks > 1:
        if router.affinity_ps > 0:
            binding = note(s, Topic.BOUND + role_at, request.conversation, request.lane)
            if binding.end == 0 or s.run.now_ps - binding.time_ps > router.affinity_ps:
                binding.end, binding.rank = 1, _choose(s, router, role_at, slot)
            binding.time_ps = NEVER  # the idle timer starts when the request leaves the rank
            request.rank = binding.rank
        else:
            request.rank = _choose(s, router, role_at, slot)
        if router.policy == Policy.KV_COST and role.duty != Duty.DECODE:
            overlap = _overlap(s, router, role_at, request.rank, slot)
            request.routed_prefill = max(0, request.prompt - int(overlap))
        if router.policy == Policy.CACHE_AWARE or not router.kv_events:
            note_prompt(s, Topic.ROUTED + role_at, slot)
    rank = s.ranks[request.rank]
    rank.active_requests += 1
    rank.active_tokens += request.prompt
    rank.queued_prefill += request.routed_prefill
