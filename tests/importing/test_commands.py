"""Command lines, and the logs of the servers that they start."""

import gzip
import json
import lzma
import shlex
import tomllib

import pytest

import kvsim
from tests.importing.helpers import SGLANG, VLLM, command, imported, is_warned, settings_at

GIB = 2**30
V4 = "--model deepseek-ai/DeepSeek-V4-Pro --tp 8"
K3 = "vllm serve moonshotai/Kimi-K3 -tp 16"


def connector(name, **extra):
    config = {"kv_connector": name, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config {shlex.quote(json.dumps(config))}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{VLLM} -dp 2 -ep", {"serving.tp": 4, "serving.dp": 2, "serving.ep": 8}),
        (
            f"{VLLM} --max_num_batched_tokens=8K --max-model-len 100k",
            {"serving.chunk_tokens": 8192, "max_context_tokens": 100_000},
        ),
        (f"{VLLM} --max-num-active-seqs 4 --max-num-seqs 64", {"serving.max_running": 4}),
        (f"{VLLM} --max-num-seqs 4 --max-num-seqs 64.0", {"serving.max_running": 64}),
        (f"{VLLM} --no-enable-prefix-caching", {"serving.prefix_caching": False}),
        (
            f"{VLLM} --kv-cache-dtype auto --max-model-len -1",
            {"serving.kv_dtype": None, "max_context_tokens": None},
        ),
        (
            f"{VLLM} --gpu-memory-utilization 0.8 --kv-cache-memory-bytes 20G",
            {"serving.kv_pool": 20 * GIB, "serving.memory_fraction": None},
        ),
        (f"{VLLM} --num-gpu-blocks-override 9000", {"serving.kv_pool": "9000 blocks"}),
        (f"{VLLM} --kv-offloading-size 800", {"host.backend": "offloading", "host.size_per_rank": 200 * GIB}),
        (
            f"VLLM_USE_SIMPLE_KV_OFFLOAD=1 {VLLM} -dp 2 --kv-offloading-size 800",
            {"host.backend": "simple-cpu", "host.size_per_rank": 200 * GIB},
        ),
        (
            f"{VLLM} {connector('SimpleCPUOffloadConnector', cpu_bytes_to_use=4e11, lazy_offload=True)}",
            {"host.size_per_rank": 10**11, "host.policy": "lazy"},
        ),
        (
            f"{VLLM} {connector('SimpleCPUOffloadConnector', cpu_bytes_to_use=4e11, cpu_bytes_to_use_per_rank=2e11)}",
            {"host.size_per_rank": 2 * 10**11},
        ),
        (
            f"lmcache server --l1-size-gb 600 --chunk-size 512 & {VLLM} {connector('LMCacheMPConnector')}",
            {"host.size_per_rank": 150 * GIB, "host.chunk_tokens": 512},
        ),
        (
            f"LMCACHE_MAX_LOCAL_CPU_SIZE=90 {VLLM} {connector('LMCacheConnectorV1')}",
            {"host.size_per_rank": 90 * GIB},
        ),
        (
            f"{K3} -sc.method dspark -sc.num_speculative_tokens=3",
            {"speculation.method": "dspark-greedy", "speculation.draft_tokens": 3},
        ),
        (
            f"""{K3} -sc '{{"method":"dspark","num_speculative_tokens":3,"draft_sample_method":"probabilistic"}}'""",
            {"speculation.method": "dspark"},
        ),
        (f"vllm serve {V4} --attention-backend FLASHMLA_SPARSE", {"serving.kv_layout": "packed"}),
        (f"docker run -e A=1 vllm/vllm-openai:v0.26.0 {V4}", {"engine_version": "0.26", "serving.tp": 8}),
        (
            f"{SGLANG} --dp 2",
            {"serving.workers": 2, "serving.tp": 4, "serving.dp": None, "router.policy": "round-robin"},
        ),
        (
            f"{SGLANG} --dp 2 --enable-dp-attention --max-running-requests 64 --chunked-prefill-size 8192",
            {"serving.tp": 2, "serving.dp": 2, "serving.max_running": 32, "serving.chunk_tokens": 4096},
        ),
        (f"{SGLANG} --attn-dp-size 4 --moe-a2a-backend deepep", {"serving.tp": 1, "serving.ep": 4}),
        (
            f"{SGLANG} --enable-hierarchical-cache --hicache-size 150 --hicache-ratio 3",
            {"host.size_per_rank": 150 * 10**9, "host.ratio": None},
        ),
        (f"{SGLANG} --hicache-ratio 3", {"host.backend": None}),
        (
            f"MOONCAKE_GLOBAL_SEGMENT_SIZE=200gb {SGLANG}"
            " --enable-hicache --hicache-ratio 1.5 --hicache-storage-backend mooncake",
            {"host.backend": "mooncake", "host.size_per_rank": 50 * GIB, "host.local_ratio": 1.5},
        ),
        (
            f"sglang serve {V4} --max-running-requests 8 --speculative-algorithm DSPARK"
            " --speculative-num-draft-tokens 7 --speculative-num-steps 1",
            {"speculation.method": "dspark", "speculation.draft_tokens": 6},
        ),
        (
            f"SGLANG_SIMULATE_ACC_LEN=2.2 sglang serve {V4}"
            " --speculative-algorithm NEXTN --speculative-num-steps 2",
            {"speculation.method": "mtp", "speculation.acceptance_length": 2.2},
        ),
        (
            f"{VLLM} -dp 2; vllm-router --policy cache_aware --cache-threshold 0.5"
            " --intra-node-data-parallel-size 2",
            {"router.policy": "cache-aware", "router.cache_threshold": 0.5},
        ),
        (
            f"{VLLM} -dp 2; DYN_ROUTER_TEMPERATURE=1e6 python -m dynamo.frontend --router-mode kv",
            {"router.policy": "random"},
        ),
    ],
)
def test_flags(text, expected):
    settings = settings_at(command(text))
    assert {key: settings.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("checkpoint", "model", "precision"),
    [
        ("nvidia/Qwen3.5-397B-A17B-NVFP4-V2", "qwen3.5-397b", "nvfp4"),
        ("amd/Kimi-K2.7-Code-MXFP4", "kimi-k2.7", "mxfp4"),
        ("/data/hub/models--zai-org--GLM-5.2-FP8/snapshots/0a1b/", "glm-5.2", "fp8"),
        ("deepseek-ai/DeepSeek-V4-Pro-0813", "deepseek-v4-pro", None),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct --quantization fp8", "llama-3.1-70b", "fp8"),
        ("/model --served-model-name Qwen3-32B", "qwen3-32b", None),
    ],
)
def test_checkpoint_names(checkpoint, model, precision):
    scenario = command(f"vllm serve {checkpoint} -tp 8")
    assert (scenario["model"], scenario.get("precision")) == (model, precision)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vllm serve Qwen/Qwen3.5-9B", "Qwen3.5-9B. is not in the catalog.* give --model"),
        ("vllm serve meta-models/Muse-Spark-Open-30B", "not in the catalog"),
        ("vllm serve Qwen/Qwen3.5-9B --served-model-name qwen3-32b", "Qwen3.5-9B. is not in the"),
        ("vllm serve -tp 4", "no model is named; give --model"),
        ("python3 -m atom.entrypoints.openai_server --model some/model", "ATOM"),
        (f"{VLLM} --cpu-offload-gb 20", "offloading weights to DRAM is not modelled"),
        (f"{VLLM} --kv-cache-dtype nvfp4", "nvfp4 is not modelled"),
        (f"{VLLM} -sc.method ngram", "ngram is not modelled"),
        (f"{VLLM} {connector('LMCacheMPConnector')}", "LMCache needs a size.*--set"),
        (f"{VLLM} --max-num-seqs $CONC", r"max-num-seqs: expected .*\$CONC"),
        (f'{VLLM} --trust-remote-code "${{ARGS[@]}}"', "may hold flags"),
        (f"{VLLM} $EXTRA", "may hold flags"),
        (f"{VLLM} \n --max-num-seqs 4", "line 2: starts with a flag"),
        (f"{VLLM} \\\n -sc '{{", "line 2: a ' is not closed"),
        (f"{VLLM}\n{VLLM} --block-size 32", "lines 1 and 2 start servers with different flags"),
        (f"{SGLANG} --disaggregation-mode decode", "needs its prefill and its decode commands"),
        (f"{SGLANG} --enable-hicache --hicache-storage-backend eic", "eic is not modelled"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(kvsim.InputError, match=message):
        command(text)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"{VLLM} --scheduling-policy priority", "scheduling-policy"),
        (f"{VLLM} --enforce-eager", "enforce-eager"),
        (f"{SGLANG} --schedule-policy dfs-weight", "schedule-policy"),
        (f"{VLLM} --enable-eplb", "enable-eplb"),
    ],
)
def test_what_is_not_modelled_is_warned_of_by_name(text, name):
    with pytest.warns(kvsim.KvsimWarning) as caught:
        kvsim.import_recipe(text, gpu="b200")
    assert any(str(each.message).startswith(name) and "not modelled" in str(each.message) for each in caught)


