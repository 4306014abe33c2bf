"""The keys of a Hugging Face config.json, and those of them that kvsim must not pass over."""

import re
from collections.abc import Mapping
from typing import Any

from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_table
from kvsim.util.units import expected, parse_whole

# Keys that betray a cache or weights which would otherwise be misread as those of a plain transformer.
_UNMODELLED_KEYS = {
    "Mamba layers": "mamba_d_state ssm_cfg attn_layer_indices",
    "convolution layers": "full_attn_idxs conv_L_cache",
    "lightning attention": "layer_group_size",
    "layers that share KV": "num_kv_shared_layers use_cla",
    "embeddings for each layer": "hidden_size_per_layer_input",
    "layers that run several times": "total_ut_steps",
    "an encoder": "is_encoder_decoder cross_attention_layers",
}
# A key that nothing has read is refused if its name has one of these, unless it is known to be harmless.
_SHAPING_WORDS = re.compile(
    r"(^|_)(kv|swa|ssm|mamba)(_|$)|key_value|window|sliding|per_layer|layers?_(block_)?(types?|pattern|config)"
    r"|(attn|attention)_(layer|pattern|type|chunk|every)|(n|num)_\w*experts$|intermediate_size|ffn_(hidden|dim)"
)
_HARMLESS_WORDS = re.compile(
    r"rope|theta|bias|norm|sink|dropout|_act$|scal|^(mtp|dspark|vision|audio|vt|mm)_"
    r"|^(max_window_layers|sliding_window(_size|_pattern)?|_sliding_window_pattern|use_sliding_window"
    r"|vocab_size_per_layer_input|num_key_value_heads|intermediate_size|(n|num)_shared_experts|mamba_ssm_dtype"
    r"|intermediate_size_mlp)$"
)
# The names that GPT-2's descendants and ChatGLM have for the usual keys.
_OLDER_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "num_layers": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "seq_length": "max_position_embeddings",
    "padded_vocab_size": "vocab_size",
}
_OLDER_TYPES = ("gpt2", "gptj", "gpt_bigcode", "chatglm")
_LLAMA_2 = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
# A config leaves out what equals its class's default in transformers. These are the defaults that matter here.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096},
    "gemma3_text": {
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    "llama": _LLAMA_2 | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "llama4_text": {"attention_chunk_size": 8192, "intermediate_size_mlp": 16384, "n_shared_experts": 1},
    "mistral": _LLAMA_2 | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "muse_glimmer_text": {"attn_output_gate": True},
    "qwen3": {"head_dim": 128},
    "qwen3_next": {"attn_output_gate": True, "full_attention_interval": 4, "partial_rotary_factor": 0.25},
}


class Config:
    """The text model's keys, over the outer ones."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        inner = (document.get(key) for key in ("text_config", "llm_config", "language_config"))
        merged = {**document, **parse_table(next(filter(None, inner), {}))}
        if merged.get("model_type") in _OLDER_TYPES:
            merged = {usual: merged[own] for own, usual in _OLDER_NAMES.items() if own in merged} | merged
        merged = _DEFAULTS.get(str(merged.get("model_type")), {}) | merged
        self.values = {key: value for key, value in merged.items() if value is not None}
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.values.get(key, default)

    def number(self, *keys: str, default: int | None = None, layer: int | None = None) -> int:
        """The first of these keys that is there. Without a default it must be, and be above 0.

        With `layer`, the key may also hold a list with an item for each layer.
        """
        self._read.update(keys)
        for key in keys:
            if key in self.values:
                value = self.values[key]
                if layer is not None and isinstance(value, list) and value:
                    value = self.items(key, layer + 1)[layer]
                with located(key):
                    return parse_whole(value, least=int(default is None), most=2**30)
        if default is None:
            raise InputError(f"no {keys[0]}; is this a language model's config.json?")
        return default

    def items(self, key: str, least: int = 0, kind: Any = int | str | None) -> list[Any]:
        value = self.get(key, [])
        is_flat = isinstance(value, list) and all(isinstance(item, kind) for item in value)
        if not is_flat or 0 < len(value) < least:
            raise InputError(f"{key}: {expected('a list with an item for each layer', value)}")
        return value

    def part(self, key: str) -> "Config":
        with located(key):
            return Config(parse_table(self.get(key, {})))

    def amended(self, values: Mapping[str, Any]) -> "Config":
        """A view with other values, whose reading counts as this one's."""
        view = Config({})
        view.values, view._read = {**self.values, **values}, self._read
        return view

    def is_type(self, *starts: str) -> bool:
        return str(self.get("model_type", "")).startswith(starts)

    def refuse_unmodelled(self) -> None:
        for feature, keys in _UNMODELLED_KEYS.items():
            if key := next(filter(self.get, keys.split()), None):
                raise InputError(f"{key}: a model with {feature} is not modelled")

    def refuse_unread(self) -> None:
        for key, value in self.values.items():
            is_shaping = _SHAPING_WORDS.search(str(key)) and not _HARMLESS_WORDS.search(str(key))
            if value and is_shaping and key not in self._read:
                raise InputError(
                    f"{key}: is not modelled, and its name says that it changes the KV or the weights;"
                    " describe the model in TOML (docs/reference/catalog.md), or remove the key if it changes neither"
                )
