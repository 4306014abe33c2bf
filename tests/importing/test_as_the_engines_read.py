import json

import pytest

import kvsim
from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from tests.importing.helpers import SGLANG, VLLM, command, is_warned, settings_at

GIB = 2**30
QWEN = "vllm serve Qwen/Qwen3-32B"
R1 = "vllm serve deepseek-ai/DeepSeek-R1 -tp 8"
SGLANG_R1 = "python -m sglang.launch_server --model-path deepseek-ai/DeepSeek-R1 --tp 8"
MOONCAKE = "--enable-hierarchical-cache --hicache-storage-backend mooncake"
DP = "--dp 4 --enable-dp-attention"
ROUTER = "python -m sglang_router.launch_router --policy cache_aware"
DYNAMO = "python -m dynamo.sglang --model-path Qwen/Qwen3-32B"
EVENTS = """--kv-events-config '{"publisher":"zmq"}'"""


def connector(name, **extra):
    config = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return f"--kv-transfer-config '{json.dumps(config)}'"


IN_PROCESS, SERVED = connector("LMCacheConnectorV1"), connector("LMCacheMPConnector")


def script(tmp_path, *lines, name="serve.sh", **options):
    (tmp_path / name).write_text("\n".join(lines))
    return command(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"{QWEN} --gpu-mem 0.8 --max-model 9000",
            {"serving.memory_fraction": 0.8, "max_context_tokens": 9000},
        ),
        (
            f"{QWEN} --no-enable-prefix --data-parallel-siz 2",
            {"serving.prefix_caching": False, "serving.dp": 2},
        ),
        (
            f"{SGLANG} --mem-frac 0.8 --context-len 9000",
            {"serving.memory_fraction": 0.8, "max_context_tokens": 9000},
        ),
        (f"{QWEN} --enforce-eager", {"serving.reserve_graph_memory": False}),
        (f"{QWEN} {SERVED}; lmcache server --l1-size-gb 90", {"serving.memory_fraction": 0.92}),
        ("sglang serve --model-path Qwen/Qwen3-32B --dtype float", {"precision": "fp32"}),
        ("sglang serve --model-path Qwen/Qwen3-32B --quantization w8a8_int8", {"precision": "int8"}),
        ("sglang serve --model-path Qwen/Qwen3-32B --quantization w8a8_fp8", {"precision": "fp8"}),
        ("sglang serve --model-path Qwen/Qwen3-32B --torchao-config int4wo-128", {"precision": "int4"}),
        (f"{QWEN}-GPTQ-Int8 -q gptq_marlin", {"precision": "int8", "model": "qwen3-32b"}),
        ("vllm serve Qwen/Qwen3-235B-A22B-Instruct-2507-FP8 -tp 4", {"model": "qwen3-235b-2507"}),
        (f"{QWEN} --no-enable-chunked-prefill", {"serving.chunk_tokens": 40960}),
        (f"VLLM_USE_RUST_FRONTEND=1 {QWEN}", {"timing.front_end": "rust"}),
        (f"{DYNAMO}; python -m dynamo.frontend", {"timing.front_end": "rust"}),
        (f"{QWEN} -asc 4", {"timing.front_end": None, "timing.front_end_processes": 16}),
        (f"{QWEN} -asc 2 --renderer-num-workers 3", {"timing.front_end_processes": 6}),
        (f"{QWEN} -dp 2 --renderer-num-workers 1", {"timing.front_end_processes": 2}),
        (f"{SGLANG} --tokenizer-worker-num 8", {"timing.front_end_processes": 8}),
        (f"{QWEN}-AWQ", {"precision": "int4"}),
        (f"{QWEN}-bnb-4bit", {"precision": "int4"}),
        (f"{QWEN}-quantized.w8a16", {"precision": "int8"}),
        ("vllm serve nvidia/Llama-3.3-70B-Instruct-FP8", {"precision": "fp8", "serving.kv_dtype": "fp8"}),
        (f"""{QWEN} --hf-overrides '{{"max_position_embeddings":99000}}'""", {"max_context_tokens": 99000}),
        (
            f"{VLLM} --spec-tokens 2 --spec-method mtp".replace(
                "MiniMaxAI/MiniMax-M2.5", "Qwen/Qwen3.5-397B"
            ),
            {"speculation.draft_tokens": 2},
        ),
        (
            "docker run --entrypoint vllm vllm/vllm-openai:v0.29.0 serve Qwen/Qwen3-8B -tp 2",
            {"serving.tp": 2},
        ),
        (
            "docker run vllm/vllm-openai:v0.29.0 bash -c 'vllm serve Qwen/Qwen3-8B'",
            {"engine_version": "0.29"},
        ),
        (f"{SGLANG_R1} {DP} --load-balance-method total_tokens; {ROUTER}", {"router.policy": "least-tokens"}),
        (f"{SGLANG_R1} {DP}; {ROUTER} --dp-aware", {"router.policy": "cache-aware"}),
        (
            f"{SGLANG_R1} {DP}; {SGLANG_R1} {DP}; {ROUTER}",
            {"router.policy": "cache-aware", "router.dp_aware": False},
        ),
        (f"{QWEN} -dp 4; vllm-router --policy consistent_hash", {"router.policy": "vllm-internal"}),
        (f"{QWEN} -dp 4; vllm-router --intra-node-data-parallel-size 4", {"router.policy": "cache-aware"}),
        (
            "python -m sglang_router.launch_server --model-path Qwen/Qwen3-8B --dp 2 --router-policy random",
            {"router.policy": "random", "serving.workers": 2},
        ),
        (
            f"{SGLANG_R1} --disaggregation-mode prefill; " * 2
            + f"{SGLANG_R1} --disaggregation-mode decode; {ROUTER}",
            {"router.policy": "random"},
        ),
        (f"{DYNAMO}; {DYNAMO}; python -m dynamo.frontend --router-mode kv", {"router.overlap_credit": 0}),
        (
            f"{DYNAMO}; {DYNAMO}; python -m dynamo.frontend --load-aware",
            {"router.policy": "kv-cost", "router.overlap_credit": 0},
        ),
        (
            f"{DYNAMO} {EVENTS}; " * 2
            + "DYN_ROUTER_HOST_CACHE_HIT_WEIGHT=0.5 python -m dynamo.frontend --router-mode kv",
            {"router.overlap_credit": None, "router.host_credit": 0.5},
        ),
    ],
)
def test_a_command_means_what_it_means_to_the_engine(text, expected):
    settings = settings_at(command(text))
    assert {key: settings.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        (
            f"""{SGLANG_R1} {MOONCAKE} --hicache-storage-backend-extra-config '{{"global_segment_size":"800gb"}}'""",
            800,
        ),
        (f"MOONCAKE_GLOBAL_SEGMENT_SIZE=200gb {SGLANG_R1} {DP} {MOONCAKE}", 800),
        (f"LMCACHE_MAX_LOCAL_CPU_SIZE=100 {QWEN} -tp 2 {IN_PROCESS}", 200),
        (f"{QWEN} -tp 2 {IN_PROCESS}", 10),
        (f"{R1} {connector('LMCacheConnectorV1', **{'lmcache.max_local_cpu_size': 90})}", 90),
        (f"""LMCACHE_EXTRA_CONFIG='{{"first_rank_max_local_cpu_size":70}}' {R1} {IN_PROCESS}""", 70),
        ("lmcache server --l1-size-gb 500; " + f"{QWEN} {SERVED}; " * 3, 500),
    ],
)
def test_a_store_is_as_large_as_the_real_one(text, gib):
    assert deploy(resolve(command(text))).deployment.tiers[0].capacity_bytes == pytest.approx(gib * GIB)


