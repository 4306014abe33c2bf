"""How the cost of a run scales with its size, its duration, its blocks, its outputs and the cores.

    python -m benchmarks.scaling weka100            # every part
    python -m benchmarks.scaling weka100 cores      # or some: presets, largest, duration, blocks, cores

Times are CPU seconds, and the best of a few repeats; only the comparison of cores uses wall time.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import kvsim
from benchmarks import cases
from kvsim.simulation.job import Job

_POOL_TOKENS = 42_779 * 64
_FLEET = {
    "model": "llama-3.3-70b",
    "gpu": "h200",
    "precision": "fp8",
    "serving": {"workers": "auto", "tp": "auto"},
}


def _best_s(work: Callable[[], object], repeats: int) -> float:
    times_s = []
    for _ in range(repeats):
        start_s = time.process_time()
        work()
        times_s.append(time.process_time() - start_s)
    return min(times_s)


def _cost(job: Job, repeats: int = 7) -> tuple[float, int]:
    """The CPU seconds of a whole point, from building its load to its metrics, and its requests."""
    requests = len(job.replay()[0].rows)
    return _best_s(job.run, repeats), requests


def _microseconds(job: Job, repeats: int = 7) -> float:
    cpu_s, requests = _cost(job, repeats)
    return cpu_s / requests * 1e6


def _peak_bytes(make_job: Callable[..., Job], *arguments: object) -> tuple[int, int]:
    cases.silence_warnings()
    job = make_job(*arguments)
    job.run()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return peak_bytes, job.replay()[0].rows.nbytes


def _alone(make_job: Callable[..., Job], *arguments: object) -> tuple[int, int]:
    """The peak memory of a process that runs only this job, and the size of its per-request table."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_peak_bytes, make_job, *arguments).result()


def presets() -> None:
    for preset, concurrency in cases.PRESET_POINTS.items():
        print(
            f"{preset} at {concurrency}: {_microseconds(cases.preset_job(preset, concurrency), 3):.1f} us a request"
        )


def largest_point() -> None:
    peak_bytes, _ = _alone(cases.measured_job, cases.LARGEST_POINT)
    cpu_s, requests = _cost(cases.measured_job(cases.LARGEST_POINT), 2)
    small = _microseconds(cases.preset_job(cases.PEER_PRESET, 64))
    print(
        f"Largest point: {requests:,} requests in {cpu_s:.1f} s, {cpu_s / requests * 1e6:.1f} us each, "
        f"{cpu_s / requests * 1e6 / small:.2f}x a 64-session point ({small:.1f} us); {peak_bytes / 2**20:.0f} MiB"
    )


def duration(preset: str) -> None:
    costs, memory = [], []
    for hours in (1, 10):
        arguments = (preset, cases.PRESET_POINTS[preset], None, {"workload.duration": hours * 3600})
        memory.append(_alone(cases.preset_job, *arguments))
        costs.append(_cost(cases.preset_job(*arguments), 3))
    grown, table = (memory[1][at] - memory[0][at] for at in (0, 1))
    print(
        f"{preset}, ten times the duration: {costs[1][0] / costs[0][0]:.1f}x the time for "
        f"{costs[1][1] / costs[0][1]:.1f}x the requests; {grown / 2**20:.0f} MiB more memory, "
        f"of which the per-request table is {table / 2**20:.0f}"
    )


def blocks_and_outputs(trace: kvsim.Trace) -> None:
    for size in ("0", "1.5TB"):

        def cost(block: int, trace: kvsim.Trace, hours: int, size: str = size) -> float:
            settings = {
                "host.size": size,
                "serving.block_size": block,
                "serving.kv_pool": f"{_POOL_TOKENS // block} blocks",
                "workload.duration": hours * 3600,
            }
            return _microseconds(cases.preset_job(cases.PEER_PRESET, 32, trace, settings))

        # Longer outputs finish fewer requests an hour, so a long run keeps the fixed cost out of the ratio.
        by_block = cost(16, trace, 10) / cost(256, trace, 10)
        by_output = cost(64, cases.with_longer_outputs(trace, 10), 10) / cost(64, trace, 10)
        print(
            f"host.size={size}: block 16 against 256 {by_block:.2f}x; ten times longer outputs {by_output:.2f}x"
        )


def _two_against_one(name: str, study: Callable[..., kvsim.Study | kvsim.Plan], repeats: int) -> None:
    """A CPU time that grows with the second thread is work done in vain, or cores that slow each other."""
    times_s: dict[int, list[tuple[float, float]]] = {1: [], 2: []}
    tables = []
    for threads in (1, 2) * repeats:
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        result = study(threads=threads)
        times_s[threads].append((time.perf_counter() - wall_s, time.process_time() - cpu_s))
        tables.append(result.table)
    if not all(table.equals(tables[0]) for table in tables):
        sys.exit(f"{name}: the answer depends on the threads")
    (one_s, one_cpu_s), (two_s, two_cpu_s) = map(min, times_s.values())
    print(
        f"Two cores against one, {name}: {one_s / two_s:.2f}x ({one_s:.2f} s on one), with "
        f"{two_cpu_s / two_s:.2f} cores busy and {two_cpu_s / one_cpu_s:.2f}x the CPU time",
        flush=True,
    )


def cores(trace: kvsim.Trace) -> None:
    six_points = partial(
        kvsim.sweep,
        cases.PEER_PRESET,
        trace=trace,
        settings=cases.PEER_SETTINGS,
        concurrency=cases.PEER_CONCURRENCIES,
        vary={"host.size": cases.PEER_HOST_SIZES},
        ensemble=0,
    )
    _two_against_one("the six-point job", six_points, 5)
    tiers = partial(kvsim.sweep, "deepseek-v4-b200-pd", vary={"host.ratio": [2, 4, 6, 8]}, ensemble=0)
    _two_against_one("deepseek-v4-b200-pd on four tier sizes", tiers, 5)
    for sessions in (200, 2000):
        search = partial(
            kvsim.plan, _FLEET, trace=trace, concurrency=sessions, p90_ttft=5, p90_interactivity=0
        )
        _two_against_one(f"the search for a fleet for {sessions:,} sessions", search, 2)


def durations() -> None:
    for preset in cases.PRESET_POINTS:
        duration(preset)


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "presets": presets,
        "largest": largest_point,
        "duration": durations,
        "blocks": lambda: blocks_and_outputs(trace),
        "cores": lambda: cores(trace),
    }
    parser = argparse.ArgumentParser(description="Measure how kvsim's cost scales.")
    parser.add_argument("weka100", type=Path, help="from benchmarks/inputs.py")
    parser.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(parts)}. Default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(parts)}")
    trace = kvsim.load_trace(arguments.weka100)
    cases.silence_warnings()
    for part in arguments.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
