"""Counts by index, under a binary tree of their sums.

Node n has the children 2n and 2n + 1, and the second half of the nodes, a power of two, are the counts. Every walk
has the same length and no branch, which makes it quicker than a Fenwick tree.
"""

from kvsim_kernels.jit import Ints, kernel


@kernel
def add(sums: Ints, index: int, count: int) -> int:
    """Add to the count at `index`. Returns the sum of those after it."""
    node, after = len(sums) // 2 + index, 0
    while node:
        sums[node] += count
        after += sums[node ^ 1] * (1 - (node & 1))
        node >>= 1
    return after


@kernel
def last_positive(sums: Ints) -> int:
    """The highest index whose count is above 0."""
    node = 1
    while node < len(sums) // 2:
        node = 2 * node + int(sums[2 * node + 1] > 0)
    return node - len(sums) // 2
