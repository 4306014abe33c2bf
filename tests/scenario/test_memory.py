"""The arithmetic against what the engines logged, and against their own grouping code."""

import pytest

from experiments.logged_pools import logged_errors
from experiments.pool_errors import pool_errors
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve

GIB = 2**30


def deployed(model, gpu="b300", engine="vllm 0.27", drafts=0, host=None, **serving):
    name, version = engine.split()
    return deploy(
        resolve(
            {
                "model": model,
                "gpu": gpu,
                "engine": name,
                "engine_version": version,
                "serving": {"tp": 8, "kv_dtype": "fp8"} | serving,
                "speculation": {"draft_tokens": drafts, "acceptance_length": 1},
                "host": host or {},
            }
        )
    )


def figure(result, label):
    (step,) = (step for step in result.derivations if step.label == label)
    return float(step.result.split()[0].replace(",", ""))


def blocks(result):
    return result.deployment.serving.engine.pool_blocks + 1


@pytest.mark.parametrize(
    ("settings", "pool", "expected_blocks", "logged"),
    [
        ({}, "42.23GiB", 2135, 3_249_215),
        ({"kv_dtype": "bf16"}, "58.081GiB", 2937, 2_244_655),
        ({"drafts": 2}, "32GiB", 1339, 2_020_206),
        ({"dcp": 8}, "1892 blocks", 1892, 21_564_193),
    ],
)
def test_kimi_k3_pools_and_logged_tokens(settings, pool, expected_blocks, logged):
    result = deployed("kimi-k3", kv_pool=pool, **settings)
    assert (blocks(result), figure(result, "vLLM would log")) == (expected_blocks, logged)
    for engine in ("vllm 0.27", "vllm 0.35"):
        from_log = deployed("kimi-k3", engine=engine, kv_pool=f"{logged} logged tokens", **settings)
        assert blocks(from_log) == expected_blocks


def test_kimi_k3_under_dcp():
    assert blocks(deployed("kimi-k3", dcp=8, drafts=3, kv_pool="53.39GiB")) == 2234
    host = {"backend": "simple-cpu", "size_per_rank": 187_375_000_000}
    result = deployed("kimi-k3", engine="vllm 0.35", dcp=8, kv_pool="45.2GiB", host=host)
    role = result.deployment.serving
    assert [(g.kind, g.span_tokens) for g in role.groups] == [("full", 12288)] + [("state", 1536)] * 3
    assert (blocks(result), role.host.blocks + 1, role.engine.match_unit) == (2285, 8824, 1536)
    assert figure(result, "A checkpoint") == 3


@pytest.mark.parametrize(
    ("model", "layout", "index", "block_bytes"),
    [
        ("deepseek-v4-pro", "plain", "fp4", 1_228_800),
        ("deepseek-v4-pro", "plain", "fp8", 1_275_904),
        ("deepseek-v4-pro", "packed", "fp4", 1_315_008),
        ("deepseek-v4-pro", "packed", "fp8", 1_435_968),
        ("deepseek-v4-flash", "plain", "fp4", 860_160),
        ("deepseek-v4-flash", "packed", "fp8", 1_002_240),
    ],
)
def test_deepseek_v4_groups(model, layout, index, block_bytes):
    result = deployed(model, drafts=3, kv_layout=layout, index_dtype=index)
    groups = result.deployment.serving.groups
    assert [(g.span_tokens, g.window_tokens) for g in groups] == [
        (256, 0),
        (64, 128),
        (64, 128),
        (4, 8),
        (8, 128),
    ]
    assert {group.block_bytes for group in groups} == {block_bytes}
    assert figure(result, "A checkpoint") == 22


@pytest.mark.parametrize(
    ("pool", "chunk", "expected_blocks", "worker_tokens"),
    [("32.27GiB", 8192, 28_197, 21_945_960), ("103.07GiB", 16384, 90_063, 43_335_040)],
)
def test_deepseek_v4_pools(pool, chunk, expected_blocks, worker_tokens):
    host = {"backend": "simple-cpu", "size_per_rank": "356.125GB"}
    result = deployed(
        "deepseek-v4-pro", tp=1, dp=8, index_dtype="fp4", kv_pool=pool, chunk_tokens=chunk, host=host
    )
    assert (blocks(result), 8 * figure(result, "vLLM would log")) == (expected_blocks, worker_tokens)
    assert figure(result, "Host tier") == 289_815


