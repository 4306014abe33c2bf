"""Prompts that are given token by token become hashes of whole blocks, as in an engine. No token is kept."""

import numpy as np

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import offsets_of, ranges

BLOCK_SIZE = 16
"""vLLM's usual block. Prompts are compared no more finely."""

_ODD = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))


def hash_blocks(tokens: IdRuns, block_size: int) -> IdRuns:
    """The prefix tree tells blocks apart by what precedes them, so a hash covers only its own block."""
    counts = tokens.counts()
    blocks = counts // block_size
    if not blocks.any():
        return IdRuns.of(blocks[:0], blocks)
    ids = ranges(tokens.first_id, tokens.length)[ranges(offsets_of(counts)[:-1], blocks * block_size)]
    mixed = ids.view(np.uint64).reshape(-1, block_size)
    mixed += np.arange(1, block_size + 1, dtype=np.uint64) * _ODD[0]
    for odd in _ODD[1:]:
        mixed ^= mixed >> np.uint64(31)
        mixed *= odd
    mixed ^= mixed >> np.uint64(31)
    return IdRuns.of((mixed.sum(axis=1) >> np.uint64(2)).view(np.int64), blocks)
