"""An engine that this file alone defines is parsed, checked, sized and run like the shipped ones."""

from datetime import date
from typing import ClassVar

import polars as pl
import pytest

import kvsim
from kvsim.config.switches import Switches
from kvsim.deploy.deploy import deploy
from kvsim.engines import ENGINES
from kvsim.engines.base import Allowance, EngineProfile, Pools, Switch
from kvsim.scenario.resolve import resolve
from kvsim.spec import CacheGroup, PagedOptions
from kvsim.util.fields import parsers
from kvsim.util.units import GIB

TOKEN_BYTES = 131_072  # of Llama-3.1-8B in BF16
SCENARIO = {"engine": "Toy", "model": "llama-3.1-8b", "gpu": "h100", "serving.weights_per_gpu": "16GiB"}


class Toy(EngineProfile):
    name = "toy"
    title = "ToyServe"
    scheduler = PagedOptions
    releases: ClassVar = {"1.0": date(2026, 1, 1), "2.0": date(2026, 6, 1)}
    switches: ClassVar = {"keeps_aligned_end": Switch(True, "2.0")}
    backends = ("mooncake",)

    def default_chunk_tokens(self, role):
        return 4096

    def default_max_running(self, role):
        return 8

    def default_block_size(self, role):
        return 192

    def allowance(self, role):
        return Allowance(role.fill("memory_fraction", 0.5), 80 * GIB, {"runtime": GIB}, 0)

    def size_pools(self, role, budget_bytes):
        span = role.block_size
        size = round(span * role.cache.token_bytes(role.model.attention[0], role.settings.tp))
        blocks = budget_bytes // size
        group = CacheGroup("full", span, size, store_bytes=size * role.kv_shards)
        options = PagedOptions(blocks, **self.scheduler_switches(role.rules.switches))
        return Pools((group,), options, blocks * size, blocks * span)

    def check(self, role):
        if role.max_running > 64:
            raise role.refusal("max_running", "ToyServe runs at most 64")


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", Toy())


def deployed(settings):
    return deploy(resolve(SCENARIO, settings=settings))


def test_its_defaults_and_its_arithmetic_size_the_pool():
    shown = kvsim.show(SCENARIO)
    assert shown["settings"]["serving.chunk_tokens"] == {"value": 4096, "source": "default"}
    assert shown["roles"][0]["gpu_tokens"] == (40 - 16 - 1) * GIB // (192 * TOKEN_BYTES) * 192


def test_it_runs_and_its_hits_end_on_its_blocks():
    log = pl.DataFrame(
        {"timestamp": [0, 9000], "input_length": 1024, "output_length": 4, "hash_ids": [[1, 2], [1, 3]]}
    )
    result = kvsim.run(SCENARIO, trace=log, settings={"workload.trace_block_size": 512}, ensemble=0)
    assert result.metrics["gpu_hit_tokens"] == 512 // 192 * 192


def test_its_switches_follow_its_releases():
    rules = [deployed({"engine_version": version}).deployment.serving.engine for version in ("1.0", "2.0")]
    assert [each.keeps_aligned_end for each in rules] == [False, True]


def test_it_uses_the_back_ends_that_it_names_and_no_others():
    (tier,) = deployed({"host.backend": "mooncake", "host.size": "1TB"}).deployment.tiers
    assert tier.capacity_bytes == 10**12
    with pytest.raises(kvsim.InputError, match="is not a tier of ToyServe; use mooncake"):
        deployed({"host.backend": "hicache"})


def test_its_checks_refuse_and_other_engines_keys_are_warned_of():
    with pytest.raises(kvsim.InputError, match="at most 64") as refusal:
        deployed({"serving.max_running": 65})
    assert refusal.value.key == "serving.max_running"
    inert = deployed({"serving.queue": "lpm", "switches.interval_needs_dp": True}).inert
    assert inert == {"serving.queue": "only SGLang has it", "switches.interval_needs_dp": "only vLLM has it"}


def test_the_engines_switches_are_the_keys_of_the_table():
    assert {name for engine in ENGINES.values() for name in engine.switches} == set(parsers(Switches))
