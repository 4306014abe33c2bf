import json
from dataclasses import asdict, replace
from typing import get_args

import pytest

from kvsim import InputError
from kvsim.catalog.lookup import GPUS, MODELS
from kvsim.catalog.model import CacheFormat, FamilyName, families
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from kvsim.util.fields import build, plain

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def token_bytes(model, *cache):
    return sum(CacheFormat(*cache).token_bytes(layers, 1) for layers in model.attention)


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("kimi-k3", 2800, 104),
        ("deepseek-v4-pro", 1600, 49),
        ("deepseek-v4-flash", 284, 13),
        ("deepseek-v4.1-flash", 552, 16),
        ("muse-spark-open", 816, 42),
        ("glm-5", 744, 40),
        ("glm-5.2", 743, 39),
        ("minimax-m3", 427, 26),
        ("minimax-m2.5", 230, 10),
        ("qwen3.5-397b", 397, 17),
        ("kimi-k2.5", 1000, 32),
        ("deepseek-r1", 671, 37),
        ("gpt-oss-120b", 120, 5.1),
        ("llama-3.1-70b", 70.55, 70.55),
        ("qwen3-32b", 32.76, 32.76),
        ("qwen3-coder-480b", 480, 35),
        ("glm-4.6", 355, 32),
        ("kimi-k2", 1000, 32),
        ("mixtral-8x22b", 141, 39),
        ("mimo-v2-flash", 309, 15),
        ("nemotron-3-nano-30b", 31.6, 3.2),
        ("nemotron-3-ultra-550b", 550, 55),
    ],
)
def test_counted_parameters_are_the_published_billions(name, total, active):
    model = MODELS.get(name)
    assert model.parameters / 1e9 == pytest.approx(total, rel=0.03)
    assert model.active_parameters / 1e9 == pytest.approx(active, rel=0.05)


@pytest.mark.parametrize(
    ("name", "cache", "expected"),
    [
        ("kimi-k3", ("fp8",), 13_824),
        ("deepseek-v4-pro", ("fp8", "packed"), 5_511),
        ("deepseek-v4-pro", ("fp8", "plain", "fp4"), 4_474),
        ("deepseek-v4-flash", ("fp8", "packed"), 3_850),
        ("deepseek-v4.1-flash", ("fp8", "fp4", "fp4"), 890),
        ("deepseek-v4.1-flash", ("fp8", "mxfp8", "fp4"), 1_490),
        ("muse-spark-open", ("fp8",), 32_768),
        ("glm-5.1", ("bf16",), 100_152),
        ("glm-5.3", ("fp8",), 47_700),
        ("glm-5.3-flash", ("fp8",), 5_995),
        ("minimax-m3", ("fp8",), 68_736),
        ("minimax-m2.5", ("fp8",), 126_976),
        ("qwen3.5-397b", ("bf16",), 30_720),
        ("kimi-k2.7", ("bf16",), 70_272),
        ("gpt-oss-120b", ("fp8",), 18_432),
        ("llama-3.1-8b", ("bf16",), 131_072),
    ],
)
def test_bytes_of_a_token(name, cache, expected):
    assert round(token_bytes(MODELS.get(name), *cache)) == expected


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("kimi-k3", "fp32", 449_372_160),
        ("glm-5.3-flash", "fp32", 147_619_840),
        ("qwen3.5-397b", "fp32", 192_061_440),
        ("qwen3.5-397b", "bf16", 97_689_600),
    ],
)
def test_bytes_of_a_state(name, dtype, expected):
    recurrent = MODELS.get(name).recurrent
    assert recurrent.layers * CacheFormat(state_dtype=dtype).state_bytes(recurrent, 1) == expected


@pytest.mark.parametrize("shelf", [MODELS, GPUS], ids=["models", "gpus"])
def test_entries_have_sources_and_estimates_that_name_figures(shelf):
    for entry in map(shelf.get, shelf.names):
        assert len(entry.sources) >= 2
        assert build(shelf.kind, plain(entry)) == entry
        for key in entry.estimated:
            table = asdict(entry)
            for part in key.split("."):
                table = table[part]


def test_acceptance_lengths_are_possible():
    drafts = [draft for name in MODELS.names for draft in MODELS.get(name).drafts.values()]
    curves = [curve for draft in drafts for curve in (draft.acceptance, draft.acceptance_without_thinking)]
    assert sum(map(bool, curves)) == 19
    assert all(1 < length <= tokens + 1 for curve in curves for tokens, length in enumerate(curve, 1))


