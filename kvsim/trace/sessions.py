"""A trace's sessions as a population: their timeline, their lengths, and the clock that they share."""

import heapq
from typing import NamedTuple

import numpy as np

from kvsim.spec import IDLE_TIMEOUT_S
from kvsim.trace.columns import order_within, run_numbers, run_starts
from kvsim.trace.trace import Trace, once_per_trace
from kvsim_kernels.jit import Floats, Ints

_LEAST_TURN_S = 1.0  # so that requests recorded without times still take some


class Timeline(NamedTuple):
    """The sessions end to end, each with its requests by start. File order and names have no effect."""

    request: Ints
    first: Ints  # in `request`: for each session, and one more entry
    session: Ints  # for each session, its number in the trace
    gap_s: Floats  # for each request: from the start of the one before, at most the timeout; 0 for a first
    slot_s: Floats  # for each request: the time that it stands for, which is never 0

    @property
    def length_s(self) -> Floats:
        """For each session."""
        return np.add.reduceat(self.slot_s, self.first[:-1])


@once_per_trace
def session_of_requests(trace: Trace) -> Ints:
    """-1 where the trace marks no sessions."""
    return run_numbers(trace._sessions.first_request) if trace._sessions else np.full(len(trace), -1)


def _content_ranks(trace: Trace) -> Ints:
    """For each session, its place in an order that only its requests decide."""
    assert trace._sessions
    requests, first = trace._requests, trace._sessions.first_request
    session = session_of_requests(trace)
    position = np.arange(len(trace)) - first[session] + 1
    elapsed_ms = np.rint((requests.start_s - requests.start_s[first[session]]) * 1000)
    columns = (elapsed_ms, requests.output_tokens, requests.input_tokens)
    keys = [np.bincount(session, column * position, len(first) - 1) for column in columns]
    return np.argsort(np.lexsort(keys))


@once_per_trace
def timeline(trace: Trace, idle_timeout_s: float) -> Timeline:
    requests, session = trace._requests, session_of_requests(trace)
    request = order_within(_content_ranks(trace)[session], requests.start_s)
    first = run_starts(session[request])
    gap_s = np.minimum(np.diff(requests.start_s[request], prepend=0.0), idle_timeout_s)
    gap_s[first[:-1]] = 0.0
    slot_s = gap_s.copy()
    slot_s[first[:-1]] = np.minimum(requests.api_time_s[request[first[1:] - 1]], idle_timeout_s)
    return Timeline(request, first, session[request[first[:-1]]], gap_s, np.maximum(slot_s, _LEAST_TURN_S))


def interleaved_order(trace: Trace, lanes: int) -> Ints:
    """The requests by time, when each session plays once, in a fixed shuffle, on the first lane to be free."""
    line = timeline(trace, IDLE_TIMEOUT_S)
    length_s, session = line.length_s, run_numbers(line.first)
    opening_s, free_s = np.zeros(len(length_s)), [0.0] * lanes
    for at in np.random.default_rng(0).permutation(len(length_s)).tolist():
        opening_s[at] = heapq.heapreplace(free_s, free_s[0] + length_s[at])
    clock_s = np.cumsum(line.slot_s)
    return line.request[np.argsort(clock_s + (opening_s - clock_s[line.first[:-1]])[session], kind="stable")]


@once_per_trace
def has_one_clock(trace: Trace) -> bool:
    """Whether timestamps say when sessions, or lone requests, arrive. With a clock each, most start together."""
    start_s = trace._requests.start_s
    if not trace._sessions:
        return bool(np.ptp(start_s) > 0)
    if not trace._global_ids:  # times are as local as ids, even where a session's first request is not at 0
        return False
    opening_s = np.minimum.reduceat(start_s, run_starts(session_of_requests(trace))[:-1])
    return bool(np.median(opening_s) > opening_s.min())
