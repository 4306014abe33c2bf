"""Each published experiment's deployment and load. docs/validation/offload-studies.md lists what is assumed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from experiments.offload_studies.loads import (
    Request,
    at_rate,
    figures,
    flush,
    play,
    rounds,
    shared_prefixes,
)

Scenario = Mapping[str, Any]
Figures = Iterator[tuple[float | None, Mapping[str, float]]]
"""Each load's value, or None for the whole run, with its metrics."""

NO_TIER = {"host.backend": "none"}
SCENARIOS = Path(__file__).with_name("scenarios")
_ORDERS = 5  # random orders of a multi-turn benchmark's clients
_UNKNOWN_DRAM = "the size of the DRAM is not published"


@dataclass(frozen=True)
class Study:
    scenario: Scenario
    replay: Callable[[Scenario, Sequence[float]], Figures]
    variants: Mapping[str, Scenario]
    """The settings of each variant that can be replayed."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The reason, by variant or by `variant load`."""


def _vllm(model: str, **serving: Any) -> Scenario:
    return {"model": model, "gpu": "h100", "engine_version": "0.27", "serving": serving}


def _sglang(model: str, gpu: str, **serving: Any) -> Scenario:
    return {"model": model, "gpu": gpu, "engine": "sglang", "engine_version": "0.5", "serving": serving}


def _tier(backend: str, **settings: Any) -> Scenario:
    return {"host": {"backend": backend, **settings}}


def _shared_files(**disk: Any) -> Scenario:
    """llm-d's file-system back end, which has no cache in DRAM."""
    return {**_tier("offloading", size=0, chunk_tokens=256), "disk": {"device": "shared-fs", **disk}}


def lone_prompt(scenario: Scenario, lengths: Sequence[float]) -> Figures:
    """A prompt is sent cold, and again: at once, or with a tier, once the GPU has lost it."""
    for tokens in lengths:
        prompt = Request([(0, round(tokens / 8) * 8)])
        between = flush(700_000) if "host" in scenario else []
        cold_s, *_, again_s = play(scenario, [prompt, *between, prompt], 1)["ttft_s"]
        yield tokens, {"ttft": again_s if between else cold_s, "speedup": cold_s / again_s}


def batch_with_hits(scenario: Scenario, shares: Sequence[float]) -> Figures:
    count = 10_000
    for share in shares:
        cached = [text for text in range(count) if int((text + 1) * share) > int(text * share)]
        batch = [Request([(text, 512)], stage=2) for text in range(count)]
        rows = play(scenario, [*(Request([(text, 512)]) for text in cached), *flush(700_000, 1), *batch])
        yield share, figures(rows.tail(count))


def returning_users(scenario: Scenario, counts: Sequence[float], most_qps: float = float("inf")) -> Figures:
    """The throughput of three cycles through the users, before the load runs out.

    Prompts that were tokenized during the slow first cycle leave in a burst, so the next three do not count.
    """
    tokens = 16_000
    for users in map(int, counts):
        cycles = [Request([(user, tokens)]) for _ in range(8) for user in range(users)]
        ends_s = play(scenario, cycles, min(users, 80))["end_s"].sort()
        qps = 3 * users / (ends_s[7 * users - 1] - ends_s[4 * users - 1])
        yield users, {"throughput": (tokens + 1) * min(qps, most_qps)}


def mixed_groups(scenario: Scenario, counts: Sequence[float]) -> Figures:
    rate, lengths = 40, {"input_tokens": 2_256, "prefix_tokens": 2_000, "output_tokens": 256}
    for groups in map(int, counts):
        fixed = lengths | {"prefix_groups": groups, "requests": 120 * rate}
        yield groups, at_rate({**scenario, "workload": {"trace": "fixed", "fixed": fixed}}, rate)


def long_batch(scenario: Scenario, counts: Sequence[float]) -> Figures:
    for count in map(int, counts):
        first, again = (
            [Request([(text, 128_000)], stage=stage) for text in range(count)] for stage in (0, 2)
        )
        rows = play(scenario, [*first, *flush(10_000_000, 1), *again])
        yield count, {"batch_time": figures(rows.tail(count))["duration"]}


