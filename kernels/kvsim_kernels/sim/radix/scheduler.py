"""The radix scheduler as the event loop sees it. Prefill comes first: a rank that can prefill does not decode."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import round_up
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import (
    admission,
    chain_index,
    decoding,
    fetch,
    host,
    insert,
    nodes,
    receiving,
    requests,
)
from kvsim_kernels.sim.radix.state import (
    FULL,
    KINDS,
    RECENT_BATCHES,
    RETIRE_INTERVAL,
    STATE,
    WINDOW,
    RadixState,
)
from kvsim_kernels.sim.requests import end_prefill, finish, num_tokens
from kvsim_kernels.sim.state import RoleKind
from kvsim_kernels.sim.step_time import MAX_JUMP

_MOST_DELAYED_STEPS = 29


@kernel
def accept(s: RadixState, slot: int) -> None:
    radix = s.radix_requests[slot]
    radix.matched = -1
    radix.fetches = radix.retries = radix.retry_step = 0
    radix.has_waited = radix.is_loading = False
    scheduler = s.radix_schedulers[s.requests[slot].rank]
    scheduler.arrivals += 1
    scheduler.stalled = False


@kernel
def fits(s: RadixState, role: int, prompt: int, output: int) -> bool:
    rank = s.roles[role].first_rank
    rules = s.radix_rules[role]
    tokens = round_up(prompt + output - 1, rules.page)
    window = nodes.pool_of(s, rank, WINDOW)
    # A request locks the window before its hit, and fills one of its own before it frees any of that.
    own = max(window.reach + RETIRE_INTERVAL, rules.window_lag + rules.page)
    peak = round_up(window.reach, rules.page) + round_up(own, rules.page) + rules.page
    state = nodes.pool_of(s, rank, STATE)
    return (
        tokens <= nodes.pool_of(s, rank, FULL).size
        and (window.size == 0 or min(tokens, peak) <= window.size)
        and (state.size == 0 or rules.request_states < state.size)
    )


@kernel
def usage(s: RadixState, rank: int) -> float:
    """Of the fullest pool."""
    share = 0.0
    for kind in range(KINDS):
        size = nodes.pool_of(s, rank, kind).size
        if size:
            share = max(share, 1 - nodes.available(s, rank, kind) / size)
    return share


@kernel
def host_usage(s: RadixState, rank: int) -> float:
    pool = nodes.pool_of(s, rank, FULL)
    return 1 - pool.host_free / pool.host_size if pool.host_size else 0.0


@kernel
def cached_prefix(s: RadixState, rank: int, slot: int) -> tuple[int, int]:
    return chain_index.cached_prefix(s, rank, slot)


@kernel
def _delays(s: RadixState, worker_id: int) -> bool:
    """Whether the prefill delayer holds new prompts back, so that more ranks start one together.

    Mirrors `PrefillDelayer._negotiate_should_allow_prefill`.
    """
    worker = s.workers[worker_id]
    rules = s.radix_rules[worker.role]
    able = fullest = 0
    roomy = False
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        fullest = max(fullest, s.radix_schedulers[rank].decodes)
        if admission.could_prefill(s, rank):
            able += 1
            roomy |= usage(s, rank) < rules.delayer_watermark
    if able == 0 or roomy or fullest == 0 or s.paces[worker_id].delayed_steps >= _MOST_DELAYED_STEPS:
        return False
    largest_batch = 0
    for index in range(worker_id * RECENT_BATCHES, (worker_id + 1) * RECENT_BATCHES):
        largest_batch = max(largest_batch, s.recent_batches[index])
    return able < worker.ranks or s.roles[worker.role].max_running - fullest < largest_batch


@kernel
def _poll(s: RadixState, rank: int) -> None:
    """Take note of the transfers that have ended."""
    scheduler = s.radix_schedulers[rank]
    if 0 < scheduler.unpinned_ps <= s.run.now_ps:
        scheduler.unpinned_ps, scheduler.stalled = 0, False
    if s.ranks[rank].first_tier != NIL or s.waiting_for_kv[rank].count > 0:
        fetch.poll(s, rank)
        if s.waiting[rank].count == 0 and scheduler.chunked == NIL and admission.has_free_slot(s, rank):
            fetch.reach(s, rank)


@kernel
def _plan_prefill(s: RadixState, worker_id: int) -> bool:
    """Form the ranks' prefill batches, as far as the interval and the delayer allow. True if any does."""
    worker = s.workers[worker_id]
    pace = s.paces[worker_id]
    decodes = 0
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        decodes += s.radix_schedulers[rank].decodes
        _poll(s, rank)
    if decodes == 0:  # steps with nothing in them take no time
        pace.interval_left = 0
    pace.delaying = False
    if pace.interval_left:
        return False
    pace.delaying = s.radix_rules[worker.role].delayer and _delays(s, worker_id)
    batch = 0
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        if admission.has_prefill_work(s, rank):
            batch = max(batch, admission.form_batch(s, rank, not pace.delaying))
            host.send_copies(s, rank, True)
    if batch:
        s.recent_batches[worker_id * RECENT_BATCHES + pace.batches % RECENT_BATCHES] = batch
        pace.batches += 1
    return batch > 0


