"""What a driver sends for each request of a trace, and what an infinite cache would hit of it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvsim.spec import Driver
from kvsim.trace.trace import Chains, Trace
from kvsim.workload.replay.compaction import compact, cut_chains, output_lengths
from kvsim.workload.replay.memo import once_per_trace
from kvsim.workload.replay.paths import seen_blocks
from kvsim.workload.replay.prompts import Prompts, recorded_order, replayed_prompts
from kvsim.workload.replay.streams import split_streams
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.sim.drivers.send import Prompt


@dataclass(frozen=True, eq=False)
class SentPrompts:
    chains: Chains  # the prefix tree that the server sees
    # For each request of the trace.
    table: Table[Prompt]
    theoretical_hit_blocks: Ints
    listed_blocks: Ints
    is_compacted: NDArray[np.bool_]  # shorter than recorded
    is_compaction: NDArray[np.bool_]  # the first of those that lose as much, so all after its preamble is new


@once_per_trace
def stream_of_requests(trace: Trace) -> Ints:
    """A request that is on no stream gets a number of its own."""
    stream = np.arange(len(trace))
    if trace._sessions:
        streams = split_streams(trace)
        stream += len(streams.session)
        stream[streams.request] = streams.stream
    return stream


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
