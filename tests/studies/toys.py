"""A small deployment and a small workload, with a cache cliff between 4 and 16 sessions."""

import json
import subprocess
import sys

import polars as pl

BLOCK = 64
SCENARIO = """
model = "minimax-m2.5"
gpu = "h100"

[serving]
tp = 8
kv_dtype = "fp8"
block_size = 64
kv_pool = "4000 blocks"

[host]
backend = "simple-cpu"
size = "200GB"

[workload]
trace = "sessions.jsonl"
concurrency = [2, 16]
duration = "300s"
driver = "agentx"
warmup = "primers"
"""
SIZES = {"host.size": [0, "200GB"]}
SEQUENTIAL = {"workload.driver": "sequential", "workload.duration": "1h"}


def write_sessions(path, sessions=24, turns=14):
    def turn(session, index):
        blocks = 300 + 7 * session + 20 * index
        start_s = index * (4 + session % 5)
        return {
            "t": start_s,
            "in": blocks * BLOCK,
            "out": 40 + index,
            "api_time": 1,
            "hash_ids": [*range(blocks)],
        }

    with open(path, "w") as file:
        for session in range(sessions):
            requests = [{"type": "n", "model": "m", **turn(session, index)} for index in range(turns)]
            print(json.dumps({"id": f"s{session}", "block_size": BLOCK, "requests": requests}), file=file)


def prompts(*id_lists, output_tokens=2, gap_s=100):
    """A trace without sessions, of whole blocks."""
    return pl.DataFrame(
        {
            "timestamp": [1000 * gap_s * index for index in range(len(id_lists))],
            "input_length": [BLOCK * len(ids) for ids in id_lists],
            "output_length": output_tokens,
            "block_size": BLOCK,
            "hash_ids": [list(ids) for ids in id_lists],
        }
    )


def kvsim_process(*args, before="", **options):
    """Run the command in a process of its own, after the statements in `before`."""
    script = f"{before}\nfrom kvsim.cli import main\nmain()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, "-c", script, *map(str, args)], timeout=600, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
