"""Belady's policy: after each request, keep the blocks that are needed soonest."""

from kvsim_kernels.curve.sums import add, last_positive
from kvsim_kernels.jit import Ints, entry


@entry
def keep_soonest(previous: Ints, request: Ints, blocks: Ints, capacity: int, kept: Ints, sums: Ints) -> None:
    """Fill `kept` with each request's hit blocks, from the reuses in order of `previous`.

    A request's later reuses lie nearer its head, so dropping from its tail leaves a prefix, and a count says
    which. `kept` and `sums` come in zeroed.
    """
    served, cached = 0, 0
    for reuse in range(len(previous)):
        while served <= previous[reuse]:
            cached -= kept[served]
            served += 1
        kept[request[reuse]] += blocks[reuse]
        add(sums, request[reuse], blocks[reuse])
        cached += blocks[reuse]
        while cached > capacity:
            furthest = last_positive(sums)
            dropped = min(kept[furthest], cached - capacity)
            kept[furthest] -= dropped
            add(sums, furthest, -dropped)
            cached -= dropped
