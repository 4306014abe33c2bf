"""Each main setting moves a whole scenario's answer the way that it should."""

from functools import cache

import pytest

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

PLAIN, HYBRID = "minimax-m2.5-h100", "kimi-k3-b300"
TIGHT = {"serving.kv_pool": "12000 blocks"}
NO_TIER = {"host.size": 0}
SGLANG = {"engine": "sglang", "engine_version": "1.0", "host.backend": "hicache", "host.ratio": 1.1}
FOUR_WORKERS = NO_TIER | {"serving.workers": 4}

# The scenario, its fixed settings, the setting that moves and its values, and a metric that then rises.
RISES = {
    "pool size": (
        PLAIN,
        NO_TIER,
        "serving.kv_pool",
        ("16000 blocks", "32000 blocks", "64000 blocks"),
        "gpu_hit",
    ),
    "tier size": (PLAIN, TIGHT, "host.size", (0, "200GB", "1.5TB"), "prefill_avoided"),
    "lazy copies": (PLAIN, TIGHT | {"host.size": "100GB"}, "host.policy", ("eager", "lazy"), "host_hit"),
    "write-back": (
        PLAIN,
        SGLANG | {"serving.kv_pool": "12GB"},
        "host.policy",
        ("write_through", "write_back"),
        "host_hit",
    ),
    "block size": (PLAIN, {}, "serving.block_size", (2048, 512, 64), "prefill_avoided"),
    "match unit": (HYBRID, NO_TIER, "serving.match_unit", (1536, 128), "gpu_hit"),
    "acceptance": (HYBRID, {}, "speculation.acceptance_length", (1.5, 2.5, 3.5), "output_tokens_per_s"),
    "link": (PLAIN, TIGHT, "host.bandwidth", ("0.1GB/s", "1GB/s", "50GB/s"), "total_tokens_per_s"),
    "router": (PLAIN, FOUR_WORKERS, "router.policy", ("round-robin", "consistent-hash"), "gpu_hit"),
    "aware router": (PLAIN, FOUR_WORKERS, "router.policy", ("random", "cache-aware"), "gpu_hit"),
    "affinity": (
        PLAIN,
        FOUR_WORKERS | {"router.policy": "round-robin"},
        "router.affinity",
        (0, "1h"),
        "gpu_hit",
    ),
}


@cache
def workload():
    return kvsim.load_trace("agentx-256k")


def metric(scenario, settings, name, concurrency=16):
    return kvsim.run(scenario, trace=workload(), concurrency=concurrency, settings=settings).metrics[name]


def rising(values):
    return values == sorted(set(values))


@pytest.mark.parametrize("name", RISES)
def test_a_setting_moves_the_answer(name):
    scenario, fixed, key, values, moved = RISES[name]
    found = [metric(scenario, fixed | {key: value}, moved) for value in values]
    assert rising(found), found


def test_more_sessions_raise_throughput_until_they_crowd_each_other_out():
    def along(name, concurrencies):
        return [metric(PLAIN, NO_TIER, name, concurrency) for concurrency in concurrencies]

    assert rising(along("total_tokens_per_s", (1, 4, 12)))
    assert rising(along("gpu_hit", (48, 32, 16)))
    assert rising(along("p90_ttft_s", (8, 32, 96)))


@pytest.mark.parametrize("concurrency", [4, 8])
def test_a_light_load_loses_no_hits(concurrency):
    metrics = kvsim.run(PLAIN, trace=workload(), concurrency=concurrency, settings=NO_TIER).metrics
    assert metrics["gpu_hit"] == pytest.approx(metrics["theoretical_hit"], abs=0.01)
