"""A rank's prefill batch: the next chunk of a prompt under way, then waiting requests while they fit."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links, lists
from kvsim_kernels.sim.arithmetic import round_down, round_up
from kvsim_kernels.sim.cache.backlog import next_end_ps, pinned
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import evict, fetch, load, match, nodes, ordering, requests
from kvsim_kernels.sim.radix.state import FULL, STATE, WINDOW, RadixState
from kvsim_kernels.sim.requests import add_prefill, num_tokens, record_admission, record_disk_hit


@kernel
def first_prefilling(s: RadixState, rank: int) -> int:
    """Requests in prefill are the last of the running queue, from this one on."""
    slot, first = s.running[rank].tail, NIL
    while slot != NIL and not s.requests[slot].decoding:
        slot, first = s.requests[slot].previous, slot
    return first


@kernel
def _holders(s: RadixState, rank: int) -> int:
    return s.running[rank].count + s.radix_schedulers[rank].sending


@kernel
def has_free_slot(s: RadixState, rank: int) -> bool:
    return _holders(s, rank) < s.roles[s.ranks[rank].role].max_running


@kernel
def _has_slot(s: RadixState, rank: int) -> bool:
    """For a request that waits."""
    return s.waiting[rank].count > 0 and has_free_slot(s, rank)


@kernel
def _window_need(s: RadixState, slot: int, tokens: int, chunk: int) -> int:
    """The window KV that admission sets aside for a request with `tokens` to prefill, `chunk` at a time."""
    request = s.requests[slot]
    page = nodes.rules_of(s, request.rank).page
    window = nodes.pool_of(s, request.rank, WINDOW).reach
    tokens = round_up(tokens, page)
    tail = min(tokens + request.output - request.generated, window)
    return max(min(tokens, chunk) - window, 0) + tail + page


@kernel
def _chunk_limit(s: RadixState, slot: int, budget: int) -> int:
    """The most tokens, in whole pages, that a request's next chunk can have."""
    rank = s.requests[slot].rank
    scheduler = s.radix_schedulers[rank]
    page = nodes.rules_of(s, rank).page
    limit = min(budget, nodes.available(s, rank, FULL) - scheduler.reserved + s.radix_requests[slot].reserved)
    if nodes.pool_of(s, rank, WINDOW).size:
        if _holders(s, rank) > 1:
            limit = min(limit, nodes.available(s, rank, WINDOW) - scheduler.batch_window - page)
        else:
            if nodes.available(s, rank, WINDOW) <= page:
                requests.narrow_lock(s, slot)
            limit = min(limit, max(page, nodes.available(s, rank, WINDOW) - page))
    return round_down(limit, page)


@kernel
def _add_chunk(s: RadixState, slot: int, budget: int, replay: int) -> bool:
    """Put as much of a request's prefill in the batch as fits. `replay` tokens before it are run again.

    Mirrors `PrefillAdder.add_chunked_req`.
    """
    request = s.requests[slot]
    scheduler = s.radix_schedulers[request.rank]
    remaining = num_tokens(request) - request.computed
    tokens = min(remaining, _chunk_limit(s, slot, budget - replay))
    scheduler.chunked = slot if tokens < remaining else NIL
    if tokens <= 0:
        return False
    request.computed -= replay
    add_prefill(s, slot, replay + tokens)
    rules = nodes.rules_of(s, request.rank)
    paged = round_up(tokens, rules.page)
    scheduler.batch += 1
    scheduler.batch_tokens += max(paged, tokens + rules.prefill_spare)
    scheduler.batch_window += _window_need(s, slot, tokens, budget)
    scheduler.chunk_left -= paged + replay
    return True


@kernel
def _has_room(s: RadixState, slot: int, best: int) -> bool:
    """Whether a request that has locked its GPU hit may join the batch. With the host, it hits `best`."""
    request = s.requests[slot]
    rank = request.rank
    scheduler = s.radix_schedulers[rank]
    rules = nodes.rules_of(s, rank)
    backlog = s.backlogs[s.ranks[rank].unwritten]
    unwritten = pinned(s, backlog)
    if _holders(s, rank) == 0 and unwritten == 0:
        return True
    need = (
        requests.reserved_length(s, slot)
        - s.nodes[s.radix_requests[slot].last_node].end
        + (scheduler.batch + 1) * rules.page
    )
    room = nodes.available(s, rank, FULL) - scheduler.reserved
    if need >= room - unwritten:
        if unwritten > 0 and (need < room or _holders(s, rank) == 0):
            scheduler.unpinned_ps = next_end_ps(s, backlog)
            wake_at(s, s.ranks[rank].worker, scheduler.unpinned_ps)
        return False
    if _holders(s, rank) == 0:
        return True
    if nodes.available(s, rank, STATE) < rules.request_states + load.missing(s, rank, best, STATE):
        return False
    window = nodes.pool_of(s, rank, WINDOW)
    if window.size == 0:
        return True
    tokens = num_tokens(request) - s.nodes[best].end
    need = _window_need(s, slot, tokens, scheduler.chunk_left)
    if need >= window.size:  # no whole chunk ever fits, so it takes shorter ones
        need = _window_need(s, slot, tokens, 0) + rules.page
    need += load.missing(s, rank, best, WINDOW)
    scheduler.short_of_window = need >= nodes.available(s, rank, WINDOW) - scheduler.batch_window
    return not scheduler.short_of_window


