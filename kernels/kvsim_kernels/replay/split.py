"""Splits the requests of one scope (a session's top level, or a subagent group) into sequential streams.

Requests that extend one another form *strands*. A strand that starts where another stopped for good is the
same agent after an edit of its context, so the two are joined. The strands that remain are the streams.
"""

from kvsim_kernels.jit import Ints, Record, Table, entry, kernel
from kvsim_kernels.replay.paths import Paths, common_blocks, mark, unmark

TOLERANCE_S = 1e-6
_STALE_S = 3600.0  # after this pause, only a strand that shares half of the context continues it
_NONE = -1


class Call(Record):
    request: int
    model: int
    start_s: float
    end_s: float
    top_level: bool
    # The result. A stream is its calls in order of rank, and stream 0 is the main one.
    stream: int
    rank: int
    aside: bool  # an opening call that has nothing to do with the rest
    # Scratch.
    next: int
    tip_of: int  # the strand whose latest call with ids this is
    first_offshoot: int


class Strand(Record):
    head: int
    last: int
    tip: int
    shared_blocks: int  # with its origin, the call that it shoots off from
    next_offshoot: int
    joined: bool


class Split(Paths):
    calls: Table[Call]  # scope after scope, in time order
    in_file_order: Ints  # indices of calls
    strands: Table[Strand]


@kernel
def _opens_aside(s: Split, first: int, end: int) -> bool:
    opening = s.calls[first].request
    for index in range(first + 1, end):
        if common_blocks(s, opening, s.calls[index].request):
            return False
    return end - first > 1 and s.blocks[opening] > 0


@kernel
def _extended_strand(s: Split, call: Call, strands: int) -> int:
    """The strand with the longest tip that `call` continues in full."""
    best, best_blocks = _NONE, 0
    mark(s, call.request)
    for index in range(strands):
        tip = s.calls[s.strands[index].tip]
        blocks = s.blocks[tip.request]
        is_prefix = best_blocks < blocks <= s.reach[s.leaf[tip.request]]
        if is_prefix and tip.model == call.model and tip.end_s <= call.start_s + TOLERANCE_S:
            best, best_blocks = index, blocks
    unmark(s, call.request)
    return best


@kernel
def _shoot_off(s: Split, strand: int, origin: int, shared_blocks: int) -> None:
    s.strands[strand].shared_blocks = shared_blocks
    if shared_blocks:
        s.strands[strand].next_offshoot = s.calls[origin].first_offshoot
        s.calls[origin].first_offshoot = strand


@kernel
def _find_origin(s: Split, request: int, strand: int) -> None:
    origin, best_shared, best_blocks = _NONE, 0, 0
    for index in range(strand):
        tip = s.strands[index].tip
        shared, blocks = common_blocks(s, request, s.calls[tip].request), s.blocks[s.calls[tip].request]
        if shared > best_shared or (shared == best_shared and blocks > best_blocks):
            origin, best_shared, best_blocks = tip, shared, blocks
    _shoot_off(s, strand, origin, best_shared)


@kernel
def _append(s: Split, index: int, head: int, last: int, tip: int) -> None:
    """Add the linked calls from `head` to `last` to a strand."""
    strand = s.strands[index]
    if strand.head == _NONE:
        strand.head = head
    else:
        s.calls[strand.last].next = head
    strand.last = last
    if tip != _NONE:
        if strand.tip != _NONE:
            s.calls[strand.tip].tip_of = _NONE
        strand.tip = tip
        s.calls[tip].tip_of = index


@kernel
def _clear(strand: Strand) -> None:
    strand.head = strand.tip = _NONE
    strand.joined = False


@kernel
def _grow(s: Split, first: int, end: int) -> int:
    """Returns the number of strands, or 0 if there is no room for them."""
    _clear(s.strands[0])
    strands = 1
    for index in range(first, end):
        call = s.calls[index]
        has_ids = s.blocks[call.request] > 0
        strand = _extended_strand(s, call, strands) if has_ids and s.strands[0].tip != _NONE else 0
        if strand == _NONE:
            if strands == len(s.strands):
                return 0
            strand = strands
            strands += 1
            _clear(s.strands[strand])
            _find_origin(s, call.request, strand)
        _append(s, strand, index, index, index if has_ids else _NONE)
    return strands


@kernel
def _continuation(s: Split, origin: Call) -> int:
    best, best_shared = _NONE, 0
    index = origin.first_offshoot
    while index != _NONE:
        shared, head = s.strands[index].shared_blocks, s.calls[s.strands[index].head]
        follows = head.model == origin.model and origin.end_s <= head.start_s + TOLERANCE_S
        stale = head.start_s - origin.end_s > _STALE_S and 2 * shared < s.blocks[origin.request]
        if follows and not stale and (shared > best_shared or (shared == best_shared and index < best)):
            best, best_shared = index, shared
        index = s.strands[index].next_offshoot
    return best


@kernel
def _mend(s: Split, origin: Call) -> int:
    """Continue the strand that ends at `origin`. Returns its new tip, if that inherited any offshoot."""
    chosen = _NONE if origin.tip_of == _NONE else _continuation(s, origin)
    if chosen == _NONE:
        return _NONE
    sequel = s.strands[chosen]
    sequel.joined = True
    _append(s, origin.tip_of, sequel.head, sequel.last, sequel.tip)
    heir = _NONE
    index = origin.first_offshoot
    while index != _NONE:
        offshoot = s.strands[index]
        following = offshoot.next_offshoot
        shared = common_blocks(s, s.calls[sequel.tip].request, s.calls[offshoot.head].request)
        if shared and index != chosen:
            _shoot_off(s, index, sequel.tip, shared)
            heir = sequel.tip
        index = following
    return heir


@kernel
def _number(s: Split, first: int, strands: int) -> None:
    streams = 0
    for index in range(strands):
        streams += not s.strands[index].joined
    main_in_time_order = s.calls[first].aside or (streams == 1 and s.calls[first].top_level)
    for index in range(1 if main_in_time_order else 0, strands):
        at, rank = _NONE if s.strands[index].joined else s.strands[index].head, 0
        while at != _NONE:
            call = s.calls[at]
            call.stream, call.rank = index, rank
            at, rank = call.next, rank + 1


@entry
def split_scopes(s: Split, firsts: Ints, ends: Ints) -> int:
    """Split each range of calls. They arrive in stream 0, ranked by time, and stay so outside the ranges.

    Returns the number of ranges done: it stops at one that has too many strands.
    """
    for scope in range(len(firsts)):
        first, end = firsts[scope], ends[scope]
        for index in range(first, end):
            call = s.calls[index]
            call.next = call.tip_of = call.first_offshoot = _NONE
        s.calls[first].aside = _opens_aside(s, first, end)
        strands = _grow(s, first + s.calls[first].aside, end)
        if strands == 0:
            return scope
        for index in range(first, end):
            origin = s.in_file_order[index]
            visited = s.calls[origin].request
            # A tip later in the file has its turn still to come.
            while origin != _NONE and s.calls[origin].request <= visited:
                origin = _mend(s, s.calls[origin])
        _number(s, first, strands)
    return len(firsts)