@pytest.mark.parametrize(
    ("gpu", "layout", "index", "block_bytes", "request_blocks"),
    [
        ("b300", "fp4", "fp8", 136_224, 11_295),
        ("b300", "fp4", "fp4", 117_216, 12_329),
        ("b300", "mxfp8", "fp8", 212_256, 10_261),
        ("b300", "mxfp8", "fp4", 191_664, 10_261),
        ("b300", "plain", "fp4", 186_368, 10_261),
        ("h200", "packed", "fp8", 116_928, 20_521),
        ("mi355x", "packed", "fp8", 230_400, 10_261),
    ],
)
def test_deepseek_v41_groups(gpu, layout, index, block_bytes, request_blocks):
    settings = {"kv_layout": layout, "index_dtype": index, "chunk_tokens": 8192}
    result = deployed(
        "deepseek-v4.1-flash", gpu, "vllm 0.35", 5, kv_pool=f"{request_blocks} blocks", **settings
    )
    assert result.deployment.serving.groups[0].block_bytes == block_bytes
    assert (figure(result, "vLLM would log"), figure(result, "A checkpoint")) == (2**20, 0)


def test_plain_attention_pools():
    assert deployed("kimi-k2.5", kv_dtype="bf16", kv_pool="46.80GiB").roles[0].gpu_tokens == pytest.approx(
        715_072, abs=80
    )
    assert blocks(deployed("kimi-k2.7", kv_pool="3758992 logged tokens")) == 3_758_992 // 16
    assert deployed("minimax-m3", drafts=3, tp=2, kv_pool="1048576 tokens").roles[0].kv_bytes == 37.625 * GIB
    peer_job = deploy(resolve("minimax-m2.5-h100"))
    assert (blocks(peer_job), peer_job.deployment.serving.host.blocks) == (42_779, 184_581)


@pytest.mark.parametrize(
    ("model", "engine", "settings", "token_bytes"),
    [
        ("deepseek-v4-flash", "sglang 0.5", {"window_ratio": 0.1}, "9,259.90"),
        ("deepseek-v4-pro", "sglang 0.5", {"window_ratio": 0.1}, "13,125.54"),
        ("deepseek-v4-pro", "sglang 1.0", {"window_ratio": 0.005, "index_dtype": "fp4"}, "5,880.40"),
        ("deepseek-v4.1-flash", "sglang 1.0", {}, "1,670.75"),
        ("muse-spark-open", "sglang 1.0", {"window_ratio": 0.1}, "7,833.60"),
        ("glm-5.2", "sglang 0.5", {"drafts": 0}, "55,224.00"),
        ("glm-5.2", "sglang 0.5", {"drafts": 0, "kv_dtype": "bf16"}, "100,152.00"),
        ("glm-5.2", "sglang 1.0", {"drafts": 0}, "47,700.00"),
    ],
)
def test_sglang_bytes_for_a_token(model, engine, settings, token_bytes):
    result = deployed(model, engine=engine, **{"drafts": 3} | settings)
    (step,) = (step for step in result.derivations if step.label == "GPU pool")
    assert f"/ {token_bytes} B a token" in step.working


def test_sglang_window_pool_from_tails():
    limits = {"tp": 1, "dp": 4, "max_running": 64, "chunk_tokens": 16384, "window_tails": 3072}
    host = {"backend": "hicache", "ratio": 2}
    result = deployed(
        "deepseek-v4.1-flash", "b200", "sglang 1.0", 5, host, kv_pool="8125696 logged tokens", **limits
    )
    pools = [(256 * g.pool_blocks, 256 * g.host_blocks) for g in result.deployment.serving.groups]
    assert pools == [(8_125_696, 2 * 8_125_696), (1_303_552, 2 * 1_303_552)]


def test_sglang_state_pool():
    full, state = deployed("qwen3.5-397b", engine="sglang 1.0", kv_pool="19GiB").deployment.serving.groups
    assert full.pool_blocks * full.block_bytes == pytest.approx(10 * GIB, rel=1e-3)
    assert state.pool_blocks == 9 * GIB // (192_061_440 // 8)


def test_hicache_keeps_index_keys_and_drafts_on_top_of_its_size():
    glm = deployed(
        "glm-5.2", engine="sglang 0.5", drafts=3, host={"backend": "hicache", "size_per_rank": "270GB"}
    )
    assert glm.roles[0].host_tokens == pytest.approx(6_009_728, abs=192)
    assert glm.roles[0].host_bytes == pytest.approx((270 + 61.88 + 3.46) * 1e9, rel=1e-4)
    muse = deployed(
        "muse-spark-open", "h200", "sglang 1.0", 7, {"backend": "hicache", "size_per_rank": "160GB"}
    )
    assert figure(muse, "On top of that size") == pytest.approx(30.3, abs=0.01)


