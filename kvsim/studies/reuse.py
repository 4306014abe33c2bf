"""A trace's reuses of blocks, from which the hits of a cache of any size follow."""

import numpy as np

from kvsim.trace.trace import Trace
from kvsim_kernels.curve.lru import Tally, tally_hits
from kvsim_kernels.curve.optimal import keep_soonest
from kvsim_kernels.curve.reuse import Reuse, Stack, Touch, find_reuses
from kvsim_kernels.jit import Ints, Table


class Reuses:
    """One pass over the requests in `order`, of which the first `skipped` only warm the cache."""

    def __init__(self, trace: Trace, order: Ints, skipped: int) -> None:
        chains, requests = trace._chains, trace._requests
        self._block_size, self._skipped = trace.block_size, skipped
        if trace._global_ids:
            leaf, blocks, tokens = chains.listed_leaf, requests.listed_blocks, requests.input_tokens
        else:
            # In a WEKA session, the id of a partial block may stay the same as the block fills.
            leaf, tokens = chains.leaf, chains.hashed_tokens
            blocks = -(-tokens // trace.block_size)
        self._blocks, self._tokens = blocks[order], tokens[order]
        chain_start = chains.start_tokens // trace.block_size
        self._table, self._count = _find(chains.parent, chain_start, leaf[order], self._blocks)

    def prompt_tokens(self) -> int:
        return self._scored_tokens(self._blocks)

    def lru_hit_tokens(self, capacities: Ints) -> Ints:
        ascending, place = np.unique(capacities, return_inverse=True)
        tally = Tally(
            reuses=self._table,
            blocks=self._blocks,
            tokens=self._tokens,
            holds_last_block=np.zeros(len(self._blocks), np.uint8),
            capacities=ascending,
            slopes=np.zeros(len(ascending) + 1, np.int64),
            offsets=np.zeros(len(ascending) + 1, np.int64),
            hit_tokens=np.zeros(len(ascending), np.int64),
        )
        tally_hits(tally, self._count, self._skipped, self._block_size)
        return tally.hit_tokens[place]

    def ceiling(self) -> tuple[int, int]:
        """The hit tokens of an infinite cache, and the least capacity at which LRU has them all."""
        reuses = self._table.array[: self._count]
        depth = int((reuses["others"] + reuses["stop"])[reuses["request"] >= self._skipped].max(initial=0))
        # The deepest block may be one that a prompt longer than the cache loses.
        at_depth, beyond = self.lru_hit_tokens(np.array([depth, depth + 1])).tolist()
        return beyond, depth + (at_depth < beyond)

    def optimal_hit_tokens(self, capacities: Ints) -> Ints:
        reuses = self._table.array[: self._count]
        reuses = reuses[np.argsort(reuses["previous"], kind="stable")]
        previous, request = reuses["previous"].copy(), reuses["request"].copy()
        hits = np.zeros(len(capacities), np.int64)
        for index, capacity in enumerate(capacities.tolist()):
            kept, sums = np.zeros(len(self._blocks), np.int64), _new_sums(len(self._blocks))
            keep_soonest(previous, request, reuses["stop"] - reuses["start"], capacity, kept, sums)
            hits[index] = self._scored_tokens(kept)
        return hits

    def _scored_tokens(self, leading_blocks: Ints) -> int:
        """What these blocks at the head of each prompt weigh."""
        surplus = np.maximum(leading_blocks + self._tokens // -self._block_size, 0)
        tokens = np.minimum(leading_blocks * self._block_size, self._tokens) + surplus
        return int(tokens[self._skipped :].sum())


def _new_sums(indices: int) -> Ints:
    return np.zeros(2 << indices.bit_length(), np.int64)


def _find(chain_parent: Ints, chain_start: Ints, leaf: Ints, blocks: Ints) -> tuple[Table[Reuse], int]:
    touches, longest_path, passing = 0, 0, leaf
    while len(passing := passing[passing >= 0]):
        touches, longest_path, passing = touches + len(passing), longest_path + 1, chain_parent[passing]
    stack = Stack(
        chain_parent=chain_parent,
        chain_start=chain_start,
        leaf=leaf,
        blocks=blocks,
        newest_touch=np.zeros(len(chain_parent), np.int64),
        touches=Table(Touch, touches + 1),
        path=np.zeros(longest_path, np.int64),
        last_touched=_new_sums(len(leaf)),
        reuses=Table(Reuse, 2 * touches),
    )
    return stack.reuses, find_reuses(stack)
