"""Planning a step, and ending it or a jump of many.

Running requests come first, in admission order, then the waiting ones, within one token budget. At the end of a
step requests sample and finish, and its copies end.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links, lists
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.cache.backlog import add_hold
from kvsim_kernels.sim.cache.pool import Order
from kvsim_kernels.sim.cache.review import reorders
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.history import Topic, remember_prompt
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged import lazy
from kvsim_kernels.sim.paged.admission import Refusal, admit, resume
from kvsim_kernels.sim.paged.block_tables import release_below
from kvsim_kernels.sim.paged.blocks import release_all, release_passed
from kvsim_kernels.sim.paged.capacity import steps_to_hold
from kvsim_kernels.sim.paged.connector import close_request, note_writes, plan_writes
from kvsim_kernels.sim.paged.eager import copy_at_finish, copy_computed, copy_states
from kvsim_kernels.sim.paged.exclusive import wait_for_moves
from kvsim_kernels.sim.paged.growth import chunk_end, extend, grow
from kvsim_kernels.sim.paged.hashes import cache_blocks
from kvsim_kernels.sim.paged.host import end_copies, end_loads, has_due_copies, send_copies, set_aside
from kvsim_kernels.sim.paged.lookup import rank_topic
from kvsim_kernels.sim.paged.preemption import break_deadlock, preempt_last
from kvsim_kernels.sim.paged.state import HostMode, PagedState
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.requests import (
    accepted,
    add_decode,
    add_prefill,
    decode,
    decode_pace,
    end_prefill,
    finish,
    num_tokens,
)
from kvsim_kernels.sim.state import ACCEPTANCE_BITS, NEVER, GroupKind, Rank, RoleKind
from kvsim_kernels.sim.step_time import MAX_JUMP


@kernel
def accept(s: PagedState, slot: int) -> None:
    paged = s.paged_requests[slot]
    paged.loading = paged.skips_store = paged.is_writing = False
    paged.deferred_ps = paged.stagings = paged.written_ps = paged.output_bytes = 0
    paged.copies_step = -1


@kernel
def fits(s: PagedState, role_id: int, prompt: int, output: int) -> bool:
    """Compare the pool with what the request surely holds at once. One that needs a little more gets stuck."""
    role = s.roles[role_id]
    if s.paged_rules[role_id].whole_prompts and prompt > role.chunk:
        return False
    tokens = prompt + output - 1 + role.drafts
    blocks = 0
    for group_row in range(role.first_group, role.first_group + role.groups):
        group, group_rules = s.groups[group_row], s.group_rules[group_row]
        if group.kind == GroupKind.STATE:
            blocks += 1 + group_rules.draft_states
        else:
            blocks += min(ceil_div(tokens, group.span), group_rules.admission_cap) * group.copies
    return blocks <= s.paged_rules[role_id].pool_blocks


@kernel
def _is_throttled(s: PagedState, rank_id: int) -> bool:
    """Whether the prefill interval keeps prefill out of this step."""
    rank = s.ranks[rank_id]
    interval = s.roles[rank.role].prefill_interval
    if interval <= 1 or s.workers[rank.worker].step % interval == 0 or s.paged_schedulers[rank_id].backlog:
        return False
    slot = s.running[rank_id].head
    while slot != NIL and not s.requests[slot].decoding:
        slot = s.requests[slot].next
    return slot != NIL


@kernel
def _plan_decodes(s: PagedState, rank: Rank, slot: int, budget: int) -> tuple[int, int, int, int]:
    """Put a decode that has its blocks in the step, and those behind it whose blocks do not change.

    Returns the first request and the budget that are left, and the distances of `_plan_running`.
    """
    tokens, to_finish, to_change = 1 + s.roles[rank.role].drafts, NEVER, NEVER
    while True:
        request = s.requests[slot]
        add_decode(rank, request)
        to_finish = min(to_finish, ((request.output - request.generated) << ACCEPTANCE_BITS) - request.carry)
        quiet = s.paged_requests[slot].quiet_until + 1 - request.computed
        to_change = min(to_change, (quiet << ACCEPTANCE_BITS) - request.carry)
        slot, budget = request.next, budget - tokens
        request = s.requests[slot]  # NIL does not decode
        if budget <= 0 or not request.decoding or request.computed > s.paged_requests[slot].quiet_until:
            return slot, budget, to_finish, to_change


@kernel
def _plan_running(s: PagedState, rank_id: int, cap: int, throttled: bool) -> tuple[int, int, bool, int, int]:
    """Give each running request its tokens.

    Returns the budget left, the entries in `changed`, whether anyone was preempted, and, in fixed-point tokens,
    how far the decodes are from the first finish and from the first change in their blocks.
    """
    rank = s.ranks[rank_id]
    role = s.roles[rank.role]
    budget, changed, preempted = role.chunk, 0, False
    to_finish = to_change = ENDLESS << ACCEPTANCE_BITS
    slot = s.running[rank_id].head
    while slot != NIL and budget > 0:
        request = s.requests[slot]
        tokens, checkpoint = 1 + role.drafts, 0
        if not request.decoding:
            end = min(num_tokens(request), request.computed + min(cap, budget))
            end, checkpoint = chunk_end(s, slot, request.computed, end)
            tokens = 0 if throttled else end - request.computed
        settled = request.decoding and (
            request.computed <= s.paged_requests[slot].quiet_until or extend(s, slot)
        )
        if tokens > 0 and not settled:
            while not grow(s, slot, tokens, checkpoint, Order.TAIL_FIRST):
                preempted = True
                if preempt_last(s, rank_id) == slot:
                    return budget, changed, True, 0, 0
            s.changed[changed] = slot
            changed += 1
        if request.decoding:
            slot, budget, first_finish, first_change = _plan_decodes(s, rank, slot, budget)
            to_finish, to_change = min(to_finish, first_finish), min(to_change, first_change)
        else:
            if tokens > 0:
                add_prefill(s, slot, tokens)
            slot, budget = request.next, budget - tokens
    return budget, changed, preempted, to_finish, to_change


@kernel
def _plan_waiting(s: PagedState, rank_id: int, budget: int, cap: int, throttled: bool, changed: int) -> int:
    """Admit requests whose KV has arrived, then waiting ones, until one fails. Returns the entries in `changed`."""
    role, rules = s.roles[s.ranks[rank_id].role], s.paged_rules[s.ranks[rank_id].role]
    running, loading = s.running[rank_id], s.waiting_for_kv[rank_id]
    loaded, waiting = loading.head, s.waiting[rank_id].head
    if rules.admits_when_idle and running.count > 0:
        waiting = NIL
    while budget > 0 and running.count < role.max_running:
        while loaded != NIL and s.paged_requests[loaded].loading:
            loaded = s.requests[loaded].next
        slot = loaded if loaded != NIL else waiting
        if slot == NIL:
            break
        if slot == loaded:
            loaded = s.requests[slot].next
            tokens = resume(s, slot, min(cap, budget), throttled)
        elif rules.loads_take_slots and running.count + loading.count >= role.max_running:
            break
        else:
            waiting = s.requests[slot].next
            tokens = admit(s, slot, min(cap, budget), throttled)
            if tokens == Refusal.DEFERRED:
                continue
        if tokens < 0:
            break
        if tokens > 0:
            s.changed[changed] = slot
            changed += 1
        budget -= tokens
    return changed


@kernel
def _start_loads(s: PagedState, rank_id: int) -> None:
    """The loads from the host pool that one step starts go over the link as one batch."""
    rank = s.ranks[rank_id]
    ready_ps = links.send(s, s.routes[rank.host_read_route]) + s.routes[rank.host_read_route].latency_ps
    wake_at(s, rank.worker, ready_ps)
    slot = s.waiting_for_kv[rank_id].head
    while slot != NIL:
        if s.requests[slot].ready_ps == NEVER and s.host_hits[slot].head != NIL:
            s.requests[slot].ready_ps = ready_ps
            s.rows[s.requests[slot].row].load_wait_ps += ready_ps - s.run.now_ps
        slot = s.requests[slot].next


@kernel
def _set_output_aside(s: PagedState, slot: int, written_before: int) -> None:
    """A request's first decode step still copies its prompt."""
    if s.requests[slot].decoding and s.requests[slot].generated > 1:
        set_aside(s, slot, written_before)