@pytest.mark.parametrize(("fraction", "tokens"), [(0.95, 98_000), (0.965, 250_000)])
def test_muse_pools_on_h100(fraction, tokens):
    result = deploy(resolve("muse-spark-h100", settings={"serving.memory_fraction": fraction}))
    assert result.roles[0].gpu_tokens == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize(
    ("model", "backend", "settings", "token_bytes"),
    [
        ("kimi-k2.5", "mooncake", {}, 35_136),
        ("kimi-k2.5", "mooncake", {"dcp": 8}, 35_136),
        ("kimi-k2.5", "lmcache", {}, 35_136),
        ("kimi-k2.5", "offloading", {}, 35_136),
        ("minimax-m3", "mooncake", {}, 4 * (60 * 256 + 57 * 128)),
        ("minimax-m3", "offloading", {}, 8 * (60 * 256 + 57 * 128)),
    ],
)
def test_stores_keep_one_copy_where_they_can(model, backend, settings, token_bytes):
    full = deployed(model, host={"backend": backend, "size": "1TB"}, **settings).deployment.serving.groups[0]
    assert full.store_bytes == full.span_tokens * token_bytes


def test_a_private_tier_keeps_every_copy():
    result = deployed("kimi-k2.5", host={"backend": "simple-cpu", "size": "1TB"})
    assert result.roles[0].host_tokens == pytest.approx(1e12 / 8 / 35_136, rel=1e-4)


def test_who_shares_a_store():
    def store(backend):
        result = deployed("minimax-m2.5", tp=2, dp=2, workers=3, host={"backend": backend, "size": "1.2TB"})
        return result.deployment.tiers[0].scope, result.deployment.tiers[0].capacity_bytes / 1e9

    assert list(map(store, ("mooncake", "lmcache", "offloading"))) == [
        ("cluster", 1200),
        ("worker", 400),
        ("rank", 200),
    ]


def test_decoders_lend_to_mooncake_without_using_it():
    for concurrency, gib in ((128, 3600), (512, 4320)):
        deployment = deploy(resolve("deepseek-v4-gb300-mooncake", concurrency=concurrency)).deployment
        assert deployment.tiers[0].capacity_bytes == gib * GIB
        assert [role.uses_store for role in deployment.roles] == [True, False]


def test_mooncake_under_sglang_is_hicaches_third_level():
    host = {"backend": "mooncake", "size": "1TB", "local_ratio": 3, "policy": "write_back"}
    result = deployed("deepseek-r1", engine="sglang 1.0", kv_pool="1000000 tokens", host=host)
    role = result.deployment.serving
    assert (role.host.policy, role.uses_store, role.groups[0].host_blocks) == ("write_back", True, 3_000_000)
    assert result.host_bytes == 10**12 + 8 * 3_000_000 * 35_136


def test_engram_tables_take_gpu_memory_or_dram():
    host, gpu, shared = (
        deployed("deepseek-v4.1-flash", engine="vllm 0.35", tp=4, workers=2, engram=place).roles[0]
        for place in ("host", "gpu", "gpu-shared")
    )
    assert [(host.kv_bytes - other.kv_bytes) / GIB for other in (gpu, shared)] == pytest.approx(
        [47.2, 23.6], abs=0.05
    )
    assert (host.node_dram_bytes, gpu.node_dram_bytes) == (pytest.approx(2 * 202.8e9, rel=1e-3), 0)


def qwen_on_sglang(**serving):
    serving = {"tp": 2, "max_running": 64, "state_dtype": "bf16", "kv_pool": "60GiB"} | serving
    return deployed("qwen3.5-397b", engine="sglang 0.5.21", drafts=3, **serving)


QWEN_STATE_BYTES = 45 * (64 * 128 * 128 + 36_864) * 2 // 2


