"""The slow twin: vLLM one block and one step at a time, sharing no logic with the kernels."""

from tests.reference.cluster import Cluster
from tests.reference.request import Request


def run_twin(deployment, lines, trace_block, concurrent):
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
    Cluster(deployment).run(requests, one_at_a_time=not concurrent)
    return requests
