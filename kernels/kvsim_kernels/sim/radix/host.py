"""HiCache: copies from the GPU to the host pools, and eviction from those.

A copy is planned node by node and then committed, all or nothing. It takes effect at once.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.tiers import store_put
from kvsim_kernels.sim.radix import nodes
from kvsim_kernels.sim.radix import slabs as plots
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, SglangState
from kvsim_kernels.sim.state import NIL


@kernel
def _reclaim_duplicates(s: SglangState, rank: int, target: int) -> None:
    """Drop host copies of what the GPU holds too; those of leaves last, as they will soon be needed."""
    pool = nodes.pool_of(s, rank, FULL)
    root = s.schedulers[rank].root
    for sweep in range(2):
        node = s.nodes[root].next_duplicate
        while node != root and pool.host_free < target:
            following = s.nodes[node].next_duplicate
            plots.look_ahead(s, node, following)
            if not s.parts[node * KINDS].on_gpu or s.nodes[node].leaving:
                nodes.unlist_duplicate(s, node)
            elif not s.nodes[node].loading and (sweep == 1 or not nodes.is_gpu_leaf(s, node)):
                nodes.drop_from_host(s, rank, node, FULL)
                nodes.unlist_duplicate(s, node)
            node = following


@kernel
def make_host_room(s: SglangState, rank: int, kind: int, need: int) -> bool:
    """Evict until `need` is free. The window and state pools, once short, evict all of `need` afresh."""
    pool = nodes.pool_of(s, rank, kind)
    if pool.host_free >= need:
        return True
    target = need if kind == FULL else pool.host_free + need
    if kind == FULL:
        _reclaim_duplicates(s, rank, target)
    while pool.host_free < target:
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
def survey(s: SglangState, rank: int, node: int, kind: int, plan: bool) -> tuple[int, bool]:
    """How much of one kind the host lacks to resume from `node`, and whether any of it is planned."""
    lacking = 0
    planned = False
    if nodes.pool_of(s, rank, kind).host_size:
        start = s.nodes[node].start if kind == FULL else nodes.reach_start(s, rank, node, kind)
        while s.nodes[node].end > start:
            part = s.parts[node * KINDS + kind]
            if not part.on_host:
                if not part.on_gpu:
                    break
                lacking += nodes.size_of(s, node, kind)
                planned |= part.planned
                if plan:
                    part.planned = True
                    s.planned_parts[s.forest.planned] = node * KINDS + kind
                    s.forest.planned += 1
            if s.nodes[node].start <= start:
                break
            node = s.nodes[node].parent
    return lacking, planned


@kernel
def lacks_copy(s: SglangState, rank: int, node: int) -> bool:
    kind = FULL
    while kind < KINDS and survey(s, rank, node, kind, False)[0] == 0:
        kind += 1
    return kind < KINDS


@kernel
def _plan(s: SglangState, rank: int, node: int) -> None:
    for kind in range(KINDS):
        nodes.pool_of(s, rank, kind).planned += survey(s, rank, node, kind, True)[0]


@kernel
def _write_to_store(s: SglangState, rank: int, index: int, kind: int) -> None:
    """Pages go on to the third level as soon as they reach the host."""
    if s.ranks[rank].store == NIL:
        return
    store = s.stores[s.ranks[rank].store]
    page = nodes.rules_of(s, rank).page
    shelf = store.first_shelf + nodes.pool_of(s, rank, kind).group
    node = s.nodes[index]
    start = node.end - page if kind == STATE else node.start
    end, strand = node.end, s.strands[node.strand]
    while end > start:
        store_put(s, store, shelf, strand.key, max(start, strand.start) // page, end // page)
        end, strand = strand.start, s.strands[strand.parent]


@kernel
def _commit(s: SglangState, rank: int) -> bool:
    fits = True
    for kind in range(KINDS):
        pool = nodes.pool_of(s, rank, kind)
        fits = fits and (pool.host_free >= pool.planned or make_host_room(s, rank, kind, pool.planned))
        pool.planned = 0
    for at in range(s.forest.planned):
        item = s.planned_parts[at]
        s.parts[item].planned = False
        if fits:
            node = item // KINDS
            pool = nodes.pool_of(s, rank, item % KINDS)
            size = nodes.size_of(s, node, item % KINDS)
            pool.host_free -= size
            s.parts[item].on_host = True
            s.nodes[node].copy_round = s.forest.copy_round
            s.ranks[rank].host_written += int(size * pool.unit_bytes)
            _write_to_store(s, rank, node, item % KINDS)
    s.forest.planned = 0
    return fits


@kernel
def copy(s: SglangState, rank: int, node: int) -> bool:
    """Give the host all that it lacks to resume from `node`, if room can be made."""
    _plan(s, rank, node)
    return _commit(s, rank)


@kernel
def _parent_is_copied(s: SglangState, node: int) -> bool:
    part = s.parts[s.nodes[node].parent * KINDS]
    return part.on_host or part.planned


@kernel
def write_through(s: SglangState, rank: int, node: int) -> None:
    """Copy the queued nodes on the path to `node`, and their ancestors that have no copy, parents first."""
    count = 0
    while s.forest.queued or (count and not s.parts[node * KINDS].on_host):
        if s.nodes[node].queued or (count and not s.parts[node * KINDS].on_host):
            s.path_nodes[count] = node
            count += 1
        if s.nodes[node].queued:
            s.nodes[node].queued = False
            s.forest.queued -= 1
        node = s.nodes[node].parent
    while count:
        # A batch runs until two of its nodes want the same window.
        first = count
        while count and not survey(s, rank, s.path_nodes[count - 1], WINDOW, False)[1]:
            count -= 1
            if _parent_is_copied(s, s.path_nodes[count]):
                _plan(s, rank, s.path_nodes[count])
        if not _commit(s, rank):
            for at in range(first - 1, count - 1, -1):
                if _parent_is_copied(s, s.path_nodes[at]):
                    copy(s, rank, s.path_nodes[at])
