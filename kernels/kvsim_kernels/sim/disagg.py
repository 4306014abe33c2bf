"""Prefill/decode disaggregation: a request's two phases, and the KV transfer between them.

vLLM prefills first; the whole prompt then passes the decoder's front end, and the decoder allocates and pulls
what it lacks. With `streams_transfer`, as in SGLang, the decoder allocates first, and prefill then sends chunk by
chunk, so most of the transfer hides behind it. Either way the prefill phase keeps its blocks until the transfer
ends.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.engines import release_prefill
from kvsim_kernels.sim.events import Kind, post
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import copy_path
from kvsim_kernels.sim.requests import free_request, new_request, pass_front_end
from kvsim_kernels.sim.routers import Routing, route
from kvsim_kernels.sim.state import RoleKind
from kvsim_kernels.sim.workers import enqueue, wake

DECODE_ROLE = 1


@kernel
def open_decode_phase(s: Routing, prefill_slot: int) -> None:
    prefill = s.requests[prefill_slot]
    slot = new_request(s, prefill.row, prefill.ticket, prefill.conversation)
    copy_path(s, prefill_slot, slot)
    prefill.peer, s.requests[slot].peer = slot, prefill_slot
    route(s, DECODE_ROLE, slot)
    enqueue(s, slot)


@kernel
def _start_transfer(s: Routing, prefill_slot: int, decode_slot: int) -> None:
    prefill, decode = s.requests[prefill_slot], s.requests[decode_slot]
    sender, receiver = s.ranks[prefill.rank], s.ranks[decode.rank]
    role = s.roles[sender.role]
    earliest_ps, unready_share = s.run.now_ps, 0.0
    if role.streams_transfer:
        # A chunk leaves once it is computed, and the cached prefix leaves with the first.
        row = s.rows[prefill.row]
        chunks = ceil_div(prefill.prompt - row.gpu_hit_tokens - row.host_hit_tokens, role.chunk)
        earliest_ps = row.admitted_ps + (s.run.now_ps - row.admitted_ps) // chunks
        unready_share = min(1.0, role.chunk / prefill.prompt)
    end_ps = links.queue_transfer(s, sender, receiver, decode.transfer_bytes, earliest_ps, unready_share)
    post(s, end_ps, Kind.TRANSFER_END, decode_slot, 0)


@kernel
def hand_over(s: Routing, slot: int) -> None:
    """One phase has become ready: start the other, or, if that is ready too, the transfer."""
    phase = s.requests[slot]
    again, phase.handed_over = phase.handed_over, True
    if phase.peer == NIL and not again:
        post(s, pass_front_end(s, DECODE_ROLE, phase.prompt), Kind.HAND_OVER, slot, 0)
    elif phase.peer == NIL:
        open_decode_phase(s, slot)
    elif not s.requests[phase.peer].handed_over:
        enqueue(s, phase.peer)
    elif s.roles[s.ranks[phase.rank].role].kind == RoleKind.PREFILL:
        _start_transfer(s, slot, phase.peer)
    else:
        _start_transfer(s, phase.peer, slot)


@kernel
def end_transfer(s: Routing, decode_slot: int) -> None:
    decode = s.requests[decode_slot]
    release_prefill(s, decode.peer)
    wake(s, s.ranks[s.requests[decode.peer].rank].worker)
    free_request(s, decode.peer)
    decode.peer, decode.ready_ps = NIL, s.run.now_ps
    wake(s, s.ranks[decode.rank].worker)
