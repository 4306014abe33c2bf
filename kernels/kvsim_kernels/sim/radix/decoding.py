"""Decoding requests. Each is left alone between its milestones, so a step costs the same for any batch.

At a milestone a request gives up stale window KV and takes the pages that last until its next one, at most
a stride on. Its finish is a milestone too.
"""

from kvsim_kernels.jit import kernel, prefetch
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import round_up
from kvsim_kernels.sim.cache import heap
from kvsim_kernels.sim.cache.foresight import Stage, note_stage
from kvsim_kernels.sim.radix import evict, insert, nodes, requests
from kvsim_kernels.sim.radix.state import FULL, RETIRE_INTERVAL, WINDOW, RadixState
from kvsim_kernels.sim.requests import decode, decode_pace, finish, record_preemption, steps_to_sample
from kvsim_kernels.sim.state import RoleKind

_ROW_BITS = 24  # a heap key is the step, then finishes before the rest, then the order of sending


@kernel
def _sync(s: RadixState, slot: int) -> None:
    request = s.requests[slot]
    steps = s.radix_schedulers[request.rank].decode_steps
    decode(request, decode_pace(s, s.ranks[request.rank], steps - s.radix_requests[slot].synced_step))
    s.radix_requests[slot].synced_step = steps


@kernel
def _milestone_key(s: RadixState, slot: int) -> int:
    request = s.requests[slot]
    role = s.roles[s.ranks[request.rank].role]
    covered = s.radix_requests[slot].due - request.computed
    left = request.output - request.generated
    if covered >= left:
        moment = 2 * steps_to_sample(role, request, left)
    else:
        moment = 2 * steps_to_sample(role, request, covered + 1) - 1
    moment += 2 * s.radix_schedulers[request.rank].decode_steps
    return (moment << _ROW_BITS) + request.row % (1 << _ROW_BITS)


@kernel
def _next_moment(s: RadixState, rank: int) -> int:
    """In half steps from now: 0 for a finish, 1 for a milestone before the next step, and so on."""
    key = heap.least(s.heap_entries, s.milestones[rank]).key
    return (key >> _ROW_BITS) - 2 * s.radix_schedulers[rank].decode_steps


@kernel
def _next_request(s: RadixState, rank: int) -> int:
    return heap.least(s.heap_entries, s.milestones[rank]).item


@kernel
def begin(s: RadixState, slot: int) -> None:
    """A request that is in no queue joins the decoding ones."""
    request = s.requests[slot]
    scheduler = s.radix_schedulers[request.rank]
    scheduler.decodes += 1
    scheduler.decode_context_ps += request.context_ps
    s.radix_requests[slot].synced_step = scheduler.decode_steps
    s.radix_requests[slot].due = request.computed
    lists.push_front(s.requests, s.running[request.rank], slot)
    heap.push(s.heap_entries, s.request_places, s.milestones[request.rank], 0, _milestone_key(s, slot), slot)


@kernel
def _leave(s: RadixState, slot: int) -> None:
    request = s.requests[slot]
    scheduler = s.radix_schedulers[request.rank]
    _sync(s, slot)
    scheduler.decodes -= 1
    scheduler.decode_context_ps -= request.context_ps
    heap.remove(s.heap_entries, s.request_places, s.milestones[request.rank], slot)
    lists.remove(s.requests, s.running[request.rank], slot)


@kernel
def _retract(s: RadixState, rank: int) -> int:
    """Requeue the decoding request with the least output, and of those the longest prompt.

    Mirrors `retract_decode`.
    """
    slot = victim = s.running[rank].head
    for _ in range(s.radix_schedulers[rank].decodes):
        _sync(s, slot)
        request, least = s.requests[slot], s.requests[victim]
        if (request.generated, least.prompt, least.row) < (least.generated, request.prompt, request.row):
            victim = slot
        slot = s.requests[slot].next
    _leave(s, victim)
    if s.roles[s.ranks[rank].role].kind != RoleKind.DECODE:
        note_stage(s, victim, Stage.WAITING)
    requests.release(s, victim)
    record_preemption(s, victim)
    if s.roles[s.ranks[rank].role].kind == RoleKind.DECODE:
        # It would resume with no step in between, so it waits until another request frees pages.
        s.radix_schedulers[rank].stalled, s.radix_schedulers[rank].short_of_window = True, False
        lists.push_front(s.requests, s.waiting[rank], victim)
    else:
        lists.push_back(s.requests, s.waiting[rank], victim)
    return victim