def test_names_as_people_write_them():
    assert {MODELS.match(name) for name in ("Kimi-K3", "kimi_k3", "Kimi K3", "moonshotai/Kimi-K3")} == {
        "kimi-k3"
    }
    assert MODELS.match("Qwen/Qwen3.5-397B-A17B") == "qwen3.5-397b"
    assert MODELS.match("meta-llama/Meta-Llama-3.1-8B") == "llama-3.1-8b"
    assert [GPUS.match(name) for name in ("B300", "NVIDIA H100 SXM", "GB200 NVL72")] == [
        "b300",
        "h100",
        "gb200",
    ]
    assert MODELS.match("kimi-k25") is None


def test_every_real_config_deploys_and_agrees_with_the_catalog(data, tmp_path):
    paths = sorted((data / "model-configs").glob("*.json"))
    agreeing = 0
    for path in paths:
        model = MODELS.find(path, tmp_path)
        for engine in ("vllm", "sglang"):
            scenario = {"model": str(path), "gpu": "gb300", "engine": engine, "serving": {"tp": 8, "dp": 2}}
            assert deploy(resolve(scenario)).roles[0].gpu_tokens > 100_000
        if name := MODELS.match(model.name):
            listed = MODELS.get(name)
            assert replace(model, name=name, precisions=listed.precisions, drafts=listed.drafts) == listed
            agreeing += 1
    assert agreeing == 19


@pytest.mark.parametrize(
    ("stem", "experts", "dense"),
    [
        ("nvidia--GLM-5.2-NVFP4", "nvfp4", "bf16"),
        ("zai-org--GLM-5.2-FP8", "fp8", "fp8"),
        ("zai-org--GLM-5.2", "bf16", "bf16"),
        ("moonshotai--Kimi-K2.5", "int4", "bf16"),
        ("moonshotai--Kimi-K3", "mxfp4", "bf16"),
        ("deepseek-ai--DeepSeek-V4.1-Flash", "mxfp4", "fp8"),
    ],
)
def test_a_config_gives_its_precision(data, stem, experts, dense):
    (precision,) = MODELS.find(f"{stem}_config.json", data / "model-configs").precisions.values()
    assert (precision.experts, precision.dense) == (experts, dense)


def test_a_model_from_a_checkpoint_folder_or_inline(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text(json.dumps(LLAMA), encoding="utf-16")
    expected = replace(MODELS.get("llama-3.1-8b"), name="mine")
    assert MODELS.find("mine", tmp_path) == MODELS.find("mine/config.json", tmp_path) == expected
    assert MODELS.find(LLAMA, tmp_path) == replace(expected, name="custom")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads: expected"),
        ({"num_hidden_layers": 10**9}, "above the limit"),
        ({"layer_types": ["mamba"] * 32}, "mamba layers are not modelled"),
        ({"layer_types": ["full_attention"]}, "an item for each layer"),
        (
            {"layer_types": ["chunked_attention"] * 32, "attention_chunk_size": 128},
            "must keep the whole context",
        ),
        ({"mamba_d_state": 16}, "Mamba layers is not modelled"),
        ({"sliding_window": 4096}, "add layer_types"),
        ({"quantization_config": {"quant_method": "hqq", "bits": 3}}, "weight format"),
        ({"num_experts": 8, "num_experts_per_tok": 9}, "experts_per_token up to experts"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(tmp_path, change, message):
    (tmp_path / "odd.json").write_text(json.dumps(LLAMA | change))
    with pytest.raises(InputError, match=f"odd.json: .*{message}"):
        MODELS.find("odd.json", tmp_path)


def test_a_gpu_from_a_file_a_table_or_another_gpu(tmp_path):
    (tmp_path / "l40s.toml").write_text('memory = "45GiB"\nmemory_bandwidth = "864GB/s"\nbf16_tflops = 362\n')
    gpu = GPUS.find("l40s.toml", tmp_path)
    assert (gpu.name, gpu.memory, gpu.flops_per_s("fp8")) == ("l40s", 45 * 2**30, 362e12)
    assert GPUS.find(GPUS.as_plain(gpu), tmp_path, earlier=GPUS.get("b200")) == gpu
    bigger = GPUS.find({"extends": "H100", "node_dram": "4TB"}, tmp_path)
    assert bigger == replace(GPUS.get("h100"), node_dram=4 * 10**12)
    with pytest.raises(InputError, match="add bf16_tflops, memory_bandwidth"):
        GPUS.find({"memory": "45GiB"}, tmp_path)
    with pytest.raises(InputError, match="unknown key memroy; did you mean memory"):
        GPUS.find({"extends": "h100", "memroy": "45GiB"}, tmp_path)


def test_every_family_has_its_traits():
    assert set(families()) == set(get_args(FamilyName))
    assert MODELS.get("deepseek-v4-pro").traits.hyper_connections
    assert not MODELS.get("deepseek-r1").traits.is_compressed


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("meta-llama/Llama-4-Scout-17B-16E-Instruct", "llama-4-scout"),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "qwen3-coder-30b"),
        ("Qwen/Qwen3-4B-Instruct-2507", "qwen3-4b-2507"),
        ("Qwen/Qwen3-235B-A22B-Thinking-2507", "qwen3-235b-2507"),
        ("google/gemma-3-27b-it", "gemma-3-27b"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"),
        ("mistralai/Mistral-7B-Instruct-v0.3", "mistral-7b-v0.3"),
        ("moonshotai/Kimi-K2-Thinking", "kimi-k2-thinking"),
        ("GLM-4.6", "glm-4.6"),
        ("mistralai/Mistral-7B-v0.1", None),
        ("someone/Qwen3-30B-A6B", None),
        ("zai-org/GLM-4.7-Flash", None),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA A10G", None),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("nvidia-h200-141gb", "h200"),
        ("L40S 48G", "l40s"),
        ("H20 141GB", None),
        ("a10-80gb", None),
    ],
)
def test_a_name_finds_its_own_entry_or_none(written, name):
    assert (MODELS.match(written) or GPUS.match(written)) == name


