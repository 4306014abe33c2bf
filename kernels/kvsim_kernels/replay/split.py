"""Splits the requests of one scope (a session's top level, or a subagent group) into sequential streams.

Requests that extend one another form conversation *threads*. A thread that starts where another stopped for good is the
same agent after an edit of its context, so the two are joined. The threads that remain are the streams.
"""

from kvsim_kernels.jit import Ints, Record, Table, entry, kernel
from kvsim_kernels.replay.paths import Paths, common_blocks, mark, unmark

TOLERANCE_S = 1e-6
_STALE_S = 3600.0  # after this pause, only a thread that shares half of the context continues it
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
    is_side_call: bool  # an opening call that has nothing to do with the rest
    # Scratch.
    next: int
    tip_of: int  # the thread whose latest call with ids this is
    first_fork: int


class Thread(Record):
    head: int
    last: int
    tip: int
    shared_blocks: int  # with its origin, the call that it forks from
    next_fork: int
    joined: bool


class Split(Paths):
    calls: Table[Call]  # scope after scope, in time order
    in_file_order: Ints  # indices of calls
    threads: Table[Thread]


@kernel
def _opens_with_side_call(s: Split, first: int, end: int) -> bool:
    opening = s.calls[first].request
    for index in range(first + 1, end):
        if common_blocks(s, opening, s.calls[index].request):
            return False
    return end - first > 1 and s.blocks[opening] > 0


@kernel
def _extended_thread(s: Split, call: Call, threads: int) -> int:
    """The thread with the longest tip that `call` continues in full."""
    best, best_blocks = _NONE, 0
    mark(s, call.request)
    for index in range(threads):
        tip = s.calls[s.threads[index].tip]
        blocks = s.blocks[tip.request]
        is_prefix = best_blocks < blocks <= s.reach[s.leaf[tip.request]]
        if is_prefix and tip.model == call.model and tip.end_s <= call.start_s + TOLERANCE_S:
            best, best_blocks = index, blocks
    unmark(s, call.request)
    return best


@kernel
def _add_fork(s: Split, thread: int, origin: int, shared_blocks: int) -> None:
    s.threads[thread].shared_blocks = shared_blocks
    if shared_blocks:
        s.threads[thread].next_fork = s.calls[origin].first_fork
        s.calls[origin].first_fork = thread


@kernel
def _find_origin(s: Split, request: int, thread: int) -> None:
    origin, best_shared, best_blocks = _NONE, 0, 0
    for index in range(thread):
        tip = s.threads[index].tip
        shared, blocks = common_blocks(s, request, s.calls[tip].request), s.blocks[s.calls[tip].request]
        if shared > best_shared or (shared == best_shared and blocks > best_blocks):
            origin, best_shared, best_blocks = tip, shared, blocks
    _add_fork(s, thread, origin, best_shared)


@kernel
def _append(s: Split, index: int, head: int, last: int, tip: int) -> None:
    """Add the linked calls from `head` to `last` to a thread."""
    thread = s.threads[index]
    if thread.head == _NONE:
        thread.head = head
    else:
        s.calls[thread.last].next = head
    thread.last = last
    if tip != _NONE:
        if thread.tip != _NONE:
            s.calls[thread.tip].tip_of = _NONE
        thread.tip = tip
        s.calls[tip].tip_of = index


@kernel
def _clear(thread: Thread) -> None:
    thread.head = thread.tip = _NONE
    thread.joined = False


@kernel
def _grow(s: Split, first: int, end: int) -> int:
    """Returns the number of threads, or 0 if there is no room for them."""
    _clear(s.threads[0])
    threads = 1
    for index in range(first, end):
        call = s.calls[index]
        has_ids = s.blocks[call.request] > 0
        thread = _extended_thread(s, call, threads) if has_ids and s.threads[0].tip != _NONE else 0
        if thread == _NONE:
            if threads == len(s.threads):
                return 0
            thread = threads
            threads += 1
            _clear(s.threads[thread])
            _find_origin(s, call.request, thread)
        _append(s, thread, index, index, index if has_ids else _NONE)
    return threads


@kernel
def _continuation(s: Split, origin: Call) -> int:
    best, best_shared = _NONE, 0
    index = origin.first_fork
    while index != _NONE:
        shared, head = s.threads[index].shared_blocks, s.calls[s.threads[index].head]
        follows = head.model == origin.model and origin.end_s <= head.start_s + TOLERANCE_S
        stale = head.start_s - origin.end_s > _STALE_S and 2 * shared < s.blocks[origin.request]
        if follows and not stale and (shared > best_shared or (shared == best_shared and index < best)):
            best, best_shared = index, shared
        index = s.threads[index].next_fork
    return best


@kernel
def _splice(s: Split, origin: Call) -> int:
    """Continue the thread that ends at `origin`. Returns its new tip, if that inherited any fork."""
    chosen = _NONE if origin.tip_of == _NONE else _continuation(s, origin)
    if chosen == _NONE:
        return _NONE
    continuation = s.threads[chosen]
    continuation.joined = True
    _append(s, origin.tip_of, continuation.head, continuation.last, continuation.tip)
    new_origin = _NONE
    index = origin.first_fork
    while index != _NONE:
        fork = s.threads[index]
        following = fork.next_fork
        shared = common_blocks(s, s.calls[continuation.tip].request, s.calls[fork.head].request)
        if shared and index != chosen:
            _add_fork(s, index, continuation.tip, shared)
            new_origin = continuation.tip
        index = following
    return new_origin


@kernel
def _number(s: Split, first: int, threads: int) -> None:
    streams = 0
    for index in range(threads):
        streams += not s.threads[index].joined
    main_in_time_order = s.calls[first].is_side_call or (streams == 1 and s.calls[first].top_level)
    for index in range(1 if main_in_time_order else 0, threads):
        at, rank = _NONE if s.threads[index].joined else s.threads[index].head, 0
        while at != _NONE:
            call = s.calls[at]
            call.stream, call.rank = index, rank
            at, rank = call.next, rank + 1


@entry
def split_scopes(s: Split, firsts: Ints, ends: Ints) -> int:
    """Split each range of calls. They arrive in stream 0, ranked by time, and stay so outside the ranges.

    Returns the number of ranges done: it stops at one that has too many threads.
    """
    for scope in range(len(firsts)):
        first, end = firsts[scope], ends[scope]
        for index in range(first, end):
            call = s.calls[index]
            call.next = call.tip_of = call.first_fork = _NONE
        s.calls[first].is_side_call = _opens_with_side_call(s, first, end)
        threads = _grow(s, first + s.calls[first].is_side_call, end)
        if threads == 0:
            return scope
        for index in range(first, end):
            origin = s.in_file_order[index]
            visited = s.calls[origin].request
            # A tip later in the file has its turn still to come.
            while origin != _NONE and s.calls[origin].request <= visited:
                origin = _splice(s, s.calls[origin])
        _number(s, first, threads)
    return len(firsts)
