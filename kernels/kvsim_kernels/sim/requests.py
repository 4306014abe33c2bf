"""A request's life under either scheduler, from the front end to the reply. Schedulers report each stage here."""

from kvsim_kernels.jit import Ints, kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache.foresight import Stage, note_stage
from kvsim_kernels.sim.cache.review import count_hits
from kvsim_kernels.sim.cache.tiers import Tiers
from kvsim_kernels.sim.drivers.driver import DriverState, driver_complete, driver_next_ps
from kvsim_kernels.sim.events import Kind, post
from kvsim_kernels.sim.history import History, Topic, find_history, remember_prompt, remembered_prefix
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import common_prefix
from kvsim_kernels.sim.state import ACCEPTANCE_BITS, NEVER, Rank, RankLoad, Request, Role, RoleKind, Status
from kvsim_kernels.sim.step_time import Timing, clock_terms


class Server(Tiers, History, Timing, DriverState):
    """The state on which both schedulers build."""

    front_end_free_ps: Ints  # of the processes that parse, tokenize and hash prompts: a heap for each role


@kernel
def num_tokens(request: Request) -> int:
    return request.prompt + request.generated


@kernel
def pass_front_end(s: Server, role_id: int, prompt_tokens: int) -> int:
    """Queue a prompt for the role's front-end process that is free first, and return when that is done with it."""
    role = s.roles[role_id]
    free_ps, first = s.front_end_free_ps, role.first_process
    end_ps = max(int(free_ps[first]), s.run.now_ps) + round(s.costs[role_id].front_end_token * prompt_tokens)
    place, child = 0, 1
    while child < role.processes:
        child += int(child + 1 < role.processes and free_ps[first + child + 1] < free_ps[first + child])
        if free_ps[first + child] >= end_ps:
            break
        free_ps[first + place] = free_ps[first + child]
        place, child = child, 2 * child + 1
    free_ps[first + place] = end_ps
    return end_ps


@kernel
def unshared_tokens(s: Server, load: RankLoad, slot: int) -> int:
    """The tokens of a prompt that none of the rank's listed requests has."""
    shared, other = 0, load.first_listed
    while other != NIL:
        shared = max(shared, common_prefix(s, slot, other))
        other = s.requests[other].next_listed
    return s.requests[slot].prompt - shared


@kernel
def book(s: Server, slot: int, listed: bool) -> None:
    """Add a request to the load that the router sees on its rank.

    The tokens of `listed` requests count once, however many of them share a prefix.
    """
    request = s.requests[slot]
    load = s.rank_loads[request.rank]
    load.requests += 1
    load.tokens += unshared_tokens(s, load, slot)
    load.queued_prefill += request.routed_prefill
    if listed:
        request.next_listed, load.first_listed = load.first_listed, slot


@kernel
def _unbook(s: Server, slot: int) -> None:
    request = s.requests[slot]
    load = s.rank_loads[request.rank]
    if load.first_listed == slot:
        load.first_listed = request.next_listed
    elif load.first_listed != NIL:
        before = s.requests[load.first_listed]
        while before.next_listed != slot:
            before = s.requests[before.next_listed]
        before.next_listed = request.next_listed
    load.requests -= 1
    load.tokens -= unshared_tokens(s, load, slot)
    load.queued_prefill -= request.routed_prefill
    if request.holds_binding:
        binding = find_history(s, Topic.BOUND + s.ranks[request.rank].role, request.conversation)
        if binding != NIL:
            s.history[binding].time_ps = s.run.now_ps


@kernel
def new_request(s: Server, row: int, ticket: int, conversation: int) -> int:
    slot = lists.new_row(s.requests, s.free_requests)
    request = s.requests[slot]
    request.row, request.ticket = row, ticket
    request.conversation, request.lane = conversation, s.rows[row].lane
    request.prompt, request.output = s.rows[row].prompt_tokens, s.rows[row].output_tokens
    request.computed = request.generated = request.carry = request.scheduled = request.redo_until = 0
    request.transfer_bytes = request.routed_prefill = request.elsewhere = request.disk_tokens = 0
    request.decoding = request.admitted = request.handed_over = request.holds_binding = False
    request.peer, request.ready_ps, request.rank = NIL, NEVER, -1
    return slot


@kernel
def free_request(s: Server, slot: int) -> None:
    """Give the slot up. This overwrites `next`, so a walk over a queue reads that first."""
    if s.requests[slot].rank >= 0:
        _unbook(s, slot)
    lists.free_row(s.requests, s.free_requests, slot)


