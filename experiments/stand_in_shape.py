"""The stand-in's figures beside the corpus's published ones, as replay sees them: after stream splitting.

python experiments/stand_in_shape.py [--seeds N]
"""

import argparse

import numpy as np

from kvsim.trace.trace import Trace
from kvsim.workload.agentx import stand_in
from kvsim.workload.replay.prompts import replayed_hit_blocks
from kvsim.workload.replay.streams import split_streams

PUBLISHED = {
    "mean input": 218_922,
    "mean output": 1_077,
    "infinite-cache hit %": 98.31,
    "streams": 9_843,
    "background groups": 466,
    "input p50": 142_016,
    "input p90": 549_504,
    "input p99": 863_471,
    "output p50": 444,
    "output p90": 2_659,
    "output p99": 9_311,
    "new tokens p50": 1_600,
    "new tokens p90": 5_888,
    "new tokens p99": 40_960,
    "gap p50": 3.713,
    "gap p90": 66.97,
    "gap p99": 1_730,
    "subagent duration p50": 136.1,
    "subagent duration p90": 723,
    "subagent duration p99": 5_272,
}


def shape(trace: Trace) -> dict[str, float]:
    requests, streams, hit_blocks = trace._requests, split_streams(trace), replayed_hit_blocks(trace)
    start_s, api_time_s = requests.start_s[streams.request], requests.api_time_s[streams.request]
    figures = {
        "mean input": requests.input_tokens.mean(),
        "mean output": requests.output_tokens.mean(),
        "infinite-cache hit %": 100 * hit_blocks.sum() / requests.listed_blocks.sum(),
        "streams": len(streams.session),
        "background groups": len(np.unique(streams.group[(streams.group >= 0) & (streams.join_turn < 0)])),
    }
    for name, values in {
        "input": requests.input_tokens,
        "output": requests.output_tokens,
        "new tokens": (requests.listed_blocks - hit_blocks) * trace.block_size,
        "gap": (np.diff(start_s) - api_time_s[:-1])[np.diff(streams.stream) == 0],
        "subagent duration": trace._groups.duration_s,
    }.items():
        figures |= {f"{name} p{percent}": np.percentile(values, percent) for percent in (50, 90, 99)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the stand-in with the corpus's published figures.")
    parser.add_argument("--seeds", type=int, default=20, help="draws of the stand-in")
    shapes = [shape(stand_in("agentx", 42 + draw)) for draw in range(parser.parse_args().seeds)]
    print(f"{'':22}{'corpus':>12}{'seed 42':>12}   error over the seeds")
    for name, published in PUBLISHED.items():
        errors = [figures[name] / published - 1 for figures in shapes]
        print(
            f"{name:22}{published:12,.2f}{shapes[0][name]:12,.2f}   {min(errors):+.2%} to {max(errors):+.2%}"
        )


if __name__ == "__main__":
    main()
