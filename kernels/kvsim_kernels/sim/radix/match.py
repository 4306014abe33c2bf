"""Prefix lookup: how far a request can resume, and what a lookup or an insert refreshes."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.radix import chain_index as strands
from kvsim_kernels.sim.radix import nodes
from kvsim_kernels.sim.radix import slabs as plots
from kvsim_kernels.sim.radix.pages import round_down
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, SglangState


@kernel
def _has(s: SglangState, node: int, kind: int, host_too: bool) -> bool:
    part = s.parts[node * KINDS + kind]
    return part.on_gpu or (host_too and part.on_host)


@kernel
def resumable(s: SglangState, rank: int, node: int, limit: int, host_too: bool) -> int:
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
        node = plots.ascend(s, node)
    return node


@kernel
def touch(s: SglangState, rank: int, node: int) -> None:
    """Stamp the path to `node`, its state, and the windows on its last window and one page."""
    stamp = nodes.tick(s)
    # Each tier has leaves of its own, so each takes the stamp at its deepest node.
    edge = strands.last_on_gpu(s, node)
    s.nodes[node].path_stamp = s.nodes[edge].path_stamp = stamp
    nodes.refile(s, rank, node, FULL)
    if edge != node:
        nodes.refile(s, rank, edge, FULL)
    for kind in range(WINDOW, KINDS):
        if nodes.pool_of(s, rank, kind).reach:
            start = nodes.reach_start(s, rank, node, kind)
            if kind == WINDOW:
                start = max(0, start - nodes.rules_of(s, rank).page)
            index = node
            while s.nodes[index].end > start:
                if s.parts[index * KINDS + kind].on_gpu:
                    s.parts[index * KINDS + kind].stamp = stamp
                    nodes.refile(s, rank, index, kind)
                index = s.nodes[index].parent


@kernel
def hit_limit(s: SglangState, rank: int, request: int) -> int:
    """The longest hit that a request could have. A retracted one has its output to redo as well."""
    role = s.roles[s.ranks[rank].role]
    if not role.prefix_caching:
        return 0
    rules = nodes.rules_of(s, rank)
    length = s.requests[request].prompt + s.requests[request].generated
    return round_down(max(0, length - rules.unmatched_tail - role.lookahead), rules.page)


@kernel
def match(s: SglangState, request: int) -> tuple[int, int]:
    """Look a request up, and refresh what it hits.

    Returns the node that it can resume from, on either tier, and how far full KV alone matched.
    """
    rank = s.requests[request].rank
    node, length = strands.find(s, rank, request, hit_limit(s, rank, request))
    best = resumable(s, rank, nodes.split(s, rank, node, length), length, True)
    touch(s, rank, best)
    s.tenants[request].matched = s.nodes[best].end
    return best, length


@kernel
def lock_gpu_hit(s: SglangState, request: int) -> tuple[int, int]:
    """As `match`, and lock the path to where the request could resume with no load from the host."""
    best, length = match(s, request)
    edge = strands.last_on_gpu(s, best)
    nodes.move_lock(s, request, resumable(s, s.requests[request].rank, edge, length, False))
    return best, length