HYBRID = "python3 -m sglang.launch_server --model-path Qwen/Qwen3.5-397B-A17B-FP8 --tp 8"
DISK_CLIENT = (
    f"{SGLANG} --enable-hierarchical-cache --hicache-storage-backend mooncake"
    """ --hicache-storage-backend-extra-config '{"global_segment_size": "400gb", "enable_offload": true}'"""
)


@pytest.mark.parametrize(
    ("text", "feature"),
    [
        (f"{SGLANG} --chunked-prefill-size -1", "prefill without chunks"),
        (f"{SGLANG} --ep-num-redundant-experts 32", "redundant experts"),
        (f"""{VLLM} --enable-eplb --eplb-config '{{"num_redundant_experts": 32}}'""", "redundant experts"),
        (f"{VLLM} --enable-eplb --eplb-config.num_redundant_experts 32", "redundant experts"),
        (f"{HYBRID} --mamba-scheduler-strategy no_buffer", "keeping states"),
        (f"{HYBRID} --hybrid-cache-checkpoints-level 1", "keeping states"),
        (f"{HYBRID} --mamba-max-states-per-path 16", "states of a path"),
        (f"{HYBRID} --enable-linear-replayssm", "replayed states"),
    ],
)
def test_what_changes_memory_or_caching_and_is_not_modelled_is_refused(text, feature):
    with pytest.raises(kvsim.InputError, match=f"{feature} is not modelled"):
        command(text)


