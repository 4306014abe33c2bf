"""Builds chains from lists of block ids, and compares prompts on them.

A block is its id together with the block before it.
"""

from typing import NamedTuple, Self

import numpy as np

from kvsim.trace.columns import offsets_of
from kvsim.trace.trace import Chains, Trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.replay.paths import Paths, compare_pairs, count_seen
from kvsim_kernels.tree.cut import Branch, Chain, Cut, cut_chains
from kvsim_kernels.tree.grow import Count, Node, Tree, add_prompts


class IdRuns(NamedTuple):
    """Lists of ids, each coded as runs of consecutive numbers."""

    first_run: Ints  # for each list, and one more entry
    first_id: Ints  # for each run
    length: Ints  # for each run

    @classmethod
    def of(cls, ids: Ints, counts: Ints) -> Self:
        """Code lists that lie end to end in `ids`."""
        offsets = offsets_of(counts)
        opens = np.ones(len(ids) + 1, bool)
        opens[1:-1] = np.diff(ids) != 1
        opens[offsets] = True
        edges = np.flatnonzero(opens)
        return cls(np.searchsorted(edges, offsets), ids[edges[:-1]], np.diff(edges))

    def counts(self) -> Ints:
        """The ids in each list."""
        filled = np.diff(self.first_run) > 0
        counts = np.zeros(len(filled), np.int64)
        counts[filled] = np.add.reduceat(self.length[: self.first_run[-1]], self.first_run[:-1][filled])
        return counts


class PrefixTree:
    """Takes prompts a batch at a time. Its size follows their distinct content, not their number."""

    def __init__(self) -> None:
        self._tree = Tree(nodes=Table(Node, 2**12), slots=np.zeros(2**13, np.int32), count=Count())

    def add(self, runs: IdRuns, scope: Ints) -> tuple[Ints, Ints]:
        """Each prompt's end, as a node and an offset. Only prompts of one scope (0 or more) share blocks."""
        columns = [
            np.ascontiguousarray(c, np.int64) for c in (runs.first_run, runs.first_id, runs.length, scope)
        ]
        first_run, first_id, length, scope = columns
        node, offset = np.empty(len(scope), np.int64), np.empty(len(scope), np.int64)
        done = 0
        while (done := add_prompts(self._tree, done, first_run, first_id, length, scope, node, offset)) < len(
            scope
        ):
            self._double()
        return node, offset

    def _double(self) -> None:
        tree, size = self._tree, len(self._tree.nodes)
        if size >= limits.MAX_TRACE_RUNS:
            raise InputError(
                f"The trace is over the limit of {limits.MAX_TRACE_RUNS:,} distinct runs of block ids. "
                "Use a part of it."
            )
        nodes = Table(Node, 2 * size)
        nodes.array[:size] = tree.nodes.array
        tree.nodes, tree.slots, tree.count.indexed = nodes, np.zeros(4 * size, np.int32), 0

    def chains(
        self, node: Ints, offset: Ints, listed_blocks: Ints, hashed_tokens: Ints, block_size: int
    ) -> Chains:
        """The chains of the prompts that end at these places: any of those added, in any order."""
        nodes = Table(Node, self._tree.count.nodes)
        nodes.array[:] = self._tree.nodes.array[: len(nodes)]
        return cut_into_chains(nodes, node, offset, listed_blocks, hashed_tokens, block_size)


def cut_into_chains(
    nodes: Table[Node], node: Ints, offset: Ints, listed_blocks: Ints, hashed_tokens: Ints, block_size: int
) -> Chains:
    """The chains of prompts that end at these places of a tree whose parents come before their children."""
    prompts = np.flatnonzero(node >= 0)
    steps = np.concatenate((np.arange(len(nodes)), -1 - prompts))
    at_node = np.concatenate((nodes.array["parent"], node[prompts]))
    at_offset = np.concatenate((nodes.array["offset"], offset[prompts]))
    cut = Cut(
        nodes=nodes,
        branches=Table(Branch, len(nodes)),
        chains=Table(Chain, len(prompts)),
        steps=steps[np.argsort(-at_node * (at_offset.max(initial=0) + 1) - at_offset, kind="stable")],
        end_node=np.ascontiguousarray(node),
        leaf=np.full(len(node), -1),
    )
    found = cut.chains.array[: cut_chains(cut)]
    order = np.lexsort((found["start"], found["first_prompt"]))
    number = np.append(np.argsort(order), -1)  # the last entry maps "no chain" to itself
    parent, start_tokens = number[found["parent"][order]], found["start"][order] * block_size
    listed_leaf = climb(parent, start_tokens, number[cut.leaf], listed_blocks * block_size)
    leaf = climb(parent, start_tokens, listed_leaf, hashed_tokens)
    return Chains(parent, start_tokens, leaf, np.asarray(hashed_tokens, np.int64), listed_leaf)


def climb(parent: Ints, start_tokens: Ints, chain: Ints, tokens: Ints) -> Ints:
    """On the path through each `chain`, the chain that holds the last of the first `tokens`."""
    chain = chain.copy()
    rising = np.flatnonzero(chain >= 0)
    while len(rising := rising[start_tokens[chain[rising]] >= tokens[rising]]):
        chain[rising] = parent[chain[rising]]
        rising = rising[chain[rising] >= 0]
    return chain


def build_chains(runs: IdRuns, scope: Ints, hashed_tokens: Ints, block_size: int) -> Chains:
    """The chains of prompts that are all at hand."""
    tree = PrefixTree()
    return tree.chains(*tree.add(runs, scope), runs.counts(), hashed_tokens, block_size)


def path_members(trace: Trace) -> dict[str, Ints]:
    """Fresh members of `Paths`."""
    chains = trace._chains
    return {
        "parent": chains.parent,
        "start": chains.start_tokens // trace.block_size,
        "reach": np.zeros(len(chains.parent), np.int64),
        "leaf": chains.listed_leaf,
        "blocks": trace._requests.listed_blocks,
    }


def common_blocks(trace: Trace, first: Ints, second: Ints) -> Ints:
    """How many leading ids each pair of requests shares."""
    common = np.empty(len(first), np.int64)
    compare_pairs(Paths(**path_members(trace)), first, second, common)
    return common


def seen_blocks(trace: Trace, order: Ints, batch_starts: Ints | None = None) -> Ints:
    """For each request, the leading ids that came before it in `order`, or before its batch of that order."""
    seen = np.zeros(len(trace), np.int64)
    batch_starts = np.arange(len(order) + 1) if batch_starts is None else batch_starts
    count_seen(Paths(**path_members(trace)), np.ascontiguousarray(order), batch_starts, seen)
    return seen
