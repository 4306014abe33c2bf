"""The nodes of a radix tree: their components on the GPU and the host, their locks and their eviction orders.

Whatever changes a component or a node calls `update_evictable`, so each heap in `victims` holds exactly what may
go next. The nodes of a path share slabs of their table, so that a walk reads adjacent memory.
"""

from kvsim_kernels.jit import kernel, prefetch
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import round_down, round_up
from kvsim_kernels.sim.cache import heap
from kvsim_kernels.sim.cache.foresight import present
from kvsim_kernels.sim.cache.policy import Rule, rank_of
from kvsim_kernels.sim.lists import NIL, OutOfRoom
from kvsim_kernels.sim.radix import chain_index, standing
from kvsim_kernels.sim.radix.state import (
    FULL,
    KINDS,
    SLAB_NODES,
    STATE,
    WINDOW,
    Pool,
    RadixState,
    Rules,
    WritePolicy,
)

_AHEAD_NODES = 6
_POSITION_BITS = 27


@kernel
def _roomy_slab(s: RadixState) -> int:
    """The next slab that is at most half full. The search goes round room for twice the nodes, so one is."""
    shared = s.radix_shared
    slabs = 2 * shared.nodes // SLAB_NODES + 1
    if slabs > len(s.slabs):
        raise OutOfRoom
    while True:
        shared.last_slab = shared.last_slab + 1 if shared.last_slab + 1 < slabs else 0
        if 2 * s.slabs[shared.last_slab].count <= SLAB_NODES:
            return shared.last_slab


@kernel
def _allocate_node(s: RadixState, neighbour: int) -> int:
    """An unused node, in the slab of `neighbour` if that has one."""
    slab_id = neighbour // SLAB_NODES
    if s.slabs[slab_id].count == SLAB_NODES:
        slab_id = _roomy_slab(s)
    slab = s.slabs[slab_id]
    place = 0
    while slab.taken >> place & 1:
        place += 1
    slab.taken |= 1 << place
    slab.count += 1
    s.radix_shared.nodes += 1
    return slab_id * SLAB_NODES + place


