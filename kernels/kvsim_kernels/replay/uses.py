"""Links the uses of a chain, so that a search for one that reaches far skips those that do not."""

from kvsim_kernels.jit import Ints, entry


@entry
def link_longer(reach: Ints, first: Ints, longer: Ints) -> None:
    """For each use, the next of its list that reaches further, or the list's end. `first` ends with one more entry."""
    for list_id in range(len(first) - 1):
        end = first[list_id + 1]
        for use in range(end - 1, first[list_id] - 1, -1):
            other = use + 1
            while other < end and reach[other] <= reach[use]:
                other = longer[other]
            longer[use] = other
