"""TensorRT-LLM's commands, its YAML and its recipes."""

import pytest

import kvsim
from tests.importing.helpers import SAMPLES, command, import_all, is_warned, settings_at

MODEL = "MiniMaxAI/MiniMax-M2.5"
SERVE = f"trtllm-serve {MODEL}"
OPTIONS = SAMPLES / "trtllm.yaml"
EXPECTED = {
    "engine": "trtllm",
    "max_context_tokens": 131072,
    "serving.tp": 1,
    "serving.dp": 4,
    "serving.ep": 4,
    "serving.chunked_prefill": True,
    "serving.max_running": 64,
    "serving.chunk_tokens": 16384,
    "serving.capacity_policy": "max-utilization",
    "serving.kv_dtype": "fp8",
    "serving.memory_fraction": 0.85,
    "serving.block_size": 64,
    "serving.partial_reuse": False,
    "host.backend": "host-cache",
    "host.size_per_rank": 128 * 2**30,
}


def with_yaml(text, line=f"{SERVE} --tp_size 4"):
    return command(f"cat > extra.yml <<EOF\n{text}\nEOF\n{line} --config extra.yml")


def assert_has(scenario, expected):
    settings = settings_at(scenario)
    assert {key: settings.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    "line",
    [
        f"{SERVE} --config {OPTIONS}",
        f"mpirun -n 1 trtllm-serve serve {MODEL} --extra_llm_api_options={OPTIONS}",
        f"trtllm-llmapi-launch python3 -m dynamo.trtllm --model-path {MODEL} --extra-engine-args {OPTIONS}",
        f"F=/tmp/o.yml\ncat > $F << 'EOF'\n{OPTIONS.read_text()}EOF\n{SERVE} --config $F",
    ],
    ids=["config", "older", "dynamo", "here-document"],
)
def test_the_yaml_is_read_however_it_is_given(line):
    assert_has(command(line), EXPECTED)


def test_the_yaml_is_read_alone_too():
    scenario = command(OPTIONS, model="minimax-m2.5")
    assert_has(scenario, EXPECTED)
    assert is_warned(scenario, "without its command")


def test_flags_are_read_and_prefill_is_not_chunked_unless_asked():
    scenario = command(
        f"docker run nvcr.io/nvidia/tensorrt-llm/release:1.2.0rc6 {SERVE} --tp_size 4 --pp_size 2 --ep_size 2"
        " --max_batch_size 32 --max_num_tokens 20000 --kv_cache_free_gpu_memory_fraction 0.7 --backend pytorch"
    )
    layout = {"tp": 4, "pp": 2, "ep": 2, "max_running": 32, "memory_fraction": 0.7, "chunked_prefill": False}
    assert_has(
        scenario, {f"serving.{name}": value for name, value in layout.items()} | {"engine_version": "1.2"}
    )
    assert is_warned(scenario, "rejects prompts of over 20,000 tokens")


def test_the_yaml_overrules_a_flag_and_says_so_and_keeps_the_others():
    line = f"{SERVE} --tp_size 4 --max_batch_size 8 --free_gpu_memory_fraction 0.7"
    scenario = with_yaml("max_batch_size: 16\nkv_cache_config:\n  dtype: fp8", line)
    assert_has(
        scenario, {"serving.max_running": 16, "serving.memory_fraction": 0.7, "serving.kv_dtype": "fp8"}
    )
    assert is_warned(scenario, "max_batch_size: a flag and the YAML disagree")


def test_dynamos_overrides_come_last():
    line = f"python -m dynamo.trtllm --model-path {MODEL} --extra-engine-args {OPTIONS}"
    scenario = command(
        f"""{line} --override-engine-args '{{"kv_cache_config": {{"tokens_per_block": 128}}}}'"""
    )
    assert_has(scenario, EXPECTED | {"serving.block_size": 128})


