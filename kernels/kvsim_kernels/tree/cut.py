"""Cuts the prefix tree into chains, from the leaves up.

Where branches meet, the one with the most prompts goes on, or in a tie the one with the earliest prompt. The
result therefore does not depend on how the ids were numbered.
"""

from kvsim_kernels.jit import Ints, Record, State, Table, entry, kernel
from kvsim_kernels.tree.grow import Node


class Branch(Record):
    """What has been gathered so far on the way from a node's end to its start."""

    depth: int  # blocks before the node
    prompts: int
    first_prompt: int
    chain: int
    fork: int  # the offset of the latest meeting
    lead_prompts: int  # of `chain` alone, just below `fork`
    lead_first_prompt: int


class Chain(Record):
    parent: int  # may start at the same block, if it lost the meeting later
    start: int  # blocks
    first_prompt: int


class Cut(State):
    nodes: Table[Node]
    branches: Table[Branch]  # one for each node
    chains: Table[Chain]  # room for one for each prompt
    steps: Ints  # nodes (n) and prompts' ends (-1 - p), deepest place first; at one place, nodes first
    end_node: Ints
    leaf: Ints


@kernel
def _close(chain: Chain, parent: int, start: int, first_prompt: int) -> None:
    chain.parent, chain.start, chain.first_prompt = parent, start, first_prompt


@kernel
def _meet(s: Cut, trunk: Branch, offset: int, child: Branch) -> None:
    if trunk.fork != offset:
        trunk.fork, trunk.lead_prompts, trunk.lead_first_prompt = offset, trunk.prompts, trunk.first_prompt
    earlier = child.first_prompt < trunk.lead_first_prompt
    if child.prompts > trunk.lead_prompts or (child.prompts == trunk.lead_prompts and earlier):
        if trunk.prompts:
            _close(s.chains[trunk.chain], child.chain, child.depth, trunk.lead_first_prompt)
        trunk.chain, trunk.lead_prompts, trunk.lead_first_prompt = (
            child.chain,
            child.prompts,
            child.first_prompt,
        )
    else:
        _close(s.chains[child.chain], trunk.chain, child.depth, child.first_prompt)
    _gather(trunk, child.prompts, child.first_prompt)


@kernel
def _gather(branch: Branch, prompts: int, first_prompt: int) -> None:
    branch.first_prompt = min(branch.first_prompt, first_prompt) if branch.prompts else first_prompt
    branch.prompts += prompts


@entry
def cut_chains(s: Cut) -> int:
    """Fill `chains`, and `leaf` with a chain that passes through each prompt's end. Returns their number."""
    for index in range(len(s.nodes)):
        node = s.nodes[index]
        if node.parent >= 0:
            s.branches[index].depth = s.branches[node.parent].depth + node.offset
    chains = 0
    for step in s.steps:
        if step < 0:
            prompt = -1 - step
            branch = s.branches[s.end_node[prompt]]
            if branch.prompts == 0:
                branch.chain = chains
                chains += 1
            _gather(branch, 1, prompt)
            s.leaf[prompt] = branch.chain
        elif s.branches[step].prompts:
            node, branch = s.nodes[step], s.branches[step]
            if node.parent < 0:
                _close(s.chains[branch.chain], -1, 0, branch.first_prompt)
            else:
                _meet(s, s.branches[node.parent], node.offset, branch)
    for index in range(chains):
        chain = s.chains[index]
        chain.parent = _holder(s, chain.parent, chain.start)
    return chains


@kernel
def _holder(s: Cut, chain: int, start: int) -> int:
    """The ancestor that holds the block before `start`. Repoints those passed, so wide forks stay linear."""
    holder = chain
    while holder >= 0 and s.chains[holder].start >= start:
        holder = s.chains[holder].parent
    while chain != holder:
        passed = s.chains[chain]
        chain, passed.parent = passed.parent, holder
    return holder
