"""A queued request fetches what the tree lacks from the tiers to the host pool, as at HiCache's third level.

It reserves host pages, and waits aside while others pass it. One reader for each rank takes the fetches in turn.
Once admission has reached a request, its fetch has until a timeout, and what has landed by then joins the tree.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links, lists
from kvsim_kernels.sim.arithmetic import round_up
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.events import Kind, post, wake_at
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_start
from kvsim_kernels.sim.radix import chain_index, host, load, match, nodes
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, RadixState, WritePolicy
from kvsim_kernels.sim.state import NEVER

_LEAST_TOKENS = 256
_MOST_ATTEMPTS = 2  # on arrival, and again at admission if the local hit has shrunk since
_RETRY_STEPS = 8
_BATCH_PAGES = 128  # a fetch can stop only between batches
_LEAST_BATCH_TOKENS = 2048  # or tiny pages would take an event for each few tokens


@kernel
def _keep_on_host(s: RadixState, rank: int, node: int, change: int) -> None:
    s.nodes[node].fetches += change
    nodes.update_evictable(s, rank, node, FULL)


@kernel
def _reach_pages(s: RadixState, rank: int, kind: int) -> int:
    page = nodes.rules_of(s, rank).page
    return round_up(nodes.pool_of(s, rank, kind).reach, page) // page


@kernel
def _resumable_end(s: RadixState, slot: int, low: int, high: int) -> int:
    """The last page boundary in (low, high] for which the tiers have the window and the state, or `low`."""
    rank = s.requests[slot].rank
    pages = s.groups[s.roles[s.ranks[rank].role].first_group]
    kind = WINDOW
    while kind < KINDS and high > low:
        end = high
        if nodes.pool_of(s, rank, kind).reach:
            namespace = tiers.view_of(s.ranks[rank].first_tier, True) + nodes.pool_of(s, rank, kind).group
            end = tiers.last_readable(s, namespace, pages, slot, low, high)
            end = tiers.readable_run(
                s, namespace, pages, slot, max(low, end - _reach_pages(s, rank, kind)), end
            )
        kind = kind + 1 if end == high else WINDOW
        high = end
    return high


@kernel
def _renew_leases(s: RadixState, slot: int, kind: int, low: int, high: int) -> None:
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    for index in range(s.requests[slot].depth):
        part = segment(s, slot, index)
        start, end = max(low, segment_start(s, slot, index) // page), min(high, part.end // page)
        tiers.touch(s, s.ranks[rank].first_tier, nodes.pool_of(s, rank, kind).group, part.key, start, end)


@kernel
def _receive(s: RadixState, slot: int, node: int, kind: int, start: int) -> None:
    """Give the path from `start` to `node` host pages where neither GPU nor host has any."""
    rank = s.requests[slot].rank
    if kind == WINDOW:
        nodes.split(s, rank, chain_index.find(s, rank, slot, start)[0], start)
    while s.nodes[node].end > start:
        component = s.components[node * KINDS + kind]
        if not component.on_gpu and not component.on_host:
            component.on_host = True
            if kind != FULL:
                component.stamp = s.radix_shared.clock
            nodes.pool_of(s, rank, kind).host_free -= nodes.size_of(s, node, kind)
            nodes.update_evictable(s, rank, node, kind)
        node = s.nodes[node].parent


@kernel
def _host_end(s: RadixState, slot: int, low: int, local: int, high: int) -> int:
    """Make host room for as many of pages `local` to `high` as can be. Returns where the hit can end."""
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    if not host.make_host_room(s, rank, FULL, (high - local) * page):
        high = _resumable_end(s, slot, low, local + nodes.pool_of(s, rank, FULL).host_free // page)
    window = min(high - low, _reach_pages(s, rank, WINDOW)) * page
    fits = host.make_host_room(s, rank, WINDOW, window)
    return high if fits and host.make_host_room(s, rank, STATE, _reach_pages(s, rank, STATE)) else low


@kernel
def _reserve_host(s: RadixState, slot: int, sign: int) -> None:
    """Take (+1) or give back (-1) the host pages of a fetch."""
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    page = nodes.rules_of(s, rank).page
    window_pages = min(radix.fetch_high - radix.fetch_low, _reach_pages(s, rank, WINDOW))
    nodes.pool_of(s, rank, FULL).host_free -= sign * max(0, radix.fetch_high - radix.fetch_anchor) * page
    nodes.pool_of(s, rank, WINDOW).host_free -= sign * window_pages * page
    nodes.pool_of(s, rank, STATE).host_free -= sign * _reach_pages(s, rank, STATE)
    s.radix_schedulers[rank].fetching_tokens += sign * radix.asked_tokens


@kernel
def _can_hang_from(s: RadixState, rank: int, node: int) -> bool:
    return nodes.rules_of(s, rank).write_policy == WritePolicy.BACK or s.components[node * KINDS].on_host


@kernel
def _timeout_ps(s: RadixState, slot: int) -> int:
    rules = nodes.rules_of(s, s.requests[slot].rank)
    return rules.fetch_timeout_ps + round(rules.fetch_timeout_token_ps * s.radix_requests[slot].asked_tokens)


@kernel
def _lands_in_time(s: RadixState, slot: int) -> bool:
    """Whether the rest of a fetch surely ends before it can be stopped, so that it can be read as one."""
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    rules, tier_id = nodes.rules_of(s, rank), s.ranks[rank].first_tier
    if rules.fetch_timeout_ps == NEVER:
        return True
    gpu_bytes = int((radix.fetch_high - radix.fetched) * rules.page * nodes.pool_of(s, rank, FULL).unit_bytes)
    deadline_ps = min(radix.deadline_ps, s.run.now_ps + _timeout_ps(s, slot))
    while tier_id != NIL:
        route = s.routes[s.tiers[tier_id].read_route]
        if links.foreseen_end(s, route, gpu_bytes, tiers.stored_size(s, tier_id, gpu_bytes)) > deadline_ps:
            return False
        tier_id = s.tiers[tier_id].below
    return True


@kernel
def _read_next(s: RadixState, rank: int) -> None:
    """Have the rank's reader, which is idle, go on with the first fetch that has anything left to read."""
    scheduler, tier_id = s.radix_schedulers[rank], s.ranks[rank].first_tier
    slot = s.waiting_for_kv[rank].head
    while slot != NIL and (
        s.requests[slot].ready_ps != NEVER or s.radix_requests[slot].deadline_ps <= s.run.now_ps
    ):
        slot = s.requests[slot].next
    scheduler.reading, scheduler.reader_busy = slot, slot != NIL
    if slot == NIL:
        return
    radix, page = s.radix_requests[slot], nodes.rules_of(s, rank).page
    start, end = radix.fetched, radix.fetch_high
    if not _lands_in_time(s, slot):
        end = min(end, start + max(_BATCH_PAGES, _LEAST_BATCH_TOKENS // page))
    scheduler.read_to = tiers.match(s, tier_id, True, slot, start, end)
    scheduler.reads_last = scheduler.read_to < end or end == radix.fetch_high  # a page may have left since
    has_lower, pages = s.tiers[tier_id].below != NIL, s.groups[s.roles[s.ranks[rank].role].first_group]
    below = tiers.gather(s, tier_id, slot, 0, pages, start, scheduler.read_to) if has_lower else 0
    scheduler.read_from_disk = page * (scheduler.read_to - start if s.tiers[tier_id].is_disk else below)
    size_bytes = (scheduler.read_to - start) * page * nodes.pool_of(s, rank, FULL).unit_bytes
    for kind in range(WINDOW, KINDS if scheduler.read_to == radix.fetch_high else WINDOW):
        pool, first = nodes.pool_of(s, rank, kind), max(radix.fetch_low, end - _reach_pages(s, rank, kind))
        size_bytes += (end - first) * (page if kind == WINDOW else 1) * pool.unit_bytes
        if has_lower:
            below += tiers.gather(s, tier_id, slot, pool.group, pages, first, end)
    end_ps, below_bytes = s.run.now_ps, 0
    if below > 0:
        end_ps, below_bytes = tiers.send_gathered(s, tier_id, s.ranks[rank], False)
    end_ps = max(end_ps, tiers.read(s, tier_id, s.ranks[rank], round(size_bytes) - below_bytes, False))
    radix.latency_ps = max(radix.latency_ps, tiers.latency_ps(s, tier_id, below > 0))
    scheduler.read_end_ps = end_ps
    post(s, end_ps, Kind.READ_END, rank, 0)


@kernel
def end_read(s: RadixState, rank: int) -> None:
    """The reader's batch has landed. Mirrors `HiCacheController._page_transfer`."""
    scheduler = s.radix_schedulers[rank]
    if scheduler.reading != NIL:
        request, radix = s.requests[scheduler.reading], s.radix_requests[scheduler.reading]
        radix.fetched = scheduler.read_to
        request.disk_tokens += scheduler.read_from_disk
        if scheduler.reads_last:
            request.ready_ps = s.run.now_ps + radix.latency_ps
            wake_at(s, s.ranks[rank].worker, request.ready_ps)
    _read_next(s, rank)


@kernel
def _step_aside(s: RadixState, slot: int, ready_ps: int) -> None:
    request = s.requests[slot]
    request.ready_ps, s.radix_requests[slot].aside_ps = ready_ps, s.run.now_ps
    lists.remove(s.requests, s.waiting[request.rank], slot)
    lists.push_back(s.requests, s.waiting_for_kv[request.rank], slot)


@kernel
def _retry_later(s: RadixState, slot: int) -> None:
    """Mirrors `StoragePrefetchRetries.poll_miss`."""
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    if radix.retries < nodes.rules_of(s, rank).fetch_retries:
        scheduler = s.radix_schedulers[rank]
        radix.retry_step = s.paces[s.ranks[rank].worker].steps + _RETRY_STEPS
        scheduler.retrying += 1
        scheduler.retry_step = scheduler.retry_step if scheduler.retry_step > 0 else radix.retry_step


@kernel
def _is_rate_limited(s: RadixState, rank: int) -> bool:
    """Mirrors `HiCacheController.prefetch_rate_limited`."""
    return 2 * s.radix_schedulers[rank].fetching_tokens >= nodes.pool_of(s, rank, FULL).host_size


@kernel
def _fetch(s: RadixState, slot: int, low: int) -> bool:
    """Look the pages from `low` on up in the tiers, and fetch them if they are enough."""
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    page = nodes.rules_of(s, rank).page
    limit = match.hit_limit(s, rank, slot) // page
    radix.retry_step = 0
    if (limit - low) * page < _LEAST_TOKENS:
        return False
    attention = tiers.match(s, s.ranks[rank].first_tier, True, slot, low, limit)
    high = _resumable_end(s, slot, low, attention)
    _renew_leases(s, slot, FULL, low, attention)
    length = 0
    if (high - low) * page >= _LEAST_TOKENS:
        local, length = chain_index.find(s, rank, slot, high * page)
        high = high if _can_hang_from(s, rank, local) else low
        if high > low:
            _keep_on_host(s, rank, local, 1)
            high = _host_end(s, slot, low, length // page, high)
            _keep_on_host(s, rank, local, -1)
    if (high - low) * page < _LEAST_TOKENS:
        _retry_later(s, slot)
        return False

    local, length = chain_index.find(s, rank, slot, high * page)
    _keep_on_host(s, rank, nodes.split(s, rank, local, length), 1)
    for kind in range(WINDOW, KINDS):
        if nodes.pool_of(s, rank, kind).reach:
            _renew_leases(s, slot, kind, max(low, high - _reach_pages(s, rank, kind)), high)
    radix.fetch_low, radix.fetch_high, radix.asked_tokens = low, high, (limit - low) * page
    radix.fetch_anchor = radix.fetched = length // page
    radix.deadline_ps, radix.latency_ps = NEVER, 0
    _reserve_host(s, slot, 1)
    _step_aside(s, slot, NEVER)
    if not s.radix_schedulers[rank].reader_busy:
        _read_next(s, rank)
    return True


@kernel
def start_fetch(s: RadixState, slot: int) -> bool:
    """Look a waiting request up in the tiers, and have it wait for KV if there is enough to fetch.

    Mirrors `UnifiedRadixCache.prefetch_from_storage`.
    """
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    if s.ranks[rank].first_tier == NIL or radix.fetches == _MOST_ATTEMPTS:
        return False
    if _is_rate_limited(s, rank):
        if radix.fetches + radix.retry_step == 0:
            _retry_later(s, slot)
        return False
    expected = radix.matched
    best, _ = match.match(s, slot)
    if radix.fetches and radix.matched >= expected:
        return False
    radix.fetches += 1
    return _fetch(s, slot, s.nodes[best].end // nodes.rules_of(s, rank).page)


@kernel
def waits_for_latency(s: RadixState, slot: int) -> bool:
    """Have a request that will load from the host wait for that link's latency aside, and not inside a step."""
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    latency_ps = s.routes[s.ranks[rank].host_read_route].latency_ps
    if latency_ps == 0 or radix.has_waited:
        return False
    best, missing = match.match(s, slot)[0], 0
    for kind in range(KINDS):
        missing += load.missing(s, rank, best, kind)
    if missing > 0:
        radix.has_waited, radix.asked_tokens, radix.deadline_ps = True, 0, NEVER
        _step_aside(s, slot, s.run.now_ps + latency_ps)
        wake_at(s, s.ranks[rank].worker, s.run.now_ps + latency_ps)
    return missing > 0


@kernel
def _insert_fetched(s: RadixState, slot: int) -> None:
    """Mirrors `UnifiedRadixCache._handle_prefetch_result`."""
    rank, radix = s.requests[slot].rank, s.radix_requests[slot]
    page = nodes.rules_of(s, rank).page
    _reserve_host(s, slot, -1)
    # An eviction that found no room on the host may have dropped the node that the fetch hangs from.
    node, length = chain_index.find(s, rank, slot, radix.fetch_anchor * page)
    if not (length == radix.fetch_anchor * page == s.nodes[node].end and s.nodes[node].fetches):
        return
    _keep_on_host(s, rank, node, -1)
    high, is_hybrid = radix.fetched, _reach_pages(s, rank, WINDOW) + _reach_pages(s, rank, STATE) > 0
    if is_hybrid and (high < radix.fetch_high or s.requests[slot].ready_ps == NEVER):
        return  # the window and the state come last
    node, length = chain_index.find(s, rank, slot, high * page)
    if high == radix.fetch_low or not _can_hang_from(s, rank, node):
        return
    node = nodes.split(s, rank, node, length)
    if length < high * page:
        parent, node = node, nodes.add_leaf(s, rank, slot, node, high * page)
        nodes.update_evictable(s, rank, parent, FULL)
    _receive(s, slot, node, FULL, length)
    for kind in range(WINDOW, KINDS):
        if nodes.pool_of(s, rank, kind).reach:
            first = max(radix.fetch_low, high - _reach_pages(s, rank, kind))
            _receive(s, slot, node, kind, first * page if kind == WINDOW else high * page - 1)
    match.touch(s, rank, node)
    radix.matched = high * page


@kernel
def _come_back(s: RadixState, slot: int) -> None:
    """Put a request that has waited aside back in its place in the queue."""
    request, radix = s.requests[slot], s.radix_requests[slot]
    scheduler, waiting = s.radix_schedulers[request.rank], s.waiting[request.rank]
    if radix.asked_tokens > 0:
        _insert_fetched(s, slot)
    if scheduler.reading == slot:
        scheduler.reading = NIL
    s.rows[request.row].load_wait_ps += min(request.ready_ps, s.run.now_ps) - radix.aside_ps
    scheduler.stalled = False
    before = waiting.tail
    while before != NIL and s.requests[before].row > request.row:
        before = s.requests[before].previous
    lists.remove(s.requests, s.waiting_for_kv[request.rank], slot)
    lists.insert_after(s.requests, waiting, before, slot)


@kernel
def reach(s: RadixState, rank: int) -> None:
    """Admission has come to the head of the queue, so the fetches ahead of that start their timeouts.

    Mirrors `UnifiedRadixCache._start_storage_prefetch_wait`.
    """
    scheduler, waiting = s.radix_schedulers[rank], s.waiting[rank]
    slot = s.waiting_for_kv[rank].head if nodes.rules_of(s, rank).fetch_timeout_ps != NEVER else NIL
    while slot != NIL:
        request, radix, following = s.requests[slot], s.radix_requests[slot], s.requests[slot].next
        is_ahead = waiting.head == NIL or request.row < s.requests[waiting.head].row
        if is_ahead and request.ready_ps == NEVER and radix.deadline_ps == NEVER:
            radix.deadline_ps = s.run.now_ps + _timeout_ps(s, slot)
            if radix.deadline_ps == s.run.now_ps:
                _come_back(s, slot)
            elif not (
                scheduler.reading == slot
                and scheduler.read_end_ps <= radix.deadline_ps
                and scheduler.reads_last
            ):
                wake_at(s, s.ranks[rank].worker, radix.deadline_ps)
        slot = following


@kernel
def _retry(s: RadixState, rank: int) -> None:
    """Those that found nothing ask again, but for the queue's head. Mirrors `StoragePrefetchRetries.pop_ready`."""
    scheduler, step = s.radix_schedulers[rank], s.paces[s.ranks[rank].worker].steps
    # They are recent arrivals, so most of a long queue need not be gone through.
    slot, before, unseen = NIL, s.waiting[rank].tail, scheduler.retrying
    while before != NIL and unseen > 0:
        unseen -= s.radix_requests[before].retry_step > 0
        slot, before = before, s.requests[before].previous
    next_step, retrying = NEVER, 0
    while slot != NIL:
        radix, following = s.radix_requests[slot], s.requests[slot].next
        if 0 < radix.retry_step <= step:
            radix.retry_step = 0
            if slot != s.waiting[rank].head:
                radix.retries += 1
                if _is_rate_limited(s, rank):
                    _retry_later(s, slot)
                else:
                    radix.fetches = max(1, radix.fetches)
                    _fetch(s, slot, s.nodes[match.match(s, slot)[0]].end // nodes.rules_of(s, rank).page)
        if radix.retry_step > 0:
            next_step, retrying = min(next_step, radix.retry_step), retrying + 1
        slot = following
    scheduler.retry_step, scheduler.retrying = next_step if retrying > 0 else 0, retrying


@kernel
def poll(s: RadixState, rank: int) -> None:
    """Start the fetches of new arrivals, end those that are done or out of time, and retry those that found nothing.

    Mirrors `UnifiedRadixCache.check_prefetch_progress`.
    """
    scheduler = s.radix_schedulers[rank]
    slot = s.waiting[rank].tail
    arrivals, scheduler.arrivals = scheduler.arrivals * (s.ranks[rank].first_tier != NIL), 0
    for _ in range(arrivals - 1):
        slot = s.requests[slot].previous
    for _ in range(arrivals):
        following = s.requests[slot].next
        start_fetch(s, slot)
        slot = following
    slot = s.waiting_for_kv[rank].head
    while slot != NIL:
        ready_ps, following = s.requests[slot].ready_ps, s.requests[slot].next
        if (ready_ps if ready_ps != NEVER else s.radix_requests[slot].deadline_ps) <= s.run.now_ps:
            _come_back(s, slot)
        slot = following
    if 0 < scheduler.retry_step <= s.paces[s.ranks[rank].worker].steps:
        _retry(s, rank)
