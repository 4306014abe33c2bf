"""The decode role under P/D: it allocates for a prompt, waits for the transfer, and then decodes.

A request that it retracts keeps its KV in host memory, so it resumes with no prefill and no transfer.
"""

from kvsim_kernels.jit import kernel, prefetch
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import round_down, round_up
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import decoding, evict, insert, match, nodes, requests
from kvsim_kernels.sim.radix.state import FULL, STATE, WINDOW, RadixState
from kvsim_kernels.sim.requests import await_transfer, end_prefill
from kvsim_kernels.sim.state import NEVER


@kernel
def _prefetch_queue(s: RadixState, slot: int) -> None:
    """Requests that wait in a long queue have left the processor's caches by their turn."""
    if slot != NIL:
        request = s.requests[slot]
        prefetch(s.requests, request.next)
        prefetch(s.requests, request.peer)
        prefetch(s.radix_requests, slot)
        prefetch(s.radix_requests, request.peer)
        prefetch(s.segments, request.peer * s.run.max_depth)


@kernel
def _allocate(s: RadixState, slot: int) -> bool:
    """Take pages for the KV that a request lacks, if they fit. Of its window KV only the tail is sent."""
    request = s.requests[slot]
    rank = request.rank
    rules = nodes.rules_of(s, rank)
    match.lock_gpu_hit(s, slot)
    hit = s.nodes[s.radix_requests[slot].last_node].end
    computed = request.prompt + max(0, request.generated - 1)
    end = round_up(computed, rules.page)
    window = nodes.pool_of(s, rank, WINDOW)
    tail_start = max(hit, round_down(computed - window.reach, rules.page))
    tail = end - tail_start if window.size else 0
    if s.running[rank].count + s.waiting_for_kv[rank].count == 0:
        requests.narrow_lock(s, slot)
    elif (
        requests.reserved_length(s, slot) - hit
        > nodes.available(s, rank, FULL) - s.radix_schedulers[rank].reserved
        or tail > nodes.available(s, rank, WINDOW)
        or rules.request_states > nodes.available(s, rank, STATE)
    ):
        nodes.move_lock(s, slot, NIL)
        s.radix_schedulers[rank].short_of_window = tail > nodes.available(s, rank, WINDOW)
        return False
    requests.start_request(s, slot)
    s.radix_requests[slot].retired = tail_start if window.size else 0
    evict.make_room(s, rank, FULL, end - hit)
    evict.make_room(s, rank, WINDOW, tail)
    requests.allocate(s, slot, end)
    request.computed = computed
    lists.remove(s.requests, s.waiting[rank], slot)
    _prefetch_queue(s, s.waiting[rank].head)
    if request.generated:
        lists.push_front(s.requests, s.waiting_for_kv[rank], slot)
    else:
        lists.push_back(s.requests, s.waiting_for_kv[rank], slot)
        size_bytes = (end - hit) * nodes.pool_of(s, rank, FULL).unit_bytes + tail * window.unit_bytes
        await_transfer(s, slot, int(size_bytes + nodes.pool_of(s, rank, STATE).unit_bytes))
    return True


@kernel
def received(s: RadixState, slot: int) -> None:
    """A transfer has ended. In `waiting_for_kv`, requests that are ready stay ahead of the others."""
    waiting_for_kv = s.waiting_for_kv[s.requests[slot].rank]
    lists.remove(s.requests, waiting_for_kv, slot)
    before, after = NIL, waiting_for_kv.head
    while after != NIL and s.requests[after].ready_ps != NEVER:
        before, after = after, s.requests[after].next
    lists.insert_after(s.requests, waiting_for_kv, before, slot)


@kernel
def _start(s: RadixState, slot: int) -> None:
    """Mirrors `get_new_prebuilt_batch`."""
    request = s.requests[slot]
    lists.remove(s.requests, s.waiting_for_kv[request.rank], slot)
    if request.generated:
        request.decoding = True
        request.context_ps = s.costs[s.ranks[request.rank].role].decode_context * request.computed
    else:
        end_prefill(s, slot)
    if request.generated == request.output:
        decoding.end_request(s, slot)
    else:
        insert.checkpoint(s, slot, False)
        s.radix_schedulers[request.rank].stalled = False
        decoding.begin(s, slot)


@kernel
def admit(s: RadixState, rank: int) -> None:
    """Mirrors `_preallocate_new_requests` and `get_new_prebuilt_batch`."""
    scheduler = s.radix_schedulers[rank]
    max_running = s.roles[s.ranks[rank].role].max_running
    slots = max_running + nodes.rules_of(s, rank).receiving_slots
    running, waiting_for_kv, waiting = s.running[rank], s.waiting_for_kv[rank], s.waiting[rank]
    while True:
        if (
            waiting_for_kv.count
            and s.requests[waiting_for_kv.head].ready_ps != NEVER
            and running.count < max_running
        ):
            _start(s, waiting_for_kv.head)
        elif waiting.count and not scheduler.stalled:
            scheduler.short_of_window = False
            scheduler.stalled = running.count + waiting_for_kv.count >= slots or not _allocate(
                s, waiting.head
            )
        else:
            return
