"""What a policy makes of a tree's leaves. Among equals the oldest stamp goes, so LRU needs none of this."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.eviction import value_of_due
from kvsim_kernels.sim.cache.foresight import SCRATCH_SLOT, UNCLAIMED, lay_found_path, next_use
from kvsim_kernels.sim.cache.policy import Rule, rank_of, value_of
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix import chain_index
from kvsim_kernels.sim.radix.state import FULL, KINDS, STATE, RadixState


@kernel
def used_ps(s: RadixState, node: int) -> int:
    return max(s.node_standings[node].path_used_ps, s.node_standings[node].split_ps)


@kernel
def page_due(s: RadixState, node: int, position: int) -> tuple[float, int]:
    """As `next_use`, for the page of a node that ends at a token."""
    chain = s.chains[s.nodes[node].chain]
    while chain.start >= position:
        chain = s.chains[chain.parent]
    due, reach = next_use(s, chain.key, position)
    return due, min(reach, chain.end)


@kernel
def leaf_rank(s: RadixState, rank: int, index: int, on_host: bool) -> int:
    """Mirrors `EvictionStrategy.get_priority`. A node has a hint if its first page will be sent again."""
    policy_id = s.tree_policies[2 * rank + on_host] if s.policing.active else NIL
    if policy_id == NIL:
        return 0
    policy, node, standing = s.policies[policy_id], s.nodes[index], s.node_standings[index]
    time_ps = used_ps(s, index)
    if policy.rule == Rule.NEXT_USE:
        return rank_of(value_of_due(page_due(s, index, node.end)[0], time_ps), False)
    first_page = node.start + s.radix_rules[s.ranks[rank].role].page
    hint = policy.foresees and page_due(s, index, first_page)[0] < UNCLAIMED
    value = value_of(
        s,
        policy_id,
        time_ps,
        standing.created_ps,
        standing.inserts - 1,
        node.start,
        node.end,
        hint,
        standing.holds_prompt,
    )
    return rank_of(value, hint and policy.ttl_ps > 0 and time_ps >= policy.reviewed_ps - policy.ttl_ps)


@kernel
def _checkpoint_due(s: RadixState, rank: int, index: int, kind: int) -> float:
    """A request needs only the last window or state on its path."""
    node, page = s.nodes[index], s.radix_rules[s.ranks[rank].role].page
    due = page_due(s, index, node.end if kind == STATE else node.start + page)[0]
    if due >= UNCLAIMED:
        return due
    deepest, length = chain_index.find(s, rank, SCRATCH_SLOT, lay_found_path(s))
    while s.nodes[deepest].end > node.end:
        component, end = s.components[deepest * KINDS + kind], min(length, s.nodes[deepest].end)
        if (component.on_gpu or component.on_host) and (kind != STATE or end == s.nodes[deepest].end):
            return UNCLAIMED if node.end <= end - s.radix_pools[rank * KINDS + kind].reach else due
        deepest = s.nodes[deepest].parent
    return due


@kernel
def rank_of_component(s: RadixState, rank: int, index: int, kind: int, on_host: bool) -> int:
    """As in the engine, a policy leaves windows and states to LRU. The one that knows the future orders them too."""
    if kind == FULL:
        return leaf_rank(s, rank, index, on_host)
    if s.policies[s.tree_policies[2 * rank + on_host]].rule != Rule.NEXT_USE:
        return 0
    return rank_of(-_checkpoint_due(s, rank, index, kind), False)


@kernel
def begin(s: RadixState, node: int) -> None:
    standing = s.node_standings[node]
    standing.split_ps = standing.created_ps = s.run.now_ps
    standing.path_used_ps = standing.inserts = 0
    standing.holds_prompt = False


@kernel
def inherit(s: RadixState, made: int, node: int) -> None:
    """Mirrors `UnifiedTreeCore._split_node`."""
    upper, lower = s.node_standings[made], s.node_standings[node]
    upper.created_ps, upper.inserts, upper.holds_prompt = lower.created_ps, lower.inserts, lower.holds_prompt
    lower.split_ps = s.run.now_ps


@kernel
def count_insert(s: RadixState, node: int, counted: int) -> None:
    """For the path to `node`, after the `counted` tokens that the request has inserted before."""
    while s.nodes[node].end > counted:
        s.node_standings[node].inserts += 1
        node = s.nodes[node].parent
        s.run.extent_operations += 1


@kernel
def mark_prompt(s: RadixState, node: int) -> None:
    while s.nodes[node].end > 0 and not s.node_standings[node].holds_prompt:
        s.node_standings[node].holds_prompt = True
        node = s.nodes[node].parent
