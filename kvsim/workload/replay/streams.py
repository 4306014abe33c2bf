"""From sessions to streams: strictly sequential lists of turns, with the root turns that spawn and join them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.chains import path_members
from kvsim.trace.columns import offsets_of, order_within, ranges, run_heads, run_numbers, run_starts
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Trace, once_per_trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.replay.spawns import Child, SpawnSearch, find_spawns_and_joins
from kvsim_kernels.replay.split import Call, Split, Thread, split_scopes


@dataclass(frozen=True, eq=False)
class Streams:
    """Session after session: the root, the other top-level streams, then each group's, its main one first.

    Groups that no root turn precedes are left out, as the harness leaves them out.
    """

    request: Ints  # for each turn, as is the next
    stream: Ints
    first_turn: Ints  # for each stream, and one more entry
    # For each stream.
    session: Ints
    group: Ints  # -1 at the top level
    anchor: Ints  # the first request with ids on the main stream of its scope, an opening side call apart
    spawn_turn: Ints  # -1 for a root
    join_turn: Ints  # -1 for a root, and for a child that runs in the background

    @cached_property
    def first_stream(self) -> Ints:
        """For each session that has any, and one more entry."""
        return run_starts(self.session)

    @cached_property
    def scope_starts(self) -> Ints:
        """The first stream of each top level and of each group, and one more entry."""
        return run_starts(self.session, self.group)


def _split(trace: Trace) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    """The requests in turn order, each stream's first turn, and which turns are opening side calls."""
    requests, session = trace._requests, session_of_requests(trace)
    by_time = order_within(session, requests.group, requests.start_s)
    scope_starts = run_starts(session[by_time], requests.group[by_time])
    scope = run_numbers(scope_starts)
    calls = Table(Call, len(trace))
    calls.array["request"] = by_time
    calls.array["model"] = requests.model[by_time]
    calls.array["start_s"] = requests.start_s[by_time]
    calls.array["end_s"] = (requests.start_s + requests.api_time_s)[by_time]
    calls.array["top_level"] = requests.group[by_time] < 0
    calls.array["rank"] = np.arange(len(trace))
    firsts, ends = scope_starts[:-1], scope_starts[1:]
    if trace._global_ids:
        # The formats with global ids and no latencies record conversations, whose turns never overlap.
        timed = np.add.reduceat(requests.api_time_s[by_time], firsts) > 0
        firsts, ends = firsts[timed], ends[timed]
    split = Split(
        **path_members(trace),
        calls=calls,
        in_file_order=order_within(scope, by_time),
        threads=Table(Thread, limits.MAX_SESSION_CONTEXTS),
    )
    if (done := split_scopes(split, firsts, ends)) < len(firsts):
        assert trace._sessions
        raise InputError(
            f"{trace.name}, session {trace._sessions.id[session[by_time[firsts[done]]]]!r}: over "
            f"{limits.MAX_SESSION_CONTEXTS:,} of its requests continue no earlier one, which is the limit. "
            "Divide it into several sessions."
        )
    order = order_within(scope, calls.array["stream"], calls.array["rank"])
    return by_time[order], run_starts(scope, calls.array["stream"][order]), calls.array["is_side_call"][order]


def _spawns_and_joins(trace: Trace, request: Ints, first_turn: Ints) -> tuple[Ints, Ints]:
    """Each stream's spawn turn and join turn."""
    requests, groups = trace._requests, trace._groups
    head = request[first_turn[:-1]]
    session, group = session_of_requests(trace)[head], requests.group[head]
    root = run_heads(run_starts(session))
    end_s = np.maximum.reduceat((requests.start_s + requests.api_time_s)[request], first_turn[:-1])
    grouped = np.flatnonzero(group >= 0)
    group_end_s = np.full(len(groups.outer), -np.inf)
    np.maximum.at(group_end_s, group[grouped], end_s[grouped])
    group_end_s = np.where(np.isnan(groups.duration_s), group_end_s, groups.start_s + groups.duration_s)
    end_s[grouped] = group_end_s[group[grouped]]

    child = np.flatnonzero(root != np.arange(len(root)))
    children = Table(Child, len(child))
    children.array["root_first_turn"] = first_turn[root[child]]
    children.array["root_end_turn"] = first_turn[root[child] + 1]
    children.array["outer"] = requests.outer[head[child]]
    children.array["end_s"] = end_s[child]
    find_spawns_and_joins(
        SpawnSearch(children=children, outer=requests.outer[request], start_s=requests.start_s[request])
    )
    spawn, join = children.array["spawn_turn"], children.array["join_turn"]
    spawn = np.where((spawn < 0) & (group[child] < 0), children.array["root_first_turn"], spawn)
    spawn_turn, join_turn = np.full((2, len(root)), -1)
    spawn_turn[child] = spawn
    # The harness refuses a session in which a child is joined before it is spawned.
    join_turn[child] = np.where(join > spawn, join, -1)
    return spawn_turn, join_turn


def _spawnable(trace: Trace, request: Ints, first_turn: Ints) -> NDArray[np.bool_]:
    """For each stream, whether it is at the top level or comes after a root turn in the file."""
    requests, head = trace._requests, request[first_turn[:-1]]
    root = run_heads(run_starts(session_of_requests(trace)[head]))
    outer = np.minimum.reduceat(requests.outer[request], first_turn[:-1])
    top_level = requests.group[head] < 0
    return top_level | (top_level[root] & (outer[root] < outer))


@once_per_trace
def split_streams(trace: Trace) -> Streams:
    """The streams of a trace that marks sessions."""
    request, first_turn, is_side_call = _split(trace)
    kept = _spawnable(trace, request, first_turn)
    lengths = np.diff(first_turn)[kept]
    turns = ranges(first_turn[:-1][kept], lengths)
    request, is_side_call, first_turn = request[turns], is_side_call[turns], offsets_of(lengths)

    head = request[first_turn[:-1]]
    session, group = session_of_requests(trace)[head], trace._requests.group[head]
    scope_starts = run_starts(session, group)
    unfit = is_side_call | (trace._requests.listed_blocks[request] == 0)
    ranked = np.minimum.reduceat(
        np.arange(len(request)) + unfit * len(request), first_turn[scope_starts[:-1]]
    )
    anchor = request[ranked % max(len(request), 1)][run_numbers(scope_starts)]
    spawn_turn, join_turn = _spawns_and_joins(trace, request, first_turn)
    return Streams(
        request, run_numbers(first_turn), first_turn, session, group, anchor, spawn_turn, join_turn
    )


@once_per_trace
def with_orphans_adopted(trace: Trace) -> Trace | None:
    """The trace with the groups that `split_streams` leaves out moved to the top level. None if it has none."""
    group, played = np.full(len(trace), -1), split_streams(trace).request
    if len(played) == len(trace):
        return None
    group[played] = trace._requests.group[played]
    return replace(trace, _requests=replace(trace._requests, group=group))


@once_per_trace
def stream_of_requests(trace: Trace) -> Ints:
    """A request that is on no stream gets a number of its own."""
    stream = np.arange(len(trace))
    if trace._sessions:
        streams = split_streams(trace)
        stream += len(streams.session)
        stream[streams.request] = streams.stream
    return stream