@kernel
def add_prefill(s: Server, slot: int, tokens: int) -> None:
    """Put the request's next `tokens` tokens, from `computed` on, in its rank's step."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    request.scheduled = tokens
    rank.prefill_tokens += tokens
    rank.prefill_chunks += 1
    rank.prefill_context += request.computed
    rank.prefill_pairs += tokens * request.computed + tokens * (tokens - 1) // 2
    if request.redo_until > request.computed:
        s.rows[request.row].recomputed_tokens += min(tokens, request.redo_until - request.computed)


@kernel
def add_decode(rank: Rank, request: Request) -> None:
    request.scheduled = 1
    rank.decodes += 1
    rank.decode_context_ps += request.context_ps


@kernel
def record_admission(s: Server, slot: int, gpu_hit: int, host_hit: int, attention: int, granule: int) -> None:
    """Record the hits of a first admission, and why the rest is computed. Later admissions change nothing.

    `attention` is how far the rank had attention KV, in any tier and whether or not it could resume there.
    A prefix that is missing for less than the last whole `granule` tokens is lost to rounding, not evicted.
    """
    request = s.requests[slot]
    if s.policing.active:
        note_stage(s, slot, Stage.RUNNING)
        if not request.admitted:
            count_hits(s, slot, gpu_hit, host_hit)
    is_first, request.admitted = not request.admitted, True
    if not is_first or s.roles[s.ranks[request.rank].role].kind == RoleKind.DECODE:
        return
    row = s.rows[request.row]
    row.admitted_ps, row.gpu_hit_tokens, row.host_hit_tokens = s.run.now_ps, gpu_hit, host_hit
    hit = gpu_hit + host_hit
    attention = max(attention, hit)
    seen = max(attention, remembered_prefix(s, Topic.COMPUTED, slot, 0)[0])
    reachable = max(attention, min(seen, request.prompt - 1) // granule * granule)
    elsewhere = max(attention, min(reachable, request.elsewhere))
    row.checkpoint_misses = attention - hit
    row.other_rank_misses = elsewhere - attention
    row.evicted_misses = reachable - elsewhere
    row.rounding_misses = seen - reachable
    row.new_misses = request.prompt - seen


@kernel
def record_disk_hit(s: Server, slot: int) -> None:
    """Of the hit that `record_admission` has just recorded, the part that was read from a disk for this request."""
    request = s.requests[slot]
    row = s.rows[request.row]
    if row.admitted_ps == s.run.now_ps and s.roles[s.ranks[request.rank].role].kind != RoleKind.DECODE:
        row.disk_hit_tokens = min(request.disk_tokens, row.host_hit_tokens)


@kernel
def record_preemption(s: Server, slot: int) -> None:
    """The request keeps its output, and starts again from its first token."""
    request = s.requests[slot]
    request.redo_until = max(request.redo_until, request.computed)
    request.computed = request.scheduled = 0
    request.decoding = False
    s.rows[request.row].preemptions += 1


@kernel
def accepted(request: Request, drafted: int) -> int:
    """The tokens that a decoding request samples from steps that yield `drafted` in fixed point."""
    return min((request.carry + drafted) >> ACCEPTANCE_BITS, request.output - request.generated)


@kernel
def steps_to_sample(role: Role, request: Request, tokens: int) -> int:
    """The fewest decode steps in which a request samples `tokens` more tokens."""
    if role.drafts == 0:
        return tokens
    return ceil_div((tokens << ACCEPTANCE_BITS) - request.carry, role.acceptance)


@kernel
def decode_pace(s: Server, rank: Rank, steps: int) -> tuple[int, int]:
    """What `steps` decode steps add to a request: fixed-point tokens, and the time of reading its context."""
    return steps * s.roles[rank.role].acceptance, steps * s.costs[rank.role].decode_growth


@kernel
def decode(request: Request, pace: tuple[int, int]) -> None:
    """Run decode steps. The last sampled token has no KV yet."""
    tokens = accepted(request, pace[0])
    request.carry = (request.carry + pace[0]) & ((1 << ACCEPTANCE_BITS) - 1)
    request.generated += tokens
    request.computed += tokens
    request.context_ps += pace[1]


@kernel
def end_prefill(s: Server, slot: int) -> None:
    """All its tokens are computed, so the request samples one and decodes from now on."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    role_kind = s.roles[rank.role].kind
    request.generated += 1
    request.decoding = True
    request.context_ps = s.costs[rank.role].decode_context * request.computed
    if request.generated > 1:
        return
    s.rank_loads[request.rank].queued_prefill -= request.routed_prefill
    request.routed_prefill = 0
    clock_terms(s, slot, False, 1)
    if role_kind != RoleKind.DECODE:
        remember_prompt(s, Topic.COMPUTED, slot)
    if role_kind != RoleKind.PREFILL:
        s.rows[request.row].first_token_ps = s.run.now_ps
        clock_terms(s, slot, True, -1)


@kernel
def close(s: Server, slot: int, status: int) -> None:
    """Answer the client."""
    request = s.requests[slot]
    row = s.rows[request.row]
    row.finish_ps, row.status = s.run.now_ps, status
    note_stage(s, slot, Stage.CLOSED)
    driver_complete(s, request.ticket, s.run.now_ps, status == Status.DONE)
    s.run.timer_ps = driver_next_ps(s)
    free_request(s, slot)


@kernel
def finish(s: Server, slot: int) -> None:
    """The request has sampled its last token, and is in no queue any more.

    The scheduler has released its blocks, unless this is a prefill phase: that keeps them until `release_prefill`.
    """
    if s.roles[s.ranks[s.requests[slot].rank].role].kind == RoleKind.PREFILL:
        post(s, s.run.now_ps, Kind.HAND_OVER, slot, 0)
    else:
        clock_terms(s, slot, True, 1)
        close(s, slot, Status.DONE)


@kernel
def await_transfer(s: Server, slot: int, size_bytes: int) -> None:
    """A decode phase has its blocks, and lacks `size_bytes` on each GPU.

    When the transfer has ended, its `ready_ps` is set and its worker is woken.
    """
    s.requests[slot].transfer_bytes = size_bytes
    post(s, s.run.now_ps, Kind.HAND_OVER, slot, 0)
