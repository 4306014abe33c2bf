"""Finds and locks a request's path in a tree, at a cost that grows with its segments, not its nodes."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import mix, round_down
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment
from kvsim_kernels.sim.radix.state import FULL, KINDS, RadixState


@kernel
def _bucket(s: RadixState, rank: int, key: int) -> int:
    """A router asks every rank for the same key, so those buckets are adjacent."""
    return (mix(key, 0) + rank) & (len(s.chain_buckets) - 1)


@kernel
def _pages_end(s: RadixState, request: int, index: int, limit: int, page: int) -> int:
    """Where the pages of a request's segments up to this one end, but no further than `limit`."""
    return round_down(min(segment(s, request, index).end, limit), page) if index >= 0 else 0


@kernel
def _last_chain(s: RadixState, rank: int, request: int, limit: int) -> tuple[int, int]:
    page = s.radix_rules[s.ranks[rank].role].page
    index = s.requests[request].depth - 1
    end = round_down(limit, page)
    while end > 0:
        start = _pages_end(s, request, index - 1, limit, page)
        if start < end:
            key = segment(s, request, index).key
            chain_id = s.chain_buckets[_bucket(s, rank, key)]
            while chain_id != NIL and (s.chains[chain_id].key != key or s.chains[chain_id].rank != rank):
                chain_id = s.chains[chain_id].next_in_bucket
            if chain_id != NIL:
                return chain_id, min(end, s.chains[chain_id].end)
        index -= 1
        end = start
    return NIL, 0


@kernel
def find(s: RadixState, rank: int, request: int, limit: int) -> tuple[int, int]:
    """The longest prefix of a request that the tree holds, up to `limit`: its last node, and its length."""
    chain_id, length = _last_chain(s, rank, request, limit)
    if chain_id == NIL:
        return s.radix_schedulers[rank].root, 0
    node = s.chains[chain_id].tip
    while s.nodes[node].start >= length:
        node = s.nodes[node].parent
    return node, length


@kernel
def cached_prefix(s: RadixState, rank: int, request: int) -> tuple[int, int]:
    """The tokens of a prompt that the GPU holds, and those that only the host does."""
    index, length = _last_chain(s, rank, request, s.requests[request].prompt)
    on_gpu = length
    while index != NIL and s.chains[index].gpu_end == s.chains[index].start:
        on_gpu = s.chains[index].start
        index = s.chains[index].parent
    on_gpu = min(on_gpu, s.chains[index].gpu_end)
    return on_gpu, length - on_gpu


@kernel
def _new_chain(s: RadixState, rank: int, key: int, parent: int, start: int) -> int:
    index = lists.new_row(s.chains, s.free_chains)
    chain = s.chains[index]
    chain.key = key
    chain.rank = rank
    chain.parent = parent
    chain.start = chain.gpu_end = chain.locked_until = start
    lists.add_to_bucket(s.chains, s.chain_buckets, _bucket(s, rank, key), index)
    return index


@kernel
def index_leaf(s: RadixState, rank: int, request: int, leaf: int) -> None:
    """Enter a new leaf, which holds tokens of `request`."""
    node = s.nodes[leaf]
    chain_id = s.nodes[node.parent].chain
    start = 0
    for index in range(s.requests[request].depth):
        end = _pages_end(s, request, index, node.end, s.radix_rules[s.ranks[rank].role].page)
        if end > max(start, node.start):
            if start >= node.start:
                key = segment(s, request, index).key
                chain_id = _new_chain(s, rank, key, chain_id, start)
                s.chains[chain_id].gpu_tip = leaf if start > node.start else node.parent
            s.chains[chain_id].end = end
            s.chains[chain_id].tip = leaf
        start = end
    node.chain = chain_id


@kernel
def index_split(s: RadixState, upper: int, lower: int) -> None:
    node = s.nodes[upper]
    index = s.nodes[lower].chain
    while True:
        chain = s.chains[index]
        if chain.tip == lower and chain.end <= node.end:
            chain.tip = upper
        if chain.gpu_tip == lower and chain.gpu_end <= node.end:
            chain.gpu_tip = upper
        if chain.start < node.end <= chain.end:
            node.chain = index
        if chain.start <= node.start:
            return
        index = chain.parent


@kernel
def index_move(s: RadixState, index: int, to_gpu: bool) -> None:
    """Record that a node's full KV has come to the GPU, or left it."""
    node = s.nodes[index]
    chain = s.chains[node.chain]
    while True:
        if not to_gpu:
            chain.gpu_end = max(node.start, chain.start)
            chain.gpu_tip = index if chain.start > node.start else node.parent
        elif chain.gpu_end <= max(node.start, chain.start):
            chain.gpu_end, chain.gpu_tip = min(node.end, chain.end), index
        if chain.start <= node.start:
            return
        chain = s.chains[chain.parent]


@kernel
def last_on_gpu(s: RadixState, node: int) -> int:
    """The deepest node on the path to `node` whose full KV is on the GPU."""
    chain_id = s.nodes[node].chain
    while not s.components[node * KINDS].on_gpu:
        node, chain_id = s.chains[chain_id].gpu_tip, s.chains[chain_id].parent
    return node


@kernel
def unindex_leaf(s: RadixState, leaf: int) -> None:
    node = s.nodes[leaf]
    index = node.chain
    while index != NIL and s.chains[index].tip == leaf:
        chain = s.chains[index]
        if chain.start < node.start:
            chain.end = node.start
            chain.tip = node.parent
            return
        lists.remove_from_bucket(s.chains, s.chain_buckets, _bucket(s, chain.rank, chain.key), index)
        lists.free_row(s.chains, s.free_chains, index)
        index = chain.parent


@kernel
def count_lock(s: RadixState, rank: int, request: int, node: int) -> None:
    """Count the path to `node` as locked by `request`. A page that several lock counts once."""
    s.chains[request].parent = s.nodes[node].chain
    s.chains[request].start = s.nodes[node].end
    index = request
    while s.chains[index].parent != NIL:
        branch = s.chains[index]
        trunk = s.chains[branch.parent]
        if branch.start > trunk.locked_until:
            s.radix_pools[rank * KINDS + FULL].locked += branch.start - trunk.locked_until
            trunk.locked_until = branch.start
        trunk.first_locked = lists.link(s.chains, trunk.first_locked, NIL, index)
        if branch.next != NIL:
            return
        index = branch.parent


@kernel
def uncount_lock(s: RadixState, rank: int, request: int) -> None:
    index = request
    while s.chains[index].parent != NIL:
        branch = s.chains[index]
        trunk = s.chains[branch.parent]
        trunk.first_locked = lists.unlink(s.chains, trunk.first_locked, index)
        furthest = trunk.start
        other = trunk.first_locked
        while other != NIL and furthest < trunk.locked_until:
            furthest = max(furthest, s.chains[other].start)
            other = s.chains[other].next
        s.radix_pools[rank * KINDS + FULL].locked -= trunk.locked_until - furthest
        trunk.locked_until = furthest
        if trunk.first_locked != NIL:
            return
        index = branch.parent