@pytest.mark.parametrize(
    ("flag", "keeps_all"),
    [
        ("--mamba-max-states-per-path 1", False),
        ("--hybrid-cache-checkpoints-level 2", False),
        ("--hybrid-cache-checkpoints-level 3", True),
    ],
)
def test_the_states_that_a_path_keeps(flag, keeps_all):
    assert command(f"{HYBRID} {flag}")["switches"]["keeps_state_every_chunk"] is keeps_all


def test_replayed_drafts_and_the_lazy_buffer():
    flags = "--enable-linear-replayssm-spec --mamba-radix-cache-strategy extra_buffer_lazy"
    serving = command(f"{HYBRID} --speculative-algorithm NEXTN --speculative-num-draft-tokens 4 {flags}")[
        "serving"
    ]
    assert (serving["state_replay_tokens"], serving["lazy_state_buffer"]) == (16, True)


def test_a_client_cannot_offload_to_disk_without_its_master():
    assert is_warned(command(f"mooncake_master &\n{DISK_CLIENT}"), "enable_offload: has no effect")


def test_a_variable_that_may_be_a_value_or_more_flags_is_warned_of():
    assert is_warned(command(f"{VLLM} --trust-remote-code $EXTRA"), "$EXTRA is not set here")


def test_p_d_workers_that_are_not_told_apart_are_warned_of():
    assert is_warned(command(f"{VLLM} {connector('NixlConnector')}"), "no worker is marked as prefill")


@pytest.mark.parametrize(
    ("tokens", "trace"), [("1M", "agentx"), ("512K", "agentx-256k"), ("64K", "agentx-256k")]
)
def test_the_context_length_chooses_the_corpus(tokens, trace):
    scenario = command(f"{K3} --max-model-len {tokens}")
    assert settings_at(scenario).get("workload.trace", "agentx") == trace


def test_a_harmless_value_is_not_warned_of():
    assert not is_warned(command(f"{SGLANG} --radix-eviction-policy LRU --schedule-policy lpm"), "modelled")


def test_the_gpu_is_asked_for_and_a_command_needs_no_quotes(cli):
    assert "give --gpu" in cli("import", VLLM).err
    quoted, pasted = cli("import", VLLM, "--gpu", "B200"), cli("import", *VLLM.split(), "--gpu", "B200")
    assert (pasted.code, pasted.out) == (0, quoted.out)


