"""How the cost of a run scales with its size, its duration, its blocks, its outputs and the cores.

    python -m benchmarks.scaling weka100

Times are CPU seconds, and the best of a few repeats; only the comparison of cores uses wall time.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kvsim
from benchmarks import cases
from kvsim.simulation.job import Job

_POOL_TOKENS = 42_779 * 64


def _best_s(
    work: Callable[[], object], repeats: int, clock: Callable[[], float] = time.process_time
) -> float:
    times_s = []
    for _ in range(repeats):
        start_s = clock()
        work()
        times_s.append(clock() - start_s)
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


def cores(trace: kvsim.Trace) -> None:
    sweeps = {
        "the six-point job": lambda threads: kvsim.sweep(
            cases.PEER_PRESET,
            trace=trace,
            settings=cases.PEER_SETTINGS,
            concurrency=cases.PEER_CONCURRENCIES,
            vary={"host.size": cases.PEER_HOST_SIZES},
            threads=threads,
            ensemble=0,
        ),
        "deepseek-v4-b200-pd on four tier sizes": lambda threads: kvsim.sweep(
            "deepseek-v4-b200-pd", vary={"host.ratio": [2, 4, 6, 8]}, threads=threads, ensemble=0
        ),
    }
    for name, sweep in sweeps.items():
        one_s, two_s = (_best_s(lambda n=n, sweep=sweep: sweep(n), 5, time.perf_counter) for n in (1, 2))
        print(f"Two cores against one, {name}: {one_s / two_s:.2f}x ({one_s:.2f} s on one)")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how kvsim's cost scales.")
    parser.add_argument("weka100", type=Path, help="from benchmarks/inputs.py")
    trace = kvsim.load_trace(parser.parse_args().weka100)
    cases.silence_warnings()
    presets()
    largest_point()
    for preset in cases.PRESET_POINTS:
        duration(preset)
    blocks_and_outputs(trace)
    cores(trace)


if __name__ == "__main__":
    main()
