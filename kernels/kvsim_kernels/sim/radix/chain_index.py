"""Finds and locks a request's path in a tree, at a cost that grows with its segments, not its nodes."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.hashing import mix, unchain
from kvsim_kernels.sim.paths import segment
from kvsim_kernels.sim.radix.pages import round_down
from kvsim_kernels.sim.radix.state import FULL, KINDS, SglangState
from kvsim_kernels.sim.state import NIL, OutOfRoom


@kernel
def _bucket(s: SglangState, rank: int, key: int) -> int:
    """A router asks every rank for the same key, so those buckets are adjacent."""
    return (mix(key, 0) + rank) & (len(s.strand_buckets) - 1)


@kernel
def _pages_end(s: SglangState, request: int, index: int, limit: int, page: int) -> int:
    """Where the pages of a request's segments up to this one end, but no further than `limit`."""
    return round_down(min(segment(s, request, index).end, limit), page) if index >= 0 else 0


@kernel
def _last_strand(s: SglangState, rank: int, request: int, limit: int) -> tuple[int, int]:
    page = s.sglang_rules[s.ranks[rank].role].page
    index = s.requests[request].depth - 1
    end = round_down(limit, page)
    while end > 0:
        start = _pages_end(s, request, index - 1, limit, page)
        if start < end:
            key = segment(s, request, index).key
            strand = s.strand_buckets[_bucket(s, rank, key)]
            while strand != NIL and (s.strands[strand].key != key or s.strands[strand].rank != rank):
                strand = s.strands[strand].next
            if strand != NIL:
                return strand, min(end, s.strands[strand].end)
        index -= 1
        end = start
    return NIL, 0


@kernel
def find(s: SglangState, rank: int, request: int, limit: int) -> tuple[int, int]:
    """The longest prefix of a request that the tree holds, up to `limit`: its last node, and its length."""
    strand, length = _last_strand(s, rank, request, limit)
    if strand == NIL:
        return s.schedulers[rank].root, 0
    node = s.strands[strand].tip
    while s.nodes[node].start >= length:
        node = s.nodes[node].parent
    return node, length


@kernel
def cached_prefix(s: SglangState, rank: int, request: int) -> tuple[int, int]:
    """The tokens of a prompt that the GPU holds, and those that only the host does."""
    index, length = _last_strand(s, rank, request, s.requests[request].prompt)
    on_gpu = length
    while index != NIL and s.strands[index].gpu_end == s.strands[index].start:
        on_gpu = s.strands[index].start
        index = s.strands[index].parent
    on_gpu = min(on_gpu, s.strands[index].gpu_end)
    return on_gpu, length - on_gpu


@kernel
def _new_strand(s: SglangState, rank: int, key: int, parent: int, start: int) -> int:
    index = s.forest.free_strand
    if index != NIL:
        s.forest.free_strand = s.strands[index].next
    else:
        index = s.forest.strands_used
        if index == len(s.strands):
            raise OutOfRoom
        s.forest.strands_used += 1
    strand = s.strands[index]
    bucket = _bucket(s, rank, key)
    strand.key = key
    strand.rank = rank
    strand.parent = parent
    strand.start = strand.gpu_end = strand.locked_until = start
    strand.next = s.strand_buckets[bucket]
    s.strand_buckets[bucket] = index
    return index


@kernel
def index_leaf(s: SglangState, rank: int, request: int, leaf: int) -> None:
    """Enter a new leaf, which holds tokens of `request`."""
    node = s.nodes[leaf]
    strand = s.nodes[node.parent].strand
    start = 0
    for index in range(s.requests[request].depth):
        end = _pages_end(s, request, index, node.end, s.sglang_rules[s.ranks[rank].role].page)
        if end > max(start, node.start):
            if start >= node.start:
                key = segment(s, request, index).key
                strand = _new_strand(s, rank, key, strand, start)
                s.strands[strand].gpu_tip = leaf if start > node.start else node.parent
            s.strands[strand].end = end
            s.strands[strand].tip = leaf
        start = end
    node.strand = strand


@kernel
def index_split(s: SglangState, upper: int, lower: int) -> None:
    node = s.nodes[upper]
    index = s.nodes[lower].strand
    while True:
        strand = s.strands[index]
        if strand.tip == lower and strand.end <= node.end:
            strand.tip = upper
        if strand.gpu_tip == lower and strand.gpu_end <= node.end:
            strand.gpu_tip = upper
        if strand.start < node.end <= strand.end:
            node.strand = index
        if strand.start <= node.start:
            return
        index = strand.parent


@kernel
def index_move(s: SglangState, index: int, to_gpu: bool) -> None:
    """Note that a node's full KV has come to the GPU, or left it."""
    node = s.nodes[index]
    strand = s.strands[node.strand]
    while True:
        if not to_gpu:
            strand.gpu_end = max(node.start, strand.start)
            strand.gpu_tip = index if strand.start > node.start else node.parent
        elif strand.gpu_end <= max(node.start, strand.start):
            strand.gpu_end, strand.gpu_tip = min(node.end, strand.end), index
        if strand.start <= node.start:
            return
        strand = s.strands[strand.parent]


@kernel
def last_on_gpu(s: SglangState, node: int) -> int:
    """The deepest node on the path to `node` whose full KV is on the GPU."""
    strand = s.nodes[node].strand
    while not s.parts[node * KINDS].on_gpu:
        node, strand = s.strands[strand].gpu_tip, s.strands[strand].parent
    return node


@kernel
def unindex_leaf(s: SglangState, leaf: int) -> None:
    node = s.nodes[leaf]
    index = node.strand
    while index != NIL and s.strands[index].tip == leaf:
        strand = s.strands[index]
        if strand.start < node.start:
            strand.end = node.start
            strand.tip = node.parent
            return
        unchain(s.strand_buckets, _bucket(s, strand.rank, strand.key), s.strands, index)
        strand.next = s.forest.free_strand
        s.forest.free_strand = index
        index = strand.parent


@kernel
def count_lock(s: SglangState, rank: int, request: int, node: int) -> None:
    """Count the path to `node` as locked by `request`. A page that several lock counts once."""
    s.strands[request].parent = s.nodes[node].strand
    s.strands[request].start = s.nodes[node].end
    index = request
    while s.strands[index].parent != NIL:
        branch = s.strands[index]
        trunk = s.strands[branch.parent]
        if branch.start > trunk.locked_until:
            s.radix_pools[rank * KINDS + FULL].locked += branch.start - trunk.locked_until
            trunk.locked_until = branch.start
        branch.previous_locked = NIL
        branch.next_locked = trunk.first_locked
        trunk.first_locked = index
        if branch.next_locked != NIL:
            s.strands[branch.next_locked].previous_locked = index
            return
        index = branch.parent


@kernel
def uncount_lock(s: SglangState, rank: int, request: int) -> None:
    index = request
    while s.strands[index].parent != NIL:
        branch = s.strands[index]
        trunk = s.strands[branch.parent]
        if branch.previous_locked == NIL:
            trunk.first_locked = branch.next_locked
        else:
            s.strands[branch.previous_locked].next_locked = branch.next_locked
        if branch.next_locked != NIL:
            s.strands[branch.next_locked].previous_locked = branch.previous_locked
        furthest = trunk.start
        other = trunk.first_locked
        while other != NIL and furthest < trunk.locked_until:
            furthest = max(furthest, s.strands[other].start)
            other = s.strands[other].next_locked
        s.radix_pools[rank * KINDS + FULL].locked -= trunk.locked_until - furthest
        trunk.locked_until = furthest
        if trunk.first_locked != NIL:
            return
        index = branch.parent
