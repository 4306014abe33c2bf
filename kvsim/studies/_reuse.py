"""A trace's reuses of blocks, from which the hits of a cache of any size follow."""

import numpy as np

from kvsim.trace._chains import offsets_of
from kvsim.trace._trace import Trace
from kvsim_kernels._curve.optimal import keep_soonest
from kvsim_kernels._curve.reuse import Reuse, Stack, Touch, find_reuses
from kvsim_kernels._jit import Ints, Table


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
        self._all = _find(chains.parent, chains.start_tokens // trace.block_size, leaf[order], self._blocks)
        self._scored = self._all[np.searchsorted(self._all["request"], skipped) :]

        self.prompt_tokens = self._scored_tokens(self._blocks)
        reused_blocks = np.zeros(len(order), np.int64)
        np.maximum.at(reused_blocks, self._scored["request"], self._scored["stop"])
        self.ceiling_tokens = self._scored_tokens(reused_blocks)
        self.ceiling_capacity_blocks = self._least_full_capacity()

    def lru_hit_tokens(self, capacities: Ints) -> Ints:
        # Larger ones gain nothing, and could overflow the sums.
        capacities = np.minimum(capacities, self.ceiling_capacity_blocks)
        scored = self._scored
        whole, rest = np.divmod(self._tokens[scored["request"]], self._block_size)
        used = whole + (rest > 0)
        hits = np.zeros(len(capacities), np.int64)
        # Whole blocks, then a partial one, then any ids beyond the prompt's length, which weigh a token each.
        for low, high, weight in ((0, whole, self._block_size), (whole, used, rest), (used, None, 1)):
            start, stop = np.clip(scored["start"], low, high), np.clip(scored["stop"], low, high)
            some = start < stop
            weights, others = np.broadcast_to(weight, some.shape)[some], scored["others"][some]
            hits += _ramps(others + start[some], weights, capacities)
            hits -= _ramps(others + stop[some], weights, capacities)
        outgrown = np.flatnonzero(capacities < self._blocks.max(initial=0))
        hits[outgrown] -= self._lost_last_blocks(capacities[outgrown])
        return hits

    def optimal_hit_tokens(self, capacities: Ints) -> Ints:
        reuses = self._all[np.argsort(self._all["previous"], kind="stable")]
        previous, request = reuses["previous"].copy(), reuses["request"].copy()
        hits = np.zeros(len(capacities), np.int64)
        for index, capacity in enumerate(capacities.tolist()):
            kept, sums = np.zeros(len(self._blocks), np.int64), np.zeros(len(self._blocks) + 1, np.int64)
            keep_soonest(previous, request, reuses["stop"] - reuses["start"], capacity, kept, sums)
            hits[index] = self._scored_tokens(kept)
        return hits

    def _least_full_capacity(self) -> int:
        """The smallest capacity at which LRU loses no hit."""
        depth = int((self._scored["others"] + self._scored["stop"]).max(initial=0))
        return depth + int(self._lost_last_blocks(np.array([depth]))[0] > 0)

    def _lost_last_blocks(self, capacities: Ints) -> Ints:
        """A prompt that is longer than the cache evicts its own newest block, which the stack overlooks."""
        on_top = self._all[self._all["others"] == 0]
        lost_tokens = np.zeros(len(capacities), np.int64)
        for index, capacity in enumerate(capacities.tolist()):
            filling = on_top[(on_top["start"] < capacity) & (capacity <= on_top["stop"])]
            holds_last_block = self._blocks == capacity
            for request, previous in filling[["request", "previous"]].tolist():
                holds_last_block[request] |= holds_last_block[previous]
            losing = filling["request"][~holds_last_block[filling["previous"]]]
            losing = losing[losing >= self._skipped]
            weights = np.clip(self._tokens[losing] - (capacity - 1) * self._block_size, 1, self._block_size)
            lost_tokens[index] = weights.sum()
        return lost_tokens

    def _scored_tokens(self, leading_blocks: Ints) -> int:
        """What these blocks at the head of each prompt weigh."""
        surplus = np.maximum(leading_blocks + self._tokens // -self._block_size, 0)
        tokens = np.minimum(leading_blocks * self._block_size, self._tokens) + surplus
        return int(tokens[self._skipped :].sum())


def _find(chain_parent: Ints, chain_start: Ints, leaf: Ints, blocks: Ints) -> np.ndarray:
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
        last_touched=np.zeros(len(leaf) + 1, np.int64),
        reuses=Table(Reuse, 2 * touches),
    )
    return stack.reuses.array[: find_reuses(stack)]


def _ramps(corners: Ints, slopes: Ints, at: Ints) -> Ints:
    """The sum of `slope * max(0, x - corner)`, for each x in `at`."""
    order = np.argsort(corners)
    corners, slopes = corners[order], slopes[order]
    passed = np.searchsorted(corners, at)
    return offsets_of(slopes)[passed] * at - offsets_of(slopes * corners)[passed]
