"""Finds each reuse of an extent, and its depth in the LRU stack.

A request touches its blocks from tail to head. The blocks that it was the last to touch are therefore always one
range of its prompt, and lie together in the stack, so counting them by request gives every depth.
"""

from kvsim_kernels.curve.sums import add
from kvsim_kernels.jit import Int32, Ints, Record, State, Table, entry, kernel


class Reuse(Record):
    """Blocks `start` to `stop` of a prompt. An LRU cache of C blocks holds those below C - `others`."""

    request: Int32
    previous: Int32  # the request that last touched them
    start: Int32
    stop: Int32
    others: int  # blocks outside this prompt that were touched since


class Touch(Record):
    """A request's pass along one chain. A chain keeps those that still show: newest and shortest first."""

    request: Int32
    stop: Int32
    older: Int32


class Stack(State):
    chain_parent: Ints
    chain_start: Ints  # blocks, like every position here
    leaf: Ints  # for each request
    blocks: Ints
    newest_touch: Ints  # for each chain; 0 for none
    touches: Table[Touch]  # room for one for each chain of each prompt, after an unused first
    path: Ints  # room for the longest
    last_touched: Ints  # sums of blocks by the request that last touched them
    reuses: Table[Reuse]  # room for two for each touch


@entry
def find_reuses(s: Stack) -> int:
    """Fill `reuses`, in order of request and position. Returns their number."""
    reuses, touches = 0, 0
    for request in range(len(s.leaf)):
        depth = _trace_path(s, s.leaf[request])
        for level in range(depth - 1, -1, -1):
            chain = s.path[level]
            start = s.chain_start[chain]
            stop = s.chain_start[s.path[level - 1]] if level else s.blocks[request]
            older, hidden = s.newest_touch[chain], 0
            while older and start < stop:
                touch, reuse = s.touches[older], s.reuses[reuses]
                reuse.request, reuse.previous = request, touch.request
                reuse.start, reuse.stop = start, min(touch.stop, stop)
                reuse.others = add(s.last_touched, touch.request, start - reuse.stop)
                reuses += 1
                start = reuse.stop
                if touch.stop <= stop:
                    older, hidden = touch.older, older
            if not hidden:
                touches += 1
            newest = hidden or touches
            touch = s.touches[newest]
            touch.request, touch.stop, touch.older = request, stop, older
            s.newest_touch[chain] = newest
        add(s.last_touched, request, s.blocks[request])
    return reuses


@kernel
def _trace_path(s: Stack, chain: int) -> int:
    depth = 0
    while chain >= 0:
        s.path[depth] = chain
        chain = s.chain_parent[chain]
        depth += 1
    return depth