def documents_twice(scenario: Scenario, concurrencies: Sequence[float]) -> Figures:
    documents = 46
    passes = [Request([(text, 10_000)], output) for output in (1, 100) for text in range(documents)]
    for in_flight in map(int, concurrencies):
        yield in_flight, figures(play(scenario, passes, in_flight).tail(documents))


def rising_rate(scenario: Scenario, rates: Sequence[float]) -> Figures:
    for rate in rates:
        yield rate, at_rate(scenario, rate)


def long_prefixes(scenario: Scenario, lengths: Sequence[float]) -> Figures:
    for tokens in map(int, lengths):
        requests = [Request(prompt, 1_024) for prompt in shared_prefixes(50, 50, tokens, 2_700)]
        yield tokens, figures(play(scenario, requests, 20))


def multi_turn(
    scenario: Scenario,
    _: Sequence[float],
    *,
    clients: int,
    count: int,
    tokens: int,
    output_tokens: int = 1,
    barrier: bool = True,
    first_round: int = 1,
    ttft_share: float = 1.0,
) -> Figures:
    runs = [
        play(scenario, rounds(clients, count, tokens, output_tokens, seed, barrier), 4)
        for seed in range(_ORDERS)
    ]

    def mean(parts: list[pl.DataFrame]) -> dict[str, float]:
        return pl.DataFrame(map(figures, parts)).mean().row(0, named=True)

    for at in range(count):
        yield first_round + at, mean([run.filter(prompt_tokens=(at + 1) * tokens) for run in runs])
    whole = mean(runs)
    yield None, whole | {"mean_ttft": ttft_share * whole["mean_ttft"]}


_UNTOKENIZED = {"timing.front_end": "rust"}  # the nearest to a benchmark that sends token ids
_LLAMA_8B = {**_vllm("llama-3.1-8b", memory_fraction=0.9), **_UNTOKENIZED}
_LLAMA_70B = _vllm("llama-3.1-70b", tp=4, memory_fraction=0.9)
_GPT_OSS = _vllm("gpt-oss-120b", tp=4, memory_fraction=0.9)
_AMPLE_DRAM = _tier("offloading", size="2TB")
_LLM_D = {"router.policy": "cache-aware"}
_HICACHE = _tier("hicache", ratio=2)
_WHOLE_WINDOWS = {"serving.whole_windows": True}
_LLM_D_HICACHE = {f"dram{gb}": _tier("hicache", size_per_rank=f"{gb}GB") for gb in (200, 64)}
_LLM_D_LMCACHE = _tier("lmcache", size_per_rank="20GiB", scope="rank")
_A100_STORE = _tier("mooncake", size="80GiB", local_ratio=2, prefetch="wait_complete")

