"""Further runs of SGLang 1.0.1's real tree, over other pages, windows, chunks and tier sizes.

`recorded.csv` holds each run's settings, its total hits, and a checksum of its hits request by request.
"""

import csv
import zlib
from pathlib import Path

import pytest

from experiments.conformance import run_case
from experiments.engine_cases import Case

with open(Path(__file__).with_name("recorded.csv"), newline="") as file:
    RUNS = list(csv.DictReader(file))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['offload']}-g{run['gpu_blocks']}")
def test_every_request_hits_as_in_the_real_tree(data, run):
    hits = [row[2:] for row in run_case(Case(data / "engine-runs", run | {"engine": "sglang"}))]
    found = (*map(sum, zip(*hits, strict=True)), zlib.crc32(repr(hits).encode()))
    assert found == tuple(int(run[name]) for name in ("gpu_hit_tokens", "cpu_hit_tokens", "hits_crc32"))