@kernel
def _start_copies(s: PagedState, rank: int, running: int, changed: int) -> None:
    """New requests go first, then those that were running, then those that finished in the step before."""
    role, copying, finishing = s.roles[s.ranks[rank].role], s.copying[rank], s.finishing[rank]
    if s.paged_rules[s.ranks[rank].role].state_span > 0:
        for place in range(changed):
            written = s.ranks[rank].host_written
            copy_states(s, s.changed[place])
            _set_output_aside(s, s.changed[place], written)
        slot = s.waiting_for_kv[rank].head
        while slot != NIL:
            copy_states(s, slot)
            slot = s.requests[slot].next
    for place in range(changed):
        slot = s.changed[(running + place) % changed]
        request = s.requests[slot]
        outlasts = (
            request.decoding and request.generated + accepted(request, role.acceptance) < request.output
        )
        private = request.generated > 1 and outlasts
        written = s.ranks[rank].host_written
        if copy_computed(s, slot, copying, not private):
            s.paged_requests[slot].copies_step = s.paged_schedulers[rank].passes
        _set_output_aside(s, slot, written)
    if finishing.head != NIL:
        while finishing.head != NIL:
            copy_id = finishing.head
            lists.remove(s.copies, finishing, copy_id)
            lists.push_back(s.copies, copying, copy_id)
        s.paged_schedulers[rank].frees_blocks = True


