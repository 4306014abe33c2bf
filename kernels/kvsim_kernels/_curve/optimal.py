"""Belady's policy: after each request, keep the blocks that are needed soonest."""

from kvsim_kernels._curve.sums import add, first_reaching
from kvsim_kernels._jit import Ints, entry


@entry
def keep_soonest(previous: Ints, request: Ints, blocks: Ints, capacity: int, kept: Ints, sums: Ints) -> None:
    """Fill `kept` with each request's hit blocks, from the reuses in order of `previous`.

    A request's later reuses lie nearer its head, so dropping from its tail leaves a prefix, and a count says
    which. `kept` and `sums` come in zeroed.
    """
    served, served_blocks, cached = 0, 0, 0
    for reuse in range(len(previous)):
        while served <= previous[reuse]:
            served_blocks += kept[served]
            cached -= kept[served]
            served += 1
        kept[request[reuse]] += blocks[reuse]
        add(sums, request[reuse], blocks[reuse])
        cached += blocks[reuse]
        while cached > capacity:
            furthest = first_reaching(sums, served_blocks + cached)
            dropped = min(kept[furthest], cached - capacity)
            kept[furthest] -= dropped
            add(sums, furthest, -dropped)
            cached -= dropped
