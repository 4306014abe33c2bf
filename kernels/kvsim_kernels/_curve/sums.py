"""A Fenwick tree: counts by index, with their running sums. It has one entry more than there are indices."""

from kvsim_kernels._jit import Ints, kernel


@kernel
def add(sums: Ints, index: int, count: int) -> None:
    place = index + 1
    while place < len(sums):
        sums[place] += count
        place += place & -place


@kernel
def sum_through(sums: Ints, index: int) -> int:
    total, place = 0, index + 1
    while place:
        total += sums[place]
        place &= place - 1
    return total


@kernel
def first_reaching(sums: Ints, total: int) -> int:
    """The lowest index through which the counts sum to `total` or more."""
    step = 1
    while step < len(sums):
        step *= 2
    place = 0
    while step:
        if place + step < len(sums) and sums[place + step] < total:
            place += step
            total -= sums[place]
        step //= 2
    return place
