"""What a driver sends for each request of a trace, and what an infinite cache would hit of it.

Where sessions are played again and again, only a part of each prompt is the same in every play.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvsim.spec import Driver
from kvsim.trace.chains import common_blocks, cut_into_chains, path_members, seen_blocks
from kvsim.trace.columns import order_within, run_heads
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Chains, Trace, once_per_trace
from kvsim.workload.replay.compaction import compact, cut_chains, output_lengths
from kvsim.workload.replay.streams import Streams, split_streams, stream_of_requests
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.replay.messages import Count, Messages, Piece, Turn, count_pieces, cut_into_messages
from kvsim_kernels.sim.drivers.send import Prompt
from kvsim_kernels.tree.grow import Node


class Prompts(NamedTuple):
    chains: Chains
    shared_tokens: Ints  # for each request: the prefix that is the same in every play


def _blocks(tokens: Ints, block_size: int) -> Ints:
    return -(-tokens // block_size)


def _preamble_blocks(trace: Trace, streams: Streams) -> Ints:
    """For each stream, what its session or its group declares."""
    assert trace._sessions
    tokens = trace._sessions.preamble_tokens[streams.session]
    grouped = streams.group >= 0
    tokens[grouped] = trace._groups.preamble_tokens[streams.group[grouped]]
    return _blocks(tokens, trace.block_size)


def _turns(trace: Trace, streams: Streams) -> Table[Turn]:
    requests, size = trace._requests, trace.block_size
    request, before, opening = streams.request, np.roll(streams.request, 1), streams.first_turn[:-1]
    hashed = trace._chains.hashed_tokens // size
    # A side stream has the system message only if it starts with the whole of the main stream's.
    system = _preamble_blocks(trace, streams)
    has_system = common_blocks(trace, request[opening], streams.anchor) >= system
    has_system[streams.scope_starts[:-1]] = True
    turns = Table(Turn, len(request))
    columns = turns.array
    columns["request"] = request
    columns["hashed"] = hashed[request]
    columns["has_filler"] = (requests.input_tokens > hashed * size)[request]
    columns["kept"] = np.minimum.reduce(
        [common_blocks(trace, request, before), hashed[request], hashed[before]]
    )
    columns["reply"] = _blocks(requests.output_tokens[before], size)
    columns["opens_stream"][opening] = True
    columns["kept"][opening] = 0
    columns["system"][opening] = np.minimum(system * has_system, hashed[request[opening]])
    return turns


def _as_messages(trace: Trace, streams: Streams) -> Prompts:
    messages = Messages(
        **path_members(trace),
        turns=_turns(trace, streams),
        pieces=Table(Piece, 0),
        first_root=np.full(len(trace._chains.parent), -1),
        count=Count(),
    )
    messages.pieces = Table(Piece, count_pieces(messages))
    cut_into_messages(messages)
    turns, pieces = messages.turns.array, messages.pieces.array[: messages.count.pieces]
    start = np.append(pieces["start"], 0)  # the last entry serves "no piece"
    nodes = Table(Node, len(pieces))
    nodes.array["parent"] = pieces["parent"]
    nodes.array["offset"] = pieces["start"] - start[pieces["parent"]]
    piece, hashed, system = np.full(len(trace), -1), *np.zeros((2, len(trace)), np.int64)
    for column, name in ((piece, "piece"), (hashed, "hashed"), (system, "system")):
        column[streams.request] = turns[name]
    size = trace.block_size
    return Prompts(
        cut_into_chains(nodes, piece, hashed - start[piece], hashed, hashed * size, size), system * size
    )


def _in_root_preamble(trace: Trace, streams: Streams) -> Ints:
    root = run_heads(streams.first_stream)[streams.stream]
    common = common_blocks(trace, streams.request, streams.anchor[root])
    blocks = np.zeros(len(trace), np.int64)
    blocks[streams.request] = np.minimum(common, _preamble_blocks(trace, streams)[root])
    return blocks


def _in_other_sessions(trace: Trace) -> Ints:
    assert trace._sessions
    order, starts = np.arange(len(trace)), trace._sessions.first_request
    return np.maximum(
        seen_blocks(trace, order, starts), seen_blocks(trace, order[::-1], len(trace) - starts[::-1])
    )


@once_per_trace
def replayed_prompts(trace: Trace, fork_effect: bool) -> Prompts:
    """With global ids, plays share what different sessions share. Otherwise they share a declared preamble."""
    streams = split_streams(trace)
    if trace._global_ids:
        shared_blocks = _in_other_sessions(trace)
    elif fork_effect:
        return _as_messages(trace, streams)
    else:
        shared_blocks = _in_root_preamble(trace, streams)
    return Prompts(trace._chains, np.minimum(shared_blocks * trace.block_size, trace._chains.hashed_tokens))


@once_per_trace
def recorded_order(trace: Trace) -> Ints:
    """The requests that are replayed: session by session, in recorded order."""
    requests, request = trace._requests, split_streams(trace).request
    session = session_of_requests(trace)[request]
    return request[order_within(session, requests.start_s[request], requests.outer[request])]


def replayed_hit_blocks(trace: Trace) -> Ints:
    """For each request, the leading ids that an earlier one listed."""
    return seen_blocks(trace, recorded_order(trace))


@dataclass(frozen=True, eq=False)
class SentPrompts:
    chains: Chains  # the prefix tree that the server sees
    # For each request of the trace.
    table: Table[Prompt]
    theoretical_hit_blocks: Ints
    listed_blocks: Ints
    is_compacted: NDArray[np.bool_]  # shorter than recorded
    is_compaction: NDArray[np.bool_]  # the first of those that lose as much, so all after its preamble is new

    @cached_property
    def max_segments(self) -> int:
        """The most in a request's path: its chains, one more where the shared preamble ends, and its own."""
        segments, ancestors = 2, self.chains.parent
        while len(ancestors) > 0:
            segments += 1
            ancestors = self.chains.parent[ancestors[ancestors >= 0]]
        return segments