@kernel
def schedule(s: RadixState, worker_id: int) -> int:
    """Mirrors `Scheduler.get_next_batch_to_run`."""
    worker = s.workers[worker_id]
    role = s.roles[worker.role]
    pace = s.paces[worker_id]
    prefills = role.kind != RoleKind.DECODE and _plan_prefill(s, worker_id)
    if prefills and role.drafts:  # drafting ranks cannot share a step with prefill, so they idle
        return 1
    steps = MAX_JUMP
    busy = prefills
    changed = False  # the next step may not be like this one
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        if role.kind == RoleKind.DECODE:
            receiving.admit(s, rank)
            host.send_copies(s, rank, False)
        scheduler = s.radix_schedulers[rank]
        if scheduler.decodes and s.ranks[rank].prefill_tokens == 0:
            busy = True
            if decoding.is_due(s, rank):
                decodes = scheduler.decodes
                decoding.pass_milestones(s, rank)
                host.send_copies(s, rank, True)
                changed |= s.ranks[rank].blocked_ps > 0 or pace.delaying or scheduler.decodes < decodes
            steps = min(steps, decoding.plan(s, rank))
        changed |= pace.delaying and scheduler.chunked != NIL
        if admission.has_prefill_work(s, rank):
            held = pace.interval_left or (_MOST_DELAYED_STEPS - pace.delayed_steps if pace.delaying else 1)
            steps = min(steps, held)
        if scheduler.retry_step > 0:
            steps = min(steps, max(1, scheduler.retry_step - pace.steps))
    if not busy:
        return 0
    return 1 if prefills or changed else steps


@kernel
def _end_chunks(s: RadixState, rank: int) -> None:
    slot = admission.first_prefilling(s, rank)
    while slot != NIL:
        request = s.requests[slot]
        following = request.next
        request.computed += request.scheduled
        if s.radix_requests[slot].is_loading:
            s.radix_requests[slot].is_loading = False
            s.rows[request.row].load_wait_ps += s.workers[s.ranks[rank].worker].stalled_ps
        if request.computed == num_tokens(request):
            lists.remove(s.requests, s.running[rank], slot)
            end_prefill(s, slot)
            if request.generated < request.output:
                insert.checkpoint(s, slot, False)
                decoding.begin(s, slot)
            elif s.roles[s.ranks[rank].role].kind == RoleKind.PREFILL:
                insert.checkpoint(s, slot, False)
                s.radix_schedulers[rank].sending += 1
                finish(s, slot)
            else:
                decoding.end_request(s, slot)
        elif request.scheduled:
            insert.checkpoint(s, slot, False)
        request.scheduled = 0
        slot = following


@kernel
def complete(s: RadixState, worker_id: int, steps: int) -> None:
    """Mirrors `Scheduler.process_batch_result`."""
    worker = s.workers[worker_id]
    pace = s.paces[worker_id]
    pace.steps += steps
    if steps > pace.interval_left:
        pace.delayed_steps = pace.delayed_steps + steps if pace.delaying else 0
    pace.interval_left = max(0, pace.interval_left - steps)
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        if s.ranks[rank].prefill_tokens:
            pace.interval_left = s.roles[worker.role].prefill_interval
            _end_chunks(s, rank)
        elif s.ranks[rank].decodes:
            decoding.advance(s, rank, steps)


@kernel
def release_prefill(s: RadixState, slot: int) -> None:
    s.radix_schedulers[s.requests[slot].rank].sending -= 1
    insert.checkpoint(s, slot, True)
    requests.release(s, slot)
    receiving.received(s, s.requests[slot].peer)
