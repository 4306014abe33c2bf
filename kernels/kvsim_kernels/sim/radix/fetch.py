"""A queued request fetches what the tree lacks from a tier to the host pool, as at HiCache's third level."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import round_up
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.cache.extents import cached_run, last_cached
from kvsim_kernels.sim.events import wake_at
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_start
from kvsim_kernels.sim.radix import chain_index, host, match, nodes
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, RadixState, WritePolicy

_LEAST_TOKENS = 256
_MOST_ATTEMPTS = 2  # on arrival, and again at admission if the local hit has shrunk since


@kernel
def _keep_on_host(s: RadixState, rank: int, node: int, change: int) -> None:
    s.nodes[node].fetches += change
    nodes.update_evictable(s, rank, node, FULL)


@kernel
def _reach_pages(s: RadixState, rank: int, kind: int) -> int:
    page = nodes.rules_of(s, rank).page
    return round_up(nodes.pool_of(s, rank, kind).reach, page) // page


@kernel
def _resumable_end(s: RadixState, tier_id: int, slot: int, low: int, high: int) -> int:
    """The last page boundary in (low, high] for which a tier has the window and the state, or `low`."""
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    kind = WINDOW
    while kind < KINDS and high > low:
        end = high
        if nodes.pool_of(s, rank, kind).reach:
            namespace = tiers.store_of(s, tier_id).first_namespace + nodes.pool_of(s, rank, kind).group
            end = last_cached(s, namespace, page, slot, low, high)
            end = cached_run(s, namespace, page, slot, max(low, end - _reach_pages(s, rank, kind)), end)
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
def _look_up(s: RadixState, slot: int, low: int) -> tuple[int, int]:
    """The tier with the longest hit from page `low` on, and the page at which that ends. It touches what it finds."""
    rank = s.requests[slot].rank
    limit = match.hit_limit(s, rank, slot) // nodes.rules_of(s, rank).page
    best_id = tier_id = s.ranks[rank].first_tier
    longest = longest_attention = low
    while tier_id != NIL:
        attention = tiers.match(s, tier_id, slot, low, limit)
        high = _resumable_end(s, tier_id, slot, low, attention)
        if high > longest:
            best_id, longest = tier_id, high
        longest_attention = max(longest_attention, attention)
        tier_id = s.tiers[tier_id].below
    _renew_leases(s, slot, FULL, low, longest_attention)
    return best_id, longest


@kernel
def _receive(s: RadixState, slot: int, node: int, kind: int, start: int) -> float:
    """Give the path from `start` to `node` host pages where neither GPU nor host has any. Returns their bytes."""
    rank = s.requests[slot].rank
    pool = nodes.pool_of(s, rank, kind)
    if kind == WINDOW:
        nodes.split(s, rank, chain_index.find(s, rank, slot, start)[0], start)
    size = 0
    while s.nodes[node].end > start:
        component = s.components[node * KINDS + kind]
        if not component.on_gpu and not component.on_host:
            component.on_host = True
            if kind != FULL:
                component.stamp = s.radix_shared.clock
            size += nodes.size_of(s, node, kind)
            nodes.update_evictable(s, rank, node, kind)
        node = s.nodes[node].parent
    pool.host_free -= size
    return size * pool.unit_bytes


@kernel
def _host_end(s: RadixState, tier_id: int, slot: int, low: int, local: int, high: int) -> int:
    """Make host room for as many of pages `local` to `high` as can be. Returns where the hit can end."""
    rank = s.requests[slot].rank
    page = nodes.rules_of(s, rank).page
    if not host.make_host_room(s, rank, FULL, (high - local) * page):
        high = _resumable_end(s, tier_id, slot, low, local + nodes.pool_of(s, rank, FULL).host_free // page)
    window = min(high - low, _reach_pages(s, rank, WINDOW)) * page
    fits = host.make_host_room(s, rank, WINDOW, window)
    return high if fits and host.make_host_room(s, rank, STATE, _reach_pages(s, rank, STATE)) else low


@kernel
def start_fetch(s: RadixState, slot: int) -> bool:
    """Look a waiting request up in the tiers, and have it wait for KV if there is enough to fetch.

    Mirrors `UnifiedRadixCache.prefetch_from_storage`.
    """
    request = s.requests[slot]
    rank = request.rank
    radix = s.radix_requests[slot]
    scheduler = s.radix_schedulers[rank]
    if s.ranks[rank].first_tier == NIL or radix.fetches == _MOST_ATTEMPTS:
        return False
    if 2 * scheduler.fetching_tokens >= nodes.pool_of(s, rank, FULL).host_size:
        return False
    expected = radix.matched
    best, _ = match.match(s, slot)
    if radix.fetches and radix.matched >= expected:
        return False
    radix.fetches += 1
    rules = nodes.rules_of(s, rank)
    page = rules.page
    low = s.nodes[best].end // page
    tier_id, high = _look_up(s, slot, low)
    if (high - low) * page < _LEAST_TOKENS:
        return False
    local, length = chain_index.find(s, rank, slot, high * page)
    if rules.write_policy != WritePolicy.BACK and not s.components[local * KINDS].on_host:
        return False
    _keep_on_host(s, rank, local, 1)
    high = _host_end(s, tier_id, slot, low, length // page, high)
    _keep_on_host(s, rank, local, -1)
    if (high - low) * page < _LEAST_TOKENS:
        return False

    node, length = chain_index.find(s, rank, slot, high * page)
    node = nodes.split(s, rank, node, length)
    if length < high * page:
        parent, node = node, nodes.add_leaf(s, rank, slot, node, high * page)
        nodes.update_evictable(s, rank, parent, FULL)
    size_bytes = _receive(s, slot, node, FULL, length)
    for kind in range(WINDOW, KINDS):
        if nodes.pool_of(s, rank, kind).reach:
            first = max(low, high - _reach_pages(s, rank, kind))
            _renew_leases(s, slot, kind, first, high)
            size_bytes += _receive(s, slot, node, kind, first * page if kind == WINDOW else high * page - 1)
    match.touch(s, rank, node)
    _keep_on_host(s, rank, node, 1)
    radix.matched = high * page
    radix.fetch_tokens = (high - low) * page
    scheduler.fetching_tokens += radix.fetch_tokens
    request.ready_ps = tiers.read(s, tier_id, s.ranks[rank], int(size_bytes), False)
    wake_at(s, s.ranks[rank].worker, request.ready_ps)
    lists.remove(s.requests, s.waiting[rank], slot)
    before = s.waiting_for_kv[rank].tail  # they wait in the order in which their fetches end
    while before != NIL and s.requests[before].ready_ps > request.ready_ps:
        before = s.requests[before].previous
    lists.insert_after(s.requests, s.waiting_for_kv[rank], before, slot)
    return True


@kernel
def poll(s: RadixState, rank: int) -> None:
    """Start the fetches of new arrivals, and put those whose fetch has ended back in their place.

    Mirrors `UnifiedRadixCache.check_prefetch_progress`.
    """
    scheduler = s.radix_schedulers[rank]
    waiting = s.waiting[rank]
    slot = waiting.tail
    for _ in range(scheduler.arrivals - 1):
        slot = s.requests[slot].previous
    for _ in range(scheduler.arrivals):
        following = s.requests[slot].next
        start_fetch(s, slot)
        slot = following
    scheduler.arrivals = 0
    waiting_for_kv = s.waiting_for_kv[rank]
    while waiting_for_kv.head != NIL and s.requests[waiting_for_kv.head].ready_ps <= s.run.now_ps:
        slot = waiting_for_kv.head
        # Write-back may have dropped the fetched pages along with an ancestor that it had no room for.
        node, length = chain_index.find(s, rank, slot, s.radix_requests[slot].matched)
        if length == s.radix_requests[slot].matched == s.nodes[node].end and s.nodes[node].fetches:
            _keep_on_host(s, rank, node, -1)
        scheduler.fetching_tokens -= s.radix_requests[slot].fetch_tokens
        scheduler.stalled = False
        before = waiting.tail
        while before != NIL and s.requests[before].row > s.requests[slot].row:
            before = s.requests[before].previous
        lists.remove(s.requests, waiting_for_kv, slot)
        lists.insert_after(s.requests, waiting, before, slot)
