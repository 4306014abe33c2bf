"""Times kvsim against `json.loads` on a large generated WEKA file, and then opening it again.

    python benchmarks/trace_reading.py [--size-mb 2000] [--longest-line-mb 300] [--hashed-ids]

Each reading runs in a process of its own, so that its peak memory is its own. Times are CPU seconds, without
imports and with the kernels loaded. The file is written to the temporary folder, and removed afterwards.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

EXAMPLE = Path(__file__).parents[1] / "traces" / "weka.jsonl"
BLOCK_SIZE = 64
MAX_BLOCKS = 15_000  # as in AgentX, whose prompts reach 990,000 tokens


def write_session(file, name: str, size_bytes: int, hashed_ids: bool, draw: random.Random) -> None:
    """An agent whose context grows, has its last block rewritten now and then, and is compacted."""
    end = file.tell() + size_bytes
    file.write(f'{{"id": "{name}", "block_size": {BLOCK_SIZE}, "hash_id_scope": "local", "requests": [')
    ids, blocks, next_id, time_s, separator = "0", 1, 1, 0.0, ""
    while not separator or file.tell() < end:
        if blocks > MAX_BLOCKS or draw.random() < 0.004:
            ids, blocks = "0", 1
        elif blocks > 1 and draw.random() < 0.05:
            ids, blocks = ids.rpartition(",")[0], blocks - 1
        new = draw.randint(1, 60) if blocks > 1 else 400
        fresh = [draw.getrandbits(64) for _ in range(new)] if hashed_ids else range(next_id, next_id + new)
        ids += "".join(f", {block}" for block in fresh)
        blocks, next_id, time_s = blocks + new, next_id + new, time_s + draw.expovariate(0.05)
        file.write(
            f'{separator}{{"t": {time_s}, "type": "s", "model": "large", "in": {blocks * BLOCK_SIZE}, '
            f'"out": {draw.randint(1, 2000)}, "api_time": {draw.random():.3f}, "hash_ids": [{ids}]}}'
        )
        separator = ", "
    file.write("]}\n")


def write_corpus(path: Path, size_bytes: int, longest_line_bytes: int, hashed_ids: bool) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        write_session(file, "longest", min(longest_line_bytes, size_bytes), hashed_ids, draw)
        while file.tell() < size_bytes:
            line_bytes = min(int(draw.expovariate(1 / 4e6)), longest_line_bytes)
            write_session(file, f"session-{file.tell()}", line_bytes, hashed_ids, draw)


def with_json(path: Path) -> int:
    with path.open("rb") as file:
        return sum(len(json.loads(line)["requests"]) for line in file)


def with_kvsim(path: Path) -> int:
    import kvsim

    return len(kvsim.load_trace(path))


def measure(read, path: Path) -> dict[str, float]:
    with mock.patch("kvsim.trace.cache.cache_folder", lambda name: path.parent / name):
        read(EXAMPLE)
        start_s = time.process_time()
        requests = read(path)
        cpu_s = time.process_time() - start_s
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "requests": requests,
        "cpu_s": cpu_s,
        "peak_mib": peak / 2 ** (20 if sys.platform == "darwin" else 10),
    }


def compare(size_mb: float, longest_line_mb: float, hashed_ids: bool) -> dict:
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "traces.jsonl")
        write_corpus(path, int(size_mb * 1e6), int(longest_line_mb * 1e6), hashed_ids)
        size_bytes = path.stat().st_size
        for name, read in (("json", with_json), ("first", with_kvsim), ("again", with_kvsim)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs[name] = process.submit(measure, read, path).result()
    if len({run["requests"] for run in runs.values()}) != 1:
        raise SystemExit(f"The readers disagree: {runs}")
    return {
        "size_bytes": size_bytes,
        **runs,
        "first_speedup_over_json": runs["json"]["cpu_s"] / runs["first"]["cpu_s"],
        "again_speedup_over_first": runs["first"]["cpu_s"] / runs["again"]["cpu_s"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size-mb", type=float, default=2000)
    parser.add_argument("--longest-line-mb", type=float, default=300)
    parser.add_argument(
        "--hashed-ids", action="store_true", help="64-bit hashes, not ids numbered as they come"
    )
    print(json.dumps(compare(**vars(parser.parse_args())), indent=2))
