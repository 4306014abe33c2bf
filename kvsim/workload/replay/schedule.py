"""When the turns of each stream are due: delays, the launch of children, and barriers between streams."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.columns import order_within, run_heads, run_numbers, run_starts
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Trace, once_per_trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.workload.replay.streams import Streams, split_streams
from kvsim_kernels.jit import Floats, Ints
from kvsim_kernels.replay.barriers import Barriers, find_barriers


@dataclass(frozen=True, eq=False)
class ReplaySchedule:
    """Times are float milliseconds, as in the harness, because ties between them decide the barriers."""

    streams: Streams
    # For each turn.
    start_ms: Floats
    delay_ms: Floats  # from the completion of the turn before; meaningless for a stream's first
    # For each stream; meaningless for a root. A branch is the children that are spawned and joined together.
    branch_start_ms: Floats
    launched_on_send: NDArray[np.bool_]  # of its spawn turn; otherwise on that turn's completion
    launch_delay_ms: Floats
    # For each barrier, in order of the turn that waits.
    waiter: Ints
    awaited: Ints


def _cut_gaps(trace: Trace, streams: Streams, max_gap_s: float) -> Floats:
    """The start of each turn, once every gap between neighbouring starts in a session is at most `max_gap_s`."""
    start_s, session = trace._requests.start_s[streams.request], session_of_requests(trace)[streams.request]
    by_time = order_within(session, start_s)
    cut_s = np.cumsum(np.maximum(np.diff(start_s[by_time], prepend=0.0) - max_gap_s, 0.0))
    start_s[by_time] -= cut_s - cut_s[run_heads(run_starts(session))]
    return start_s


def _branch_starts(trace: Trace, streams: Streams, start_s: Floats, max_gap_s: float) -> Floats:
    main = run_heads(streams.scope_starts)
    grouped = streams.group >= 0
    # A group can start before its first call.
    opening = streams.first_turn[main[grouped]]
    lead_s = trace._requests.start_s[streams.request[opening]] - trace._groups.start_s[streams.group[grouped]]
    own_start_s = start_s[streams.first_turn[:-1]]
    own_start_s[grouped] = start_s[opening] - np.minimum(lead_s, max_gap_s)
    order = np.lexsort((own_start_s, grouped, streams.join_turn, streams.spawn_turn))
    branches = run_starts(grouped[order], streams.join_turn[order], streams.spawn_turn[order])
    own_start_s[order] = own_start_s[order[run_heads(branches)]]
    return own_start_s


def _barriers(trace: Trace, streams: Streams, start_ms: Floats, end_ms: Floats) -> tuple[Ints, Ints]:
    scope_starts = streams.first_turn[streams.scope_starts]
    scope = run_numbers(scope_starts)
    search = Barriers(
        start_ms=start_ms,
        end_ms=end_ms,
        stream=streams.stream,
        ended=np.empty(len(scope), np.int64),
        by_start=order_within(scope, start_ms),
        by_end=order_within(scope, end_ms, start_ms),
        scope_starts=scope_starts,
        listed_for=np.zeros(len(streams.session), np.int64),
        waiter=np.empty(0, np.int64),
        awaited=np.empty(0, np.int64),
    )
    pairs = find_barriers(search)
    if pairs > limits.MAX_BARRIERS:
        raise InputError(
            f"{trace.name}: its sessions have {pairs:,} barriers between parallel requests, over the limit of "
            f'{limits.MAX_BARRIERS:,}. Split the widest sessions, or set workload.driver = "open-loop".'
        )
    search.waiter, search.awaited = np.empty((2, pairs), np.int64)
    search.listed_for[:] = 0
    find_barriers(search)
    return search.waiter, search.awaited


@once_per_trace
def build_schedule(trace: Trace, max_gap_s: float) -> ReplaySchedule:
    """The schedule of a trace that marks sessions. `max_gap_s` may be infinite."""
    streams = split_streams(trace)
    start_s = _cut_gaps(trace, streams, max_gap_s)
    start_ms, api_time_ms = start_s * 1000.0, trace._requests.api_time_s[streams.request] * 1000.0
    end_ms = start_ms + api_time_ms
    branch_start_ms = _branch_starts(trace, streams, start_s, max_gap_s) * 1000.0
    spawn = streams.spawn_turn
    on_send = (api_time_ms[spawn] > 0) & (branch_start_ms < end_ms[spawn])
    launch_delay_ms = start_ms[streams.first_turn[:-1]] - np.where(on_send, start_ms[spawn], branch_start_ms)
    waiter, awaited = _barriers(trace, streams, start_ms, end_ms)
    return ReplaySchedule(
        streams=streams,
        start_ms=start_ms,
        delay_ms=np.maximum(start_ms - np.roll(end_ms, 1), 0.0),
        branch_start_ms=branch_start_ms,
        launched_on_send=on_send,
        launch_delay_ms=np.maximum(launch_delay_ms, 0.0),
        waiter=waiter,
        awaited=awaited,
    )
