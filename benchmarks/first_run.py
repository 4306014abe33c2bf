"""Times the first command after installing, with an empty cache, in this checkout and in another.

git worktree add OLD COMMIT
python -m benchmarks.first_run OLD
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import cases
from benchmarks.sweep_against_peer import run_command

_ARGUMENTS = ("sweep", cases.PEER_PRESET, "--concurrency", "16,32,64", "--vary", "host.size=0,1.5TB")


def first_run(checkout: Path) -> tuple[float, float, float]:
    """Wall seconds, the CPU seconds of all processes, and the peak MiB of the largest."""
    with tempfile.TemporaryDirectory() as cache:
        path, start_s = os.pathsep.join(map(str, (checkout, checkout / "kernels"))), time.perf_counter()
        # -P keeps the working folder off the path.
        _, cpu_s, peak_mib = run_command(
            [sys.executable, "-P", "-m", "kvsim", *_ARGUMENTS], KVSIM_CACHE_DIR=cache, PYTHONPATH=path
        )
        return time.perf_counter() - start_s, cpu_s, peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the first run, which compiles.")
    parser.add_argument("other", type=Path, help="a checkout of another commit")
    runs = map(first_run, (Path(__file__).parents[1], parser.parse_args().other.resolve()))
    for name, own, other in zip(("Wall seconds", "CPU seconds", "Peak MiB"), *runs, strict=True):
        print(f"{name}: {own:.1f} against {other:.1f}, or {own / other:.2f}x")


if __name__ == "__main__":
    main()
