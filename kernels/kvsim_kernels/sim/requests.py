"""The life of a request, as far as it is the same in every engine. Schedulers report each stage here."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.bookings import unbook
from kvsim_kernels.sim.clock import NEVER
from kvsim_kernels.sim.drivers.driver import driver_complete
from kvsim_kernels.sim.events import Kind, post
from kvsim_kernels.sim.history import Topic, note_prompt, noted_prefix
from kvsim_kernels.sim.server import Server
from kvsim_kernels.sim.state import ACCEPTANCE_BITS, NIL, Duty, OutOfRoom, Rank, Request, Role, Status
from kvsim_kernels.sim.step_time import clock_terms


@kernel
def new_request(s: Server, row: int, ticket: int, conversation: int) -> int:
    slot = s.run.free_request
    if slot != NIL:
        s.run.free_request = s.requests[slot].next
    else:
        s.run.requests_used += 1
        slot = s.run.requests_used
        if slot == len(s.requests):
            raise OutOfRoom
    request = s.requests[slot]
    request.row, request.ticket, request.conversation, request.lane = (
        row,
        ticket,
        conversation,
        s.rows[row].lane,
    )
    request.prompt, request.output = s.rows[row].prompt_tokens, s.rows[row].output_tokens
    request.computed = request.generated = request.carry = request.scheduled = request.redo_until = 0
    request.transfer_bytes = request.routed_prefill = request.elsewhere = 0
    request.decoding = request.admitted = request.handed_over = request.holds_binding = False
    request.peer, request.ready_ps, request.rank = NIL, NEVER, -1
    return slot


@kernel
def free_request(s: Server, slot: int) -> None:
    """Give the slot up. This overwrites `next`, so a walk over a queue reads that first."""
    request = s.requests[slot]
    if request.rank >= 0:
        unbook(s, slot)
    request.next, s.run.free_request = s.run.free_request, slot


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
    if request.admitted or s.roles[s.ranks[request.rank].role].duty == Duty.DECODE:
        return
    request.admitted = True
    row = s.rows[request.row]
    row.admitted_ps, row.gpu_hit_tokens, row.host_hit_tokens = s.run.now_ps, gpu_hit, host_hit
    hit = gpu_hit + host_hit
    attention = max(attention, hit)
    seen = max(attention, noted_prefix(s, Topic.COMPUTED, slot, 0)[0])
    reachable = max(attention, min(seen, request.prompt - 1) // granule * granule)
    elsewhere = max(attention, min(reachable, request.elsewhere))
    row.checkpoint_misses = attention - hit
    row.other_rank_misses = elsewhere - attention
    row.evicted_misses = reachable - elsewhere
    row.rounding_misses = seen - reachable
    row.new_misses = request.prompt - seen


@kernel
def record_preemption(s: Server, slot: int) -> None:
    """The request keeps its output, and starts again from its first token."""
    request = s.requests[slot]
    request.redo_until = max(request.redo_until, request.computed)
    request.computed = request.scheduled = 0
    request.decoding = False
    s.rows[request.row].preemptions += 1


@kernel
def accepted(role: Role, request: Request, steps: int) -> int:
    """The tokens that a decoding request samples in its next `steps` steps."""
    return min(
        (request.carry + steps * role.acceptance) >> ACCEPTANCE_BITS, request.output - request.generated
    )


@kernel
def steps_to_sample(role: Role, request: Request, tokens: int) -> int:
    """The fewest decode steps in which a request samples `tokens` more tokens."""
    if role.drafts == 0:
        return tokens
    return -((request.carry - (tokens << ACCEPTANCE_BITS)) // role.acceptance)


@kernel
def decode(s: Server, rank: Rank, request: Request, steps: int) -> None:
    """Run decode steps. The last sampled token has no KV yet."""
    role = s.roles[rank.role]
    tokens = accepted(role, request, steps)
    request.carry = (request.carry + steps * role.acceptance) & ((1 << ACCEPTANCE_BITS) - 1)
    request.generated += tokens
    request.computed += tokens
    request.context_ps += steps * s.costs[rank.role].decode_growth


@kernel
def end_prefill(s: Server, slot: int) -> None:
    """All its tokens are computed, so the request samples one and decodes from now on."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    duty = s.roles[rank.role].duty
    request.generated += 1
    request.decoding = True
    request.context_ps = s.costs[rank.role].decode_context * request.computed
    if request.generated > 1:
        return
    rank.queued_prefill -= request.routed_prefill
    request.routed_prefill = 0
    clock_terms(s, slot, False, 1)
    if duty != Duty.DECODE:
        note_prompt(s, Topic.COMPUTED, slot)
    if duty != Duty.PREFILL:
        s.rows[request.row].first_token_ps = s.run.now_ps
        clock_terms(s, slot, True, -1)


@kernel
def close(s: Server, slot: int, status: int) -> None:
    """Answer the client."""
    request = s.requests[slot]
    row = s.rows[request.row]
    row.finish_ps, row.status = s.run.now_ps, status
    driver_complete(s, request.ticket, s.run.now_ps, status == Status.DONE)
    free_request(s, slot)


@kernel
def finish(s: Server, slot: int) -> None:
    """The request has sampled its last token, and is in no queue any more.

    The engine has released its blocks, unless this is a prefill leg: that keeps them until `release_prefill`.
    """
    if s.roles[s.ranks[s.requests[slot].rank].role].duty == Duty.PREFILL:
        post(s, s.run.now_ps, Kind.HAND_OVER, slot, 0)
    else:
        clock_terms(s, slot, True, 1)
        close(s, slot, Status.DONE)


@kernel
def await_transfer(s: Server, slot: int, size_bytes: int) -> None:
    """A decode leg has its blocks, and lacks `size_bytes` on each GPU.

    When the transfer has ended, its `ready_ps` is set and its worker is woken.
    """
    s.requests[slot].transfer_bytes = size_bytes
    post(s, s.run.now_ps, Kind.HAND_OVER, slot, 0)
