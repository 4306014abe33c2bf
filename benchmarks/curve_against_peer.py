"""Times `kvsim curve` beside kvcache-simulator on flat100, and checks that their hits agree.

python -m venv PEER && PEER/bin/pip install kvcache-simulator==0.1.3
python benchmarks/curve_against_peer.py flat100.jsonl PEER
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kvsim import load_trace
from kvsim.studies.curve import Reuses

_CAPACITIES = (42_779, 184_581, 369_163)
_BLOCK_BYTES = 64 * 126_976  # MiniMax-M2.5 with FP8 KV

# The peer's core is a program of its own. Two runs that differ in their capacities give the cost of one.
_TIME_PEER_CORE = """
import resource, sys
from kvcache_sim.cpp_backend import ensure_cpp_simulator, run_cpp_sweep
from kvcache_sim.trace import parse_trace_file

trace, capacities = parse_trace_file(sys.argv[1]), [int(text) for text in sys.argv[2:]]
ensure_cpp_simulator()
clock_s = [sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
for asked in (capacities[:1], capacities):
    run_cpp_sweep(trace, capacities=asked, policies=["lru"], warmup_requests=trace.request_count // 2)
    clock_s.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
print((clock_s[2] - 2 * clock_s[1] + clock_s[0]) / (len(capacities) - 1))
"""


def _run(*command: object) -> tuple[str, float]:
    """A command's output, and the CPU seconds of all its processes."""
    before_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True)
    return done.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s


def _time_kernel_s(flat100: Path) -> float:
    """The pass over the trace, and the hits at a thousand capacities."""
    trace, capacities = load_trace(flat100), np.linspace(20_000, 600_000, 1000).astype(np.int64)
    times_s = []
    for _ in range(101):
        start_s = time.process_time()
        Reuses(trace, np.arange(len(trace)), len(trace) // 2).lru_hit_tokens(capacities)
        times_s.append(time.process_time() - start_s)
    return statistics.median(times_s)


def _run_kvsim(flat100: Path) -> tuple[dict[int, int], float]:
    # An edited copy is in no cache, so the time includes reading it.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(flat100, folder)
        with open(copy, "a") as file:
            file.write("".join(np.random.default_rng().choice([" ", "\n"], 64)))
        capacities = ",".join(map(str, _CAPACITIES))
        options = ("--order", "file", "--skip", 0.5, "--capacity-blocks", capacities, "--json")
        output, cpu_s = _run(sys.executable, "-m", "kvsim", "curve", copy, *options)
    return {row["capacity_blocks"]: row["hit_tokens"] for row in json.loads(output)}, cpu_s


def _run_peer(flat100: Path, python: Path) -> tuple[dict[int, int], float]:
    budgets_gib = ",".join(str((blocks + 0.5) * _BLOCK_BYTES / 2**30) for blocks in _CAPACITIES)
    options = (
        "--model",
        "minimax-m2.5",
        "--kv-precision",
        "fp8_int8",
        "--policies",
        "lru",
        "--format",
        "json",
    )
    output, cpu_s = _run(
        python, "-m", "kvcache_sim", "run", "--trace", flat100, "--budgets-gib", budgets_gib, *options
    )
    points = json.loads(output)["points"]
    return {point["cacheBlocks"]: point["results"]["lru"]["hitTokens"] for point in points}, cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description="Time kvsim curve beside kvcache-simulator.")
    parser.add_argument("flat100", type=Path, help="from benchmarks/inputs.py")
    parser.add_argument("peer", type=Path, help="a virtual environment with kvcache-simulator")
    arguments = parser.parse_args()
    flat100, python = arguments.flat100, arguments.peer / "bin" / "python"

    # These two come first, since each also compiles its tool's code. The peer gives up on a cache that the
    # warm-up does not fill, so its core is timed on capacities that it does fill.
    kernel_s = _time_kernel_s(flat100)
    core_s = float(_run(python, "-c", _TIME_PEER_CORE, flat100, *range(20_000, 200_001, 20_000))[0])
    hits, command_s = _run_kvsim(flat100)
    peer_hits, peer_command_s = _run_peer(flat100, python)
    if not peer_hits or not peer_hits.items() <= hits.items():
        sys.exit(f"The hits differ: kvsim has {hits}, and the peer {peer_hits}")

    print(f"Hit tokens agree at {len(peer_hits)} capacities: {peer_hits}")
    print(
        f"Command: kvsim {command_s:.2f} CPU s, peer {peer_command_s:.2f}: {peer_command_s / command_s:.0f}x"
    )
    print(
        f"Kernel: kvsim {kernel_s:.4f} CPU s for 1,000 capacities, peer {core_s:.3f} for one: {core_s / kernel_s:.0f}x"
    )


if __name__ == "__main__":
    main()