def test_lmcache_inside_the_engine_fills_up_and_takes_its_file(tmp_path):
    (tmp_path / "lmcache.yaml").write_text("max_local_cpu_size: 120\nchunk_size: 512\nlocal_disk: null\n")
    lines = ("export LMCACHE_CONFIG_FILE=/etc/lmcache.yaml", f"{QWEN} {IN_PROCESS}")
    store = deploy(resolve(script(tmp_path, *lines))).deployment.tiers[0]
    assert (store.capacity_bytes, store.chunk_tokens, store.high_watermark) == (120 * GIB, 512, 1)
    (tmp_path / "lmcache.yaml").unlink()
    with pytest.raises(InputError, match="put a copy beside the script"):
        script(tmp_path, *lines)


@pytest.mark.parametrize(
    ("model", "gpu", "version", "copies"),
    [
        ("deepseek-r1", "b200", "0.27", 1),
        ("deepseek-r1", "mi355x", "0.35", 8),
        ("deepseek-v4-pro", "b200", "0.27", 8),
        ("deepseek-v4-pro", "b200", "0.35", 1),
    ],
)
def test_the_offloading_connector_keeps_one_latent_copy_only_where_it_can(model, gpu, version, copies):
    scenario = command(f"vllm serve {model} -tp 8 --kv-offloading-size 1000", gpu=gpu)
    full = deploy(resolve(scenario | {"engine_version": version})).deployment.serving.groups[0]
    assert full.store_bytes == copies * full.block_bytes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{QWEN} --max-num 4", "write the flag in full"),
        (f"{QWEN} --watermark 0.1", "kept free is not modelled"),
        (f"{QWEN} --kv-squeeze 2", "seems to change memory or caching"),
        (f"{QWEN} -q compressed-tensors", "give its config.json"),
        (f"{QWEN}-GGUF --model Qwen/Qwen3-32B-GGUF", "not in the catalog|not modelled"),
        (f"""{QWEN} --hf-overrides '{{"num_key_value_heads":2}}'""", "num_key_value_heads: a change"),
        (
            "vllm serve deepseek-ai/DeepSeek-V4-Flash -tp 8 --disable-hybrid-kv-cache-manager",
            "whole is not modelled",
        ),
        (f"{SGLANG} --radix-eviction-policy tlru", "this eviction policy"),
        (f"LMCACHE_REMOTE_URL=redis://cache:6379 {QWEN} {IN_PROCESS}", "other than a file system"),
    ],
)
def test_what_changes_memory_and_is_not_modelled_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        command(text)