def test_no_two_entries_answer_to_one_name():
    for catalog in (MODELS, GPUS):
        assert tuple(catalog.match(name.upper()) for name in catalog.names) == catalog.names


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("lama-3.3-70b", "did you mean llama-3.3-70b"),
        ("qwen3-32b-fp8", 'model = "qwen3-32b" and precision = "fp8"'),
        ("qwen3-33b", "qwen3-32b.* are other models"),
        ("glm-4.7-flash", "are other models"),
        ("mixtral-7b-v0.3", "are other models"),
        ("Llama-3.3", "its size too: llama-3.3-70b$"),
        ("falcon-40b", "a file; `kvsim list`"),
    ],
)
def test_only_a_misspelling_is_offered_as_the_same_model(tmp_path, name, cure):
    with pytest.raises(InputError, match=cure) as refusal:
        MODELS.find(name, tmp_path)
    assert ("did you mean" in str(refusal.value)) == ("did you mean" in cure)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_entry_deploys(engine):
    for name in MODELS.names:
        serving = {"tp": 8, "pp": 4} if MODELS.get(name).parameters > 2e11 else {"tp": 2}
        scenario = {"model": name, "gpu": "gb300", "engine": engine, "serving": serving}
        assert deploy(resolve(scenario)).roles[0].gpu_tokens > 100_000
    for name in GPUS.names:
        assert (
            deploy(resolve({"model": "qwen3-4b", "gpu": name, "engine": engine})).roles[0].gpu_tokens > 40_000
        )


def test_a_format_that_the_gpu_lacks_saves_reads_but_no_arithmetic():
    def gains(gpu, precision):
        plain, small = (
            deploy(resolve({"model": "qwen3-14b", "gpu": gpu, "precision": each})).deployment.serving.costs
            for each in ("bf16", precision)
        )
        return plain.weights_at(1) / small.weights_at(1), plain.prefill_token_s / small.prefill_token_s

    reads, products = gains("a100", "fp8")
    assert reads > 1.5 and products == pytest.approx(1, abs=0.1)
    assert min(*gains("a100", "int8"), *gains("l40s", "fp8")) > 1.2
    assert gains("h20", "nvfp4")[1] == pytest.approx(1, abs=0.1)


def test_sparse_latent_attention_needs_a_gpu_that_has_its_kernel():
    with pytest.raises(InputError, match="no kernel for the sparse attention"):
        deploy(resolve({"model": "deepseek-v3.2", "gpu": "a100", "serving": {"tp": 8, "pp": 2}}))


def test_drafting_without_a_known_acceptance_length_says_what_to_measure():
    with pytest.raises(InputError, match=r"set speculation\.acceptance_length.* vLLM's log.* accept len"):
        deploy(resolve({"model": "qwen3-8b", "gpu": "h100", "speculation": {"draft_tokens": 3}}))


def test_older_names_of_a_configs_keys(tmp_path):
    coder = {"model_type": "gpt_bigcode", "n_embd": 6144, "n_layer": 40, "n_head": 48, "n_inner": 24576}
    coder |= {"n_positions": 8192, "vocab_size": 49152, "multi_query": True}
    glm = {"model_type": "chatglm", "hidden_size": 4096, "ffn_hidden_size": 13696, "num_layers": 40}
    glm |= {
        "num_attention_heads": 32,
        "multi_query_group_num": 2,
        "padded_vocab_size": 151552,
        "seq_length": 8192,
    }
    for config, billions, kv_heads in ((coder, 15.5, 1), (glm, 9.4, 2)):
        model = MODELS.find(config, tmp_path)
        assert model.parameters / 1e9 == pytest.approx(billions, rel=0.02)
        assert (model.layers, model.attention[0].kv_heads, model.context_tokens) == (40, kv_heads, 8192)
