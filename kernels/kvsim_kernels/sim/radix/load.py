"""HiCache's load-back: the host-only end of a hit returns to the GPU at admission, whole or not at all."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.radix import chain_index, evict, nodes
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, RadixState

_LEAST_TOKENS = 10


@kernel
def missing(s: RadixState, rank: int, node: int, kind: int) -> int:
    """How much of one kind the GPU lacks to resume from `node`."""
    if kind == FULL:
        return s.nodes[node].end - s.nodes[chain_index.last_on_gpu(s, node)].end
    size = 0
    start = nodes.reach_start(s, rank, node, kind)
    while s.nodes[node].end > start:
        if not s.components[node * KINDS + kind].on_gpu:
            size += nodes.size_of(s, node, kind)
        node = s.nodes[node].parent
    return size


@kernel
def copied_tokens(s: RadixState, above: int, node: int) -> int:
    """The tokens after `above` and up to `node` whose full KV has a host copy: the engine's own host hit."""
    tokens = 0
    while node != above:
        if s.components[node * KINDS].on_host:
            tokens += s.nodes[node].end - s.nodes[node].start
        node = nodes.ascend(s, node)
    return tokens


@kernel
def _restore(s: RadixState, rank: int, node: int, kind: int, start: int) -> None:
    """From the bottom up, so that no node is a leaf on the way."""
    stamp = nodes.tick(s)
    while s.nodes[node].end > start:
        component = s.components[node * KINDS + kind]
        if not component.on_gpu:
            nodes.set_on_gpu(s, rank, node, kind, True)
            if kind == FULL:
                s.nodes[node].loading = True
            else:
                component.stamp = stamp  # it is locked, and so in no order yet
        node = s.nodes[node].parent


@kernel
def load_back(s: RadixState, rank: int, node: int) -> int:
    """Make `node` resumable on the GPU. Returns the bytes moved on each GPU, or -1 if it is refused.

    Mirrors `UnifiedRadixCache.load_back`.
    """
    edge = chain_index.last_on_gpu(s, node)
    tokens = s.nodes[node].end - s.nodes[edge].end
    if tokens < _LEAST_TOKENS and missing(s, rank, node, WINDOW) + missing(s, rank, node, STATE) == 0:
        return -1
    s.nodes[node].loading = True
    nodes.pin(s, rank, node, 1)
    nodes.pin(s, rank, edge, 1)
    locked_from = nodes.lock_reach(s, rank, node, nodes.reach_start(s, rank, node, WINDOW), 1)
    fits = True
    moved = 0.0
    for kind in range(KINDS):
        need = missing(s, rank, node, kind)
        fits = fits and evict.make_room(s, rank, kind, need)
        moved += need * nodes.pool_of(s, rank, kind).unit_bytes
    if fits:
        for kind in range(KINDS):
            start = s.nodes[edge].end if kind == FULL else nodes.reach_start(s, rank, node, kind)
            _restore(s, rank, node, kind, start)
    s.nodes[node].loading = fits
    nodes.lock_reach(s, rank, node, locked_from, -1)
    nodes.pin(s, rank, edge, -1)
    nodes.pin(s, rank, node, -1)
    return int(moved) if fits else -1


@kernel
def end_load(s: RadixState, rank: int, node: int) -> None:
    """The copy that ends at `node` is done, so the host may give its pages up.

    Mirrors `UnifiedRadixCache.loading_check`.
    """
    while s.nodes[node].loading:
        s.nodes[node].loading = False
        nodes.list_duplicate(s, rank, node)
        node = s.nodes[node].parent
