"""Records the per-request rows of every preset under every back end, or holds the code against a recording.

    python benchmarks/recorded_rows.py out/rows    # before a change that should alter no result
    python benchmarks/recorded_rows.py out/rows    # after it: exits 1 if a row or a refusal differs

A second argument keeps only the cases whose name contains it.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

import kvsim

BACKENDS = ("none", "simple-cpu", "hicache", "mooncake", "lmcache", "offloading")
# Crowded enough that every pool and tier evicts, and short enough to run in seconds.
LOAD = {"trace": "agentx", "concurrency": 96, "ensemble": 0}
SETTINGS = {"workload.duration": "900s"}


def cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for preset in kvsim.list().filter(kind="preset")["name"]:
        for backend in BACKENDS:
            tier = {} if backend == "none" else {"host.size_per_rank": "60GB"}
            yield f"{preset}.{backend}", preset, SETTINGS | {"host.backend": backend} | tier


def rows(preset: str, settings: dict[str, Any]) -> pl.DataFrame:
    try:
        return kvsim.run(preset, settings=settings, **LOAD).requests
    except kvsim.InputError as error:
        return pl.DataFrame({"refusal": [str(error)]})


def main(folder: str, only: str = "") -> int:
    warnings.simplefilter("ignore", kvsim.KvsimWarning)
    Path(folder).mkdir(parents=True, exist_ok=True)
    changed = 0
    for name, preset, settings in cases():
        if only not in name:
            continue
        path, table = Path(folder, f"{name}.parquet"), rows(preset, settings)
        if not path.exists():
            table.write_parquet(path)
            print(f"{name}: recorded {table['refusal'][0] if 'refusal' in table else f'{len(table):,} rows'}")
        elif not table.equals(pl.read_parquet(path)):
            changed += 1
            print(f"{name}: differs")
    print(f"{changed} changed")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