STUDIES = {
    "vllm_ttft": Study(
        _LLAMA_8B, lone_prompt, {"recompute": NO_TIER, "dram": _tier("offloading", size="500GB")}
    ),
    "vllm_throughput": Study(
        {**_LLAMA_8B, "serving.chunk_tokens": 16_384},
        batch_with_hits,
        {"dram": _AMPLE_DRAM},
    ),
    "fs_ttft": Study(
        _LLAMA_70B, lone_prompt, {"gpu": NO_TIER, "dram": _AMPLE_DRAM, "storage": _shared_files()}
    ),
    "fs_users": Study(
        _LLAMA_70B,
        returning_users,
        {"gpu": NO_TIER, "dram": _AMPLE_DRAM, "storage": _shared_files()},
        {"dram users=90": _UNKNOWN_DRAM},
    ),
    "fs_mixed": Study(
        {**_vllm("llama-3.1-8b", memory_fraction=0.9, workers=2), **_LLM_D},
        mixed_groups,
        {"gpu": NO_TIER, "storage": _shared_files(read_bandwidth="10GB/s", write_bandwidth="10GB/s")},
        {"dram": _UNKNOWN_DRAM},
    ),
    "hma_batch": Study(
        {**_GPT_OSS, **_UNTOKENIZED},
        long_batch,
        {
            "dram": _AMPLE_DRAM,
            "storage": _shared_files(),
            "dram-no-hma": {**_AMPLE_DRAM, **_WHOLE_WINDOWS},
            "storage-no-hma": {**_shared_files(), **_WHOLE_WINDOWS},
        },
    ),
    "hma_users": Study(
        _GPT_OSS,
        partial(returning_users, most_qps=80),
        {
            "gpu": NO_TIER,
            "dram": _AMPLE_DRAM,
            "dram+storage": {**_tier("offloading", size="500GB"), "disk.device": "shared-fs"},
        },
        {"dram users=850": _UNKNOWN_DRAM},
    ),
    "lmcache": Study(
        _vllm("qwen3-8b", memory_fraction=0.9),
        documents_twice,
        {"gpu": NO_TIER, "dram": _tier("lmcache", size="66GiB", scope="rank")},
    ),
    "llmd_vllm": Study(
        {"extends": SCENARIOS / "llmd_vllm.toml"},
        rising_rate,
        {"gpu": NO_TIER, "dram": _tier("offloading", size_per_rank="100GiB")},
    ),
    "llmd_sglang": Study(
        {"extends": SCENARIOS / "llmd_sglang.toml"},
        rising_rate,
        {"gpu": NO_TIER, **_LLM_D_HICACHE}
        | {
            f"{name}+lustre": {**tier, "disk": {"device": "shared-fs", "size": "9000GiB"}}
            for name, tier in _LLM_D_HICACHE.items()
        },
    ),
    "llmd_gptoss": Study(
        {"extends": SCENARIOS / "llmd_gptoss.toml"},
        rising_rate,
        {"gpu": NO_TIER, "dram": _tier("offloading", size_per_rank="100GiB")},
    ),
    "llmd_lustre": Study(
        {**_vllm("llama-3.3-70b", workers=4, tp=4, kv_pool="172288 tokens"), **_LLM_D, "precision": "bf16"},
        long_prefixes,
        {
            "dram": _LLM_D_LMCACHE,
            "dram+lustre": {**_LLM_D_LMCACHE, "disk": {"device": "shared-fs", "size": "1120GiB"}},
        },
    ),
    "hicache_h800": Study(
        _sglang("qwen3-235b", "h800", tp=8, block_size=64),
        partial(multi_turn, clients=80, count=10, tokens=2_048),
        {
            "gpu": NO_TIER,
            "dram": _tier("hicache", size_per_rank="30GB"),
            "dram+mooncake": _tier("mooncake", size="760GiB", local_ratio=2, prefetch="timeout"),
        },
    ),
    "hicache_a10": Study(
        _sglang("qwen3-14b", "a10", tp=2, block_size=64, chunk_tokens=2_048, kv_pool="60000 tokens"),
        partial(multi_turn, clients=20, count=10, tokens=2_048, output_tokens=16, barrier=False),
        {
            "gpu": NO_TIER,
            "dram": _HICACHE,
            "dram+mooncake": _tier("mooncake", size="150GiB", local_ratio=2, prefetch="wait_complete"),
        },
        {"dram+mooncake-preloaded": "a store that another run has filled"},
    ),
    # The source divides the TTFTs of its nine rounds by the ten that it asked for.
    "hicache_a100": Study(
        _sglang("qwen3-8b", "a100-40gb", block_size=64, chunk_tokens=4_096, kv_pool="128000 tokens"),
        partial(multi_turn, clients=20, count=9, tokens=4_096, first_round=0, ttft_share=0.9),
        {
            "gpu": NO_TIER,
            "dram": _HICACHE,
            "dram+mooncake": _A100_STORE,
            "dram+mooncake+nvme": {
                **_A100_STORE,
                "disk": {"device": "nvme-pcie4", "count": 5, "read_bandwidth": "27GB/s"},
            },
        },
    ),
}
