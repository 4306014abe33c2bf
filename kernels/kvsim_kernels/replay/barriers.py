"""Finds the requests on other streams that a turn has to wait for.

Those are each other stream's latest request that had ended when the turn started. Two kinds are implied and left
out, which keeps the lists short: one that had ended before another of them started, and one that had ended
before an earlier turn of the same stream started.
"""

from kvsim_kernels.jit import Floats, Ints, State, entry, kernel


class Barriers(State):
    start_ms: Floats  # for each turn, as are the next three
    end_ms: Floats
    stream: Ints
    ended: Ints  # scratch: the entries of `by_end` up to here had ended when it started
    by_start: Ints  # turns, scope after scope
    by_end: Ints  # likewise, and in a tie by start
    scope_starts: Ints
    listed_for: Ints  # scratch, for each stream: 1 + the latest turn that met it
    waiter: Ints  # the result: pairs of turns
    awaited: Ints


@kernel
def _count_ended(s: Barriers, first: int, end: int) -> None:
    ended = first
    for at in range(first, end):
        now_ms = s.start_ms[s.by_start[at]]
        while ended < end and s.end_ms[s.by_end[ended]] <= now_ms and s.start_ms[s.by_end[ended]] < now_ms:
            ended += 1
        s.ended[s.by_start[at]] = ended


@kernel
def _list(s: Barriers, turn: int, known: int, pairs: int) -> int:
    s.listed_for[s.stream[turn]] = turn + 1
    latest_start_ms = -1e300
    for at in range(s.ended[turn] - 1, known - 1, -1):
        other = s.by_end[at]
        if s.end_ms[other] <= latest_start_ms and s.start_ms[other] < latest_start_ms:
            break
        if s.listed_for[s.stream[other]] != turn + 1:
            s.listed_for[s.stream[other]] = turn + 1
            latest_start_ms = max(latest_start_ms, s.start_ms[other])
            if pairs < len(s.waiter):
                s.waiter[pairs], s.awaited[pairs] = turn, other
            pairs += 1
    return pairs


@entry
def find_barriers(s: Barriers) -> int:
    """Returns the number of pairs, and stores as many as there is room for."""
    pairs = 0
    for scope in range(len(s.scope_starts) - 1):
        first, end = s.scope_starts[scope], s.scope_starts[scope + 1]
        _count_ended(s, first, end)
        known = first
        for turn in range(first, end):
            if turn > first and s.stream[turn] != s.stream[turn - 1]:
                known = first
            pairs = _list(s, turn, known, pairs)
            known = max(known, s.ended[turn])
    return pairs
