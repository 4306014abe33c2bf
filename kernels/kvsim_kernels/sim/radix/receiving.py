"""The decode role under P/D: it allocates for a prompt, waits for the transfer, and then decodes.

A request that it retracts keeps its KV in host memory, so it resumes with no prefill and no transfer.
"""

from kvsim_kernels.jit import kernel, prefetch
from kvsim_kernels.sim import queues
from kvsim_kernels.sim.clock import NEVER
from kvsim_kernels.sim.radix import decoding, evict, insert, match, nodes
from kvsim_kernels.sim.radix import requests as tenants
from kvsim_kernels.sim.radix.pages import round_down, round_up
from kvsim_kernels.sim.radix.state import FULL, STATE, WINDOW, SglangState
from kvsim_kernels.sim.requests import await_transfer, end_prefill
from kvsim_kernels.sim.state import NIL


@kernel
def _prefetch_queue(s: SglangState, slot: int) -> None:
    """Requests that wait in a long queue have left the processor's caches by their turn."""
    if slot != NIL:
        request = s.requests[slot]
        prefetch(s.requests, request.next)
        prefetch(s.requests, request.peer)
        prefetch(s.tenants, slot)
        prefetch(s.tenants, request.peer)
        prefetch(s.segments, request.peer * s.run.max_depth)


@kernel
def _allocate(s: SglangState, slot: int) -> bool:
    """Take pages for the KV that a request lacks, if they fit. Of its window KV only the tail is sent."""
    request = s.requests[slot]
    rank = request.rank
    rules = nodes.rules_of(s, rank)
    match.lock_gpu_hit(s, slot)
    hit = s.nodes[s.tenants[slot].anchor].end
    computed = request.prompt + max(0, request.generated - 1)
    end = round_up(computed, rules.page)
    window = nodes.pool_of(s, rank, WINDOW)
    tail_start = max(hit, round_down(computed - window.reach, rules.page))
    tail = end - tail_start if window.size else 0
    if s.running[rank].count + s.parked[rank].count == 0:
        tenants.narrow_lock(s, slot)
    elif (
        tenants.claim(s, slot) - hit > nodes.available(s, rank, FULL) - s.schedulers[rank].promised
        or tail > nodes.available(s, rank, WINDOW)
        or rules.request_states > nodes.available(s, rank, STATE)
    ):
        nodes.move_lock(s, slot, NIL)
        s.schedulers[rank].short_of_window = tail > nodes.available(s, rank, WINDOW)
        return False
    tenants.move_in(s, slot)
    s.tenants[slot].retired = tail_start if window.size else 0
    evict.make_room(s, rank, FULL, end - hit)
    evict.make_room(s, rank, WINDOW, tail)
    tenants.allocate(s, slot, end)
    request.computed = computed
    queues.remove(s, s.waiting[rank], slot)
    _prefetch_queue(s, s.waiting[rank].head)
    if request.generated:
        queues.push_front(s, s.parked[rank], slot)
    else:
        queues.push_back(s, s.parked[rank], slot)
        size_bytes = (end - hit) * nodes.pool_of(s, rank, FULL).unit_bytes + tail * window.unit_bytes
        await_transfer(s, slot, int(size_bytes + nodes.pool_of(s, rank, STATE).unit_bytes))
    return True


@kernel
def received(s: SglangState, slot: int) -> None:
    """A transfer has ended. Parked requests that are ready stay ahead of the others."""
    parked = s.parked[s.requests[slot].rank]
    queues.remove(s, parked, slot)
    before, after = NIL, parked.head
    while after != NIL and s.requests[after].ready_ps != NEVER:
        before, after = after, s.requests[after].next
    queues.insert_after(s, parked, before, slot)


@kernel
def _start(s: SglangState, slot: int) -> None:
    request = s.requests[slot]
    queues.remove(s, s.parked[request.rank], slot)
    if request.generated:
        request.decoding = True
        request.context_ps = s.costs[s.ranks[request.rank].role].decode_context * request.computed
    else:
        end_prefill(s, slot)
    if request.generated == request.output:
        decoding.end_request(s, slot)
    else:
        insert.checkpoint(s, slot, False)
        s.schedulers[request.rank].stalled = False
        decoding.begin(s, slot)


@kernel
def admit(s: SglangState, rank: int) -> None:
    scheduler = s.schedulers[rank]
    max_running = s.roles[s.ranks[rank].role].max_running
    slots = max_running + nodes.rules_of(s, rank).receiving_slots
    running, parked, waiting = s.running[rank], s.parked[rank], s.waiting[rank]
    while True:
        if parked.count and s.requests[parked.head].ready_ps != NEVER and running.count < max_running:
            _start(s, parked.head)
        elif waiting.count and not scheduler.stalled:
            scheduler.short_of_window = False
            scheduler.stalled = running.count + parked.count >= slots or not _allocate(s, waiting.head)
        else:
            return
