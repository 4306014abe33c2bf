"""Times the first command after installing, with an empty cache, in this checkout and in another.

git worktree add OLD COMMIT
python -m benchmarks.first_run OLD
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import cases
from benchmarks.sweep_against_peer import run_command

_ARGUMENTS = ("sweep", cases.PEER_PRESET, "--concurrency", "16,32,64", "--vary", "host.size=0,1.5TB")


def first_run(checkout: Path) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    with tempfile.TemporaryDirectory() as cache:
        path = os.pathsep.join(map(str, (checkout, checkout / "kernels")))
        # -P keeps the working folder off the path.
        return run_command(
            [sys.executable, "-P", "-m", "kvsim", *_ARGUMENTS], KVSIM_CACHE_DIR=cache, PYTHONPATH=path
        )[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the first run, which compiles.")
    parser.add_argument("other", type=Path, help="a checkout of another commit")
    other = parser.parse_args().other.resolve()
    (own_s, own_mib), (other_s, other_mib) = map(first_run, (Path(__file__).parents[1], other))
    print(
        f"First run: {own_s:.0f} CPU s and {own_mib:.0f} MiB, against {other_s:.0f} and {other_mib:.0f}: "
        f"{own_s / other_s:.2f}x"
    )


if __name__ == "__main__":
    main()
