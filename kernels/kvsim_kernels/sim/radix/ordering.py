"""The order of the waiting queue. Looking a request up also keeps its prefix from eviction for a while."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import queues
from kvsim_kernels.sim.paths import key_before
from kvsim_kernels.sim.radix import match, nodes
from kvsim_kernels.sim.radix.pages import round_up
from kvsim_kernels.sim.radix.state import QueuePolicy, SglangState
from kvsim_kernels.sim.state import NIL

_MOST_LOOKUPS = 128
_REFRESH_STEPS = 32
_SHARED_TOKENS = 32
_LAST = 2**40


@kernel
def _work(s: SglangState, slot: int) -> int:
    return s.requests[slot].prompt + s.requests[slot].generated - s.tenants[slot].matched


@kernel
def _precedes(s: SglangState, slot: int, other: int) -> bool:
    lead = s.tenants[other].priority - s.tenants[slot].priority
    return lead > 0 or (lead == 0 and s.requests[slot].row < s.requests[other].row)


@kernel
def _sort(s: SglangState, rank: int) -> None:
    """An insertion sort, since little moves from one pass to the next."""
    waiting = s.waiting[rank]
    slot = waiting.head
    while slot != NIL:
        following = s.requests[slot].next
        before = s.requests[slot].previous
        while before != NIL and _precedes(s, slot, before):
            before = s.requests[before].previous
        if before != s.requests[slot].previous:
            queues.remove(s, waiting, slot)
            queues.insert_after(s, waiting, before, slot)
        slot = following


@kernel
def _is_cold(s: SglangState, slot: int) -> bool:
    return s.tenants[slot].matched <= _SHARED_TOKENS <= s.requests[slot].prompt


@kernel
def _defer_followers(s: SglangState, rank: int) -> None:
    """Send a cold request to the back if one ahead of it begins alike, so that it can hit later."""
    slot = s.waiting[rank].head
    for _ in range(min(s.waiting[rank].count, _MOST_LOOKUPS)):
        if _is_cold(s, slot):
            key = key_before(s, slot, _SHARED_TOKENS)
            ahead = s.requests[slot].previous
            while ahead != NIL and not (_is_cold(s, ahead) and key_before(s, ahead, _SHARED_TOKENS) == key):
                ahead = s.requests[ahead].previous
            if ahead != NIL:
                s.tenants[slot].priority += _LAST
        slot = s.requests[slot].next


@kernel
def _refresh(s: SglangState, rank: int) -> None:
    """Stamp the prefixes of the first requests in the queue, the very first last."""
    slot = s.waiting[rank].head
    for _ in range(min(s.waiting[rank].count, _MOST_LOOKUPS) - 1):
        slot = s.requests[slot].next
    while slot != NIL:
        match.match(s, slot)
        slot = s.requests[slot].previous


@kernel
def order_queue(s: SglangState, rank: int) -> None:
    rules = nodes.rules_of(s, rank)
    waiting = s.waiting[rank]
    by_prefix = rules.queue_policy == QueuePolicy.LONGEST_PREFIX
    if rules.queue_policy == QueuePolicy.FCFS or (by_prefix and waiting.count > _MOST_LOOKUPS):
        step = s.paces[s.ranks[rank].worker].steps
        if rules.refreshes_waiting and step >= s.schedulers[rank].refreshed_step + _REFRESH_STEPS:
            s.schedulers[rank].refreshed_step = step
            _refresh(s, rank)
        return
    slot = waiting.head
    for place in range(waiting.count):
        tenant = s.tenants[slot]
        if place < _MOST_LOOKUPS or tenant.matched < 0:
            match.match(s, slot)
        tenant.priority = -tenant.matched if by_prefix else _work(s, slot)
        slot = s.requests[slot].next
    _sort(s, rank)
    _defer_followers(s, rank)
    _sort(s, rank)


@kernel
def shorter_work(s: SglangState, rank: int, remaining: int, budget: int) -> int:
    """Under shortest-prefill-first, how much of a chunk a prompt with `remaining` tokens leaves to others."""
    rules = nodes.rules_of(s, rank)
    given = 0
    slot = s.waiting[rank].head if rules.queue_policy == QueuePolicy.SHORTEST_PREFILL else NIL
    while slot != NIL and s.tenants[slot].matched >= 0 and _work(s, slot) < remaining:
        charge = round_up(_work(s, slot), rules.page) + min(rules.replay, s.tenants[slot].matched)
        if given + charge > budget - rules.page:
            break
        given += charge
        slot = s.requests[slot].next
    return given
