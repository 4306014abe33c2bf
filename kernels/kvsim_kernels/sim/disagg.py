"""Prefill/decode disaggregation: a request's two legs, and the KV transfer between them.

vLLM prefills first; the whole prompt then passes the decoder's front end, and the decoder allocates and pulls
what it lacks. SGLang's decoder allocates first, and prefill then sends chunk by chunk, so most of the transfer
hides behind it. Either way the prefill leg keeps its blocks until the transfer ends.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.engines import release_prefill
from kvsim_kernels.sim.events import Kind, post
from kvsim_kernels.sim.front_end import pass_front_end
from kvsim_kernels.sim.paths import copy_path
from kvsim_kernels.sim.requests import free_request, new_request
from kvsim_kernels.sim.routers import Routing, route
from kvsim_kernels.sim.state import NIL, Duty, Engine
from kvsim_kernels.sim.workers import enqueue, wake

DECODE_ROLE = 1


@kernel
def open_decode_leg(s: Routing, prefill_slot: int) -> None:
    prefill = s.requests[prefill_slot]
    slot = new_request(s, prefill.row, prefill.ticket, prefill.conversation)
    copy_path(s, prefill_slot, slot)
    prefill.peer, s.requests[slot].peer = slot, prefill_slot
    route(s, DECODE_ROLE, slot)
    enqueue(s, slot)


@kernel
def _start_transfer(s: Routing, prefill_slot: int, decode_slot: int) -> None:
    """It occupies the links of both ranks. The sender's GPUs share what all the receiver's GPUs read."""
    prefill, decode = s.requests[prefill_slot], s.requests[decode_slot]
    sender, receiver = s.ranks[prefill.rank], s.ranks[decode.rank]
    size_bytes = decode.transfer_bytes * s.roles[receiver.role].gpus_per_rank
    send_ps = round(size_bytes / s.roles[sender.role].gpus_per_rank * s.run.transfer_byte_ps)
    receive_ps = round(decode.transfer_bytes * s.run.transfer_byte_ps)
    start_ps = exposed_from_ps = s.run.now_ps
    if s.roles[sender.role].engine == Engine.SGLANG:
        row = s.rows[prefill.row]
        # A chunk leaves once it is computed, and the cached prefix leaves with the first.
        chunks = -((row.gpu_hit_tokens + row.host_hit_tokens - prefill.prompt) // s.roles[sender.role].chunk)
        start_ps = row.admitted_ps + (s.run.now_ps - row.admitted_ps) // chunks
        exposed_from_ps += int(
            max(send_ps, receive_ps) * min(1.0, s.roles[sender.role].chunk / prefill.prompt)
        )
    sender.transfer_free_ps = max(sender.transfer_free_ps, start_ps) + send_ps
    receiver.transfer_free_ps = max(receiver.transfer_free_ps, start_ps) + receive_ps
    end_ps = max(sender.transfer_free_ps, receiver.transfer_free_ps, exposed_from_ps)
    s.run.transferred_bytes += size_bytes
    post(s, end_ps + s.run.transfer_latency_ps, Kind.TRANSFER_END, decode_slot, 0)


@kernel
def hand_over(s: Routing, slot: int) -> None:
    """One leg has become ready: start the other, or, if that is ready too, the transfer."""
    leg = s.requests[slot]
    again, leg.handed_over = leg.handed_over, True
    if leg.peer == NIL and not again:
        post(s, pass_front_end(s, DECODE_ROLE, leg.prompt), Kind.HAND_OVER, slot, 0)
    elif leg.peer == NIL:
        open_decode_leg(s, slot)
    elif not s.requests[leg.peer].handed_over:
        enqueue(s, leg.peer)
    elif s.roles[s.ranks[leg.rank].role].duty == Duty.PREFILL:
        _start_transfer(s, slot, leg.peer)
    else:
        _start_transfer(s, leg.peer, slot)


@kernel
def end_transfer(s: Routing, decode_slot: int) -> None:
    decode = s.requests[decode_slot]
    release_prefill(s, decode.peer)
    wake(s, s.ranks[s.requests[decode.peer].rank].worker)
    free_request(s, decode.peer)
    decode.peer, decode.ready_ps = NIL, s.run.now_ps
    wake(s, s.ranks[decode.rank].worker)
