"""The nodes of a radix tree: their parts on the GPU and the host, their locks and their eviction orders.

Whatever changes a part or a node calls `refile`, so each heap in `victims` holds exactly what may go next.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache import heap
from kvsim_kernels.sim.radix import chain_index as strands
from kvsim_kernels.sim.radix import slabs as plots
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, Pool, Rules, SglangState, WritePolicy
from kvsim_kernels.sim.state import NIL

_POSITION_BITS = 27


@kernel
def rules_of(s: SglangState, rank: int) -> Rules:
    return s.sglang_rules[s.ranks[rank].role]


@kernel
def pool_of(s: SglangState, rank: int, kind: int) -> Pool:
    return s.radix_pools[rank * KINDS + kind]


@kernel
def available(s: SglangState, rank: int, kind: int) -> int:
    """What is free, or can be freed by eviction."""
    pool = pool_of(s, rank, kind)
    return pool.free + pool.cached - pool.locked


@kernel
def tick(s: SglangState) -> int:
    s.forest.clock += 1
    return s.forest.clock


@kernel
def size_of(s: SglangState, node: int, kind: int) -> int:
    return 1 if kind == STATE else s.nodes[node].end - s.nodes[node].start


@kernel
def reach_start(s: SglangState, rank: int, node: int, kind: int) -> int:
    """Resuming from `node` needs this kind of cache on all its ancestors that end after this position."""
    return max(0, s.nodes[node].end - pool_of(s, rank, kind).reach)


@kernel
def is_gpu_leaf(s: SglangState, index: int) -> bool:
    node = s.nodes[index]
    return s.parts[index * KINDS].on_gpu and node.gpu_children == 0 and node.pins == 0 and not node.leaving


@kernel
def is_host_leaf(s: SglangState, index: int) -> bool:
    node = s.nodes[index]
    part = s.parts[index * KINDS]
    return part.on_host and not part.on_gpu and node.first_child == NIL and node.pins + node.fetches == 0


@kernel
def _order_of(s: SglangState, rank: int, kind: int, on_host: bool) -> heap.Heap:
    return s.victims[2 * (rank * KINDS + kind) + on_host]


@kernel
def oldest(s: SglangState, rank: int, kind: int, on_host: bool) -> int:
    """The next victim of a pool, or NIL."""
    order = _order_of(s, rank, kind, on_host)
    return heap.least(s.heap_entries, order).item // KINDS if order.count else NIL


@kernel
def _is_leaf(s: SglangState, node: int) -> bool:
    return is_gpu_leaf(s, node) or is_host_leaf(s, node)


@kernel
def _leaf_key(s: SglangState, node: int) -> int:
    return max(s.parts[node * KINDS].stamp, s.nodes[node].path_stamp)


@kernel
def _unfile(s: SglangState, rank: int, node: int, kind: int) -> None:
    item = node * KINDS + kind
    if s.parts[item].filed:
        s.parts[item].filed = False
        heap.remove(s.heap_entries, s.part_places, _order_of(s, rank, kind, not s.parts[item].on_gpu), item)


@kernel
def _file(s: SglangState, rank: int, node: int, kind: int) -> None:
    item = node * KINDS + kind
    part = s.parts[item]
    order = _order_of(s, rank, kind, not part.on_gpu)
    # Of windows that were used together, the deepest is the newest.
    key = _leaf_key(s, node) if kind == FULL else (part.stamp << _POSITION_BITS) + s.nodes[node].end
    if part.filed:
        heap.replace(s.heap_entries, s.part_places, order, item, key, item)
    else:
        heap.push(s.heap_entries, s.part_places, order, key, item)
    part.filed = True


@kernel
def refile(s: SglangState, rank: int, node: int, kind: int) -> None:
    part = s.parts[node * KINDS + kind]
    if _is_leaf(s, node) if kind == FULL else part.locks == 0 and (part.on_gpu or part.on_host):
        _file(s, rank, node, kind)
    else:
        _unfile(s, rank, node, kind)


@kernel
def yield_to_parent(s: SglangState, rank: int, index: int) -> None:
    """A leaf that is on its way out hands its parent its stamp, and its turn if the parent becomes a leaf."""
    node = s.nodes[index]
    parent = s.nodes[plots.ascend(s, index)]
    parent.path_stamp = max(parent.path_stamp, node.path_stamp)
    item, heir = index * KINDS, node.parent * KINDS
    on_gpu = s.parts[item].on_gpu
    if on_gpu:
        parent.gpu_children -= 1
    if s.parts[heir].filed:
        return
    if s.parts[item].filed and s.parts[heir].on_gpu == on_gpu and _is_leaf(s, node.parent):
        s.parts[item].filed, s.parts[heir].filed = False, True
        order = _order_of(s, rank, FULL, not on_gpu)
        heap.replace(s.heap_entries, s.part_places, order, item, _leaf_key(s, node.parent), heir)
    else:
        _unfile(s, rank, index, FULL)
        refile(s, rank, node.parent, FULL)


@kernel
def set_on_gpu(s: SglangState, rank: int, node: int, kind: int, present: bool) -> None:
    """Give a part GPU pages from the free ones, or take them back."""
    part = s.parts[node * KINDS + kind]
    if part.on_gpu == present:
        return
    _unfile(s, rank, node, kind)
    pool = pool_of(s, rank, kind)
    change = size_of(s, node, kind) if present else -size_of(s, node, kind)
    pool.free -= change
    pool.cached += change
    if part.locks:
        pool.locked += change
    part.on_gpu = present
    if kind != FULL:
        part.stamp = tick(s)
    else:
        strands.index_move(s, node, present)
        if present:
            s.nodes[s.nodes[node].parent].gpu_children += 1
            refile(s, rank, s.nodes[node].parent, FULL)
    refile(s, rank, node, kind)
    s.run.extent_operations += 1


@kernel
def drop_from_host(s: SglangState, rank: int, node: int, kind: int) -> None:
    part = s.parts[node * KINDS + kind]
    if part.on_host:
        part.on_host = False
        pool_of(s, rank, kind).host_free += size_of(s, node, kind)
        refile(s, rank, node, kind)


@kernel
def unlist_duplicate(s: SglangState, index: int) -> None:
    node = s.nodes[index]
    if node.next_duplicate != NIL:
        s.nodes[node.previous_duplicate].next_duplicate = node.next_duplicate
        s.nodes[node.next_duplicate].previous_duplicate = node.previous_duplicate
        node.next_duplicate = NIL


@kernel
def list_duplicate(s: SglangState, rank: int, index: int) -> None:
    """Under write-back, line up a node that is on both tiers to give up its host copy.

    As in the engine, a node keeps its place when it leaves the GPU, until a sweep passes it.
    """
    rules = rules_of(s, rank)
    node = s.nodes[index]
    part = s.parts[index * KINDS]
    wanted = rules.write_policy == WritePolicy.BACK and rules.reclaims_duplicates
    if wanted and part.on_gpu and part.on_host and not node.loading and node.next_duplicate == NIL:
        root = s.schedulers[rank].root
        node.next_duplicate = root
        node.previous_duplicate = s.nodes[root].previous_duplicate
        s.nodes[node.previous_duplicate].next_duplicate = index
        s.nodes[root].previous_duplicate = index


@kernel
def _attach(s: SglangState, index: int, parent: int) -> None:
    node = s.nodes[index]
    node.parent = parent
    node.previous_sibling = NIL
    node.next_sibling = s.nodes[parent].first_child
    if node.next_sibling != NIL:
        s.nodes[node.next_sibling].previous_sibling = index
    s.nodes[parent].first_child = index


@kernel
def _detach(s: SglangState, index: int) -> None:
    node = s.nodes[index]
    if node.previous_sibling == NIL:
        s.nodes[node.parent].first_child = node.next_sibling
    else:
        s.nodes[node.previous_sibling].next_sibling = node.next_sibling
    if node.next_sibling != NIL:
        s.nodes[node.next_sibling].previous_sibling = node.previous_sibling


@kernel
def _new_child(s: SglangState, parent: int, end: int, neighbour: int) -> int:
    index = plots.take_node(s, neighbour)
    node = s.nodes[index]
    node.start = s.nodes[parent].end
    node.end = end
    s.parts[index * KINDS].stamp = tick(s)
    node.path_stamp = node.fetches = 0
    node.inserted = False
    _attach(s, index, parent)
    s.run.extent_operations += 1
    return index


@kernel
def add_leaf(s: SglangState, rank: int, request: int, parent: int, end: int) -> int:
    """Continue the path of `request` from `parent` to `end`, with a node that holds nothing yet."""
    leaf = _new_child(s, parent, end, parent)
    strands.index_leaf(s, rank, request, leaf)
    return leaf


@kernel
def split(s: SglangState, rank: int, index: int, position: int) -> int:
    """The node that ends at `position` within this one. The lower half keeps the index, and any state."""
    lower = s.nodes[index]
    if position == lower.end:
        return index
    _detach(s, index)
    made = _new_child(s, lower.parent, position, index)
    _attach(s, index, made)
    upper = s.nodes[made]
    upper.inserted = lower.inserted
    upper.loading = lower.loading
    upper.gpu_children = 1 if s.parts[index * KINDS].on_gpu else 0
    lower.start = position
    s.parts[index * KINDS].stamp = tick(s)
    s.parts[made * KINDS + WINDOW].stamp = s.parts[index * KINDS + WINDOW].stamp
    strands.index_split(s, made, index)
    for kind in range(FULL, WINDOW + 1):
        source = s.parts[index * KINDS + kind]
        part = s.parts[made * KINDS + kind]
        part.locks = source.locks
        part.on_gpu = source.on_gpu
        part.on_host = source.on_host
    refile(s, rank, made, WINDOW)
    refile(s, rank, index, FULL)
    list_duplicate(s, rank, made)
    return made


@kernel
def delete(s: SglangState, rank: int, index: int) -> None:
    """Remove a childless node from both tiers."""
    _detach(s, index)
    yield_to_parent(s, rank, index)
    for kind in range(KINDS):
        set_on_gpu(s, rank, index, kind, False)
        drop_from_host(s, rank, index, kind)
    unlist_duplicate(s, index)
    strands.unindex_leaf(s, index)
    plots.free_node(s, index)


@kernel
def pin(s: SglangState, rank: int, node: int, change: int) -> None:
    s.nodes[node].pins += change
    refile(s, rank, node, FULL)


@kernel
def lock_reach(s: SglangState, rank: int, node: int, window_start: int, change: int) -> int:
    """Lock (+1) or unlock (-1) the state of `node`, and the windows back to `window_start`.

    Returns where the first of those nodes starts, which is what unlocking needs: they may be split meanwhile.
    """
    position = s.nodes[node].end
    for kind in range(WINDOW, KINDS):
        start = window_start if kind == WINDOW else reach_start(s, rank, node, kind)
        index = node
        while s.nodes[index].end > start:
            part = s.parts[index * KINDS + kind]
            was_locked = part.locks > 0
            part.locks += change
            if was_locked != (part.locks > 0):
                if part.on_gpu:
                    pool_of(s, rank, kind).locked += change * size_of(s, index, kind)
                refile(s, rank, index, kind)
            if kind == WINDOW:
                position = s.nodes[index].start
            index = s.nodes[index].parent
    return position


@kernel
def move_lock(s: SglangState, request: int, node: int) -> None:
    """End a request's lock at `node`, which is on the GPU; NIL lifts the lock."""
    rank = s.requests[request].rank
    tenant = s.tenants[request]
    if tenant.anchor != NIL:
        strands.uncount_lock(s, rank, request)
        pin(s, rank, tenant.anchor, -1)
        lock_reach(s, rank, tenant.anchor, tenant.window_locked_from, -1)
    tenant.anchor = node
    if node != NIL:
        strands.count_lock(s, rank, request, node)
        pin(s, rank, node, 1)
        tenant.window_locked_from = lock_reach(s, rank, node, reach_start(s, rank, node, WINDOW), 1)