def test_a_prefill_cap_matters_only_before_sglang_raised_it():
    flags = f"{SGLANG} --chunked-prefill-size 32768 --max-prefill-tokens 16384"
    assert not is_warned(command(flags), "max-prefill-tokens")
    assert is_warned(command(f"docker run lmsysorg/sglang:v0.5.16 {flags}"), "max-prefill-tokens")


@pytest.mark.parametrize(
    "text",
    [
        f"{VLLM} --api-key -SECRET",
        f"{VLLM} --api-key one -SECRET --SECRET2 --port 1",
        f"{VLLM} --api-key --secret",
        f"{VLLM} --hf-token SECRET==",
        f"{VLLM} --api-key '$SECRET'",
        f"{SGLANG} --admin-api-key -SECRET --ssl-keyfile-password -SECRET",
        f"{VLLM}; aiperf profile --api-key -SECRET",
        f"""{VLLM} --kv-transfer-config '{{"password": "SECRET"'""",
        "vllm serve https://user:SECRET@example.org/m?token=SECRET",
        "vlm serve m --api-key SECRET",
    ],
)
def test_keys_reach_no_output(cli, text):
    ran = cli("import", text, "--gpu", "b200", "--concurrency", "8")
    assert ran.out or ran.err
    assert "secret" not in (ran.out + ran.err).lower()


@pytest.mark.parametrize(
    "line", ['HF_TOKEN: "SECRET', "HF_TOKEN: *SECRET", "HF_TOKEN: SECRET: x", "a: !SECRET! b"]
)
def test_a_yaml_error_shows_no_value(tmp_path, line):
    with pytest.raises(InputError, match="line 2") as raised:
        script(tmp_path, "roles:", f"  {line}", name="recipe.yaml")
    assert "SECRET" not in str(raised.value)


def test_manifests_give_their_containers(tmp_path):
    scenario = script(
        tmp_path,
        "{apiVersion: v1, kind: Service, spec: {ports: [{port: 80}]}}",
        "---",
        "apiVersion: apps/v1\nkind: StatefulSet\nspec:\n  replicas: 3\n  template:\n    spec:\n      containers:",
        "      - image: vllm/vllm-openai:v0.30.0",
        "        env: [{name: TP, value: '2'}, {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: x}}}]",
        "        command: [/bin/sh, -c]",
        "        args: ['exec vllm serve Qwen/Qwen3-32B -tp $(TP) --block-size ${TP}56']",
        name="deploy.yaml",
    )
    assert (scenario["engine_version"], scenario["serving"]) == (
        "0.30",
        {"workers": 3, "tp": 2, "block_size": 256},
    )


def test_a_dynamo_graph_has_a_frontend_without_a_command(tmp_path):
    scenario = script(
        tmp_path,
        "apiVersion: nvidia.com/v1alpha1\nkind: DynamoGraphDeployment\nspec:\n  services:",
        "    Frontend: {componentType: frontend, envs: [{name: DYN_ROUTER_MODE, value: random}]}",
        "    Worker:\n      replicas: 2\n      extraPodSpec:\n        mainContainer:",
        "          command: [python3, -m, dynamo.vllm]\n          args: [--model, Qwen/Qwen3-8B]",
        name="graph.yaml",
    )
    assert (scenario["router"]["policy"], scenario["serving"]["workers"]) == ("random", 2)


def test_a_recipe_may_shorten_a_flag_too(tmp_path):
    lines = (
        "schema: 2\nengine: vllm\nmodel: {path: Qwen/Qwen3-32B}",
        "roles: {agg: {args: {tensor-parallel: 2}}}",
    )
    assert script(tmp_path, *lines, name="recipe.yaml")["serving"]["tp"] == 2


def test_out_keeps_a_scenario_that_was_edited(tmp_path):
    out = tmp_path / "mine.toml"
    for _ in range(2):
        command(VLLM, out=out)
    out.write_text(edited := out.read_text() + "# mine\n")
    with pytest.raises(InputError, match="has been changed"):
        command(VLLM, out=out)
    assert out.read_text() == edited
    command(VLLM, out=out, overwrite=True)
    assert out.read_text() != edited


@pytest.mark.parametrize("value", [-1, "-1", "_1", "o-n", 2])
def test_a_boolean_is_one_of_its_words(value):
    with pytest.raises(InputError, match="true or false"):
        kvsim.show("minimax-m2.5-h100", settings={"serving.prefix_caching": value})
