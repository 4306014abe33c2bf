"""Run recorded engine cases through kvsim's core, and write its answers in the form of the recordings.

    python experiments/conformance.py CASES_DIR --out OUT

It reads the settings in CASES_DIR/cases.csv and the streams that they name, and never a recorded result.
"""

import argparse
import json
import lzma
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

if not __package__:  # run as a script, from a checkout that need not be installed
    root = Path(__file__).resolve().parents[1]
    sys.path[:0] = [str(root), str(root / "kernels")]

from experiments.engine_cases import Case, read_cases
from kvsim.simulation.simulate import simulate
from kvsim.spec import LoadSpec
from kvsim.trace.chains import IdRuns, build_chains
from kvsim.trace.trace import Requests, assemble_trace
from kvsim.util.errors import InputError
from kvsim.util.files import write_atomically
from kvsim.workload.replay.load import Load, build_load

COLUMNS = ("request", "input_length", "gpu_hit_tokens", "cpu_hit_tokens")
TIMING_COLUMNS = ("first_token_ms", "finish_ms", "preemptions")
PS_PER_MS = 10**9

Line = dict[str, Any]


@lru_cache(maxsize=1)
def _read_stream(path: Path, first_n: int) -> tuple[Line, ...]:
    try:
        with lzma.open(path) if path.suffix == ".xz" else open(path, "rb") as file:
            return tuple(map(json.loads, islice(filter(bytes.strip, file), first_n or None)))
    except (OSError, EOFError, ValueError, lzma.LZMAError) as error:
        raise InputError(f"{path} is not a readable stream: {error}") from None


def lines_of(case: Case) -> list[Line]:
    """The case's requests, as the engine was sent them."""
    changes = {} if case.decodes else {"output_length": 1}
    return [line | changes for line in _read_stream(case.stream, case.count("first_n"))]


def load_of(lines: Sequence[Line], trace_block: int, concurrent: bool) -> Load:
    """Requests that arrive at their timestamps, or else one at a time in file order."""
    inputs, outputs = (np.array([line[name] for line in lines]) for name in ("input_length", "output_length"))
    listed = np.array([len(line["hash_ids"]) for line in lines])
    ids = np.fromiter(chain.from_iterable(line["hash_ids"] for line in lines), np.int64)
    order, zeros = np.arange(len(lines)), np.zeros(len(lines), np.int64)
    start_s = np.array([line["timestamp"] for line in lines] if concurrent else order) / 1000
    requests = Requests(start_s, np.zeros(len(lines)), inputs, outputs, listed, zeros, order, zeros - 1)
    chains = build_chains(
        IdRuns.of(ids, listed), zeros, np.minimum(inputs, listed * trace_block), trace_block
    )
    trace = assemble_trace("stream", trace_block, requests, chains, global_ids=True)
    return build_load(trace, LoadSpec("open-loop") if concurrent else LoadSpec("sequential", concurrency=1))


def run_case(case: Case, jumps: bool = True) -> list[tuple[float, ...]]:
    load = load_of(lines_of(case), case.count("trace_block", 64), case.concurrent)
    rows = np.sort(simulate(case.deployment(), load, jumps=jumps).rows, order="source")
    columns = [
        rows[name].tolist() for name in ("source", "prompt_tokens", "gpu_hit_tokens", "host_hit_tokens")
    ]
    if case.count("disk_blocks"):
        columns.append(rows["disk_hit_tokens"].tolist())
    if case.text("offload") == "offloading":
        # When the connector loads a whole prompt, vLLM counts the last token as a hit, and then computes it.
        block = case.count("block_size")
        is_whole = rows["gpu_hit_tokens"] + rows["host_hit_tokens"] + 1 == rows["prompt_tokens"]
        is_whole &= rows["prompt_tokens"] % block == 0
        columns[3:] = [
            (tokens + (is_whole & (tokens % block == block - 1))).tolist()
            for tokens in map(np.array, columns[3:])
        ]
    if case.concurrent:
        columns += [
            [ps / PS_PER_MS for ps in rows[name].tolist()] for name in ("first_token_ps", "finish_ps")
        ]
        columns.append(rows["preemptions"].tolist())
    return list(zip(*columns, strict=True))


def as_csv(case: Case, rows: Sequence[Sequence[float]]) -> str:
    header = (
        COLUMNS + ("disk_hit_tokens",) * bool(case.count("disk_blocks")) + TIMING_COLUMNS * case.concurrent
    )
    return "".join(",".join(map(str, row)) + "\n" for row in (header, *rows))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path, metavar="CASES_DIR", help="the folder that holds cases.csv")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    options = parser.parse_args(arguments)
    out, status = options.out.resolve(), 0
    if out == options.cases.resolve():
        parser.error("--out would overwrite the recordings: name another folder")
    try:
        cases = read_cases(options.cases)
    except InputError as error:
        parser.error(str(error))
    for case in sorted(cases, key=lambda case: (case.stream, case.text("first_n"))):
        try:
            target = (out / case.file).resolve()
            if out not in target.parents:
                raise InputError("the file column must be a path inside the folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, as_csv(case, run_case(case)))
            print(case.file)
        except InputError as error:
            print(f"{case.file}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
