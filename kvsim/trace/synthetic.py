"""Makes a trace of requests that a generator has drawn."""

import numpy as np

from kvsim.trace.chains import IdRuns, build_chains
from kvsim.trace.trace import SYNTHETIC_FORMAT, Origin, Requests, Trace, assemble_trace
from kvsim_kernels.jit import Ints


def synthetic_trace(name: str, prompts: IdRuns, output_tokens: Ints) -> Trace:
    """Independent requests, all due at once. An id is one token, and prompts that begin alike share a prefix."""
    input_tokens, count = prompts.counts(), len(output_tokens)
    zeros = np.zeros(count, np.int64)
    requests = Requests(
        start_s=np.zeros(count),
        api_time_s=np.zeros(count),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        listed_blocks=input_tokens,
        model=zeros,
        outer=np.arange(count),
        group=zeros - 1,
    )
    chains = build_chains(prompts, zeros, input_tokens, 1)
    origin = Origin(SYNTHETIC_FORMAT, np.empty(0), zeros[:0])
    return assemble_trace(name, 1, requests, chains, global_ids=True, origin=origin)
