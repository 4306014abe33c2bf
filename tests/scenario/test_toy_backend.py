"""A back end that this file alone defines is parsed, checked, sized and run like the shipped ones."""

import polars as pl
import pytest

import kvsim
from kvsim.deploy.deploy import deploy
from kvsim.engines import ENGINES
from kvsim.scenario.resolve import resolve
from kvsim.spec import Link, Tier
from kvsim.tiers import BACKENDS
from kvsim.tiers.base import HostPool, Store

SCENARIO = {
    "model": "llama-3.1-8b",
    "gpu": "h100",
    "serving": {"block_size": 64, "kv_pool": "20 blocks"},
    "host": {"backend": "toy-kv", "size": "10GB"},
}


class Toy(Store):
    name = "toy"
    title = "ToyKV"
    aliases = ("toy-kv",)
    default_scope = "worker"

    def default_bandwidth(self, gpu):
        return 1e9

    def default_tier(self, scope, capacity_bytes, link):
        return Tier(scope, capacity_bytes, link, chunk_tokens=384)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", Toy())
    monkeypatch.setattr(type(ENGINES["vllm"]), "backends", (*ENGINES["vllm"].backends, "toy"))


def test_it_becomes_a_tier_with_its_own_defaults():
    tiers = deploy(resolve(SCENARIO, settings={"serving.workers": 2, "host.lease": "3s"})).deployment.tiers
    assert tiers == (Tier("worker", 5 * 10**9, Link(1e9), chunk_tokens=384, lease_s=3),)


@pytest.mark.parametrize(("size", "hit_tokens"), [("10GB", 1024 // 384 * 384), (0, 0)])
def test_it_gives_back_whole_chunks_of_what_the_gpu_lost(size, hit_tokens):
    prompts = [[1, 2, 3], [4, 5, 6], [7, 8, 9], [1, 2, 10]]
    log = pl.DataFrame(
        {"timestamp": [0, 9000, 18000, 27000], "input_length": 1100, "output_length": 4, "hash_ids": prompts}
    )
    settings = {"workload.trace_block_size": 512, "host.size": size}
    metrics = kvsim.run(SCENARIO, trace=log, settings=settings, ensemble=0).metrics
    assert (metrics["gpu_hit_tokens"], metrics["host_hit_tokens"]) == (0, hit_tokens)


def test_an_engine_that_does_not_name_it_refuses_it():
    with pytest.raises(kvsim.InputError, match=r"ToyKV \(toy\) is not a tier of SGLang"):
        deploy(resolve(SCENARIO, settings={"engine": "sglang"}))


def test_the_engines_name_only_back_ends_that_exist():
    assert {name for engine in ENGINES.values() for name in engine.backends} == set(BACKENDS)
    for engine in ENGINES.values():
        assert engine.usual_backend in engine.backends
        assert not engine.pool_before_store or isinstance(BACKENDS[engine.pool_before_store], HostPool)
