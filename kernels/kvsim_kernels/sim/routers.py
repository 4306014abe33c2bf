"""Which rank of a role a request goes to.

A router chooses among *targets*: single ranks, or, if it is not DP-aware, whole workers, whose engine then
picks the rank. A target is named by its first rank.
"""

import math
from enum import IntEnum

from kvsim_kernels.jit import Ints, Record, Table, kernel
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.engines import Engines, cached_prefix, most_cached
from kvsim_kernels.sim.history import (
    TARGET_CLASSES,
    Topic,
    bound_prefix,
    bound_prefixes,
    remember,
    remember_prompt,
    remembered_prefix,
)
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
    held_weight: float  # 0 for a role that only prefills
    prefill_weight: float  # 0 for one that only decodes
    overlap_credit: float
    host_credit: float
    cache_threshold: float
    balance_absolute: int
    balance_relative: float
    choices: int


class Candidate(Record):
    target: int
    least_cost: float


class Routing(Engines):
    routers: Table[Router]  # for each role
    # Scratch, for the prompt that is being routed.
    most_shared: Ints  # for each class of targets: the most of it that one of them has been sent
    shortlist: Table[Candidate]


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
def _most_overlap(s: Routing, router: Router, role_id: int, slot: int, tokens: int) -> float:
    """With KV events, on a rank that has been sent only `tokens` of a prompt."""
    credit = max(router.overlap_credit, router.host_credit * _ROUNDING_MARGIN)
    return credit * most_cached(s, role_id, slot, tokens) if router.kv_events else 0.0


@kernel
def _kv_cost(router: Router, held: int, prefill: int, overlap: float) -> float:
    """Dynamo's: the prefill that a target would have ahead of it, and the tokens that it would hold."""
    uncached = prefill - overlap if prefill > overlap else 0.0
    return router.held_weight * held + router.prefill_weight * uncached


@kernel
def _booked(s: Routing, target: int, ranks: int) -> tuple[int, int]:
    """The tokens that a target holds, and those that it has yet to prefill."""
    held, queued = s.rank_loads[target].tokens, s.rank_loads[target].queued_prefill
    for rank_id in range(target + 1, target + ranks):
        held += s.rank_loads[rank_id].tokens
        queued += s.rank_loads[rank_id].queued_prefill
    return held, queued


@kernel
def _target_cost(s: Routing, router: Router, role_id: int, target: int, slot: int) -> float:
    role_kind, prompt = s.roles[role_id].kind, s.requests[slot].prompt
    held, queued = _booked(s, target, router.target_ranks)
    added, overlap = prompt, 0.0
    for rank_id in range(target, target + router.target_ranks):
        added = min(added, unshared_tokens(s, s.rank_loads[rank_id], slot))
        if role_kind != RoleKind.DECODE:
            overlap = max(overlap, _overlap(s, router, role_id, rank_id, slot))
    return _kv_cost(router, held + added, queued + prompt, overlap)


@kernel
def _shortlist(s: Routing, router: Router, role_id: int, slot: int, most: float) -> int:
    """List the targets whose cost can be the lowest and at most `most`, each with a bound that takes no lookup.

    A rank can only hold what it has been sent. Returns their number.
    """
    role, prompt, ranks = s.roles[role_id], s.requests[slot].prompt, router.target_ranks
    guess, guessed = 0.0, -1
    if role.kind != RoleKind.DECODE:
        bound_prefixes(s, Topic.ROUTED + role_id, slot, s.most_shared)
        if not router.kv_events:
            guess, guessed = _guess(s, router, role_id, slot)
    count, tokens, cached = 0, 0, 0.0
    is_large = role.ranks > TARGET_CLASSES * ranks  # so that targets share a class
    for target_class in range(min(TARGET_CLASSES, role.ranks // ranks)):
        if role.kind != RoleKind.DECODE and s.most_shared[target_class] != tokens:
            tokens = s.most_shared[target_class]
            cached = _most_overlap(s, router, role_id, slot, tokens)
        overlap = (
            guess if guessed >= 0 and s.ranks[guessed].target % TARGET_CLASSES == target_class else cached
        )
        target = role.first_rank + target_class * ranks
        while target < role.first_rank + role.ranks:
            booked = s.rank_loads[target]  # its first rank alone rules most targets out
            least = _kv_cost(router, booked.tokens + prompt - tokens, booked.queued_prefill + prompt, overlap)
            if least <= most:
                held, queued = _booked(s, target, ranks)
                own, own_overlap = tokens, overlap
                if is_large and tokens > 0 and router.kv_events:
                    own = bound_prefix(s, Topic.ROUTED + role_id, slot, (target - role.first_rank) // ranks)
                    own_overlap = _most_overlap(s, router, role_id, slot, own)
                least = _kv_cost(router, held + prompt - own * (held > 0), queued + prompt, own_overlap)
                s.shortlist[count].target, s.shortlist[count].least_cost = target, least
                count += least <= most
                most = min(most, _kv_cost(router, held + prompt, queued + prompt, 0.0))
            target += TARGET_CLASSES * ranks
    return count


@kernel
def _cheapest(s: Routing, router: Router, role_id: int, slot: int) -> int:
    """The target with the lowest `_kv_cost`. A tie goes to the first, counted from the router's turn."""
    role = s.roles[role_id]
    turn = role.first_rank + router.choices * router.target_ranks % role.ranks
    best, lowest = -1, math.inf
    # The target that last had most of the prompt rules most others out.
    last_rank = (
        remembered_prefix(s, Topic.ROUTED + role_id, slot, 0)[1] if role.kind != RoleKind.DECODE else -1
    )
    if last_rank >= 0:
        best = _target_of(router, role, last_rank)
        lowest = _target_cost(s, router, role_id, best, slot)
    likely, count, first = best, _shortlist(s, router, role_id, slot, lowest), 0
    for place in range(count):  # and so does the one with the lowest bound
        if s.shortlist[place].least_cost < s.shortlist[first].least_cost:
            first = place
    for place in range(first, first + count):
        listed = s.shortlist[place if place < count else place - count]
        wins_tie = (listed.target < turn, listed.target) < (best < turn, best)
        if listed.target != likely and (
            listed.least_cost < lowest or (listed.least_cost == lowest and wins_tie)
        ):
            cost = _target_cost(s, router, role_id, listed.target, slot)
            if cost < lowest or (cost == lowest and wins_tie):
                best, lowest = listed.target, cost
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
    for end in (first + ranks, target):
        while target < end:
            # What is booked on its first rank alone rules most targets out.
            booked = s.rank_loads[target]
            if (booked.tokens if policy == Policy.LEAST_TOKENS else booked.requests) < lowest:
                load = _load(s, policy, target, target_ranks)
                if load < lowest:
                    best, lowest = target, load
            target += target_ranks
        target = first
    return best


@kernel
def _unbalanced(s: Routing, router: Router, role: Role) -> bool:
    least, most, load, left = NEVER, 0, 0, router.target_ranks
    for rank_id in range(role.first_rank, role.first_rank + role.ranks):
        load, left = load + s.rank_loads[rank_id].requests, left - 1
        if left == 0:
            least, most, load, left = min(least, load), max(most, load), 0, router.target_ranks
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
