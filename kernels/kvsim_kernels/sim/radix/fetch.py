"""HiCache's third level: a queued request fetches what the tree lacks from a store to the host."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import queues
from kvsim_kernels.sim.cache.tiers import cached_run, last_cached, store_read, store_refresh
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.paths import segment, segment_start
from kvsim_kernels.sim.radix import chain_index as strands
from kvsim_kernels.sim.radix import host, match, nodes
from kvsim_kernels.sim.radix.pages import round_up
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, SglangState, WritePolicy
from kvsim_kernels.sim.state import NIL

_LEAST_TOKENS = 256
_MOST_ATTEMPTS = 2  # on arrival, and again at admission if the local hit has shrunk since


@kernel
def _shelf(s: SglangState, rank: int, kind: int) -> int:
    return s.stores[s.ranks[rank].store].first_shelf + nodes.pool_of(s, rank, kind).group


@kernel
def _hold(s: SglangState, rank: int, node: int, change: int) -> None:
    s.nodes[node].fetches += change
    nodes.refile(s, rank, node, FULL)


@kernel
def _reach_pages(s: SglangState, rank: int, kind: int) -> int:
    page = nodes.rules_of(s, rank).page
    return round_up(nodes.pool_of(s, rank, kind).reach, page) // page


@kernel
def _resumable_end(s: SglangState, slot: int, low: int, high: int) -> int:
    """The last page boundary in (low, high] for which the store has the window and the state, or `low`."""
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    kind = WINDOW
    while kind < KINDS and high > low:
        end = high
        if nodes.pool_of(s, rank, kind).reach:
            shelf = _shelf(s, rank, kind)
            end = last_cached(s, shelf, page, slot, low, high)
            end = cached_run(s, shelf, page, slot, max(low, end - _reach_pages(s, rank, kind)), end)
        kind = kind + 1 if end == high else WINDOW
        high = end
    return high


@kernel
def _renew_leases(s: SglangState, slot: int, kind: int, low: int, high: int) -> None:
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    for index in range(s.requests[slot].depth):
        part = segment(s, slot, index)
        start, end = max(low, segment_start(s, slot, index) // page), min(high, part.end // page)
        store_refresh(s, s.stores[s.ranks[rank].store], _shelf(s, rank, kind), part.key, start, end)


@kernel
def _receive(s: SglangState, slot: int, node: int, kind: int, start: int) -> float:
    """Give the path from `start` to `node` host pages where neither tier has any. Returns their bytes."""
    rank = s.requests[slot].rank
    pool = nodes.pool_of(s, rank, kind)
    if kind == WINDOW:
        nodes.split(s, rank, strands.find(s, rank, slot, start)[0], start)
    size = 0
    while s.nodes[node].end > start:
        part = s.parts[node * KINDS + kind]
        if not part.on_gpu and not part.on_host:
            part.on_host = True
            if kind != FULL:
                part.stamp = s.forest.clock
            size += nodes.size_of(s, node, kind)
            nodes.refile(s, rank, node, kind)
        node = s.nodes[node].parent
    pool.host_free -= size
    return size * pool.unit_bytes


@kernel
def _host_end(s: SglangState, slot: int, low: int, local: int, high: int) -> int:
    """Make host room for as many of pages `local` to `high` as can be. Returns where the hit can end."""
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    if not host.make_host_room(s, rank, FULL, (high - local) * page):
        high = _resumable_end(s, slot, low, local + nodes.pool_of(s, rank, FULL).host_free // page)
    window = min(high - low, _reach_pages(s, rank, WINDOW)) * page
    fits = host.make_host_room(s, rank, WINDOW, window)
    return high if fits and host.make_host_room(s, rank, STATE, _reach_pages(s, rank, STATE)) else low


@kernel
def start_fetch(s: SglangState, slot: int) -> bool:
    """Look a waiting request up in the store, and park it if there is enough to fetch."""
    request = s.requests[slot]
    rank = request.rank
    tenant = s.tenants[slot]
    scheduler = s.schedulers[rank]
    if s.ranks[rank].store == NIL or tenant.fetches == _MOST_ATTEMPTS:
        return False
    if 2 * scheduler.fetching_tokens >= nodes.pool_of(s, rank, FULL).host_size:
        return False
    expected = tenant.matched
    best, _ = match.match(s, slot)
    if tenant.fetches and tenant.matched >= expected:
        return False
    tenant.fetches += 1
    rules = nodes.rules_of(s, rank)
    page = rules.page
    low = s.nodes[best].end // page
    high = cached_run(s, _shelf(s, rank, FULL), page, slot, low, match.hit_limit(s, rank, slot) // page)
    _renew_leases(s, slot, FULL, low, high)
    high = _resumable_end(s, slot, low, high)
    if (high - low) * page < _LEAST_TOKENS:
        return False
    local, length = strands.find(s, rank, slot, high * page)
    if rules.write_policy != WritePolicy.BACK and not s.parts[local * KINDS].on_host:
        return False
    _hold(s, rank, local, 1)
    high = _host_end(s, slot, low, length // page, high)
    _hold(s, rank, local, -1)
    if (high - low) * page < _LEAST_TOKENS:
        return False

    node, length = strands.find(s, rank, slot, high * page)
    node = nodes.split(s, rank, node, length)
    if length < high * page:
        parent, node = node, nodes.add_leaf(s, rank, slot, node, high * page)
        nodes.refile(s, rank, parent, FULL)
    size_bytes = _receive(s, slot, node, FULL, length)
    for kind in range(WINDOW, KINDS):
        if nodes.pool_of(s, rank, kind).reach:
            first = max(low, high - _reach_pages(s, rank, kind))
            _renew_leases(s, slot, kind, first, high)
            size_bytes += _receive(s, slot, node, kind, first * page if kind == WINDOW else high * page - 1)
    match.touch(s, rank, node)
    _hold(s, rank, node, 1)
    tenant.matched = high * page
    tenant.fetch_tokens = (high - low) * page
    scheduler.fetching_tokens += tenant.fetch_tokens
    request.ready_ps = store_read(s, rank, int(size_bytes))
    wake_at(s, s.ranks[rank].worker, request.ready_ps)
    queues.remove(s, s.waiting[rank], slot)
    queues.push_back(s, s.parked[rank], slot)
    return True


@kernel
def poll(s: SglangState, rank: int) -> None:
    """Start the fetches of new arrivals, and put those whose fetch has ended back in their place."""
    scheduler = s.schedulers[rank]
    waiting = s.waiting[rank]
    slot = waiting.tail
    for _ in range(scheduler.arrivals - 1):
        slot = s.requests[slot].previous
    for _ in range(scheduler.arrivals):
        following = s.requests[slot].next
        start_fetch(s, slot)
        slot = following
    scheduler.arrivals = 0
    parked = s.parked[rank]
    while parked.head != NIL and s.requests[parked.head].ready_ps <= s.run.now_ps:
        slot = parked.head
        # Write-back may have dropped the fetched pages along with an ancestor that it had no room for.
        node, length = strands.find(s, rank, slot, s.tenants[slot].matched)
        if length == s.tenants[slot].matched == s.nodes[node].end and s.nodes[node].fetches:
            _hold(s, rank, node, -1)
        scheduler.fetching_tokens -= s.tenants[slot].fetch_tokens
        scheduler.stalled = False
        before = waiting.tail
        while before != NIL and s.requests[before].row > s.requests[slot].row:
            before = s.requests[before].previous
        queues.remove(s, parked, slot)
        queues.insert_after(s, waiting, before, slot)
