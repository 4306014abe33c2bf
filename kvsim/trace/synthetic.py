"""Makes a trace of requests that a generator has drawn."""

import numpy as np

from kvsim.trace.chains import IdRuns, build_chains
from kvsim.trace.columns import offsets_of, ranges
from kvsim.trace.trace import SYNTHETIC_FORMAT, Origin, Requests, Sessions, Trace, assemble_trace
from kvsim_kernels.jit import Floats, Ints


def synthetic_trace(
    name: str,
    prompts: IdRuns,
    output_tokens: Ints,
    *,
    start_s: Floats | None = None,
    turns: Ints | None = None,
) -> Trace:
    """An id is one token, and prompts that begin alike share a prefix.

    Args:
        start_s: When each request is due; by default all at once. The `sessions` driver takes the difference
            between two turns for the pause after the first one's reply.
        turns: The number of requests of each session, whose requests stand together and in order. By default
            the requests are independent.
    """
    input_tokens, count = prompts.counts(), len(output_tokens)
    zeros = np.zeros(count, np.int64)
    sessions, outer = None, np.arange(count)
    if turns is not None:
        names = tuple(f"session-{at}" for at in range(len(turns)))
        sessions = Sessions(names, offsets_of(turns), np.zeros(len(turns), np.int64))
        outer = ranges(np.zeros_like(turns), turns)
    requests = Requests(
        start_s=np.zeros(count) if start_s is None else np.asarray(start_s, np.float64),
        api_time_s=np.zeros(count),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        listed_blocks=input_tokens,
        model=zeros,
        outer=outer,
        group=zeros - 1,
    )
    chains = build_chains(prompts, zeros, input_tokens, 1)
    origin = Origin(SYNTHETIC_FORMAT, np.empty(0), zeros[:0])
    return assemble_trace(name, 1, requests, chains, sessions=sessions, global_ids=True, origin=origin)