def _recorded(trace: Trace, driver: Driver, fork_effect: bool) -> tuple[Prompts, Ints]:
    """The prompts, and the order of requests that their theoretical hits assume."""
    if driver in ("agentx", "sessions"):
        return replayed_prompts(trace, fork_effect and driver == "agentx"), recorded_order(trace)
    by_time = driver == "open-loop"
    order = np.argsort(trace._requests.start_s, kind="stable") if by_time else np.arange(len(trace))
    return Prompts(trace._chains, np.zeros(len(trace), np.int64)), order


@once_per_trace
def sent_prompts(
    trace: Trace, driver: Driver, fork_effect: bool, default_output_tokens: int, limit_tokens: int | None
) -> SentPrompts:
    """Requests over `limit_tokens` are compacted."""
    prompts, order = _recorded(trace, driver, fork_effect)
    chains, shared_tokens, sent = prompts.chains, prompts.shared_tokens, trace
    is_compacted, kept_tokens = np.zeros(len(trace), bool), np.zeros(len(trace), np.int64)
    outputs = output_lengths(trace, default_output_tokens)
    if limit_tokens and (trace._requests.input_tokens + outputs > limit_tokens).any():
        sent, cuts = compact(trace, limit_tokens, default_output_tokens)
        is_compacted, kept_tokens, outputs = cuts.length > 0, cuts.start, sent._requests.output_tokens
        chains = sent._chains if chains is trace._chains else cut_chains(chains, cuts)
        shared_tokens = np.where(is_compacted, np.minimum(shared_tokens, kept_tokens), shared_tokens)
    hit_blocks = seen_blocks(sent, order)
    if driver == "sessions":  # what sessions share is there for each, whichever comes first in the file
        hit_blocks = np.maximum(hit_blocks, -(-shared_tokens // trace.block_size) * trace._global_ids)
    table = Table(Prompt, len(trace))
    table.array["leaf"] = chains.leaf
    table.array["hashed_tokens"] = chains.hashed_tokens
    table.array["shared_tokens"] = shared_tokens
    table.array["prompt_tokens"] = np.maximum(sent._requests.input_tokens, 1)
    table.array["output_tokens"] = np.maximum(outputs, 1)
    table.array["stream"] = stream_of_requests(trace)
    is_compaction = is_compacted & (hit_blocks * trace.block_size <= kept_tokens)
    return SentPrompts(chains, table, hit_blocks, sent._requests.listed_blocks, is_compacted, is_compaction)
