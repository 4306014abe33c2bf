"""The order of the waiting queue. Looking a request up also keeps its prefix from eviction for a while."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import round_up
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import key_before
from kvsim_kernels.sim.radix import match, nodes
from kvsim_kernels.sim.radix.state import QueuePolicy, RadixState
from kvsim_kernels.sim.requests import num_tokens

_MOST_LOOKUPS = 128
_REFRESH_PASSES = 32
_SHARED_TOKENS = 32
_LAST = 2**40


@kernel
def _work(s: RadixState, slot: int) -> int:
    return num_tokens(s.requests[slot]) - s.radix_requests[slot].matched


@kernel
def _precedes(s: RadixState, slot: int, other: int) -> bool:
    lead = s.radix_requests[other].priority - s.radix_requests[slot].priority
    return lead > 0 or (lead == 0 and s.requests[slot].row < s.requests[other].row)


@kernel
def _sort(s: RadixState, rank: int) -> None:
    """An insertion sort, since little moves from one pass to the next."""
    waiting = s.waiting[rank]
    slot = waiting.head
    while slot != NIL:
        following = s.requests[slot].next
        before = s.requests[slot].previous
        while before != NIL and _precedes(s, slot, before):
            before = s.requests[before].previous
        if before != s.requests[slot].previous:
            lists.remove(s.requests, waiting, slot)
            lists.insert_after(s.requests, waiting, before, slot)
        slot = following


@kernel
def _is_cold(s: RadixState, slot: int) -> bool:
    return s.radix_requests[slot].matched <= _SHARED_TOKENS <= s.requests[slot].prompt


@kernel
def _defer_followers(s: RadixState, rank: int) -> bool:
    """Send a cold request to the back if one ahead of it begins alike, so that it can hit later. True if any."""
    slot, deferred = s.waiting[rank].head, False
    for _ in range(min(s.waiting[rank].count, _MOST_LOOKUPS)):
        if _is_cold(s, slot):
            key = key_before(s, slot, _SHARED_TOKENS)
            ahead = s.requests[slot].previous
            while ahead != NIL and not (_is_cold(s, ahead) and key_before(s, ahead, _SHARED_TOKENS) == key):
                ahead = s.requests[ahead].previous
            if ahead != NIL:
                s.radix_requests[slot].priority += _LAST
                deferred = True
        slot = s.requests[slot].next
    return deferred


@kernel
def _refresh(s: RadixState, rank: int) -> None:
    """Stamp the prefixes of the first requests in the queue, the very first last. Mirrors `touch_waiting_prefix`."""
    slot = s.waiting[rank].head
    for _ in range(min(s.waiting[rank].count, _MOST_LOOKUPS) - 1):
        slot = s.requests[slot].next
    while slot != NIL:
        match.match(s, slot)
        slot = s.requests[slot].previous


@kernel
def order_queue(s: RadixState, rank: int) -> None:
    """Mirrors `calc_priority`."""
    rules = nodes.rules_of(s, rank)
    waiting = s.waiting[rank]
    by_prefix = rules.queue_policy == QueuePolicy.LONGEST_PREFIX
    if rules.queue_policy == QueuePolicy.FCFS or (by_prefix and waiting.count > _MOST_LOOKUPS):
        scheduler = s.radix_schedulers[rank]
        if rules.refreshes_waiting and scheduler.queue_passes % _REFRESH_PASSES == 0:
            _refresh(s, rank)
        scheduler.queue_passes += 1
        return
    slot = waiting.head
    for place in range(waiting.count):
        radix = s.radix_requests[slot]
        if place < _MOST_LOOKUPS or radix.matched < 0:
            match.match(s, slot)
        radix.priority = -radix.matched if by_prefix else _work(s, slot)
        slot = s.requests[slot].next
    _sort(s, rank)
    if _defer_followers(s, rank):
        _sort(s, rank)


@kernel
def shorter_work(s: RadixState, rank: int, remaining: int, budget: int) -> int:
    """Under shortest-prefill-first, how much of a chunk a prompt with `remaining` tokens leaves to others."""
    rules = nodes.rules_of(s, rank)
    given = 0
    slot = s.waiting[rank].head if rules.queue_policy == QueuePolicy.SHORTEST_PREFILL else NIL
    while slot != NIL and s.radix_requests[slot].matched >= 0 and _work(s, slot) < remaining:
        charge = round_up(_work(s, slot), rules.page) + min(rules.replay, s.radix_requests[slot].matched)
        if given + charge > budget - rules.page:
            break
        given += charge
        slot = s.requests[slot].next
    return given