def test_sglang_keeps_a_state_for_each_draft_unless_it_replays_them():
    kept, replayed = (qwen_on_sglang(state_slots=200, **more) for more in ({}, {"state_replay_tokens": 8}))
    drafts_bytes = (200 // 5 + 1) * 4 * QWEN_STATE_BYTES
    rings_bytes = (64 + 1) * 8 * 45 * (4 * (32 + 8) * 128 + 4 * 32)
    for result, aside in ((kept, drafts_bytes), (replayed, rings_bytes)):
        left_bytes = 60 * GIB - 200 * QWEN_STATE_BYTES - aside
        assert figure(result, "GPU pool") == pytest.approx(left_bytes / figure(result, "A token"), rel=1e-4)


@pytest.mark.parametrize(("is_lazy", "budgeted", "held"), [(False, 5, 3), (True, 4, 2)])
def test_the_drafts_states_come_out_of_the_state_pools_share(is_lazy, budgeted, held):
    result = qwen_on_sglang(lazy_state_buffer=is_lazy)
    states = 60 * GIB * 0.9 / 1.9 / QWEN_STATE_BYTES
    assert figure(result, "State pool") == int((states - 5) / (1 + 4 / budgeted))
    assert result.deployment.serving.engine.request_states == held


def test_pools_from_the_memory_fraction_are_near_the_logged_ones():
    errors = sorted(map(abs, pool_errors().values()))
    assert len(errors) >= 90
    assert errors[len(errors) // 2] < 0.02
    assert sum(error <= 0.05 for error in errors) >= 70  # as docs/validation/pools.md says


def test_pools_and_weights_of_ordinary_models_are_near_the_logged_ones(data):
    pools, weights, refused = logged_errors(data / "pools" / "pools.csv")
    assert len(pools) == 43 and not refused
    assert max(abs(error) for name, error in pools.items() if "unstated" not in name) < 0.1
    for errors, most in ((pools, 0.03), (weights, 0.02)):
        assert sorted(map(abs, errors.values()))[len(errors) * 3 // 4] < most


@pytest.mark.parametrize(
    ("model", "precision", "tp", "logged_gib"),
    [
        ("gemma-3-4b", "bf16", 1, 8.58),
        ("gemma-3-12b", "bf16", 1, 23.31),
        ("gemma-3-27b", "bf16", 1, 51.45),
        ("mistral-small-3.1-24b", "int8", 1, 24.07),
        ("llama-4-scout", "bf16", 4, 53.12),
        ("llama-3.1-8b", "int4", 1, 5.38),
        ("gpt-oss-20b", "mxfp4", 2, 7.01),
    ],
)
def test_weights_with_encoders_tables_and_padding_are_those_that_vllm_logged(
    model, precision, tp, logged_gib
):
    result = deploy(resolve({"model": model, "gpu": "h100", "precision": precision, "serving": {"tp": tp}}))
    assert figure(result, "Weights on each GPU") == pytest.approx(logged_gib, rel=0.02)


def test_an_encoder_takes_memory_unless_it_is_left_out():
    whole, text = (
        deployed("qwen3-vl-8b", "h100", "sglang 1.0", tp=1, language_model_only=x) for x in (False, True)
    )
    saved_gib = figure(whole, "Weights on each GPU") - figure(text, "Weights on each GPU")
    assert saved_gib == pytest.approx(1.07, abs=0.02)
    assert 0.85 < whole.assumed["serving.memory_fraction"] / text.assumed["serving.memory_fraction"] < 0.95


@pytest.mark.parametrize(
    ("model", "gpu", "engine", "host", "is_whole"),
    [
        ("gpt-oss-120b", "h200", "vllm 0.35", {"backend": "lmcache", "scope": "rank"}, True),
        ("gpt-oss-120b", "h200", "vllm 0.35", {"backend": "lmcache"}, False),
        ("gpt-oss-120b", "h200", "vllm 0.19", {"backend": "offloading"}, True),
        ("gpt-oss-120b", "h200", "vllm 0.19", None, False),
        ("gemma-3-27b", "h200", "sglang 1.0", None, True),
        ("gemma-3-27b", "b200", "sglang 1.0", None, False),
    ],
)
def test_windows_are_whole_where_the_engine_cannot_free_them(model, gpu, engine, host, is_whole):
    host = host and host | {"size": "2TB"}
    role = deployed(model, gpu, engine, host=host).deployment.serving
    assert (len(role.groups) == 1) == is_whole
    other = deployed(model, gpu, engine, host=host, whole_windows=not is_whole).deployment.serving
    assert (other.context_tokens > role.context_tokens) == is_whole
    assert other.costs == role.costs


@pytest.mark.parametrize(
    ("gpu", "engine", "version", "chunk", "fraction"),
    [
        ("a10", "sglang", "0.5", 2048, 0.819),
        ("a10", "sglang", "1.0", 4096, 0.671),
        ("a100-40gb", "sglang", "0.5", 4096, 0.821),
        ("h100", "sglang", "0.5", 8192, 0.829),
        ("a100", "vllm", "0.27", 2048, 0.92),
        ("h100", "vllm", "0.19", 8192, 0.9),
        ("b200", "vllm", "0.33", 16384, 0.92),
    ],
)
def test_defaults_follow_the_gpus_size_and_the_version(gpu, engine, version, chunk, fraction):
    scenario = {"model": "llama-3.1-8b", "gpu": gpu, "engine": engine, "engine_version": version}
    assumed = deploy(resolve(scenario | {"precision": "fp8"})).assumed
    assert (assumed["serving.chunk_tokens"], assumed["serving.memory_fraction"]) == (chunk, fraction)


def test_drafts_widen_the_block_that_holds_a_state():
    scenario = {"model": "qwen3.5-397b", "gpu": "b200", "serving": {"tp": 4, "kv_dtype": "fp8"}}
    deployment = deploy(resolve(scenario | {"speculation": {"draft_tokens": 3}})).deployment
    assert deployment.serving.groups[0].span_tokens == 2128  # as vLLM logged it
