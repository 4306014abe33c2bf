"""Eviction from the GPU pools: whole nodes, oldest first, and by way of the host under write-back."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import host, nodes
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
    if not component.on_host:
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
    while pool.free + s.radix_shared.leaving_tokens < need and evict_one(s, rank, kind):
        pass
    end_round(s, rank)
    return pool.free >= need