@kernel
def _next_due(s: RadixState, slot: int) -> int:
    request = s.requests[slot]
    radix = s.radix_requests[slot]
    rules = nodes.rules_of(s, request.rank)
    window = nodes.pool_of(s, request.rank, WINDOW).reach
    due = round_up(radix.due + 1, rules.stride)
    if window:
        retires_at = radix.retired + window + RETIRE_INTERVAL
        if radix.retired >= s.nodes[radix.last_node].end:
            retires_at = max(retires_at, radix.retired + rules.page + rules.window_lag)
        due = min(due, max(retires_at, radix.due + 1))
    return min(due, request.prompt + request.output - 1)


@kernel
def _evict_in_step(s: RadixState, rank: int, need: int) -> int:
    """Evict until both pools have `need` free, if they can, and return what both have.

    They fill at the same rate, so the one with less free is the one that runs out first.
    """
    full, window = nodes.pool_of(s, rank, FULL), nodes.pool_of(s, rank, WINDOW)
    can_full, can_window = True, window.size > 0
    while True:
        can_full, can_window = can_full and full.free < need, can_window and window.free < need
        if can_full and not (can_window and window.free < full.free):
            nodes.trim_victim(s, rank, False, need - full.free)
            can_full = evict.evict_one(s, rank, FULL)
            evict.end_round(s, rank)
        elif can_window:
            can_window = evict.evict_one(s, rank, WINDOW)
        else:
            return min(full.free, window.free) if window.size else full.free


@kernel
def _pass_milestone(s: RadixState, slot: int) -> None:
    rank = s.requests[slot].rank
    radix = s.radix_requests[slot]
    scheduler = s.radix_schedulers[rank]
    rules = nodes.rules_of(s, rank)
    _sync(s, slot)
    stale = radix.due - nodes.pool_of(s, rank, WINDOW).reach - radix.retired
    if radix.due > radix.decoded_from and stale >= RETIRE_INTERVAL:
        requests.retire(s, slot, radix.due)
        scheduler.stalled &= not scheduler.short_of_window
    due = _next_due(s, slot)
    need = round_up(due, rules.page) - radix.allocated
    wanted = round_up(due - 1, rules.page) - radix.allocated + scheduler.decodes * rules.decode_spare
    if scheduler.decodes == 1 and nodes.available(s, rank, WINDOW) < need:
        requests.narrow_lock(s, slot)
    while _evict_in_step(s, rank, max(need, wanted)) < need:
        if _retract(s, rank) == slot:
            return
    radix.due = due
    requests.allocate(s, slot, due)
    heap.replace(s.heap_entries, s.request_places, s.milestones[rank], slot, 0, _milestone_key(s, slot), slot)


@kernel
def is_due(s: RadixState, rank: int) -> bool:
    return s.radix_schedulers[rank].decodes > 0 and _next_moment(s, rank) == 1


@kernel
def pass_milestones(s: RadixState, rank: int) -> None:
    while is_due(s, rank):
        _pass_milestone(s, _next_request(s, rank))


@kernel
def plan(s: RadixState, rank: int) -> int:
    """Put a rank's decoding requests in the step. Returns the steps until the next milestone."""
    scheduler = s.radix_schedulers[rank]
    s.ranks[rank].decodes = scheduler.decodes
    s.ranks[rank].decode_context_ps = scheduler.decode_context_ps
    if scheduler.decodes == 0:
        return 1
    prefetch(s.requests, _next_request(s, rank))
    prefetch(s.radix_requests, _next_request(s, rank))
    return _next_moment(s, rank) // 2


@kernel
def end_request(s: RadixState, slot: int) -> None:
    """Mirrors `release_kv_cache`."""
    insert.checkpoint(s, slot, True)
    requests.release(s, slot)
    finish(s, slot)


@kernel
def advance(s: RadixState, rank: int, steps: int) -> None:
    scheduler = s.radix_schedulers[rank]
    scheduler.decode_steps += steps
    scheduler.decode_context_ps += steps * scheduler.decodes * s.costs[s.ranks[rank].role].decode_growth
    while scheduler.decodes and _next_moment(s, rank) == 0:
        slot = _next_request(s, rank)
        _leave(s, slot)
        end_request(s, slot)
