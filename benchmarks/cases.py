"""The runs that the benchmarks time, and whose counts of work the tests guard."""

import warnings
from dataclasses import replace
from typing import Any

from kvsim import KvsimWarning, Trace, load_trace
from kvsim.config.scenario import Scenario
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from kvsim.simulation.job import Job
from kvsim.validation.points.read import shipped_points
from kvsim.validation.row_scenario import row_scenario, table_context

PEER_PRESET = "minimax-m2.5-h100"
# As the peer runs it: by the harness's rules, and with every prompt whole, though the model's context is shorter.
PEER_SETTINGS = {"max_context_tokens": 1_048_576, "workload.driver": "agentx"}
PEER_CONCURRENCIES = (32, 64)
PEER_HOST_SIZES = ("0", "1.5TB", "3TB")
LARGEST_POINT = "dsv41flash-gb300-sglang-pd-hicache-c7480"

# One concurrency of each preset, under the stand-in workload.
PRESET_POINTS = {
    "minimax-m2.5-h100": 32,
    "kimi-k3-b300": 64,
    "muse-spark-h100": 8,
    "deepseek-v4-b200": 8,
    "deepseek-v4-b200-pd": 128,
    "deepseek-v4-gb300-mooncake": 128,
    "deepseek-v4.1-flash-gb300-pd": 128,
}

# Points that evict, each with its settings and the tables that get a policy.
POLICY_POINTS = {
    "gpu pool": (PEER_PRESET, 24, {"host.size": 0}, ("serving",)),
    "host pool": (PEER_PRESET, 64, {}, ("serving", "host")),
    "store": (PEER_PRESET, 64, {"host.backend": "offloading"}, ("host",)),
    "states": ("kimi-k3-b300", 64, {}, ("serving", "host")),
    "radix tree": ("deepseek-v4-b200", 32, {}, ("serving", "host")),
}

# DeepSeek-V4-Flash under vLLM, whose window layers leave many separate ranges: a version and a tier.
WINDOW_POINTS = {
    "0.35, eager": ("0.35", {"host.backend": "simple-cpu", "host.policy": "eager"}),
    "0.35, lazy": ("0.35", {"host.backend": "simple-cpu", "host.policy": "lazy"}),
    "0.35, Mooncake": ("0.35", {"host.backend": "mooncake"}),
    "0.27, eager": ("0.27", {"host.backend": "simple-cpu", "host.policy": "eager"}),
    "0.27, lazy": ("0.27", {"host.backend": "simple-cpu", "host.policy": "lazy"}),
    "0.27, Mooncake": ("0.27", {"host.backend": "mooncake"}),
}


def _job(scenario: Scenario, trace: Trace | None) -> Job:
    return Job(
        deploy(scenario).deployment, scenario.load_spec(), trace or load_trace(scenario.workload.trace)
    )


def preset_job(
    preset: str, concurrency: int, trace: Trace | None = None, settings: dict[str, Any] | None = None
) -> Job:
    if preset == PEER_PRESET:
        settings = PEER_SETTINGS | (settings or {})
    return _job(resolve(preset, concurrency=concurrency, settings=settings), trace)


def policy_job(point: str, **rule: Any) -> Job:
    preset, concurrency, settings, tables = POLICY_POINTS[point]
    settings = settings | {f"{table}.{key}": value for table in tables for key, value in rule.items()}
    return preset_job(preset, concurrency, settings=settings)


def fleet_job(router: str, workers: int) -> Job:
    """Eight sessions on each worker, which has a host pool."""
    settings = {
        "serving.workers": workers,
        "router.policy": router,
        "host.size_per_rank": "60GB",
        "workload.duration": "600s",
    }
    return preset_job(PEER_PRESET, 8 * workers, settings=settings)


def window_job(point: str) -> Job:
    version, tier = WINDOW_POINTS[point]
    scenario = {"model": "deepseek-v4-flash", "gpu": "b200", "engine": "vllm", "engine_version": version}
    settings = {"serving.tp": 4, "host.size": "1.5TB", "workload.driver": "agentx"} | tier
    return _job(resolve(scenario, concurrency=32, settings=settings), None)


def measured_job(point_id: str) -> Job:
    points = shipped_points()
    setup = next(point.setup for point in points if point.id == point_id)
    return _job(row_scenario(setup, table_context(points)).scenario, None)


def with_longer_outputs(trace: Trace, factor: int) -> Trace:
    requests = replace(trace._requests, output_tokens=trace._requests.output_tokens * factor)
    return replace(trace, _requests=requests, fingerprint=f"{trace.fingerprint} x{factor}")


def silence_warnings() -> None:
    warnings.simplefilter("ignore", KvsimWarning)
