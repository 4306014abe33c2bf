"""Taking a request's blocks away, and getting out of the states in which the real engine hangs.

Admission underestimates windows and states. On a tight pool, parked requests can therefore block each other for
ever, and a request can preempt itself again and again. Here it is rejected instead, so that every run ends.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.paged.blocks import release_all
from kvsim_kernels.sim.paged.eager import copy_deferred
from kvsim_kernels.sim.paged.hashes import key_blocks
from kvsim_kernels.sim.paged.host import release_host_hit
from kvsim_kernels.sim.paged.state import VllmState
from kvsim_kernels.sim.queues import push_front, remove
from kvsim_kernels.sim.requests import close, free_request, record_preemption
from kvsim_kernels.sim.state import NIL, Queue, Status

MAX_STALLS = 16  # a retry starts from other hits, so it can succeed, but soon repeats itself


@kernel
def _preempt(s: VllmState, queue: Queue) -> None:
    slot = queue.tail
    request = s.requests[slot]
    lookahead = s.roles[s.ranks[request.rank].role].lookahead
    if request.decoding and (s.run.max_jump > 1 or lookahead > 0):  # its newest blocks have no keys yet
        key_blocks(s, slot, request.computed, request.computed + lookahead, 0)
    copy_deferred(s, slot)
    release_all(s, slot, False)
    remove(s, queue, slot)
    record_preemption(s, slot)
    push_front(s, s.waiting[request.rank], slot)


@kernel
def _reject_first(s: VllmState, rank: int) -> None:
    slot = s.waiting[rank].head
    remove(s, s.waiting[rank], slot)
    release_host_hit(s, rank, s.host_hits[slot])
    prefill_leg = s.requests[slot].peer
    if prefill_leg != NIL:
        release_all(s, prefill_leg, True)
        wake_at(s, s.ranks[s.requests[prefill_leg].rank].worker, s.run.now_ps)
        free_request(s, prefill_leg)
    close(s, slot, Status.OVER_POOL)
    s.vllm_engines[rank].stalls = 0


@kernel
def _holds_finished_prefills(s: VllmState, rank: int) -> bool:
    """Their transfers will free blocks."""
    return (
        s.ranks[rank].active_requests > s.waiting[rank].count + s.parked[rank].count + s.running[rank].count
    )


@kernel
def preempt_last(s: VllmState, rank: int) -> int:
    """Preempt the running request that was admitted last, and return its slot."""
    slot, engine = s.running[rank].tail, s.vllm_engines[rank]
    _preempt(s, s.running[rank])
    if s.running[rank].count == 0 and not _holds_finished_prefills(s, rank):
        engine.stalls += 1
        if engine.stalls > MAX_STALLS:
            _reject_first(s, rank)
    return slot


@kernel
def break_deadlock(s: VllmState, rank: int) -> bool:
    """For a rank that could plan nothing: if no load or transfer will change that, make room. True if it did."""
    parked = s.parked[rank]
    slot = parked.head
    while slot != NIL and not s.paged[slot].loading:
        slot = s.requests[slot].next
    if slot != NIL or parked.count + s.waiting[rank].count == 0 or _holds_finished_prefills(s, rank):
        return False
    if parked.count > 0:
        _preempt(s, parked)
    if parked.count == 0:
        _reject_first(s, rank)
    return True
