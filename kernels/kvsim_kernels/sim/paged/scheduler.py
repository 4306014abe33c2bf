"""vLLM's scheduler: running requests first, in admission order, then the waiting ones, within one token budget."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.pool import Order
from kvsim_kernels.sim.clock import NEVER
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.paged import lazy
from kvsim_kernels.sim.paged.admission import admit, resume
from kvsim_kernels.sim.paged.block_tables import release_below
from kvsim_kernels.sim.paged.eager import copy_computed, copy_states
from kvsim_kernels.sim.paged.growth import chunk_end, extend, grow
from kvsim_kernels.sim.paged.host import end_loads
from kvsim_kernels.sim.paged.preemption import break_deadlock, preempt_last
from kvsim_kernels.sim.paged.state import Tier, VllmState, ceil_div, length
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.requests import accepted, add_decode, add_prefill
from kvsim_kernels.sim.state import ACCEPTANCE_BITS, NIL, GroupKind
from kvsim_kernels.sim.step_time import MAX_JUMP


@kernel
def accept(s: VllmState, slot: int) -> None:
    s.paged[slot].loading = s.paged[slot].skips_store = False
    s.paged[slot].copies_step = -1


@kernel
def fits(s: VllmState, role_at: int, prompt: int, output: int) -> bool:
    """Compare the pool with what the request surely holds at once. One that needs a little more gets stuck."""
    role = s.roles[role_at]
    tokens = prompt + output - 1 + role.drafts
    blocks = 0
    for at in range(role.first_group, role.first_group + role.groups):
        group, group_rules = s.groups[at], s.group_rules[at]
        if group.kind == GroupKind.STATE:
            blocks += 1 + group_rules.draft_states
        else:
            blocks += min(ceil_div(tokens, group.span), group_rules.admission_cap) * group.copies
    return blocks <= s.rules[role_at].pool_blocks


@kernel
def _is_throttled(s: VllmState, rank_at: int) -> bool:
    """Whether the prefill interval keeps prefill out of this step."""
    rank = s.ranks[rank_at]
    interval = s.roles[rank.role].prefill_interval
    if interval <= 1 or s.workers[rank.worker].step % interval == 0 or s.vllm_engines[rank_at].backlog:
        return False
    slot = s.running[rank_at].head
    while slot != NIL and not s.requests[slot].decoding:
        slot = s.requests[slot].next
    return slot != NIL


@kernel
def _plan_running(s: VllmState, rank_at: int, cap: int, throttled: bool) -> tuple[int, int, bool, int, int]:
    """Give each running request its tokens.

    Returns the budget left, the entries in `changed`, whether anyone was preempted, and, in fixed-point tokens,
    how far the decodes are from the first finish and from the first change in their blocks.
    """
    rank = s.ranks[rank_at]
    role = s.roles[rank.role]
    budget, changed, preempted = role.chunk, 0, False
    to_finish = to_change = ENDLESS << ACCEPTANCE_BITS
    slot = s.running[rank_at].head
    while slot != NIL and budget > 0:
        request = s.requests[slot]
        tokens, checkpoint = 1 + role.drafts, 0
        if not request.decoding:
            end = min(length(request), request.computed + min(cap, budget))
            end, checkpoint = chunk_end(s, slot, request.computed, end)
            tokens = 0 if throttled else end - request.computed
        settled = request.decoding and (request.computed <= s.paged[slot].quiet_until or extend(s, slot))
        if tokens > 0 and not settled:
            while not grow(s, slot, tokens, checkpoint, Order.TAIL_FIRST):
                preempted = True
                if preempt_last(s, rank_at) == slot:
                    return budget, changed, True, 0, 0
            s.changed[changed] = slot
            changed += 1
        if request.decoding:
            add_decode(rank, request)
            to_finish = min(
                to_finish, ((request.output - request.generated) << ACCEPTANCE_BITS) - request.carry
            )
            to_change = min(
                to_change,
                ((s.paged[slot].quiet_until + 1 - request.computed) << ACCEPTANCE_BITS) - request.carry,
            )
        elif tokens > 0:
            add_prefill(s, slot, tokens)
        budget -= tokens
        slot = request.next
    return budget, changed, preempted, to_finish, to_change


@kernel
def _plan_waiting(s: VllmState, rank_at: int, budget: int, cap: int, throttled: bool, changed: int) -> int:
    """Admit parked requests, then waiting ones, until one fails. Returns the entries in `changed`."""
    role = s.roles[s.ranks[rank_at].role]
    parked, waiting = s.parked[rank_at].head, s.waiting[rank_at]
    while budget > 0 and s.running[rank_at].count < role.max_running:
        while parked != NIL and s.paged[parked].loading:
            parked = s.requests[parked].next
        slot = parked if parked != NIL else waiting.head
        if slot == NIL:
            break
        if slot == parked:
            parked = s.requests[slot].next
            tokens = resume(s, slot, min(cap, budget), throttled)
        else:
            tokens = admit(s, slot, min(cap, budget), throttled)
        if tokens < 0:
            break
        if tokens > 0:
            s.changed[changed] = slot
            changed += 1
        budget -= tokens
    return changed


@kernel
def _start_loads(s: VllmState, rank_at: int) -> None:
    """The loads that one step starts go over the link as one batch."""
    rank, engine = s.ranks[rank_at], s.vllm_engines[rank_at]
    role = s.roles[rank.role]
    duration_ps = role.load_latency_ps + round(engine.load_bytes * role.load_byte_ps)
    rank.load_free_ps = max(rank.load_free_ps, s.run.now_ps) + duration_ps
    rank.host_read += engine.load_bytes
    engine.load_bytes = 0
    wake_at(s, rank.worker, rank.load_free_ps)
    slot = s.parked[rank_at].head
    while slot != NIL:
        if s.requests[slot].ready_ps == NEVER and s.host_hits[slot].head != NIL:
            s.requests[slot].ready_ps = rank.load_free_ps
        slot = s.requests[slot].next


@kernel
def _start_copies(s: VllmState, rank: int, running: int, changed: int) -> None:
    """New requests go first, then those that were running, then those that finished in the step before."""
    role, copying, finishing = s.roles[s.ranks[rank].role], s.copying[rank], s.finishing[rank]
    if s.rules[s.ranks[rank].role].state_span > 0:
        for at in range(changed):
            copy_states(s, s.changed[at])
        slot = s.parked[rank].head
        while slot != NIL:
            copy_states(s, slot)
            slot = s.requests[slot].next
    for at in range(changed):
        slot = s.changed[(running + at) % changed]
        request = s.requests[slot]
        outlasts = request.decoding and request.generated + accepted(role, request, 1) < request.output
        private = request.generated > 1 and outlasts
        if copy_computed(s, slot, copying, not private):
            s.paged[slot].copies_step = s.vllm_engines[rank].passes
    if finishing.head != NIL:
        if copying.head == NIL:
            copying.head = finishing.head
        else:
            s.copies[copying.tail].next = finishing.head
        copying.tail, finishing.head = finishing.tail, NIL
        s.vllm_engines[rank].frees_blocks = True


@kernel
def _jump_length(s: VllmState, rank_at: int, to_finish: int, to_change: int) -> int:
    """Decode steps up to the first finish, as far as the free blocks surely last."""
    rank = s.ranks[rank_at]
    role, rules, pool = s.roles[rank.role], s.rules[rank.role], s.pools[s.vllm_engines[rank_at].gpu_pool]
    free = pool.free
    if rules.tier == Tier.LAZY and rules.lazy_scans_from_front:
        free = pool.blank - rules.lazy_depth  # each eviction brings a new block within the scan's reach
    lasting = (free // rank.decodes - rules.decode_slack) * s.groups[role.first_group].span << ACCEPTANCE_BITS
    steps = max(lasting // role.acceptance, ceil_div(to_change, role.acceptance))
    return max(1, min(steps, ceil_div(to_finish, role.acceptance)))


@kernel
def _plan(s: VllmState, rank_at: int) -> int:
    """Plan one rank's step. Returns how often it may repeat, or 0 if the rank has nothing to do."""
    rank, engine = s.ranks[rank_at], s.vllm_engines[rank_at]
    role, rules = s.roles[rank.role], s.rules[rank.role]
    queued = s.waiting[rank_at].count + s.parked[rank_at].count
    was_empty, engine.empty = engine.empty, queued + s.running[rank_at].count == 0
    if was_empty and engine.empty:
        return 0  # one step follows the last request, and ends its copies
    engine.passes += 1
    engine.first_birth, engine.frees_blocks = s.shelving.births + 1, False
    end_loads(s, rank_at)
    lone = rules.threshold_spares_lone_request and queued + s.running[rank_at].count == 1
    cap = rules.threshold if rules.threshold > 0 and not lone else role.chunk
    throttled = _is_throttled(s, rank_at)
    budget, running, preempted, to_finish, to_change = _plan_running(s, rank_at, cap, throttled)
    changed = running
    if not preempted:
        if queued > 0:
            changed = _plan_waiting(s, rank_at, budget, cap, throttled, changed)
        if not throttled:
            engine.backlog = s.waiting[rank_at].count > 0
    if s.copy_sources[rank_at].head != NIL:
        release_below(s, s.pools[engine.gpu_pool], s.copy_sources[rank_at], ENDLESS, Order.HEAD_FIRST)
        engine.frees_blocks = True
    if engine.load_bytes > 0:
        _start_loads(s, rank_at)
    if engine.blocking_bytes > 0:
        rank.blocked_ps += round(engine.blocking_bytes * s.stores[rank.store].load_byte_ps)
        engine.blocking_bytes = 0
    steady = not preempted and changed == running and rank.prefill_tokens == 0
    if rules.tier == Tier.EAGER:
        _start_copies(s, rank_at, running, changed)
    elif rules.tier == Tier.LAZY:
        steady = lazy.scan(s, rank_at) and steady
    if rank.prefill_tokens + rank.decodes == 0:
        return int(preempted or s.copying[rank_at].head != NIL or break_deadlock(s, rank_at))
    if not steady or (engine.frees_blocks and queued > 0):
        return 1
    steps = _jump_length(s, rank_at, to_finish, to_change)
    if throttled and queued + s.running[rank_at].count > rank.decodes:
        steps = min(steps, -s.workers[rank.worker].step % role.prefill_interval)
    return steps


@kernel
def schedule(s: VllmState, worker_at: int) -> int:
    worker = s.workers[worker_at]
    steps, active = MAX_JUMP, False
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        repeats = _plan(s, rank)
        if repeats > 0:
            steps, active = min(steps, repeats), True
    return steps if active else 0
