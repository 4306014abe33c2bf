"""Prefix lookup: how far a request can resume, and what a lookup or an insert refreshes."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import round_down
from kvsim_kernels.sim.radix import chain_index, nodes
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, RadixState
from kvsim_kernels.sim.requests import num_tokens


@kernel
def _has(s: RadixState, node: int, kind: int, host_too: bool) -> bool:
    component = s.components[node * KINDS + kind]
    return component.on_gpu or (host_too and component.on_host)


@kernel
def resumable(s: RadixState, rank: int, node: int, limit: int, host_too: bool) -> int:
    """The deepest node on the path to `node`, cut at `limit`, that ends a whole window and has a state."""
    window = nodes.pool_of(s, rank, WINDOW).reach
    needs_state = nodes.pool_of(s, rank, STATE).reach > 0
    while s.nodes[node].end > 0:
        end = min(limit, s.nodes[node].end)
        has_state = not needs_state or (end == s.nodes[node].end and _has(s, node, STATE, host_too))
        if has_state and _has(s, node, FULL, host_too):
            if window == 0:
                return node
            gap = node
            while s.nodes[gap].end > max(0, end - window) and _has(s, gap, WINDOW, host_too):
                gap = s.nodes[gap].parent
            if s.nodes[gap].end <= max(0, end - window):
                return node
            node = gap
        node = s.nodes[node].parent
    return node


@kernel
def touch(s: RadixState, rank: int, node: int) -> None:
    """Stamp the path to `node`, its state, and the windows on its last window and one page."""
    stamp = nodes.tick(s)
    # The GPU and the host have their own leaves, so each takes the stamp at its deepest node.
    edge = chain_index.last_on_gpu(s, node)
    s.nodes[node].path_stamp = s.nodes[edge].path_stamp = stamp
    if s.policing.active:
        s.node_standings[node].path_used_ps = s.node_standings[edge].path_used_ps = s.run.now_ps
    nodes.update_evictable(s, rank, node, FULL)
    if edge != node:
        nodes.update_evictable(s, rank, edge, FULL)
    for kind in range(WINDOW, KINDS):
        if nodes.pool_of(s, rank, kind).reach:
            start = nodes.reach_start(s, rank, node, kind)
            if kind == WINDOW:
                start = max(0, start - nodes.rules_of(s, rank).page)
            index = node
            while s.nodes[index].end > start:
                if s.components[index * KINDS + kind].on_gpu:
                    s.components[index * KINDS + kind].stamp = stamp
                    nodes.update_evictable(s, rank, index, kind)
                index = s.nodes[index].parent


@kernel
def hit_limit(s: RadixState, rank: int, request: int) -> int:
    """The longest hit that a request could have. A retracted one has its output to redo as well."""
    role = s.roles[s.ranks[rank].role]
    if not role.prefix_caching:
        return 0
    rules = nodes.rules_of(s, rank)
    length = num_tokens(s.requests[request])
    return round_down(max(0, length - rules.unmatched_tail - role.lookahead), rules.page)


@kernel
def match(s: RadixState, request: int) -> tuple[int, int]:
    """Look a request up, and refresh what it hits.

    Returns the node that it can resume from, on the GPU or the host, and how far full KV alone matched. Mirrors
    `UnifiedRadixCache.match_prefix`.
    """
    rank = s.requests[request].rank
    node, length = chain_index.find(s, rank, request, hit_limit(s, rank, request))
    best = resumable(s, rank, nodes.split(s, rank, node, length), length, True)
    touch(s, rank, best)
    s.radix_requests[request].matched = s.nodes[best].end
    return best, length


@kernel
def lock_gpu_hit(s: RadixState, request: int) -> tuple[int, int]:
    """As `match`, and lock the path to where the request could resume with no load from the host."""
    best, length = match(s, request)
    edge = chain_index.last_on_gpu(s, best)
    nodes.move_lock(s, request, resumable(s, s.requests[request].rank, edge, length, False))
    return best, length
