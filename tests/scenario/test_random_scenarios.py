"""Scenarios drawn from the whole catalog must end, add up and make sense."""

import random
from typing import get_args

import numpy as np
import pytest

from kvsim import InputError, load_trace
from kvsim.catalog.lookup import GPUS, MODELS
from kvsim.config.schema import RouterPolicy
from kvsim.deploy.deploy import deploy
from kvsim.engines import ENGINES
from kvsim.scenario.resolve import resolve
from kvsim.simulation.job import Job
from kvsim.simulation.metrics import CAUSES, measure
from kvsim.simulation.sample import is_counted

TIERS = {
    "vllm": [
        ("simple-cpu", "eager"),
        ("simple-cpu", "lazy"),
        ("mooncake", None),
        ("lmcache", None),
        ("offloading", None),
    ],
    "sglang": [
        ("hicache", "write_through"),
        ("hicache", "write_through_selective"),
        ("hicache", "write_back"),
        ("mooncake", "write_through"),
        ("mooncake", "write_back"),
    ],
}
ROUTERS = get_args(RouterPolicy)
EXTRAS = {
    "vllm": {
        "match_unit": [16, 64],
        "retention_interval": [0, "all"],
        "long_prefill_threshold": [512, 4096],
        "block_size": [256],
    },
    "sglang": {
        "queue": ["lpm", "shortest-prefill-first"],
        "window_ratio": [0.05, 0.3],
        "block_size": [64, 256],
        "prefill_delayer": [True],
    },
}
SHARED_EXTRAS = {
    "max_running": [2, "1x", "2x"],
    "chunk_tokens": [2048, 32768],
    "prefill_interval": [4],
    "dcp": [2],
    "prefix_caching": [True],
}


def draw_role(rng, engine):
    tp, dp = rng.choice([(8, 1), (8, 1), (4, 2), (1, 8), (2, 4), (2, 1)])
    role = {"tp": tp, "dp": dp, "workers": rng.choice([1, 1, 2])}
    if tokens := rng.choice([0, 0, 150_000, 400_000, 1_500_000]):
        role["kv_pool"] = f"{tokens} tokens"
    extras = EXTRAS[engine] | SHARED_EXTRAS
    return role | {key: rng.choice(values) for key, values in extras.items() if rng.random() < 0.15}


def draw_settings(rng, model, engine):
    backend, policy = rng.choice(TIERS[engine])
    roles = rng.choice([["serving"], ["serving"], ["prefill", "decode"]])
    drafts = rng.choice([0, 0, 3])
    return {
        "model": model,
        "gpu": rng.choice(GPUS.names),
        "engine": engine,
        "engine_version": rng.choice((ENGINES[engine].oldest, ENGINES[engine].newest)),
        **{role: draw_role(rng, engine) for role in roles},
        "host": {"backend": backend, "ratio": rng.choice([0.5, 2, 6])}
        | ({"policy": policy} if policy else {}),
        "router": {"policy": rng.choice(ROUTERS), "affinity": rng.choice([0, 600])},
        "speculation": {"draft_tokens": drafts, "acceptance_length": 2.5} if drafts else {},
        "workload": {"concurrency": rng.choice([2, 8, 24]), "duration": 600, "seed": rng.randrange(1000)},
    }


def draw_scenario(seed, model, engine):
    """The first draw that is not refused."""
    rng = random.Random(f"{seed} {model} {engine}")
    for attempt in range(2000):
        settings = draw_settings(rng, model, engine)
        if attempt >= 100:  # the largest models need several nodes
            for role in settings.keys() & {"serving", "prefill", "decode"}:
                settings[role]["pp"] = 4
        try:
            deploy(resolve(settings))
        except InputError:
            continue
        return settings
    raise AssertionError(f"every draw for {model} under {engine} is refused")


def run_and_check(settings, trace, changes=None):
    scenario = resolve(settings, settings=changes)
    deployment = deploy(scenario).deployment
    outcome, load = Job(deployment, scenario.load_spec(), trace).replay()
    metrics = measure(outcome, load, deployment.gpus)
    rows = outcome.rows[is_counted(outcome.rows)]
    hits = rows["gpu_hit_tokens"] + rows["host_hit_tokens"]
    assert np.array_equal(hits + sum(rows[cause.field] for cause in CAUSES), rows["prompt_tokens"])
    assert all((rows[cause.field] >= 0).all() for cause in CAUSES)
    assert (hits < rows["prompt_tokens"]).all()
    assert (rows["sent_ps"] < rows["first_token_ps"]).all()
    assert (rows["first_token_ps"] <= rows["finish_ps"]).all()
    assert metrics["peak_kv_usage"] <= 1
    assert not metrics["host_hit_tokens"] or metrics["host_read_bytes"] + metrics["store_read_bytes"]
    if metrics["requests"]:
        assert metrics["prefill_avoided"] <= metrics["theoretical_hit"] + 0.02
    return metrics


@pytest.fixture(scope="module")
def trace():
    return load_trace("agentx-256k")


@pytest.mark.parametrize("engine", TIERS)
@pytest.mark.parametrize("model", MODELS.names)
def test_a_random_scenario_ends_and_adds_up(model, engine, trace):
    settings = draw_scenario(0, model, engine)
    with_tier, without = (run_and_check(settings, trace, changes) for changes in (None, {"host.size": 0}))
    assert with_tier["requests"] + with_tier["rejected"] + with_tier["unfinished"] > 0
    assert not without["host_hit_tokens"]
