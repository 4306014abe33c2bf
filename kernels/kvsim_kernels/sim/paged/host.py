"""What both modes of SimpleCPUOffload share: pinning a host hit, refreshing a prefix, and ending copies."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.pool import Order, open_front
from kvsim_kernels.sim.paged.block_tables import release_below
from kvsim_kernels.sim.paged.copies import end_copy
from kvsim_kernels.sim.paged.lookup import claim_hit, joint_hit
from kvsim_kernels.sim.paged.state import Holding, Tier, VllmState, length
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.requests import free_request
from kvsim_kernels.sim.state import NIL

SCRATCH = 0  # no request has this slot, so its list of host hits is free for passing use


@kernel
def pin_host_hit(
    s: VllmState, rank: int, slot: int, table: Holding, base: int, limit: int
) -> tuple[int, int]:
    """Look up the host from `base` on, and pin what it has. Returns the ends of the hit and of attention KV."""
    role, shelf = s.ranks[rank].role, s.vllm_engines[rank].host_shelf
    rules = s.rules[role]
    alignment = rules.scheduler_block if rules.tier == Tier.LAZY else rules.alignment
    hit, attention = joint_hit(s, role, shelf, slot, base, limit, alignment)
    for at in range(s.roles[role].groups):
        claim_hit(s, table, role, at, shelf, slot, base, hit, False)
    return hit, attention


@kernel
def release_host_hit(s: VllmState, rank: int, table: Holding) -> None:
    if table.head != NIL:
        order = Order.TAIL_FIRST if s.rules[s.ranks[rank].role].host_evicts_tail_first else Order.HEAD_FIRST
        release_below(s, s.pools[s.vllm_engines[rank].host_pool], table, ENDLESS, order)


@kernel
def refresh_host(s: VllmState, rank: int, slot: int, limit: int) -> None:
    """Move the host's copy of a prefix, as far as it could be hit, to the back of the queue."""
    rules = s.rules[s.ranks[rank].role]
    if rules.tier == Tier.EAGER and rules.host_refresh_on_hit:
        pin_host_hit(s, rank, slot, s.host_hits[SCRATCH], 0, limit)
        release_host_hit(s, rank, s.host_hits[SCRATCH])


@kernel
def end_loads(s: VllmState, rank: int) -> None:
    slot = s.parked[rank].head
    while slot != NIL:
        if s.paged[slot].loading and s.requests[slot].ready_ps <= s.run.now_ps:
            s.paged[slot].loading = False
            release_host_hit(s, rank, s.host_hits[slot])
        slot = s.requests[slot].next


@kernel
def end_copies(s: VllmState, rank: int) -> None:
    copies, engine, rules = s.copying[rank], s.vllm_engines[rank], s.rules[s.ranks[rank].role]
    if copies.head == NIL:
        return
    to_front = rules.tier == Tier.LAZY and rules.lazy_scans_from_front
    if to_front:
        open_front(s, engine.gpu_pool)
    at = copies.head
    while at != NIL:
        if s.copies[at].slot == NIL:
            end_copy(s, rank, s.copies[at].source, s.copies[at].target, to_front)
        at = s.copies[at].next
    at = copies.head
    while at != NIL:
        slot = s.copies[at].slot
        if slot != NIL:
            refresh_host(s, rank, slot, length(s.requests[slot]))
            free_request(s, slot)
        at = s.copies[at].next
    s.copies[copies.tail].next, s.spares.free_copy = s.spares.free_copy, copies.head
    copies.head = NIL
    if engine.cursor_copied:
        s.pools[engine.gpu_pool].cursor, engine.cursor_copied = s.pools[engine.gpu_pool].tail, False
