"""The pages that a running request holds outside the tree, and those that admission has reserved for it."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.arithmetic import round_down, round_up
from kvsim_kernels.sim.cache.backlog import add_hold
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import evict, nodes
from kvsim_kernels.sim.radix.state import FULL, STATE, WINDOW, RadixState
from kvsim_kernels.sim.requests import num_tokens


@kernel
def own_window_start(s: RadixState, request: int) -> int:
    radix = s.radix_requests[request]
    return max(radix.retired, s.nodes[radix.last_node].end)


@kernel
def free_own(s: RadixState, request: int, kind: int, tokens: int) -> None:
    pool = nodes.pool_of(s, s.requests[request].rank, kind)
    if pool.size:
        pool.free += tokens


@kernel
def reserved_length(s: RadixState, slot: int) -> int:
    """How many tokens admission takes a request to reach."""
    request = s.requests[slot]
    rules = nodes.rules_of(s, request.rank)
    ahead = min(request.output - request.generated - 1, rules.output_reserve)
    return round_up(num_tokens(request) + ahead, rules.page)


@kernel
def reserve(s: RadixState, request: int, tokens: int) -> None:
    """Set how many more tokens admission keeps for a request."""
    radix = s.radix_requests[request]
    s.radix_schedulers[s.requests[request].rank].reserved += tokens - radix.reserved
    radix.reserved = tokens


@kernel
def start_request(s: RadixState, slot: int) -> None:
    """Start a request from the hit that it has locked."""
    request = s.requests[slot]
    radix = s.radix_requests[slot]
    request.computed = radix.allocated = s.nodes[radix.last_node].end
    radix.decoded_from = num_tokens(request)
    radix.retired = radix.fork = 0
    radix.has_inserted = False
    reserve(s, slot, reserved_length(s, slot) - radix.allocated)
    states = nodes.rules_of(s, request.rank).request_states
    evict.make_room(s, request.rank, STATE, states)
    free_own(s, slot, STATE, -states)


@kernel
def allocate(s: RadixState, request: int, end: int) -> None:
    """Take free pages, in both the full and the window pool, for a request's tokens up to `end`."""
    radix = s.radix_requests[request]
    end = max(radix.allocated, round_up(end, nodes.rules_of(s, s.requests[request].rank).page))
    free_own(s, request, FULL, radix.allocated - end)
    free_own(s, request, WINDOW, max(radix.allocated, radix.retired) - end)
    radix.allocated = end
    reserve(s, request, max(0, reserved_length(s, request) - end))


@kernel
def retire(s: RadixState, request: int, position: int) -> None:
    """Give up the window KV that a request at `position` no longer needs. Mirrors `ScheduleBatch.maybe_evict_swa`."""
    rank = s.requests[request].rank
    radix = s.radix_requests[request]
    window = nodes.pool_of(s, rank, WINDOW).reach
    if window and position - window > radix.retired:
        rules = nodes.rules_of(s, rank)
        start = own_window_start(s, request)
        radix.retired = max(start, round_down(position - rules.window_lag, rules.page))
        free_own(s, request, WINDOW, radix.retired - start)


@kernel
def release(s: RadixState, request: int) -> None:
    """Free what a request holds outside the tree, and lift its lock. Pages on their way to the host stay pinned."""
    radix, rank = s.radix_requests[request], s.ranks[s.requests[request].rank]
    pool, route = nodes.pool_of(s, s.requests[request].rank, FULL), s.routes[rank.host_write_route]
    locked = pool.locked
    free_own(s, request, FULL, radix.allocated - s.nodes[radix.last_node].end)
    free_own(s, request, WINDOW, max(0, radix.allocated - own_window_start(s, request)))
    free_own(s, request, STATE, nodes.rules_of(s, s.requests[request].rank).request_states)
    reserve(s, request, 0)
    nodes.move_lock(s, request, NIL)
    if route.end_ps > s.run.now_ps:
        unsent = int(links.backlog_bytes(s, route) / pool.unit_bytes)
        add_hold(s, s.backlogs[rank.unwritten], route.end_ps, min(locked - pool.locked, unsent), NIL)
    s.radix_schedulers[s.requests[request].rank].stalled = False


@kernel
def narrow_lock(s: RadixState, request: int) -> None:
    """Lock no more window KV than the window needs. A request alone on its rank can then always go on."""
    rank = s.requests[request].rank
    node = last_node = s.radix_requests[request].last_node
    start = nodes.reach_start(s, rank, last_node, WINDOW)
    start -= start % nodes.rules_of(s, rank).page
    if s.radix_requests[request].window_locked_from < start:
        while s.nodes[node].start >= start:
            node = s.nodes[node].parent
        nodes.split(s, rank, node, start)
        nodes.move_lock(s, request, last_node)
