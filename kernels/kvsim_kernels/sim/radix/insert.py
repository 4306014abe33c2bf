"""How a request hands its pages over to the tree."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import round_down, round_up
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import chain_index, evict, host, match, nodes, standing
from kvsim_kernels.sim.radix.requests import free_own, own_window_start, retire
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, WINDOW, RadixState, WritePolicy
from kvsim_kernels.sim.state import RoleKind


@kernel
def _fill_window(s: RadixState, rank: int, index: int, start: int, is_new: bool) -> None:
    """Give a node the window KV from `start` on. A new leaf's last window is cut off, to be locked alone."""
    node = s.nodes[index]
    window = nodes.pool_of(s, rank, WINDOW).reach
    if window == 0 or start >= node.end or s.components[index * KINDS + WINDOW].on_gpu:
        return
    if start > node.start:
        nodes.split(s, rank, index, start)
    tail_start = node.end - round_up(window, nodes.rules_of(s, rank).page)
    if is_new and tail_start > node.start:
        nodes.set_on_gpu(s, rank, nodes.split(s, rank, index, tail_start), WINDOW, True)
    nodes.set_on_gpu(s, rank, index, WINDOW, True)


@kernel
def _queue_copy(s: RadixState, node: int) -> None:
    if not s.nodes[node].queued:
        s.nodes[node].queued = True
        s.radix_shared.queued += 1


@kernel
def _thin_states(s: RadixState, rank: int, node: int) -> None:
    """Keep one state on a path, apart from those that are locked or lie at a fork."""
    node = s.nodes[node].parent
    while s.nodes[node].end > 0:
        component = s.components[node * KINDS + STATE]
        if component.on_gpu and component.locks == 0 and s.nodes[s.nodes[node].first_child].next == NIL:
            nodes.set_on_gpu(s, rank, node, STATE, False)
        node = s.nodes[node].parent


@kernel
def _insert(s: RadixState, request: int, end: int) -> None:
    """Put a request's pages up to `end` into the tree, free those that it held already, and lock the path.

    Mirrors `UnifiedRadixCache.insert`.
    """
    rank = s.requests[request].rank
    radix = s.radix_requests[request]
    rules = nodes.rules_of(s, rank)
    through = rules.write_policy == WritePolicy.THROUGH or rules.write_policy == WritePolicy.SELECTIVE
    locked_until = s.nodes[radix.last_node].end
    window_start = own_window_start(s, request)
    free_own(s, request, FULL, end - locked_until)
    free_own(s, request, WINDOW, max(0, end - window_start))

    target, length = chain_index.find(s, rank, request, end)
    target = nodes.split(s, rank, target, length)
    is_new = length < end
    if is_new:
        target = nodes.add_leaf(s, rank, request, target, end)
    # Nodes that have a copy come first on a path, and their count of inserts no longer matters.
    counts_prefix = through and not radix.has_inserted
    count = 0
    node = target
    while s.nodes[node].end > locked_until or (counts_prefix and not s.components[node * KINDS].on_host):
        s.path_nodes[count] = node
        count += 1
        node = s.nodes[node].parent
    for place in range(count - 1, -1, -1):
        node = s.path_nodes[place]
        if not s.components[node * KINDS].on_gpu:
            nodes.set_on_gpu(s, rank, node, FULL, True)
            nodes.list_duplicate(s, rank, node)
        _fill_window(s, rank, node, window_start, is_new and place == 0)
        if through and not s.components[node * KINDS].on_host:
            if s.nodes[node].inserted or rules.write_policy == WritePolicy.THROUGH:
                _queue_copy(s, node)
            s.nodes[node].inserted = True
    if nodes.pool_of(s, rank, STATE).size and not s.components[target * KINDS + STATE].on_gpu:
        nodes.set_on_gpu(s, rank, target, STATE, True)
        if not rules.state_every_chunk:
            _thin_states(s, rank, target)
    if through and s.components[target * KINDS].on_host and host.lacks_copy(s, rank, target):
        _queue_copy(s, target)
    if (
        s.policing.active
        and s.policies[s.tree_policies[2 * rank]].reads_hits
        | s.policies[s.tree_policies[2 * rank + 1]].reads_hits
    ):
        standing.count_insert(s, target, locked_until if radix.has_inserted else 0)
    nodes.move_lock(s, request, target)
    match.touch(s, rank, target)
    radix.has_inserted = True


@kernel
def _publish(s: RadixState, request: int, end: int) -> None:
    rank = s.requests[request].rank
    end = round_down(end, nodes.rules_of(s, rank).page)
    if (
        end > 0
        and end >= s.nodes[s.radix_requests[request].last_node].end
        and evict.make_room(s, rank, STATE, 1)
    ):
        _insert(s, request, end)


@kernel
def _last_state(s: RadixState, request: int, computed: int) -> int:
    """The last position up to `computed` at which a request has kept its state."""
    rules = nodes.rules_of(s, s.requests[request].rank)
    prefilled = min(computed, s.radix_requests[request].decoded_from)
    tracked = computed // rules.state_interval * rules.state_interval
    return max(tracked, prefilled // rules.state_grid * rules.state_grid)


@kernel
def checkpoint(s: RadixState, request: int, finished: bool) -> None:
    """Insert what a request has computed, after a prefill chunk or at its end. Mirrors `checkpoint_kv_cache`."""
    rank = s.requests[request].rank
    radix = s.radix_requests[request]
    rules = nodes.rules_of(s, rank)
    role = s.roles[s.ranks[rank].role]
    prompt, computed = s.requests[request].prompt, s.requests[request].computed
    has_state = nodes.pool_of(s, rank, STATE).size > 0
    has_window = nodes.pool_of(s, rank, WINDOW).size > 0
    end = computed - role.lookahead
    publishes = role.prefix_caching
    retires = rules.retires_in_prefill and not finished
    if s.nodes[radix.last_node].end < radix.fork <= end:
        if retires:
            retire(s, request, radix.fork - 1)
        _publish(s, request, radix.fork)
        publishes = radix.fork < end and (has_state or (rules.inserts_past_fork and computed >= prompt))
        radix.fork = 0
    if has_state:
        end = _last_state(s, request, computed)
        is_last = finished or (role.kind == RoleKind.PREFILL and computed >= prompt)
        publishes = publishes and (is_last or has_window or rules.state_every_chunk)
    if retires:
        retire(s, request, end - 1)
    if publishes:
        _publish(s, request, end)
        prompt_end = round_down(prompt - role.lookahead, rules.page)
        if not has_state and not has_window and 0 < prompt_end < s.nodes[radix.last_node].end:
            node = nodes.split(s, rank, chain_index.find(s, rank, request, prompt_end)[0], prompt_end)
            if s.policing.active:
                standing.mark_prompt(s, node)
    host.write_through(s, rank, radix.last_node)