def test_forced_acceptance_counts_the_drafts_alone():
    line = "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS=1.49 trtllm-serve deepseek-ai/DeepSeek-R1 --tp_size 8"
    scenario = with_yaml("speculative_config:\n  decoding_type: MTP\n  num_nextn_predict_layers: 3", line)
    assert_has(scenario, {"speculation.draft_tokens": 3, "speculation.acceptance_length": 2.49})


@pytest.mark.parametrize(
    ("cache", "ratio", "whole"),
    [
        ("dtype: fp8", 1, None),
        ("host_cache_size: 0", None, None),
        ("enable_block_reuse: false", None, None),
        ("use_kv_cache_manager_v2: false", None, True),
        ("use_kv_cache_manager_v2: false\n  max_attention_window: [128, 131072]", None, None),
    ],
)
def test_the_v2_manager_brings_a_host_cache_and_frees_windows(cache, ratio, whole):
    scenario = with_yaml(f"kv_cache_config:\n  {cache}", "trtllm-serve openai/gpt-oss-120b")
    assert_has(scenario, {"host.ratio": ratio, "serving.whole_windows": whole})


def test_the_disaggregated_servers_config_gives_roles_workers_and_routers():
    scenario = command(
        "cat > w.yml <<EOF\ncache_transceiver_config:\n  backend: DEFAULT\nEOF\n"
        "cat > d.yml <<EOF\ncontext_servers:\n  router:\n    type: load_balancing\n"
        "  urls: [localhost:8001, localhost:8002]\ngeneration_servers:\n  urls: [localhost:8003]\nEOF\n"
        + "".join(
            f"{SERVE} --tp_size {tp} --port {port} --config w.yml &\n"
            for tp, port in ((2, 8001), (2, 8002), (4, 8003))
        )
        + "trtllm-serve disaggregated -c d.yml"
    )
    assert_has(
        scenario, {"prefill.workers": 2, "prefill.tp": 2, "decode.tp": 4, "router.policy": "least-loaded"}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_beam_width: 4", "beam search"),
        ("kv_connector_config:\n  connector_module: kvbm", "KVBM"),
        ("kv_cache_config:\n  dtype: nvfp4", "nvfp4"),
        ("kv_cache_config:\n  disk_cache_size: 1000000000000", "disk tier"),
        ("kv_cache_config:\n  max_attention_window: [2048]", "a window of your own"),
        ("kv_cache_config:\n  tokens_per_block: 48", "power of two"),
        ("kv_cache_config:\n  host_cache_size: lots", "kv_cache_config.host_cache_size"),
        ("speculative_config:\n  decoding_type: NGram\n  max_draft_len: 3", "ngram"),
    ],
)
def test_what_would_change_the_cache_is_refused_by_name(text, message):
    with pytest.raises(kvsim.InputError, match=message):
        with_yaml(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_cache_config:\n  host_cache_sise: 1000", "did you mean host_cache_size"),
        ("free_gpu_memory_fraction: 0.5", "belongs under kv_cache_config"),
        ("kv_cache_config:\n  pool_ratio: [0.8, 0.2]", "pool_ratio"),
        (
            "kv_cache_config:\n  host_cache_size: 9000000000\n  secondary_offload_min_priority: 50",
            "none is offloaded",
        ),
        ("attention_dp_config:\n  enable_balance: true", "enable_balance"),
        ("disable_overlap_scheduler: true", "disable_overlap_scheduler"),
    ],
)
def test_what_is_left_out_is_warned_of(text, message):
    scenario = with_yaml(text)
    assert is_warned(scenario, message)
    assert "host" not in scenario


def test_an_inferencex_recipe_runs_with_its_tier(data):
    (path,) = (data / "recipes").rglob("disagg-gb300-2p2d-dep1-tep2-c52-b4-mtp-kvoffload.yaml")
    (scenario,) = import_all(path)
    assert_has(
        scenario, {"engine_version": "1.3", "host.size_per_rank": 128 * 2**30, "decode.prefix_caching": False}
    )
    metrics = kvsim.run(scenario, settings={"workload.duration": 300}, ensemble=0).metrics
    assert metrics["valid"]
    assert metrics["prefill_avoided"] > 0.8