def test_a_config_json_makes_the_scenario_whole(tmp_path):
    shape = {"num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 4096}
    rest = {"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(shape | rest))
    scenario = command(f"vllm serve {tmp_path}")
    assert scenario["model"]["hidden_size"] == 1024
    assert tomllib.loads(str(scenario)) == scenario
    assert command("vllm serve /gone", model=tmp_path / "config.json") == scenario


def test_a_script(tmp_path):
    (tmp_path / "more.yaml").write_text("page-size: 32\nmem_fraction_static: 0.5\n")
    start = 'python3 -m sglang.launch_server --model-path "$MODEL" --tp ${TP:-4} --config more.yaml'
    (tmp_path / "serve.sh").write_text(
        "#!/bin/bash\nset -eu # it's strict\nexport MODEL=MiniMaxAI/MiniMax-M2.5\n"
        'ROLE="--disaggregation-mode prefill"\necho starting vllm serve\n'
        f"{start} $ROLE --port 1 \\\n  --mem-fraction-static 0.7 > one.log 2>&1 &\n"
        f"{start} $ROLE --port 2 --mem-fraction-static 0.7 &\n"
        f"{start} --disaggregation-mode decode | tee decode.log\n"
        f"{start} --disaggregation-mode decode --node-rank 1\n"
        "python -m sglang_router.launch_router --policy round_robin\n"
        "aiperf profile --concurrency 24 --random-seed 7 --public-dataset semianalysis_cc_traces_weka_062126_256k\n"
    )
    scenario = imported(tmp_path / "serve.sh", gpu="b200")
    assert scenario["prefill"] == {"workers": 2, "tp": 4, "memory_fraction": 0.7, "block_size": 32}
    assert scenario["decode"] == {"tp": 4, "memory_fraction": 0.5, "block_size": 32}
    assert scenario["router"] == {"policy": "round-robin"}
    assert scenario["workload"] == {"trace": "agentx-256k", "concurrency": [24], "seed": 7}


VLLM_LOG = """\
INFO Initializing a V1 LLM engine (v0.27.1) with config: model='m', tensor_parallel_size=4
(Worker_TP0 pid=1) INFO Available KV cache memory: 12.0 GiB
(Worker_TP0 pid=5) INFO Available KV cache memory: 80.5 GiB
(Worker_TP1 pid=6) INFO Available KV cache memory: 80.25 GiB
(EngineCore pid=7) INFO GPU KV cache size: 1,357,184 tokens
"""


@pytest.mark.parametrize(
    "pack",
    [
        str.encode,
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
    ],
)
def test_a_log_gives_the_least_pool_of_the_last_start(tmp_path, pack):
    (log := tmp_path / "server.log").write_bytes(pack("loading\r" * 131_050 + VLLM_LOG))
    scenario = command(f"{VLLM} --gpu-memory-utilization 0.9", log=log)
    assert scenario["serving"] == {"tp": 4, "kv_pool": "80.25GiB"}
    assert scenario["engine_version"] == "0.27"


def test_a_log_with_tokens_only(tmp_path):
    (log := tmp_path / "server.log").write_text(VLLM_LOG.splitlines()[-1])
    assert command(VLLM, log=log)["serving"]["kv_pool"] == "1357184 logged tokens"


def test_an_sglang_log_gives_every_pool(tmp_path):
    (log := tmp_path / "server.log").write_text(
        "[TP0] DSV4 pool sizes: full=2560000, swa=128000, c4=640000\n"
        "[TP0] Mamba Cache is allocated. max_mamba_cache_size: 300, conv_state size: 0.1GB\n"
        "[TP0] max_total_num_tokens=2560000, chunked_prefill_size=8192\n"
    )
    pools = command(f"sglang serve {V4}", log=log)["serving"]
    assert (pools["kv_pool"], pools["window_ratio"]) == ("2560000 logged tokens", 0.05)
    assert (
        command("sglang serve --model Qwen/Qwen3.5-397B-A17B-FP8 --tp 4", log=log)["serving"]["state_slots"]
        == 300
    )


def test_each_role_has_its_log(tmp_path):
    (log := tmp_path / "decode.log").write_text("max_total_num_tokens=500000, chunked_prefill_size=8192")
    both = f"{SGLANG} --disaggregation-mode prefill; {SGLANG} --disaggregation-mode decode"
    scenario = command(both, decode_log=log)
    assert (scenario["prefill"].get("kv_pool"), scenario["decode"]["kv_pool"]) == (
        None,
        "500000 logged tokens",
    )


@pytest.mark.parametrize(
    ("text", "content", "message"),
    [
        (SGLANG, VLLM_LOG.encode(), "has no `max_total_num_tokens=` line"),
        (VLLM.replace("size 4", "size 8"), VLLM_LOG.encode(), "TP 4, not 8"),
        (VLLM, lzma.compress(VLLM_LOG.encode())[:-9], "truncated"),
        (VLLM, b"", "has no `Available KV cache memory`"),
    ],
)
def test_a_wrong_log_is_refused(tmp_path, text, content, message):
    (log := tmp_path / "server.log").write_bytes(content)
    with pytest.raises(kvsim.InputError, match=f"server.log: .*{message}"):
        command(text, log=log)
