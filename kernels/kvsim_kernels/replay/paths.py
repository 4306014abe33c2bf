"""Comparisons between the id lists of requests, made on the chains of their prefix tree."""

from kvsim_kernels.jit import Ints, State, entry, kernel


class Paths(State):
    """All positions and lengths are in blocks."""

    parent: Ints  # for each chain, as are the next two
    start: Ints
    reach: Ints  # scratch, zero at first: how far along the chain the marked requests go
    leaf: Ints  # for each request, as is the next
    blocks: Ints


@kernel
def common_blocks(paths: Paths, first: int, second: int) -> int:
    """How many leading ids two requests share."""
    chain, other = paths.leaf[first], paths.leaf[second]
    common = min(paths.blocks[first], paths.blocks[second])
    while chain != other:
        if chain < other:
            chain, other = other, chain
        common = min(common, paths.start[chain])
        chain = paths.parent[chain]
    return common


@kernel
def mark(paths: Paths, request: int) -> None:
    chain, end = paths.leaf[request], paths.blocks[request]
    while chain >= 0 and paths.reach[chain] < end:
        paths.reach[chain] = end
        chain, end = paths.parent[chain], paths.start[chain]


@kernel
def unmark(paths: Paths, request: int) -> None:
    """Undo `mark`, where it marked only this request."""
    chain = paths.leaf[request]
    while chain >= 0:
        paths.reach[chain] = 0
        chain = paths.parent[chain]


@entry
def compare_pairs(paths: Paths, first: Ints, second: Ints, common: Ints) -> None:
    for pair in range(len(common)):
        common[pair] = common_blocks(paths, first[pair], second[pair])


@entry
def count_seen(paths: Paths, order: Ints, batch_starts: Ints, seen: Ints) -> None:
    """For each request in `order`, how many of its leading ids a request of an earlier batch listed."""
    for batch in range(len(batch_starts) - 1):
        for at in range(batch_starts[batch], batch_starts[batch + 1]):
            chain, end = paths.leaf[order[at]], paths.blocks[order[at]]
            while chain >= 0 and paths.reach[chain] == 0:
                chain, end = paths.parent[chain], paths.start[chain]
            seen[order[at]] = min(end, paths.reach[chain]) if chain >= 0 else 0
        for at in range(batch_starts[batch], batch_starts[batch + 1]):
            mark(paths, order[at])
