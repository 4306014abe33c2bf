import pytest

from kvsim import InputError
from kvsim.catalog.lookup import MODELS
from tests.catalog.test_catalog import LLAMA, token_bytes

PLAIN = 8_029_995_008
HEAD, FEED_FORWARD = 128256 * 4096, 32 * 4096 * 14336


@pytest.mark.parametrize(
    ("change", "parameters", "bytes_per_token"),
    [
        ({}, PLAIN, 131_072),
        ({"model_type": "gemma"}, PLAIN - HEAD, 131_072),
        ({"model_type": "gemma", "tie_word_embeddings": False}, PLAIN, 131_072),
        (
            {"model_type": "starcoder2", "hidden_act": "gelu_pytorch_tanh"},
            PLAIN - HEAD - FEED_FORWARD,
            131_072,
        ),
        ({"hidden_act": "relu2"}, PLAIN - FEED_FORWARD, 131_072),
        ({"num_key_value_heads_per_layer": [8, 4] * 16}, PLAIN - 16 * 4096 * 1024, 98_304),
        ({"multi_query": True}, PLAIN - 32 * 4096 * 7 * 256, 16_384),
        ({"model_type": "gemma2", "sliding_window": 4096}, PLAIN - HEAD, 65_536),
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


@pytest.mark.parametrize(
    "key", ["kv_share_every", "local_window_tokens", "cross_attention_layers", "attn_type_list"]
)
def test_a_key_that_shapes_the_cache_is_refused_by_name(tmp_path, key):
    with pytest.raises(InputError, match=f"{key}: .*not modelled"):
        MODELS.find(LLAMA | {key: [0, 1]}, tmp_path)
