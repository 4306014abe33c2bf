"""The pages that a running request holds outside the tree, and those that admission has promised it."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.radix import evict, nodes
from kvsim_kernels.sim.radix.pages import round_down, round_up
from kvsim_kernels.sim.radix.state import FULL, STATE, WINDOW, SglangState
from kvsim_kernels.sim.state import NIL


@kernel
def own_window_start(s: SglangState, request: int) -> int:
    tenant = s.tenants[request]
    return max(tenant.retired, s.nodes[tenant.anchor].end)


@kernel
def free_own(s: SglangState, request: int, kind: int, tokens: int) -> None:
    pool = nodes.pool_of(s, s.requests[request].rank, kind)
    if pool.size:
        pool.free += tokens


@kernel
def claim(s: SglangState, slot: int) -> int:
    """How many tokens admission takes a request to reach."""
    request = s.requests[slot]
    rules = nodes.rules_of(s, request.rank)
    ahead = min(request.output - request.generated - 1, rules.output_reserve)
    return round_up(request.prompt + request.generated + ahead, rules.page)


@kernel
def promise(s: SglangState, request: int, tokens: int) -> None:
    """Set how many more tokens admission keeps for a request."""
    tenant = s.tenants[request]
    s.schedulers[s.requests[request].rank].promised += tokens - tenant.promised
    tenant.promised = tokens


@kernel
def move_in(s: SglangState, slot: int) -> None:
    """Start a request from the hit that it has locked."""
    request = s.requests[slot]
    tenant = s.tenants[slot]
    request.computed = tenant.allocated = s.nodes[tenant.anchor].end
    tenant.decoded_from = request.prompt + request.generated
    tenant.retired = tenant.fork = 0
    tenant.has_inserted = False
    promise(s, slot, claim(s, slot) - tenant.allocated)
    states = nodes.rules_of(s, request.rank).request_states
    evict.make_room(s, request.rank, STATE, states)
    free_own(s, slot, STATE, -states)


@kernel
def allocate(s: SglangState, request: int, end: int) -> None:
    """Take free pages, in both the full and the window pool, for a request's tokens up to `end`."""
    tenant = s.tenants[request]
    end = max(tenant.allocated, round_up(end, nodes.rules_of(s, s.requests[request].rank).page))
    free_own(s, request, FULL, tenant.allocated - end)
    free_own(s, request, WINDOW, max(tenant.allocated, tenant.retired) - end)
    tenant.allocated = end
    promise(s, request, max(0, claim(s, request) - end))


@kernel
def retire(s: SglangState, request: int, position: int) -> None:
    """Give up the window KV that a request at `position` no longer needs."""
    rank = s.requests[request].rank
    tenant = s.tenants[request]
    window = nodes.pool_of(s, rank, WINDOW).reach
    if window and position - window > tenant.retired:
        rules = nodes.rules_of(s, rank)
        start = own_window_start(s, request)
        tenant.retired = max(start, round_down(position - rules.window_lag, rules.page))
        free_own(s, request, WINDOW, tenant.retired - start)


@kernel
def release(s: SglangState, request: int) -> None:
    """Free what a request holds outside the tree, and lift its lock."""
    tenant = s.tenants[request]
    free_own(s, request, FULL, tenant.allocated - s.nodes[tenant.anchor].end)
    free_own(s, request, WINDOW, max(0, tenant.allocated - own_window_start(s, request)))
    free_own(s, request, STATE, nodes.rules_of(s, s.requests[request].rank).request_states)
    promise(s, request, 0)
    nodes.move_lock(s, request, NIL)
    s.schedulers[s.requests[request].rank].stalled = False


@kernel
def narrow_lock(s: SglangState, request: int) -> None:
    """Lock no more window KV than the window needs. A request alone on its rank can then always go on."""
    rank = s.requests[request].rank
    node = anchor = s.tenants[request].anchor
    start = nodes.reach_start(s, rank, anchor, WINDOW)
    start -= start % nodes.rules_of(s, rank).page
    if s.tenants[request].window_locked_from < start:
        while s.nodes[node].start >= start:
            node = s.nodes[node].parent
        nodes.split(s, rank, node, start)
        nodes.move_lock(s, request, anchor)