@kernel
def _free_node(s: RadixState, node: int) -> None:
    slab = s.slabs[node // SLAB_NODES]
    slab.taken ^= 1 << node % SLAB_NODES
    slab.count -= 1
    s.radix_shared.nodes -= 1


@kernel
def look_ahead(s: RadixState, node: int, following: int) -> None:
    """Prefetch for a walk towards the root. Older nodes mostly come earlier in a slab."""
    furthest = following - _AHEAD_NODES
    for index in range(furthest, furthest + 1 if abs(following - node) <= _AHEAD_NODES else following + 2):
        prefetch(s.nodes, index)
        prefetch(s.components, index * KINDS)


@kernel
def ascend(s: RadixState, node: int) -> int:
    """The parent of `node`, on a walk that is likely to go further."""
    look_ahead(s, node, s.nodes[node].parent)
    return s.nodes[node].parent


@kernel
def rules_of(s: RadixState, rank: int) -> Rules:
    return s.radix_rules[s.ranks[rank].role]


@kernel
def pool_of(s: RadixState, rank: int, kind: int) -> Pool:
    return s.radix_pools[rank * KINDS + kind]


@kernel
def available(s: RadixState, rank: int, kind: int) -> int:
    """What is free, or can be freed by eviction."""
    pool = pool_of(s, rank, kind)
    return pool.free + pool.cached - pool.locked


@kernel
def tick(s: RadixState) -> int:
    s.radix_shared.clock += 1
    return s.radix_shared.clock


@kernel
def size_of(s: RadixState, node: int, kind: int) -> int:
    return 1 if kind == STATE else s.nodes[node].end - s.nodes[node].start


@kernel
def reach_start(s: RadixState, rank: int, node: int, kind: int) -> int:
    """Resuming from `node` needs this kind of cache on all its ancestors that end after this position."""
    return max(0, s.nodes[node].end - pool_of(s, rank, kind).reach)


@kernel
def is_gpu_leaf(s: RadixState, index: int) -> bool:
    node = s.nodes[index]
    return (
        s.components[index * KINDS].on_gpu
        and node.gpu_children == 0
        and node.ref_count == 0
        and not node.leaving
    )


@kernel
def is_host_leaf(s: RadixState, index: int) -> bool:
    node = s.nodes[index]
    component = s.components[index * KINDS]
    return (
        component.on_host
        and not component.on_gpu
        and node.first_child == NIL
        and node.ref_count + node.fetches == 0
    )


@kernel
def order_of(s: RadixState, rank: int, kind: int, on_host: bool) -> heap.Heap:
    return s.victims[2 * (rank * KINDS + kind) + on_host]


@kernel
def oldest(s: RadixState, rank: int, kind: int, on_host: bool) -> int:
    """The next victim of a pool, or NIL."""
    order = order_of(s, rank, kind, on_host)
    return heap.least(s.heap_entries, order).item // KINDS if order.count else NIL


@kernel
def _is_leaf(s: RadixState, node: int) -> bool:
    return is_gpu_leaf(s, node) or is_host_leaf(s, node)


@kernel
def _leaf_key(s: RadixState, node: int) -> int:
    return max(s.components[node * KINDS].stamp, s.nodes[node].path_stamp)


@kernel
def _make_unevictable(s: RadixState, rank: int, node: int, kind: int) -> None:
    item = node * KINDS + kind
    if s.components[item].evictable:
        s.components[item].evictable = False
        heap.remove(
            s.heap_entries, s.component_places, order_of(s, rank, kind, not s.components[item].on_gpu), item
        )


@kernel
def _make_evictable(s: RadixState, rank: int, node: int, kind: int) -> None:
    item = node * KINDS + kind
    component = s.components[item]
    order = order_of(s, rank, kind, not component.on_gpu)
    # Of windows that were used together, the deepest is the newest.
    key = _leaf_key(s, node) if kind == FULL else (component.stamp << _POSITION_BITS) + s.nodes[node].end
    value = standing.rank_of_component(s, rank, node, kind, not component.on_gpu) if s.policing.active else 0
    if component.evictable:
        heap.replace(s.heap_entries, s.component_places, order, item, value, key, item)
    else:
        heap.push(s.heap_entries, s.component_places, order, value, key, item)
    component.evictable = True


@kernel
def update_evictable(s: RadixState, rank: int, node: int, kind: int) -> None:
    component = s.components[node * KINDS + kind]
    if (
        _is_leaf(s, node)
        if kind == FULL
        else component.locks == 0 and (component.on_gpu or component.on_host)
    ):
        _make_evictable(s, rank, node, kind)
    else:
        _make_unevictable(s, rank, node, kind)


@kernel
def yield_to_parent(s: RadixState, rank: int, index: int) -> None:
    """A leaf that is on its way out hands its parent its stamp, and its turn if the parent becomes a leaf."""
    node = s.nodes[index]
    parent = s.nodes[ascend(s, index)]
    parent.path_stamp = max(parent.path_stamp, node.path_stamp)
    if s.policing.active:
        above = s.node_standings[node.parent]
        above.path_used_ps = max(above.path_used_ps, s.node_standings[index].path_used_ps)
    item, heir = index * KINDS, node.parent * KINDS
    on_gpu = s.components[item].on_gpu
    if on_gpu:
        parent.gpu_children -= 1
    if s.components[heir].evictable:
        return
    if s.components[item].evictable and s.components[heir].on_gpu == on_gpu and _is_leaf(s, node.parent):
        s.components[item].evictable, s.components[heir].evictable = False, True
        order = order_of(s, rank, FULL, not on_gpu)
        value = standing.leaf_rank(s, rank, node.parent, not on_gpu)
        heap.replace(s.heap_entries, s.component_places, order, item, value, _leaf_key(s, node.parent), heir)
    else:
        _make_unevictable(s, rank, index, FULL)
        update_evictable(s, rank, node.parent, FULL)


@kernel
def set_on_gpu(s: RadixState, rank: int, node: int, kind: int, present: bool) -> None:
    """Give a component GPU pages from the free ones, or take them back."""
    component = s.components[node * KINDS + kind]
    if component.on_gpu == present:
        return
    _make_unevictable(s, rank, node, kind)
    pool = pool_of(s, rank, kind)
    change = size_of(s, node, kind) if present else -size_of(s, node, kind)
    pool.free -= change
    pool.cached += change
    if component.locks:
        pool.locked += change
    component.on_gpu = present
    if kind != FULL:
        component.stamp = tick(s)
    else:
        chain_index.index_move(s, node, present)
        if present:
            s.nodes[s.nodes[node].parent].gpu_children += 1
            update_evictable(s, rank, s.nodes[node].parent, FULL)
    update_evictable(s, rank, node, kind)
    s.run.extent_operations += 1


@kernel
def drop_from_host(s: RadixState, rank: int, node: int, kind: int) -> None:
    component = s.components[node * KINDS + kind]
    if component.on_host:
        component.on_host = False
        pool_of(s, rank, kind).host_free += size_of(s, node, kind)
        update_evictable(s, rank, node, kind)


@kernel
def unlist_duplicate(s: RadixState, index: int) -> None:
    node = s.nodes[index]
    if node.next_duplicate != NIL:
        s.nodes[node.previous_duplicate].next_duplicate = node.next_duplicate
        s.nodes[node.next_duplicate].previous_duplicate = node.previous_duplicate
        node.next_duplicate = NIL


@kernel
def list_duplicate(s: RadixState, rank: int, index: int) -> None:
    """Under write-back, line up a node that is on both GPU and host to give up its host copy.

    As in the engine, a node keeps its place when it leaves the GPU, until a sweep passes it.
    """
    rules = rules_of(s, rank)
    node = s.nodes[index]
    component = s.components[index * KINDS]
    wanted = rules.write_policy == WritePolicy.BACK and rules.reclaims_duplicates
    if wanted and component.on_gpu and component.on_host and not node.loading and node.next_duplicate == NIL:
        root = s.radix_schedulers[rank].root
        node.next_duplicate = root
        node.previous_duplicate = s.nodes[root].previous_duplicate
        s.nodes[node.previous_duplicate].next_duplicate = index
        s.nodes[root].previous_duplicate = index


@kernel
def _attach(s: RadixState, index: int, parent: int) -> None:
    s.nodes[index].parent = parent
    s.nodes[parent].first_child = lists.link(s.nodes, s.nodes[parent].first_child, NIL, index)


@kernel
def _detach(s: RadixState, index: int) -> None:
    parent = s.nodes[s.nodes[index].parent]
    parent.first_child = lists.unlink(s.nodes, parent.first_child, index)


@kernel
def _new_child(s: RadixState, parent: int, end: int, neighbour: int) -> int:
    index = _allocate_node(s, neighbour)
    node = s.nodes[index]
    node.start = s.nodes[parent].end
    node.end = end
    s.components[index * KINDS].stamp = tick(s)
    node.path_stamp = node.fetches = 0
    node.inserted = False
    if s.policing.active:
        standing.begin(s, index)
    _attach(s, index, parent)
    s.run.extent_operations += 1
    return index


@kernel
def add_leaf(s: RadixState, rank: int, request: int, parent: int, end: int) -> int:
    """Continue the path of `request` from `parent` to `end`, with a node that holds nothing yet."""
    leaf = _new_child(s, parent, end, parent)
    chain_index.index_leaf(s, rank, request, leaf)
    return leaf


@kernel
def split(s: RadixState, rank: int, index: int, position: int) -> int:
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
    upper.gpu_children = 1 if s.components[index * KINDS].on_gpu else 0
    lower.start = position
    if s.policing.active:
        standing.inherit(s, made, index)
    s.components[index * KINDS].stamp = tick(s)
    s.components[made * KINDS + WINDOW].stamp = s.components[index * KINDS + WINDOW].stamp
    chain_index.index_split(s, made, index)
    for kind in range(FULL, WINDOW + 1):
        source = s.components[index * KINDS + kind]
        component = s.components[made * KINDS + kind]
        component.locks = source.locks
        component.on_gpu = source.on_gpu
        component.on_host = source.on_host
    update_evictable(s, rank, made, WINDOW)
    update_evictable(s, rank, index, FULL)
    list_duplicate(s, rank, made)
    return made


@kernel
def delete(s: RadixState, rank: int, index: int) -> None:
    """Remove a childless node from the GPU and the host."""
    _detach(s, index)
    yield_to_parent(s, rank, index)
    for kind in range(KINDS):
        set_on_gpu(s, rank, index, kind, False)
        drop_from_host(s, rank, index, kind)
    unlist_duplicate(s, index)
    chain_index.unindex_leaf(s, index)
    _free_node(s, index)


@kernel
def pin(s: RadixState, rank: int, node: int, change: int) -> None:
    s.nodes[node].ref_count += change
    update_evictable(s, rank, node, FULL)


@kernel
def lock_reach(s: RadixState, rank: int, node: int, window_start: int, change: int) -> int:
    """Lock (+1) or unlock (-1) the state of `node`, and the windows back to `window_start`.

    Returns where the first of those nodes starts, which is what unlocking needs: they may be split meanwhile.
    """
    position = s.nodes[node].end
    for kind in range(WINDOW, KINDS):
        start = window_start if kind == WINDOW else reach_start(s, rank, node, kind)
        index = node
        while s.nodes[index].end > start:
            component = s.components[index * KINDS + kind]
            was_locked = component.locks > 0
            component.locks += change
            if was_locked != (component.locks > 0):
                if component.on_gpu:
                    pool_of(s, rank, kind).locked += change * size_of(s, index, kind)
                update_evictable(s, rank, index, kind)
            if kind == WINDOW:
                position = s.nodes[index].start
            index = s.nodes[index].parent
    return position


@kernel
def move_lock(s: RadixState, request: int, node: int) -> None:
    """End a request's lock at `node`, which is on the GPU; NIL lifts the lock.

    Mirrors `UnifiedRadixCache.dec_lock_ref` and `inc_lock_ref`.
    """
    rank = s.requests[request].rank
    radix = s.radix_requests[request]
    if radix.last_node != NIL:
        chain_index.uncount_lock(s, rank, request)
        pin(s, rank, radix.last_node, -1)
        lock_reach(s, rank, radix.last_node, radix.window_locked_from, -1)
    radix.last_node = node
    if node != NIL:
        chain_index.count_lock(s, rank, request, node)
        pin(s, rank, node, 1)
        radix.window_locked_from = lock_reach(s, rank, node, reach_start(s, rank, node, WINDOW), 1)


@kernel
def trim_victim(s: RadixState, rank: int, on_host: bool, tokens: int) -> None:
    """A policy that knows the future cuts its next leaf down to the pages due last, and to the `tokens` wanted."""
    if not s.policing.active or s.policies[s.tree_policies[2 * rank + on_host]].rule != Rule.NEXT_USE:
        return
    index, page = oldest(s, rank, FULL, on_host), rules_of(s, rank).page
    if index == NIL:
        return
    node = s.nodes[index]
    start = position = max(node.start, node.end - round_up(tokens, page))
    while position < node.end:
        start, position = position, round_down(standing.page_due(s, index, position + page)[1], page)
    if start > node.start:
        stamp, split_ps = s.components[index * KINDS].stamp, s.node_standings[index].split_ps
        for part in (
            split(s, rank, index, start),
            index,
        ):  # this is no use, so the leaf stays the next victim
            s.components[part * KINDS].stamp, s.node_standings[part].split_ps = stamp, split_ps
        update_evictable(s, rank, index, FULL)


@kernel
def review_checkpoints(s: RadixState, rank: int) -> None:
    """Value again the windows and states that are overdue under a policy that knows the future."""
    overdue = rank_of(-present(s), False)
    for kind in range(WINDOW, KINDS):
        for level in range(2):
            if s.policies[s.tree_policies[2 * rank + level]].rule != Rule.NEXT_USE:
                continue
            if s.policies[s.tree_policies[2 * rank + level]].reviews > 0:  # it has put its leaves off too
                continue
            order, count = order_of(s, rank, kind, level == 1), 0
            for place in range(order.first + 1, order.first + 1 + order.count):
                if s.heap_entries[place].rank >= overdue:
                    s.path_nodes[count] = s.heap_entries[place].item // KINDS
                    count += 1
            for place in range(count):
                update_evictable(s, rank, s.path_nodes[place], kind)
