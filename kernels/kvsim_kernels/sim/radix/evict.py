"""Eviction from the GPU pools: whole nodes, in their policy's order, and by way of the host under write-back."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.foresight import present
from kvsim_kernels.sim.cache.policy import is_pinned, rank_of
from kvsim_kernels.sim.cache.review import looks_again
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import host, nodes, standing
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, RadixState, WritePolicy

_ROUNDS = 2**31  # a node keeps the number of a round in 32 bits


@kernel
def end_round(s: RadixState, rank: int) -> None:
    """Free the pages of the leaving nodes. Only now can the host evict them in turn."""
    for place in range(s.radix_shared.leaving):
        node = s.leaving_nodes[place]
        s.nodes[node].leaving = False
        for kind in range(KINDS):
            nodes.set_on_gpu(s, rank, node, kind, False)
    s.radix_shared.leaving = s.radix_shared.leaving_tokens = 0
    s.radix_shared.copy_round = (s.radix_shared.copy_round + 1) % _ROUNDS


@kernel
def _delete_subtree(s: RadixState, rank: int, top: int) -> None:
    """Mirrors `UnifiedRadixCache._drop_subtree_no_host`."""
    node = top
    while True:
        while s.nodes[node].first_child != NIL:
            node = s.nodes[node].first_child
        parent = s.nodes[node].parent
        nodes.delete(s, rank, node)
        if node == top:
            return
        node = parent


@kernel
def _evict_leaf(s: RadixState, rank: int, index: int) -> None:
    """Mirrors `UnifiedRadixCache._evict_device_leaf`."""
    node = s.nodes[index]
    component = s.components[index * KINDS]
    copied = False
    if nodes.rules_of(s, rank).write_policy == WritePolicy.BACK and host.lacks_copy(s, rank, index):
        if component.on_host and node.copy_round == s.radix_shared.copy_round:
            end_round(s, rank)
        copied = host.copy(s, rank, index)
        if not copied and s.radix_shared.leaving:
            end_round(s, rank)
            copied = host.copy(s, rank, index)
        nodes.list_duplicate(s, rank, index)
    if not component.on_host or nodes.rules_of(s, rank).host_only_stages:
        _delete_subtree(s, rank, index)
        return
    node.leaving = True
    nodes.yield_to_parent(s, rank, index)
    s.leaving_nodes[s.radix_shared.leaving] = index
    s.radix_shared.leaving += 1
    s.radix_shared.leaving_tokens += node.end - node.start
    if not copied and s.radix_shared.leaving == 1:
        end_round(s, rank)


@kernel
def _evict_inner(s: RadixState, rank: int, node: int, kind: int) -> None:
    """Take a window or a state from a node whose full KV stays."""
    worth_saving = kind == STATE or not s.components[node * KINDS].on_host
    if nodes.rules_of(s, rank).write_policy == WritePolicy.BACK and worth_saving:
        lacking = (
            0 if s.components[node * KINDS + kind].on_host else host.survey(s, rank, node, kind, False)[0]
        )
        if lacking:
            host.make_host_room(s, rank, kind, lacking)
            host.copy(s, rank, node)
            nodes.list_duplicate(s, rank, node)
    for lost in range(kind, KINDS):
        if s.components[node * KINDS + lost].locks == 0:
            nodes.set_on_gpu(s, rank, node, lost, False)


@kernel
def evict_one(s: RadixState, rank: int, kind: int) -> bool:
    """Evict a pool's oldest victim, if it has one. A leaf goes whole, whichever pool asked for it."""
    victim = nodes.oldest(s, rank, kind, False)
    if victim == NIL:
        return False
    if nodes.is_gpu_leaf(s, victim):
        _evict_leaf(s, rank, victim)
    else:
        _evict_inner(s, rank, victim, kind)
    if kind != FULL:
        end_round(s, rank)
    return True


@kernel
def make_room(s: RadixState, rank: int, kind: int, need: int) -> bool:
    """Evict until `need` is free in a pool, or nothing is left to evict. Mirrors `UnifiedRadixCache.evict`."""
    pool = nodes.pool_of(s, rank, kind)
    if pool.size == 0 or pool.free >= need:
        return True
    while pool.free + s.radix_shared.leaving_tokens < need:
        if kind == FULL:
            nodes.trim_victim(s, rank, False, need - pool.free - s.radix_shared.leaving_tokens)
        if not evict_one(s, rank, kind):
            break
    end_round(s, rank)
    return pool.free >= need


@kernel
def _oldest_expired(s: RadixState, rank: int, on_host: bool, since_ps: int) -> int:
    order, found, stamp = nodes.order_of(s, rank, FULL, on_host), NIL, 0
    for place in range(order.first + 1, order.first + 1 + order.count):
        entry = s.heap_entries[place]
        if standing.used_ps(s, entry.item // KINDS) < since_ps and (found == NIL or entry.key < stamp):
            found, stamp = entry.item // KINDS, entry.key
    return found


@kernel
def _drop_expired(s: RadixState, rank: int, on_host: bool, since_ps: int) -> None:
    """The oldest branch goes first, from its leaf up. It leaves the GPU as by any eviction."""
    node = _oldest_expired(s, rank, on_host, since_ps)
    while node != NIL:
        parent = s.nodes[node].parent
        if on_host:
            nodes.delete(s, rank, node)
        else:
            _evict_leaf(s, rank, node)
            end_round(s, rank)
        is_leaf = nodes.is_host_leaf(s, parent) if on_host else nodes.is_gpu_leaf(s, parent)
        goes_on = is_leaf and standing.used_ps(s, parent) < since_ps
        node = parent if goes_on else _oldest_expired(s, rank, on_host, since_ps)


@kernel
def review_tree(s: RadixState, rank: int) -> None:
    """As `review.review`, for the GPU's leaves and then the host's."""
    for level in range(2):
        policy, on_host = s.policies[s.tree_policies[2 * rank + level]], level == 1
        if s.tree_policies[2 * rank + level] == NIL:
            continue
        policy.reviewed_ps, since_ps = s.run.now_ps, s.run.now_ps - policy.ttl_ps
        if policy.ttl_ps > 0 and not policy.keeps_expired:
            _drop_expired(s, rank, on_host, since_ps)
        elif policy.ttl_ps > 0 or looks_again(s, policy):
            order, overdue, count = nodes.order_of(s, rank, FULL, on_host), rank_of(-present(s), False), 0
            for place in range(order.first + 1, order.first + 1 + order.count):
                entry = s.heap_entries[place]
                has_lapsed = is_pinned(entry.rank) and standing.used_ps(s, entry.item // KINDS) < since_ps
                if has_lapsed if policy.ttl_ps > 0 else entry.rank >= overdue:
                    s.path_nodes[count] = entry.item // KINDS
                    count += 1
            for place in range(count):
                nodes.update_evictable(s, rank, s.path_nodes[place], FULL)
