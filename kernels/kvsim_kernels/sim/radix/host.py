"""HiCache: copies from the GPU to the host pools, and eviction from those.

A copy is planned node by node and then committed, all or nothing. Its GPU pages stay pinned until it has
crossed the link, so nothing needs it before then. Under write-back the step waits for that. A host pool that is
full of pages which are still on their way to the tiers takes no more.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.cache.backlog import pinned
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import nodes
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, RadixState


@kernel
def _reclaim_duplicates(s: RadixState, rank: int, target: int) -> None:
    """Drop host copies of what the GPU holds too; those of leaves last, as they will soon be needed."""
    pool = nodes.pool_of(s, rank, FULL)
    root = s.radix_schedulers[rank].root
    for sweep in range(2):
        node = s.nodes[root].next_duplicate
        while node != root and pool.host_free < target:
            following = s.nodes[node].next_duplicate
            nodes.look_ahead(s, node, following)
            if not s.components[node * KINDS].on_gpu or s.nodes[node].leaving:
                nodes.unlist_duplicate(s, node)
            elif not s.nodes[node].loading and (sweep == 1 or not nodes.is_gpu_leaf(s, node)):
                nodes.drop_from_host(s, rank, node, FULL)
                nodes.unlist_duplicate(s, node)
            node = following


@kernel
def make_host_room(s: RadixState, rank: int, kind: int, need: int) -> bool:
    """Evict until `need` is free. The window and state pools, once short, evict all of `need` afresh.

    Mirrors `UnifiedRadixCache.evict_host`.
    """
    pool = nodes.pool_of(s, rank, kind)
    if pool.host_free >= need:
        return True
    target = need if kind == FULL else pool.host_free + need
    if kind == FULL:
        _reclaim_duplicates(s, rank, target)
    while pool.host_free < target:
        if kind == FULL:
            nodes.trim_victim(s, rank, True, target - pool.host_free)
        victim = nodes.oldest(s, rank, kind, True)
        if victim == NIL:
            break
        if nodes.is_host_leaf(s, victim):
            nodes.delete(s, rank, victim)
        else:
            for lost in range(kind, KINDS):  # a state is no use without its window
                nodes.drop_from_host(s, rank, victim, lost)
    return pool.host_free >= need


@kernel
def survey(s: RadixState, rank: int, node: int, kind: int, plan: bool) -> tuple[int, bool]:
    """How much of one kind the host lacks to resume from `node`, and whether any of it is planned."""
    lacking = 0
    planned = False
    if nodes.pool_of(s, rank, kind).host_size:
        start = s.nodes[node].start if kind == FULL else nodes.reach_start(s, rank, node, kind)
        while s.nodes[node].end > start:
            component = s.components[node * KINDS + kind]
            if not component.on_host:
                if not component.on_gpu:
                    break
                lacking += nodes.size_of(s, node, kind)
                planned |= component.planned
                if plan:
                    component.planned = True
                    s.planned_components[s.radix_shared.planned] = node * KINDS + kind
                    s.radix_shared.planned += 1
            if s.nodes[node].start <= start:
                break
            node = s.nodes[node].parent
    return lacking, planned


@kernel
def lacks_copy(s: RadixState, rank: int, node: int) -> bool:
    kind = FULL
    while kind < KINDS and survey(s, rank, node, kind, False)[0] == 0:
        kind += 1
    return kind < KINDS


@kernel
def _plan(s: RadixState, rank: int, node: int) -> None:
    for kind in range(KINDS):
        nodes.pool_of(s, rank, kind).planned += survey(s, rank, node, kind, True)[0]


@kernel
def _write_to_tiers(s: RadixState, rank: int, index: int, kind: int) -> None:
    """Pages go on to the tiers as soon as they reach the host. Mirrors `UnifiedRadixCache.write_backup_storage`."""
    tier_id = s.ranks[rank].first_tier
    if tier_id == NIL:
        return
    page = nodes.rules_of(s, rank).page
    group_id = nodes.pool_of(s, rank, kind).group
    node = s.nodes[index]
    start = node.end - page if kind == STATE else node.start
    end, chain = node.end, s.chains[node.chain]
    while end > start:
        tiers.write(s, tier_id, group_id, chain.key, max(start, chain.start) // page, end // page)
        end, chain = chain.start, s.chains[chain.parent]


@kernel
def _has_unpinned_room(s: RadixState, rank: int) -> bool:
    tier_id = s.ranks[rank].first_tier
    backlog = s.backlogs[s.tiers[tier_id].source]
    size_bytes = pinned(s, backlog)
    if size_bytes == 0:
        return True
    for kind in range(KINDS):
        pool = nodes.pool_of(s, rank, kind)
        pages = pool.planned if kind == STATE else pool.planned // nodes.rules_of(s, rank).page
        size_bytes += pages * s.groups[s.roles[s.ranks[rank].role].first_group + pool.group].store_bytes
    return size_bytes <= backlog.capacity


@kernel
def _commit(s: RadixState, rank: int) -> bool:
    fits = _has_unpinned_room(s, rank)
    for kind in range(KINDS):
        pool = nodes.pool_of(s, rank, kind)
        fits = fits and (pool.host_free >= pool.planned or make_host_room(s, rank, kind, pool.planned))
        pool.planned = 0
    for place in range(s.radix_shared.planned):
        item = s.planned_components[place]
        s.components[item].planned = False
        if fits:
            node = item // KINDS
            pool = nodes.pool_of(s, rank, item % KINDS)
            size = nodes.size_of(s, node, item % KINDS)
            pool.host_free -= size
            s.components[item].on_host = True
            s.nodes[node].copy_round = s.radix_shared.copy_round
            s.ranks[rank].host_written += int(size * pool.unit_bytes)
            links.add_to_batch(s.routes[s.ranks[rank].host_write_route], int(size * pool.unit_bytes), 0)
            _write_to_tiers(s, rank, node, item % KINDS)
    s.radix_shared.planned = 0
    return fits


@kernel
def send_copies(s: RadixState, rank_id: int, blocking: bool) -> None:
    """Start the copies that have been committed, and their writes to the tiers."""
    rank = s.ranks[rank_id]
    route = s.routes[rank.host_write_route]
    if route.gpu_bytes == 0:
        return
    if blocking:
        rank.blocked_ps += links.send(s, route) - s.run.now_ps
    else:
        links.send(s, route)
    tiers.send_writes(s, rank.first_tier, route.end_ps)


@kernel
def copy(s: RadixState, rank: int, node: int) -> bool:
    """Give the host all that it lacks to resume from `node`, if room can be made."""
    _plan(s, rank, node)
    return _commit(s, rank)


@kernel
def _parent_is_copied(s: RadixState, node: int) -> bool:
    component = s.components[s.nodes[node].parent * KINDS]
    return component.on_host or component.planned


@kernel
def write_through(s: RadixState, rank: int, node: int) -> None:
    """Copy the queued nodes on the path to `node`, and their ancestors that have no copy, parents first.

    Mirrors `UnifiedRadixCache.flush_pending_backups`.
    """
    count = 0
    while s.radix_shared.queued or (count and not s.components[node * KINDS].on_host):
        if s.nodes[node].queued or (count and not s.components[node * KINDS].on_host):
            s.path_nodes[count] = node
            count += 1
        if s.nodes[node].queued:
            s.nodes[node].queued = False
            s.radix_shared.queued -= 1
        node = s.nodes[node].parent
    while count:
        # A batch runs until two of its nodes want the same window.
        first = count
        while count and not survey(s, rank, s.path_nodes[count - 1], WINDOW, False)[1]:
            count -= 1
            if _parent_is_copied(s, s.path_nodes[count]):
                _plan(s, rank, s.path_nodes[count])
        if not _commit(s, rank):
            for place in range(first - 1, count - 1, -1):
                if _parent_is_copied(s, s.path_nodes[place]):
                    copy(s, rank, s.path_nodes[place])
    send_copies(s, rank, False)
