import json
from dataclasses import replace

import pytest

import kvsim
from kvsim import InputError
from kvsim.catalog.lookup import MODELS
from kvsim.catalog.model import CacheFormat
from tests.catalog.test_catalog import LLAMA, token_bytes

PLAIN = 8_029_995_008
HEAD, FEED_FORWARD = 128256 * 4096, 32 * 4096 * 14336


@pytest.mark.parametrize(
    ("change", "parameters", "bytes_per_token"),
    [
        ({}, PLAIN, 131_072),
        ({"model_type": "gemma", "head_dim": 128}, PLAIN - HEAD, 131_072),
        ({"model_type": "gemma", "head_dim": 128, "tie_word_embeddings": False}, PLAIN, 131_072),
        (
            {"model_type": "starcoder2", "hidden_act": "gelu_pytorch_tanh"},
            PLAIN - HEAD - FEED_FORWARD,
            131_072,
        ),
        ({"hidden_act": "relu2"}, PLAIN - FEED_FORWARD, 131_072),
        ({"num_key_value_heads_per_layer": [8, 4] * 16}, PLAIN - 16 * 4096 * 1024, 98_304),
        ({"multi_query": True}, PLAIN - 32 * 4096 * 7 * 256, 16_384),
        ({"model_type": "gemma2", "head_dim": 128, "sliding_window": 4096}, PLAIN - HEAD, 65_536),
    ],
)
def test_a_config_is_counted_as_its_model_is_built(tmp_path, change, parameters, bytes_per_token):
    model = MODELS.find(LLAMA | change, tmp_path)
    assert (model.parameters, token_bytes(model)) == (parameters, bytes_per_token)


def compressed(bits, kind, **more):
    weights = {"num_bits": bits, "type": kind, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "dtype", "gigabytes", "kv_dtype"),
    [
        (compressed(8, "int"), "int8", 9.08, None),
        (compressed(8, "float") | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "fp8", 9.08, "fp8"),
        (compressed(4, "float", group_size=16), "nvfp4", 6.03, None),
        (compressed(4, "int", group_size=32), "int4", 6.03, None),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4", 5.70, None),
        ({"quant_method": "gptq", "bits": 8}, "int8", 9.08, None),
        (
            {"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"},
            "int8",
            9.08,
            None,
        ),
        ({"quant_algo": "NVFP4", "ignore": ["re:.*self_attn.*"]}, "nvfp4", 7.96, None),
        ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "bf16", 16.06, "fp8"),
    ],
)
def test_a_config_gives_the_checkpoints_size_and_kv_format(tmp_path, scheme, dtype, gigabytes, kv_dtype):
    model = MODELS.find(LLAMA | {"quantization_config": scheme}, tmp_path)
    ((name, precision),) = model.precisions.items()
    assert (name, round(model.dense_bytes(precision) / 1e9, 2), precision.kv_dtype) == (
        dtype,
        gigabytes,
        kv_dtype,
    )


def test_int4_experts_take_the_bytes_of_their_own_groups(tmp_path):
    experts = LLAMA | {"num_experts": 64, "num_experts_per_tok": 2}
    model = MODELS.find(experts | {"quantization_config": {"bits": 4, "group_size": 128}}, tmp_path)
    assert model.expert_bytes(model.precisions["int4"]) == 64 * 3 * FEED_FORWARD * (0.5 + 2 / 128)
    assert model.dense_bytes(model.precisions["int4"]) > 4 * HEAD


@pytest.mark.parametrize(
    "key", ["kv_share_every", "local_window_tokens", "cross_attention_layers", "attn_type_list"]
)
def test_a_key_that_shapes_the_cache_is_refused_by_name(tmp_path, key):
    with pytest.raises(InputError, match=f"{key}: .*not modelled"):
        MODELS.find(LLAMA | {key: [0, 1]}, tmp_path)


def test_llama_4_sees_only_its_chunk_in_three_layers_of_four(tmp_path):
    text = LLAMA | {"model_type": "llama4_text", "num_local_experts": 16, "num_experts_per_tok": 1}
    model = MODELS.find({"model_type": "llama4", "text_config": text}, tmp_path)
    assert [(each.layers, each.window_tokens, each.chunked) for each in model.attention] == [
        (24, 8192, True),
        (8, 0, False),
    ]
    listed = text | {"layer_types": ["chunked_attention", "full_attention"] * 16, "attention_chunk_size": 64}
    assert MODELS.find(listed, tmp_path).attention[0].mean_window_tokens == 32
    with pytest.raises(InputError, match="attention_chunk_size: add layer_types"):
        MODELS.find(LLAMA | {"attention_chunk_size": 64}, tmp_path)


def test_keys_that_a_config_leaves_to_its_class_take_their_defaults(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    model = MODELS.find({"model_type": "gemma3", "text_config": text, "vision_config": vision}, tmp_path)
    assert replace(model, name="gemma-3-4b") == MODELS.get("gemma-3-4b")


def test_mamba_blocks_keep_states_and_feed_forward_blocks_keep_nothing(tmp_path):
    blocks = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-*-M",
        "conv_kernel": 4,
        "n_groups": 8,
    }
    blocks |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "num_hidden_layers": 7}
    model = MODELS.find(LLAMA | blocks, tmp_path)
    assert (model.recurrent.layers, token_bytes(model)) == (3, 4096)
    assert CacheFormat().state_bytes(model.recurrent, 1) == 128 * 64 * 128 * 4 + (8192 + 2048) * 3 * 2
    mamba, attention = 4096 * (3 * 8192 + 2048 + 128), 4096 * (2 * 4096 + 2048)
    assert model.parameters == 3 * mamba + attention + 3 * 2 * 4096 * 14336 + 2 * HEAD
    with pytest.raises(InputError, match=r"ssm_state_size: .*not modelled"):
        MODELS.find(LLAMA | {"ssm_state_size": 128}, tmp_path)


@pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")
def test_a_model_whose_every_layer_slides_runs_where_its_cache_keeps_all(tmp_path):
    def latency_s(window, **settings):
        config = tmp_path / f"window-{window}.json"
        config.write_text(json.dumps(LLAMA | {"model_type": "mistral", "sliding_window": window}))
        workload = {"trace": "fixed", "fixed": {"input_tokens": 3000, "output_tokens": 8, "requests": 4}}
        scenario = {"model": str(config), "gpu": "h100", "workload": workload}
        return kvsim.run(scenario, concurrency=2, settings=settings, ensemble=0).metrics["mean_latency_s"]

    assert latency_s(4096, max_context_tokens=4096) == latency_s(None, max_context_tokens=4096)
    assert latency_s(512, engine="sglang") == latency_s(None, engine="sglang")
    assert latency_s(512, **{"serving.whole_windows": True}) < latency_s(None)
    with pytest.raises(InputError, match="Set max_context_tokens = 512"):
        latency_s(512)
