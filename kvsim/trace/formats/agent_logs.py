"""What agents' logs share: model calls with token counts and the provider's cache hits, but no hashes.

A log's rows have `session`, `agent`, `call` (equal for copies of one call), `model`, `start_ms`, `time_ms` (the
end), `input_tokens`, `output_tokens` and `cached_tokens`.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import in_order_of_appearance, offsets_of, run_numbers
from kvsim.trace.formats.base import Arranged, Columns, into_sessions, prompts, take
from kvsim.trace.formats.block_size import settle_block_size
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT
from kvsim_kernels.jit import Ints

_BLOCK_SIZE = 64
_CACHE_LIFE_MS = 300_000  # the least for which providers keep a prefix
_SLACK_TOKENS = 128  # providers cache up to a mark or a block's end, a little short of the prompt's
_LOOK_BACK = 64  # calls
_NOTABLE_SHARE = 0.005

Runs = list[tuple[int, int]]  # the first id and the length of each


def _distinct_calls(rows: Columns, context: ReadContext) -> tuple[Columns, Ints]:
    """Each call once, in order of time, as its earliest copy has it. Also gives each row's call."""
    names = np.array([context.labels.texts[code] for code in rows["session"]])
    keys = (names, rows["agent"] != ABSENT, rows["start_ms"])
    order = np.lexsort(keys)
    numbers, first_rows = in_order_of_appearance(rows["call"][order])
    call = np.empty_like(numbers)
    call[order] = numbers
    calls = take(rows, order[first_rows])
    for name in ("input_tokens", "output_tokens", "cached_tokens"):
        np.maximum.at(calls[name], call, rows[name])
    is_original = np.logical_and.reduce(
        [rows[name] == calls[name][call] for name in ("file", "session", "agent")]
    )
    np.maximum.at(calls["time_ms"], call[is_original], rows["time_ms"][is_original])
    return calls, call


def _link(rows: Columns, call: Ints, calls: Columns) -> list[int]:
    """For each call, the one that its agent made before, or -1.

    A resumed session has a name of its own, but goes on from another's calls. `calls` gets one name for both.
    """
    previous = [-1] * len(calls["call"])
    order = np.lexsort((call, rows["agent"], rows["session"]))
    owners = list(zip(calls["session"].tolist(), calls["agent"].tolist(), strict=True))
    latest: dict[tuple[int, int], int] = {}
    for session, agent, at in zip(
        rows["session"][order].tolist(), rows["agent"][order].tolist(), call[order].tolist(), strict=True
    ):
        if owners[at] == (session, agent) and latest.get((session, agent)) != at:
            previous[at] = latest.get((session, agent), -1)
        latest[session, agent] = at
    # Without copies, it shows in one file by a hit on the whole of the call before.
    for row in np.flatnonzero((np.diff(rows["file"]) == 0) & (np.diff(rows["session"]) != 0)):
        before, at = call[row : row + 2].tolist()
        missed = calls["input_tokens"][before] - calls["cached_tokens"][at]
        if previous[at] < 0 and before < at and calls["cached_tokens"][at] and 0 <= missed <= _SLACK_TOKENS:
            previous[at] = before
    origin: dict[int, int] = {}
    for (session, agent), before in zip(owners, previous, strict=True):
        resumes = before >= 0 and agent == ABSENT
        origin.setdefault(session, origin[owners[before][0]] if resumes else session)
    calls["session"] = np.array([origin[session] for session, _ in owners], np.int64)
    return previous


def _line(at: int, earlier: list[int]) -> Iterator[int]:
    while (at := earlier[at]) >= 0:
        yield at


class _Reuse:
    """Finds the earlier prompt that each one begins with, and how much of it."""

    def __init__(self, calls: Columns, previous: list[int]) -> None:
        self._tokens, self._cached, self._start_ms, self._model, session = (
            calls[name].tolist() for name in ("input_tokens", "cached_tokens", "start_ms", "model", "session")
        )
        self._previous, self._source = previous, [-1] * len(previous)
        latest: dict[int, int] = {}
        self._previous_in_session = []
        for at, name in enumerate(session):
            self._previous_in_session.append(latest.get(name, -1))
            latest[name] = at
        # A server that reports no hit at all says nothing by a miss.
        self._reports_hits = np.isin(calls["session"], calls["session"][calls["cached_tokens"] > 0]).tolist()

    def of(self, at: int) -> tuple[int, int]:
        """Ask for the calls in their order."""
        self._source[at], shared = max(self._assumed(at), self._logged(at), key=lambda found: found[1])
        return self._source[at], min(shared, self._tokens[at])

    def _logged(self, at: int) -> tuple[int, int]:
        """What the provider found in its cache, which is the least that was reused."""
        tokens, cached = self._tokens, self._cached[at]
        line = _line(at, self._previous if self._previous[at] >= 0 else self._previous_in_session)
        earlier = [each for each in islice(line, _LOOK_BACK) if self._model[each] == self._model[at]]
        if not cached or not earlier:
            return -1, 0
        whole = (each for each in earlier if 0 <= tokens[each] - cached <= _SLACK_TOKENS)
        if (source := next(whole, -1)) >= 0 and tokens[source] <= tokens[at]:
            return source, tokens[source]
        source = max(earlier, key=lambda each: min(tokens[each], cached))
        return source, min(cached, tokens[source])

    def _assumed(self, at: int) -> tuple[int, int]:
        """What the lengths suggest, where the provider may have lost a prefix that was sent again."""
        tokens, before = self._tokens, self._previous[at]
        if before < 0:
            return -1, 0
        is_blind = (
            not self._reports_hits[at]
            or self._start_ms[at] - self._start_ms[before] > _CACHE_LIFE_MS
            or self._model[at] != self._model[before]
        )
        if tokens[at] >= tokens[before]:
            return (before, tokens[before]) if is_blind or not self._cached[at] else (-1, 0)
        if is_blind and 2 * tokens[at] > tokens[before]:  # its end was trimmed; a compaction leaves far less
            for each in islice(_line(before, self._source), _LOOK_BACK):
                if tokens[each] <= tokens[at]:
                    return each, tokens[each]
        return -1, 0


