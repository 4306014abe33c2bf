"""The end of a vLLM step or jump: sampling, finishing, and the copies that end with it."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.pool import Order
from kvsim_kernels.sim.paged.blocks import release_all, release_passed
from kvsim_kernels.sim.paged.connector import renew
from kvsim_kernels.sim.paged.eager import copy_at_finish, copy_computed, copy_states
from kvsim_kernels.sim.paged.growth import extend, grow
from kvsim_kernels.sim.paged.hashes import key_blocks
from kvsim_kernels.sim.paged.host import end_copies, end_loads
from kvsim_kernels.sim.paged.state import Tier, VllmState, length
from kvsim_kernels.sim.queues import remove
from kvsim_kernels.sim.requests import accepted, decode, end_prefill, finish
from kvsim_kernels.sim.state import NIL, Duty


@kernel
def _catch_up(s: VllmState, slot: int, since: int, pinned: bool) -> None:
    """Do the block work of the decode steps after the one at `since`, up to the one at `computed`."""
    request, paged = s.requests[slot], s.paged[slot]
    role_at = s.ranks[request.rank].role
    target, request.computed = request.computed, since
    while request.computed < target:
        request.computed = min(target, max(request.computed + 1, paged.careful_at))
        grow(s, slot, 1 + s.roles[role_at].drafts, 0, Order.HEAD_FIRST)  # the jump's length ensured room
        if s.rules[role_at].tier == Tier.EAGER:
            copy_states(s, slot)
            if copy_computed(s, slot, s.copying[request.rank], pinned):
                paged.copies_step = s.vllm_engines[request.rank].passes


@kernel
def _settle(s: VllmState, rank_at: int, steps: int, last: bool) -> None:
    """Run `steps` steps of a jump in bulk, and bring the blocks to where the next step would find them planned."""
    rank = s.ranks[rank_at]
    role = s.roles[rank.role]
    end_copies(s, rank_at)
    s.vllm_engines[rank_at].passes += 1
    slot = s.running[rank_at].head
    while slot != NIL:
        request = s.requests[slot]
        if request.scheduled > 0:
            since = request.computed
            decode(s, rank, request, steps)
            if request.computed > s.paged[slot].quiet_until and not extend(s, slot):
                _catch_up(
                    s, slot, since, last and request.generated + accepted(role, request, 1) == request.output
                )
        slot = request.next


@kernel
def _finish(s: VllmState, slot: int) -> None:
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    remove(s, s.running[request.rank], slot)
    s.vllm_engines[request.rank].stalls = 0
    if s.roles[role_at].drafts > 0 and s.rules[role_at].keeps_aligned_end:
        key_blocks(s, slot, request.computed, length(request), 0)  # accepted drafts get their keys at once
    if s.rules[role_at].has_connector:
        release_passed(s, slot, request.computed, Order.TAIL_FIRST)
    if s.rules[role_at].tier == Tier.EAGER:
        copy_at_finish(s, slot)
    if s.ranks[request.rank].store != NIL and s.rules[role_at].store_renews_at_finish:
        renew(s, slot)
    if s.roles[role_at].duty != Duty.PREFILL:
        release_all(s, slot, True)
    finish(s, slot)


@kernel
def _sample(s: VllmState, rank_at: int) -> None:
    rank = s.ranks[rank_at]
    slot = s.running[rank_at].head
    while slot != NIL:
        request, following = s.requests[slot], s.requests[slot].next
        if request.scheduled > 0:
            if request.decoding:
                known = request.computed + 1
                decode(s, rank, request, 1)
                if request.generated == request.output:
                    key_blocks(s, slot, known, known, 0)  # quiet steps leave its own blocks without keys
            else:
                request.computed += request.scheduled
                if request.computed == length(request):
                    end_prefill(s, slot)
            request.scheduled = 0
            if request.generated == request.output:
                _finish(s, slot)
        slot = following


@kernel
def complete(s: VllmState, worker_at: int, steps: int) -> None:
    worker = s.workers[worker_at]
    rules = s.rules[worker.role]
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        if steps > 1 and s.ranks[rank].decodes > 0:
            # The last step's copies are still under way when it ends, so it is settled apart from the others.
            apart = steps > 2 and rules.tier == Tier.EAGER and not rules.defers_output
            if apart:
                _settle(s, rank, steps - 2, False)
            _settle(s, rank, 1 if apart else steps - 1, True)
        _sample(s, rank)
        end_loads(s, rank)
        end_copies(s, rank)


@kernel
def release_prefill(s: VllmState, slot: int) -> None:
    release_all(s, slot, True)
    s.vllm_engines[s.requests[slot].rank].empty = False  # a lazy tier gets to see the released blocks


@kernel
def usage(s: VllmState, rank: int) -> float:
    pool = s.pools[s.vllm_engines[rank].gpu_pool]
    return 1.0 - pool.free / pool.capacity


@kernel
def host_usage(s: VllmState, rank: int) -> float:
    pool = s.pools[s.vllm_engines[rank].host_pool]
    return 1.0 - pool.blank / pool.capacity if pool.capacity > 0 else 0.0
