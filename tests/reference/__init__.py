"""The reference model: vLLM one block and one step at a time, sharing no logic with the kernels."""

from experiments.conformance import load_of
from tests.reference.cluster import Cluster
from tests.reference.request import Request


def segment_ends(lines, trace_block):
    """Where the trace's chains cut each prompt. A write to a store ends there, so they are part of the input."""
    load = load_of(lines, trace_block, concurrent=False)
    for prompt in load.members()["driver_prompts"]:
        ends, chain = [min(prompt.hashed_tokens, prompt.prompt_tokens)], prompt.leaf
        while chain >= 0:
            ends.append(min(ends[-1], int(load.chain_start[chain])))
            chain = load.chain_parent[chain]
        yield sorted(set(ends) - {0})


def run_reference(deployment, lines, trace_block, concurrent):
    """Serve the lines of a stream, at their timestamps or one at a time. Returns a `Request` for each."""
    requests = [
        Request(
            line["input_length"],
            line["output_length"],
            line["hash_ids"],
            trace_block,
            sent_ps=line["timestamp"] * 10**9 * concurrent,
        )
        for line in lines
    ]
    if any(role.uses_store for role in deployment.roles):
        for request, ends in zip(requests, segment_ends(lines, trace_block), strict=True):
            request.segment_ends = ends
    Cluster(deployment).run(requests, one_at_a_time=not concurrent)
    return requests