def _block_ids(calls: Columns, previous: list[int], block_size: int) -> IdRuns:
    reuse = _Reuse(calls, previous)
    lists: list[Runs] = []
    unused: set[int] = set()  # the ids that come next after each prompt's last, and that no prompt has yet
    for at, blocks in enumerate((calls["input_tokens"] // block_size).tolist()):
        source, shared_tokens = reuse.of(at)
        runs, left = [], shared_tokens // block_size
        for first_id, length in lists[source] if left else ():
            runs.append((first_id, min(length, left)))
            if not (left := left - runs[-1][1]):
                break
        if new := blocks - shared_tokens // block_size:
            first_id, length = runs.pop() if runs and sum(runs[-1]) in unused else (at << 32, 0)
            unused.discard(first_id + length)
            unused.add(first_id + length + new)
            runs.append((first_id, length + new))
        lists.append(runs)
    first_ids, lengths = np.array([run for runs in lists for run in runs], np.int64).reshape(-1, 2).T
    return IdRuns(offsets_of(np.array([len(runs) for runs in lists], np.int64)), first_ids, lengths)


def arrange_calls(rows: Columns, context: ReadContext) -> Arranged:
    """The rows are in file order. A call may have several."""
    is_empty = ~np.isin(rows["call"], rows["call"][rows["input_tokens"] > 0])
    context.note_count("calls left out for having no prompt tokens", len(np.unique(rows["call"][is_empty])))
    rows = take(rows, ~is_empty)
    if is_empty.all():
        return Arranged(rows)
    calls, call = _distinct_calls(rows, context)
    previous = _link(rows, call, calls)
    block_size = context.block_size or _BLOCK_SIZE
    session, first_rows = in_order_of_appearance(calls["session"])
    calls |= prompts(_block_ids(calls, previous, block_size), context, scope=session)
    del calls["id_runs"]
    calls["start_s"] = (calls["start_ms"] - calls["start_ms"][first_rows][session]) / 1000
    calls["api_time_s"] = (calls["time_ms"] - calls["start_ms"]) / 1000
    calls["block_size"] = np.full(len(session), block_size)
    return into_sessions(calls, context, global_ids=False)


def assume_reuse(arranged: Arranged, context: ReadContext) -> None:
    """Give sessions that have no ids at all the reuse of a log, which may report hits as `cached_tokens`."""
    columns, sessions = arranged.columns, arranged.sessions
    if columns["listed_blocks"].any():
        return
    zeros = np.zeros(len(columns["file"]), np.int64)
    previous, cached = zeros - 1, columns.get("cached_tokens", zeros)
    if sessions:
        session = run_numbers(sessions.first_request)
        order = np.lexsort((columns["group"], session))
        follows = (np.diff(session[order]) == 0) & (np.diff(columns["group"][order]) == 0)
        previous[order[1:][follows]] = order[:-1][follows]
    if (share := cached[previous < 0].sum() / max(columns["input_tokens"].sum(), 1)) >= _NOTABLE_SHARE:
        context.notes.append(
            f"it logs {share:.0%} of its prompt tokens as hits in first turns and lone requests. With no hash ids "
            "to say what those shared, they are replayed as misses"
        )
    if (previous < 0).all():
        return
    calls = {"model": zeros, **columns, "session": session, "cached_tokens": cached}
    calls["start_ms"] = columns["start_s"] * 1000
    block_size = settle_block_size(columns, _BLOCK_SIZE, context)
    columns |= prompts(_block_ids(calls, previous.tolist(), block_size), context)
    columns["block_size"] = np.full(len(session), block_size)
    rule = "to extend the one before, unless it is much shorter"
    context.notes.append(
        f"it has no hash ids, so a turn is taken {'to reuse at least its logged hit' if cached.any() else rule}"
    )
