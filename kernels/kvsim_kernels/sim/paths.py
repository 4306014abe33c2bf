"""A request's path through the prefix tree. An engine block belongs to the chain of its last token."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.drivers.send import Send
from kvsim_kernels.sim.state import Core, Segment

ENDLESS = 2**31 - 1  # the end of a request's own segment


@kernel
def segment(s: Core, slot: int, index: int) -> Segment:
    return s.segments[slot * s.run.max_depth + index]


@kernel
def segment_start(s: Core, slot: int, index: int) -> int:
    return segment(s, slot, index - 1).end if index > 0 else 0


@kernel
def segment_before(s: Core, slot: int, position: int) -> int:
    """The index of the segment that holds token `position - 1`."""
    index = s.requests[slot].depth - 1
    while index > 0 and segment(s, slot, index - 1).end >= position:
        index -= 1
    return index


@kernel
def key_before(s: Core, slot: int, position: int) -> int:
    """The key that, with `position`, names the request's first `position` tokens."""
    return segment(s, slot, segment_before(s, slot, position)).key


@kernel
def _append(s: Core, slot: int, key: int, end: int) -> None:
    request = s.requests[slot]
    segment(s, slot, request.depth).key = key
    segment(s, slot, request.depth).end = end
    request.depth += 1


@kernel
def lay_path(s: Core, slot: int, send: Send, lookahead: int) -> None:
    """Keys are `play * chains + chain`, with play 0 for what all plays share, and negative for its own."""
    request = s.requests[slot]
    request.depth = 0
    _append(s, slot, -1 - request.row, ENDLESS)
    chain, end = send.leaf, min(send.hashed_tokens, send.prompt_tokens)
    while chain >= 0:
        start = s.chain_start[chain]
        own_from = max(start, send.shared_tokens)
        if end > max(own_from, lookahead):
            _append(s, slot, send.play * len(s.chain_start) + chain, end - lookahead)
        end = min(end, own_from)
        if end > max(start, lookahead):
            _append(s, slot, chain, end - lookahead)
        chain, end = s.chain_parent[chain], min(end, start)
    for index in range(request.depth // 2):
        low, high = segment(s, slot, index), segment(s, slot, request.depth - 1 - index)
        low.key, high.key = high.key, low.key
        low.end, high.end = high.end, low.end


@kernel
def copy_path(s: Core, source: int, slot: int) -> None:
    s.requests[slot].depth = 0
    for index in range(s.requests[source].depth):
        _append(s, slot, segment(s, source, index).key, segment(s, source, index).end)


@kernel
def common_prefix(s: Core, slot: int, other: int) -> int:
    """How many tokens two requests' prompts have in common."""
    tokens = 0
    for index in range(min(s.requests[slot].depth, s.requests[other].depth) - 1):
        ours, theirs = segment(s, slot, index), segment(s, other, index)
        if ours.key != theirs.key:
            break
        tokens = min(ours.end, theirs.end)
        if ours.end != theirs.end:
            break
    return tokens