@kernel
def _take_hit(s: RadixState, slot: int, best: int, length: int) -> None:
    """Load back the host's share of the hit, and start the request from there."""
    request = s.requests[slot]
    radix = s.radix_requests[slot]
    rank = s.ranks[request.rank]
    rules = s.radix_rules[rank.role]
    host_hit = 0
    if best != radix.last_node:
        copied = load.copied_tokens(s, radix.last_node, best)
        size_bytes = load.load_back(s, request.rank, best)
        if size_bytes >= 0:
            host_hit = copied
            nodes.move_lock(s, slot, best)
            rank.host_read += size_bytes
            links.add_to_batch(s.routes[rank.host_read_route], size_bytes, 0)
            links.send_overlapped(s, s.routes[rank.host_read_route], rank)
            radix.is_loading = True
    hit = s.nodes[radix.last_node].end
    record_admission(s, slot, hit - host_hit, host_hit, length, rules.page)
    record_disk_hit(s, slot)
    radix.has_waited, radix.retry_step = False, 0
    requests.start_request(s, slot)
    if rules.keeps_forks and length > s.nodes[best].end:
        radix.fork = length - length % rules.state_grid


@kernel
def _admit(s: RadixState, slot: int, commit: bool) -> bool:
    """Add a waiting request to the batch, or without `commit` only find out whether it could be.

    Mirrors `PrefillAdder.add_one_req`.
    """
    request = s.requests[slot]
    rank = request.rank
    scheduler = s.radix_schedulers[rank]
    rules = nodes.rules_of(s, rank)
    best, length = match.lock_gpu_hit(s, slot)
    hit = s.nodes[best].end
    budget = scheduler.chunk_left - min(rules.replay, hit)
    is_whole = round_up(num_tokens(request) - hit, rules.page) <= budget
    fits = (is_whole or (scheduler.chunked == NIL and budget >= rules.page)) and _has_room(s, slot, best)
    if not (fits and commit):
        nodes.move_lock(s, slot, NIL)
        return fits
    _take_hit(s, slot, best, length)
    lists.remove(s.requests, s.waiting[rank], slot)
    lists.push_back(s.requests, s.running[rank], slot)
    chunked = scheduler.chunked
    _add_chunk(s, slot, scheduler.chunk_left, min(rules.replay, request.computed))
    if chunked != NIL:
        scheduler.chunked = chunked
    return True


@kernel
def _admit_waiting(s: RadixState, rank: int, commit: bool) -> bool:
    """Admit from the front of the queue until a request does not fit. Returns whether the first did."""
    scheduler = s.radix_schedulers[rank]
    admitted = False
    while scheduler.chunk_left > 0 and has_free_slot(s, rank):
        fetch.reach(s, rank)
        if s.waiting[rank].count == 0:
            break
        if fetch.start_fetch(s, s.waiting[rank].head) or fetch.waits_for_latency(s, s.waiting[rank].head):
            continue
        if not _admit(s, s.waiting[rank].head, commit):
            break
        admitted = True
        if not commit:
            break
    return admitted


@kernel
def _open_batch(s: RadixState, rank: int) -> None:
    scheduler = s.radix_schedulers[rank]
    role = s.roles[s.ranks[rank].role]
    scheduler.batch = scheduler.batch_tokens = scheduler.batch_window = 0
    scheduler.chunk_left = role.chunk
    scheduler.short_of_window = False
    if _has_slot(s, rank) or (scheduler.chunked != NIL and s.waiting[rank].count > 0):
        ordering.order_queue(s, rank)


@kernel
def has_prefill_work(s: RadixState, rank: int) -> bool:
    scheduler = s.radix_schedulers[rank]
    return not scheduler.stalled and (scheduler.chunked != NIL or s.waiting[rank].count > 0)


@kernel
def could_prefill(s: RadixState, rank: int) -> bool:
    """What a rank tells the prefill delayer."""
    scheduler = s.radix_schedulers[rank]
    if not has_prefill_work(s, rank):
        return False
    if scheduler.chunked == NIL and not scheduler.ready:
        _open_batch(s, rank)
        scheduler.ready = _admit_waiting(s, rank, False)
        scheduler.stalled = not scheduler.ready
    return not scheduler.stalled


@kernel
def form_batch(s: RadixState, rank: int, admits: bool) -> int:
    """Plan a rank's prefill for this step, and take its pages. Returns the number of requests in it.

    Mirrors `Scheduler.get_new_batch_prefill`.
    """
    scheduler = s.radix_schedulers[rank]
    rules = nodes.rules_of(s, rank)
    slot = scheduler.chunked
    if not has_prefill_work(s, rank) or (slot == NIL and not admits):
        return 0
    _open_batch(s, rank)
    if slot != NIL:
        request = s.requests[slot]
        remaining = num_tokens(request) - request.computed
        budget = scheduler.chunk_left - ordering.shorter_work(s, rank, remaining, scheduler.chunk_left)
        admits = _add_chunk(s, slot, budget, 0) and admits
        if rules.looks_up_when_spent and scheduler.chunk_left <= 0 and _has_slot(s, rank):
            match.match(s, s.waiting[rank].head)
    if admits:
        scheduler.ready = False
        _admit_waiting(s, rank, True)
    if scheduler.batch == 0:
        scheduler.stalled = True
        scheduler.short_of_window |= scheduler.chunked != NIL
    for kind in range(FULL, WINDOW + 1):
        evict.make_room(s, rank, kind, scheduler.batch_tokens)
    slot = first_prefilling(s, rank)
    while slot != NIL:
        requests.allocate(s, slot, s.requests[slot].computed + s.requests[slot].scheduled)
        load.end_load(s, rank, s.radix_requests[slot].last_node)
        slot = s.requests[slot].next
    return scheduler.batch
