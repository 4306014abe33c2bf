"""From reuses to the hit tokens of LRU caches.

As the capacity grows, a reuse gains one block for each added, from its start to its stop. The hits are thus a sum
of ramps, each of which is recorded at the first capacity that it reaches.
"""

from kvsim_kernels.curve.reuse import Reuse
from kvsim_kernels.jit import Bytes, Ints, State, Table, entry, kernel


class Tally(State):
    reuses: Table[Reuse]
    blocks: Ints  # for each request
    tokens: Ints
    holds_last_block: Bytes
    capacities: Ints  # ascending
    slopes: Ints  # for each capacity, and one more
    offsets: Ints
    hit_tokens: Ints  # for each capacity


@entry
def tally_hits(s: Tally, reuses: int, skipped: int, block_size: int) -> None:
    """Fill `hit_tokens` from the first `reuses`, scoring the requests from `skipped` on."""
    for index in range(reuses):
        reuse = s.reuses[index]
        if reuse.request >= skipped:
            whole, rest = divmod(s.tokens[reuse.request], block_size)
            used = whole + min(rest, 1)
            _add_band(s, reuse, 0, whole, block_size)
            _add_band(s, reuse, whole, used, rest)
            _add_band(s, reuse, used, reuse.stop, 1)  # ids beyond the prompt's length
    longest = 0
    for blocks in s.blocks:
        longest = max(longest, blocks)
    slope, offset = 0, 0
    for index, capacity in enumerate(s.capacities):
        slope += s.slopes[index]
        offset += s.offsets[index]
        s.hit_tokens[index] = slope * capacity - offset
        if capacity < longest:
            s.hit_tokens[index] -= _lost_tokens(s, reuses, skipped, block_size, capacity)


@kernel
def _add_band(s: Tally, reuse: Reuse, low: int, high: int, block_tokens: int) -> None:
    """Count the reuse's blocks between `low` and `high`, which weigh the same."""
    start, stop = max(reuse.start, low), min(reuse.stop, high)
    if start < stop:
        _add_ramp(s, reuse.others + start, block_tokens)
        _add_ramp(s, reuse.others + stop, -block_tokens)


@kernel
def _add_ramp(s: Tally, corner: int, slope: int) -> None:
    # A binary search without a branch, since none of its branches could be predicted.
    low, width = 0, len(s.capacities) + 1
    while width > 1:
        half = width >> 1
        low += half * int(s.capacities[low + half - 1] < corner)
        width -= half
    s.slopes[low] += slope
    s.offsets[low] += slope * corner


@kernel
def _lost_tokens(s: Tally, reuses: int, skipped: int, block_size: int, capacity: int) -> int:
    """A prompt that is longer than the cache evicts its own newest block, unless that block was a hit."""
    for request, blocks in enumerate(s.blocks):
        s.holds_last_block[request] = blocks == capacity
    lost_tokens = 0
    for index in range(reuses):
        reuse = s.reuses[index]
        if reuse.others == 0 and reuse.start < capacity <= reuse.stop:
            if s.holds_last_block[reuse.previous]:
                s.holds_last_block[reuse.request] = 1
            elif reuse.request >= skipped:
                lost_tokens += min(max(s.tokens[reuse.request] - (capacity - 1) * block_size, 1), block_size)
    return lost_tokens
