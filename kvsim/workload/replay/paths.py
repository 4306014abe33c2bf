"""Questions about the id lists of a trace's requests."""

import numpy as np

from kvsim.trace.trace import Trace
from kvsim_kernels.jit import Ints
from kvsim_kernels.replay.paths import Paths, compare_pairs, count_seen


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
