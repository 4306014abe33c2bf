"""Looks for settings that cost far more than their neighbours.

    python -m benchmarks.slow_paths fleets    # ten times the workers and the load, under every router
    python -m benchmarks.slow_paths windows   # sessions that leave hundreds of separate cached ranges
    python -m benchmarks.slow_paths random    # 200 random valid scenarios, ranked

Times are CPU seconds of the simulation, from the making of its tables to its last event.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from benchmarks import cases
from kvsim import InputError
from kvsim.simulation.job import Job
from kvsim.simulation.simulate import simulate
from kvsim.workload.replay.load import build_load

ROUTERS = (
    "round-robin",
    "random",
    "consistent-hash",
    "least-loaded",
    "least-tokens",
    "vllm-internal",
    "cache-aware",
    "kv-cost",
)
_SCENARIOS = 200
_SHOWN = 20
# Each key is drawn from its values, where None leaves the preset's.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "host.backend": ("none", "simple-cpu", "hicache", "mooncake", "lmcache", "offloading", "host-cache"),
    "router.policy": ROUTERS,
    "workload.driver": ("agentx", "sessions"),
}
_TIER_CHOICES: dict[str, tuple[Any, ...]] = {
    "host.size_per_rank": ("20GB", "60GB", "200GB"),
    "host.policy": (None, None, None, "lazy", "write_back"),
    "host.eviction": (None, None, None, None, "lfu", "arc", "fifo"),
    "disk.size": (None, None, None, "10TB"),
}
_SERVING_CHOICES: dict[str, tuple[Any, ...]] = {
    "serving.workers": (1, 1, 2, 8),
    "serving.chunk_tokens": (None, None, 2048, 32768),
    "serving.eviction": (None, None, None, None, "lfu", "slru", "priority"),
}
_ENGINES = (("vllm", "0.27"), ("vllm", "0.35"), ("sglang", "0.5"), ("sglang", "1.0"), ("trtllm", None))


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    requests: int
    events: int
    extent_operations: int

    @property
    def microseconds(self) -> float:
        return self.cpu_s / self.requests * 1e6

    def __str__(self) -> str:
        return (
            f"{self.microseconds:.1f} us, {self.events / self.requests:.0f} events and "
            f"{self.extent_operations / self.requests:,.0f} extent operations a request"
        )


def cost_of(job: Job, repeats: int = 2) -> Cost:
    load = build_load(job.trace, job.spec, job.deployment.max_context_tokens)
    times_s = []
    for _ in range(repeats):
        start_s = time.process_time()
        outcome = simulate(job.deployment, load, seed=job.spec.seed)
        times_s.append(time.process_time() - start_s)
    return Cost(statistics.mean(times_s), len(outcome.rows), outcome.events, outcome.extent_operations)


def fleets() -> None:
    for router in ROUTERS:
        # Equal work on each side, taken in turn, so that the machine's drift falls on both alike.
        small_job, large_job = (cases.fleet_job(router, workers) for workers in (30, 300))
        cost_of(small_job, 1)
        before, large, after = cost_of(small_job, 10), cost_of(large_job, 2), cost_of(small_job, 10)
        small = replace(before, cpu_s=(before.cpu_s + after.cpu_s) / 2)
        print(
            f"{router}: 300 workers cost {large.cpu_s / small.cpu_s:.1f}x as much as 30, for "
            f"{large.requests / small.requests:.1f}x the requests ({large.microseconds:.1f} us each)"
        )


def windows() -> None:
    cost_of(cases.window_job("0.35, lazy"), 1)  # which loads the kernels
    costs = {name: cost_of(cases.window_job(name)) for name in cases.WINDOW_POINTS}
    least = min(cost.microseconds for cost in costs.values())
    for name, cost in costs.items():
        print(f"{name}: {cost}; {cost.microseconds / least:.1f}x the cheapest")


def random_jobs(seed: int) -> Iterator[tuple[str, Job]]:
    """Each with the arguments of `kvsim run` that reproduce it. Repeats, and draws that kvsim refuses, are left out."""
    draw, drawn = random.Random(seed), set()
    while True:
        preset, sessions = draw.choice(list(cases.PRESET_POINTS.items()))
        settings = {key: draw.choice(values) for key, values in _CHOICES.items()}
        if settings["host.backend"] != "none":
            settings |= {key: draw.choice(values) for key, values in _TIER_CHOICES.items()}
        if sessions < cases.PRESET_POINTS["deepseek-v4-b200-pd"]:  # the larger presets are P/D
            settings |= {key: draw.choice(values) for key, values in _SERVING_CHOICES.items()}
            settings["engine"], settings["engine_version"] = draw.choice(_ENGINES)
        sessions = max(32, int(sessions * draw.choice((0.5, 1, 2)) * settings.get("serving.workers", 1)))
        settings = {key: value for key, value in settings.items() if value is not None}
        settings["workload.duration"] = "900s"
        try:
            job = cases.preset_job(preset, sessions, settings=settings)
        except InputError:
            continue
        words = " ".join(f"--set {key}={value}" for key, value in settings.items())
        if (name := f"{preset} --concurrency {sessions} {words}") not in drawn:
            drawn.add(name)
            yield name, job


def ranked(seed: int) -> None:
    jobs = dict(islice(random_jobs(seed), _SCENARIOS))
    for preset in (cases.PEER_PRESET, "deepseek-v4-b200"):
        cost_of(cases.preset_job(preset, 1), 1)  # which loads the kernels of each scheduler
    costs = {name: cost_of(job, 1) for name, job in jobs.items()}
    median = statistics.median(cost.microseconds for cost in costs.values())
    order = sorted(costs, key=lambda name: -costs[name].microseconds)
    for name in order[:_SHOWN]:
        print(f"{costs[name].microseconds / median:.1f}x: {costs[name]}\n    {name}")
    print(
        f"The median of {len(costs)} is {median:.1f} us a request. The slowest costs "
        f"{costs[order[0]].microseconds / median:.1f}x that, and nine in ten at most "
        f"{costs[order[len(order) // 10]].microseconds / median:.1f}x."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Look for settings that are slow to simulate.")
    parser.add_argument("part", choices=("fleets", "windows", "random"))
    parser.add_argument("--seed", type=int, default=0, help="of the random scenarios")
    arguments = parser.parse_args()
    cases.silence_warnings()
    {"fleets": fleets, "windows": windows, "random": lambda: ranked(arguments.seed)}[arguments.part]()


if __name__ == "__main__":
    main()