@kernel
def _plain_tokens(s: PagedState, rank_id: int) -> int:
    """In fixed point, how far all of a rank's decodes go before one does more than take attention blocks."""
    tokens, slot = ENDLESS << ACCEPTANCE_BITS, s.running[rank_id].head
    while slot != NIL:
        request = s.requests[slot]
        if request.scheduled > 0:
            left = s.paged_requests[slot].plain_until + 1 - request.computed
            tokens = min(tokens, (left << ACCEPTANCE_BITS) - request.carry)
        slot = request.next
    return tokens


@kernel
def _jump_length(s: PagedState, rank_id: int, to_finish: int, to_change: int) -> int:
    """Decode steps up to the first finish, as far as the free blocks surely last."""
    rank = s.ranks[rank_id]
    role, rules = s.roles[rank.role], s.paged_rules[rank.role]
    pool = s.pools[s.paged_schedulers[rank_id].gpu_pool]
    free = pool.free
    if rules.host_mode == HostMode.LAZY and rules.lazy_scans_from_front:
        # Each eviction brings a new block within the scan's reach.
        free = pool.uncached_free - rules.lazy_depth
    lasting = (free // rank.decodes - rules.decode_slack) * s.groups[role.first_group].span << ACCEPTANCE_BITS
    if s.policing.active and reorders(s, rank_id):
        # An exclusive host pool dates a block by the step that pushes it off the GPU.
        dates = rules.exclusive_host and s.pools[s.paged_schedulers[rank_id].host_pool].policy != NIL
        lasting = 0 if dates else min(lasting, _plain_tokens(s, rank_id))
    if (
        rules.exclusive_host
        and s.waiting[rank_id].count > 0
        and s.routes[rank.host_read_route].latency_ps > 0
    ):
        lasting = (
            0  # a block that is taken can push a waiting request's hit to the host, which starts its latency
        )
    steps = max(lasting // role.acceptance, ceil_div(to_change, role.acceptance))
    return max(1, min(steps, ceil_div(to_finish, role.acceptance)))


@kernel
def _plan(s: PagedState, rank_id: int) -> int:
    """Plan one rank's step. Returns how often it may repeat, or 0 if the rank has nothing to do.

    Mirrors `Scheduler.schedule`.
    """
    rank, scheduler = s.ranks[rank_id], s.paged_schedulers[rank_id]
    role, rules = s.roles[rank.role], s.paged_rules[rank.role]
    queued = s.waiting[rank_id].count + s.waiting_for_kv[rank_id].count
    scheduler.empty = queued + s.running[rank_id].count == 0
    scheduler.passes += 1
    scheduler.first_insert_order, scheduler.frees_blocks = s.extent_allocator.insertions + 1, False
    end_loads(s, rank_id)
    lone = rules.threshold_spares_lone_request and queued + s.running[rank_id].count == 1
    cap = rules.threshold if rules.threshold > 0 and not lone else role.chunk
    throttled = _is_throttled(s, rank_id)
    read_bytes, written_bytes = rank.host_read, rank.host_written
    budget, running, preempted, to_finish, to_change = _plan_running(s, rank_id, cap, throttled)
    changed = running
    held = steps_to_hold(s, rank_id) if rules.batch_wait_steps > 0 else 0
    if not preempted:
        if queued > 0 and held == 0:
            changed = _plan_waiting(s, rank_id, budget, cap, throttled, changed)
            scheduler.held_until *= changed == running
        if not throttled:
            scheduler.backlog = s.waiting[rank_id].count > 0
    if s.copy_sources[rank_id].head != NIL:
        release_below(s, s.pools[scheduler.gpu_pool], s.copy_sources[rank_id], ENDLESS, Order.HEAD_FIRST)
        scheduler.frees_blocks = True
    if s.routes[rank.host_read_route].gpu_bytes > 0:
        _start_loads(s, rank_id)
    if rank.first_tier != NIL:
        plan_writes(s, rank)
    if rules.exclusive_host:
        wait_for_moves(s, rank_id, rank.host_read - read_bytes, rank.host_written - written_bytes)
    steady = not preempted and changed == running and rank.prefill_tokens == 0
    if rules.host_mode == HostMode.EAGER:
        _start_copies(s, rank_id, running, changed)
    elif rules.host_mode == HostMode.LAZY:
        steady = lazy.scan(s, rank_id) and steady
    if rules.host_mode != HostMode.NONE:
        send_copies(s, rank_id)
    if rank.prefill_tokens + rank.decodes == 0:
        return int(preempted or has_due_copies(s, rank_id) or break_deadlock(s, rank_id))
    if not steady or (scheduler.frees_blocks and queued > 0):
        return 1
    steps = _jump_length(s, rank_id, to_finish, to_change)
    if throttled and queued + s.running[rank_id].count > rank.decodes:
        steps = min(steps, -s.workers[rank.worker].step % role.prefill_interval)
    return min(steps, held) if held > 0 else steps


@kernel
def schedule(s: PagedState, worker_id: int) -> int:
    worker = s.workers[worker_id]
    steps, active = MAX_JUMP, False
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        # One step follows the last request, and one each late batch.
        requests = s.waiting[rank].count + s.waiting_for_kv[rank].count + s.running[rank].count
        is_idle = requests == 0 and s.paged_schedulers[rank].empty
        repeats = int(has_due_copies(s, rank)) if is_idle else _plan(s, rank)
        if repeats > 0:
            steps, active = min(steps, repeats), True
    return steps if active else 0


@kernel
def _catch_up(s: PagedState, slot: int, since: int, pinned: bool) -> None:
    """Do the block work of the decode steps after the one at `since`, up to the one at `computed`."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    role_id = s.ranks[request.rank].role
    target, request.computed = request.computed, since
    written = s.ranks[request.rank].host_written
    while request.computed < target:
        request.computed = min(target, max(request.computed + 1, paged.careful_at))
        grow(s, slot, 1 + s.roles[role_id].drafts, 0, Order.HEAD_FIRST)  # the jump's length ensured room
        if s.paged_rules[role_id].host_mode == HostMode.EAGER:
            copy_states(s, slot)
            if copy_computed(s, slot, s.copying[request.rank], pinned):
                paged.copies_step = s.paged_schedulers[request.rank].passes
    set_aside(s, slot, written)


@kernel
def _settle(s: PagedState, rank_id: int, steps: int, last: bool) -> None:
    """Run `steps` steps of a jump in bulk, and bring the blocks to where the next step would find them planned."""
    rank = s.ranks[rank_id]
    role = s.roles[rank.role]
    end_copies(s, rank_id)
    s.paged_schedulers[rank_id].passes += 1
    slot, pace = s.running[rank_id].head, decode_pace(s, rank, steps)
    while slot != NIL:
        request = s.requests[slot]
        if request.scheduled > 0:
            since = request.computed
            decode(request, pace)
            if request.computed > s.paged_requests[slot].quiet_until and not extend(s, slot):
                _catch_up(
                    s,
                    slot,
                    since,
                    last and request.generated + accepted(request, role.acceptance) == request.output,
                )
        slot = request.next


@kernel
def _release(s: PagedState, slot: int) -> None:
    """A finished request's blocks cannot be given to another before its writes to the tiers have ended."""
    rank_id, written_ps = s.requests[slot].rank, s.paged_requests[slot].written_ps
    pool = s.pools[s.paged_schedulers[rank_id].gpu_pool]
    free = pool.free
    release_all(s, slot, True)
    if written_ps > s.run.now_ps and pool.free > free:
        add_hold(s, s.backlogs[s.ranks[rank_id].unwritten], written_ps, pool.free - free, NIL)


@kernel
def _finish(s: PagedState, slot: int) -> None:
    """Mirrors `Scheduler._free_request`."""
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    lists.remove(s.requests, s.running[request.rank], slot)
    s.paged_schedulers[request.rank].stalls = 0
    if s.roles[role_id].drafts > 0 and s.paged_rules[role_id].keeps_aligned_end:
        cache_blocks(s, slot, request.computed, num_tokens(request), 0)  # accepted drafts too
    if s.paged_rules[role_id].has_connector:
        release_passed(s, slot, request.computed, Order.TAIL_FIRST)
    if s.paged_rules[role_id].host_mode == HostMode.EAGER:
        copy_at_finish(s, slot)
    if s.ranks[request.rank].first_tier != NIL:
        close_request(s, slot)
    if s.roles[role_id].kind != RoleKind.PREFILL:
        _release(s, slot)
    finish(s, slot)


@kernel
def _sample_decodes(s: PagedState, slot: int, pace: tuple[int, int]) -> int:
    """Sample from a request on, as far as they decode and do not finish. Returns the first that is left."""
    request = s.requests[slot]  # NIL does not decode
    while request.decoding and request.scheduled > 0:
        if request.generated + accepted(request, pace[0]) == request.output:
            break
        decode(request, pace)
        request.scheduled, slot = 0, request.next
        request = s.requests[slot]
    return slot


@kernel
def _sample(s: PagedState, rank_id: int) -> None:
    rank = s.ranks[rank_id]
    slot = s.running[rank_id].head
    if rank.first_tier != NIL and rank.prefill_tokens > 0:
        tiers.send_writes(s, rank.first_tier, s.run.now_ps)
        while slot != NIL:
            note_writes(s, slot)
            slot = s.requests[slot].next
    pace = decode_pace(s, rank, 1)
    slot = _sample_decodes(s, s.running[rank_id].head, pace)
    while slot != NIL:
        request, following = s.requests[slot], s.requests[slot].next
        if request.scheduled > 0:
            if request.decoding:
                known = request.computed + 1
                decode(request, pace)
                cache_blocks(s, slot, known, known, 0)  # quiet steps leave its own blocks uncached
            else:
                request.computed += request.scheduled
                if request.computed == num_tokens(request):
                    end_prefill(s, slot)
                    if s.paged_rules[rank.role].partial_hits and rank_topic(s, rank_id) != Topic.COMPUTED:
                        remember_prompt(s, rank_topic(s, rank_id), slot)
            request.scheduled = 0
            if request.generated == request.output:
                _finish(s, slot)
        slot = _sample_decodes(s, following, pace)


@kernel
def complete(s: PagedState, worker_id: int, steps: int) -> None:
    """Mirrors `Scheduler.update_from_output`."""
    worker = s.workers[worker_id]
    rules = s.paged_rules[worker.role]
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        if steps > 1 and s.ranks[rank].decodes > 0:
            # The last step's copies are still under way when it ends, so it is settled apart from the others.
            apart = steps > 2 and rules.host_mode == HostMode.EAGER and not rules.defers_output
            if apart:
                _settle(s, rank, steps - 2, False)
            _settle(s, rank, 1 if apart else steps - 1, True)
        if s.running[rank].count > 0:
            _sample(s, rank)
        end_loads(s, rank)
        end_copies(s, rank)


@kernel
def release_prefill(s: PagedState, slot: int) -> None:
    _release(s, slot)
    s.paged_schedulers[s.requests[slot].rank].empty = False  # so that a lazy scan sees those blocks


@kernel
def usage(s: PagedState, rank: int) -> float:
    pool = s.pools[s.paged_schedulers[rank].gpu_pool]
    return 1.0 - pool.free / pool.capacity


@kernel
def host_usage(s: PagedState, rank: int) -> float:
    pool = s.pools[s.paged_schedulers[rank].host_pool]
    return 1.0 - pool.uncached_free / pool.capacity if pool.capacity > 0 else 0.0
