"""Taking a request's blocks away, and getting out of the states in which the real engine hangs.

Admission underestimates windows and states. On a tight pool, requests that have loaded their KV can therefore
block each other for ever, and a request can preempt itself again and again. Here it is rejected instead, so that
every run ends.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.cache.foresight import Stage, note_stage
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.lists import NIL, LinkedList
from kvsim_kernels.sim.paged.blocks import release_all
from kvsim_kernels.sim.paged.eager import copy_deferred
from kvsim_kernels.sim.paged.hashes import cache_blocks
from kvsim_kernels.sim.paged.host import release_host_hit
from kvsim_kernels.sim.paged.state import PagedState
from kvsim_kernels.sim.requests import close, free_request, record_preemption
from kvsim_kernels.sim.state import Status

MAX_STALLS = 16  # a retry starts from other hits, so it can succeed, but soon repeats itself


@kernel
def _preempt(s: PagedState, queue: LinkedList) -> None:
    """Mirrors `Scheduler._preempt_request`."""
    slot = queue.tail
    request = s.requests[slot]
    lookahead = s.roles[s.ranks[request.rank].role].lookahead
    skips_steps = s.run.max_jump > 1 or s.paged_rules[s.ranks[request.rank].role].defers_output
    if request.decoding and (skips_steps or lookahead > 0):  # its newest blocks are not cached yet
        cache_blocks(s, slot, request.computed, request.computed + lookahead, 0)
    note_stage(s, slot, Stage.WAITING)
    copy_deferred(s, slot)
    release_all(s, slot, False)
    lists.remove(s.requests, queue, slot)
    record_preemption(s, slot)
    lists.push_front(s.requests, s.waiting[request.rank], slot)


@kernel
def _reject_first(s: PagedState, rank: int) -> None:
    slot = s.waiting[rank].head
    lists.remove(s.requests, s.waiting[rank], slot)
    release_host_hit(s, rank, s.host_hits[slot])
    prefill_slot = s.requests[slot].peer
    if prefill_slot != NIL:
        release_all(s, prefill_slot, True)
        wake_at(s, s.ranks[s.requests[prefill_slot].rank].worker, s.run.now_ps)
        free_request(s, prefill_slot)
    close(s, slot, Status.OVER_POOL)
    s.paged_schedulers[rank].stalls = 0


@kernel
def _awaits_transfers(s: PagedState, rank: int) -> bool:
    """Those that free blocks when they end, such as a finished prefill's, or that a waiting request needs."""
    return (
        s.paged_schedulers[rank].awaits_ps > s.run.now_ps
        or s.late[rank].head != NIL
        or (
            s.rank_loads[rank].requests
            > s.waiting[rank].count + s.waiting_for_kv[rank].count + s.running[rank].count
        )
    )


@kernel
def preempt_last(s: PagedState, rank: int) -> int:
    """Preempt the running request that was admitted last, and return its slot."""
    slot, scheduler = s.running[rank].tail, s.paged_schedulers[rank]
    _preempt(s, s.running[rank])
    if s.running[rank].count == 0 and not _awaits_transfers(s, rank):
        scheduler.stalls += 1
        if scheduler.stalls > MAX_STALLS:
            _reject_first(s, rank)
    return slot


@kernel
def break_deadlock(s: PagedState, rank: int) -> bool:
    """For a rank that could plan nothing: if no load or transfer will change that, make room. True if it did."""
    waiting_for_kv = s.waiting_for_kv[rank]
    slot = waiting_for_kv.head
    while slot != NIL and not s.paged_requests[slot].loading:
        slot = s.requests[slot].next
    if slot != NIL or waiting_for_kv.count + s.waiting[rank].count == 0 or _awaits_transfers(s, rank):
        return False
    if waiting_for_kv.count > 0:
        _preempt(s, waiting_for_kv)
    if waiting_for_kv.count == 0:
        _reject_first(s, rank)
    return True
