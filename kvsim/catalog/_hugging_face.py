"""A model from a Hugging Face config.json: its layers by kind, and their parameters, counted."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from kvsim._errors import InputError
from kvsim._fields import located, parse_table
from kvsim._limits import MAX_LAYERS
from kvsim._units import expected, parse_whole
from kvsim.catalog._model import Attention, Draft, Model, Precision, Recurrent, WeightDtype

_LAYER_TYPES = {
    "full_attention": "full",
    "attention": "full",
    "deepseek_sparse_attention": "full",
    "sliding_attention": "window",
    "linear_attention": "recurrent",
}
# Keys that betray a cache which would otherwise be misread as plain attention.
_UNMODELLED_KEYS = {
    "mamba_d_state": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "hybrid_override_pattern": "Mamba layers",
    "attn_type_list": "lightning attention",
    "attention_chunk_size": "chunked local attention",
    "hybrid_layer_pattern": "window layers with heads of their own",
    "num_kv_shared_layers": "layers that share KV",
    "global_head_dim": "window layers with heads of their own",
    "is_encoder_decoder": "an encoder",
}


class _Config:
    """The text model's keys, over the outer ones."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        merged = {**document, **parse_table(document.get("text_config") or {})}
        self.values = {key: value for key, value in merged.items() if value is not None}

    def number(self, *keys: str, default: int | None = None) -> int:
        """The first of these keys that is there. Without a default it must be, and be above 0."""
        for key in keys:
            if key in self.values:
                with located(key):
                    return parse_whole(self.values[key], least=int(default is None), most=2**30)
        if default is None:
            raise InputError(f"no {keys[0]}; is this a language model's config.json?")
        return default

    def items(self, key: str, least: int = 0) -> list[Any]:
        value = self.values.get(key, [])
        is_flat = isinstance(value, list) and all(isinstance(item, int | str) for item in value)
        if not is_flat or 0 < len(value) < least:
            raise InputError(f"{key}: {expected('a list with an item for each layer', value)}")
        return value

    def part(self, key: str) -> "_Config":
        with located(key):
            return _Config(parse_table(self.values.get(key, {})))


@dataclass(frozen=True)
class _Layer:
    """One layer's attention or recurrence."""

    shape: Attention | Recurrent
    split_parameters: int
    replicated_parameters: int = 0


def model_from_config(document: object, name: str) -> Model:
    config = _Config(parse_table(document))
    for key, feature in _UNMODELLED_KEYS.items():
        if config.values.get(key):
            raise InputError(f"{key}: a model with {feature} is not modelled")
    hidden, vocabulary = config.number("hidden_size"), config.number("vocab_size")
    depth = config.number("num_hidden_layers")
    if depth > MAX_LAYERS:
        raise InputError(f"num_hidden_layers: {depth:,} is above the limit of {MAX_LAYERS:,}")
    layers = [_layer(config, index, kind) for index, kind in enumerate(_layer_kinds(config, depth))]
    attending = [layer for layer in layers if isinstance(layer.shape, Attention)]
    recurrent = [layer.shape for layer in layers if isinstance(layer.shape, Recurrent)]

    experts = config.number("n_routed_experts", "num_local_experts", "num_experts", default=0)
    expert_layers = _count_expert_layers(config, depth) if experts else 0
    expert_width = config.number("moe_intermediate_size", "intermediate_size") if experts else 0
    latent = config.number("routed_expert_hidden_size", default=0)
    layer_experts = experts * 3 * (latent or hidden) * expert_width
    shared_width = config.number(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=config.number("n_shared_experts", "num_shared_experts", default=0) * expert_width,
    )
    dense_width = config.number("dense_intermediate_size", "intermediate_size", default=0)
    routing = hidden * (experts + 2 * latent)
    replicated = sum(layer.replicated_parameters for layer in layers) + expert_layers * routing
    split = sum(layer.split_parameters for layer in layers) + vocabulary * hidden
    split += 3 * hidden * (expert_layers * shared_width + (depth - expert_layers) * dense_width)

    sources = config.items("kv_source_layer_ids")
    family: Literal["standard", "deepseek-v4", "deepseek-v4.1"] = "standard"
    if config.items("compress_ratios"):
        family = "deepseek-v4.1" if sources else "deepseek-v4"
    engram_rows = sum(map(parse_whole, config.items("engram_num_embeddings")))
    precision = _precision(config, has_experts=bool(experts))
    model = Model(
        name=name,
        hidden_size=hidden,
        vocabulary=vocabulary,
        context_tokens=config.number("max_position_embeddings"),
        attention=_merge([layer.shape for layer in layers if isinstance(layer.shape, Attention)]),
        dense_parameters=split + replicated,
        replicated_parameters=replicated,
        precisions={precision.experts: precision},
        expert_parameters=expert_layers * layer_experts,
        experts=experts,
        experts_per_token=config.number("num_experts_per_tok", "num_experts_per_token") if experts else 0,
        expert_layers=expert_layers,
        expert_width=expert_width,
        recurrent=replace(recurrent[0], layers=len(recurrent)) if recurrent else None,
        family=family,
        prefill_layers=max(map(parse_whole, sources), default=0),
        engram=engram_rows * config.number("engram_head_dim", default=0) * 33 // 32,  # FP8, with scales
    )
    feed_forward = 3 * hidden * (shared_width if experts else dense_width) + routing
    return replace(model, drafts=_drafts(config, attending[-1], feed_forward, layer_experts, experts))


def _layer_kinds(config: _Config, depth: int) -> list[str]:
    if types := config.items("layer_types", depth):
        if unknown := sorted(map(str, set(types) - set(_LAYER_TYPES))):
            raise InputError(f"layer_types: {unknown[0]} layers are not modelled")
        return [_LAYER_TYPES[name] for name in types[:depth]]
    if linear := config.part("linear_attn_config").items("kda_layers"):
        return ["recurrent" if number in linear else "full" for number in range(1, depth + 1)]
    for key, between in (("full_attention_interval", "recurrent"), ("sliding_window_pattern", "window")):
        if period := config.number(key, default=0):
            return [between if number % period else "full" for number in range(1, depth + 1)]
    slides = config.values.get("use_sliding_window", True) and config.number("sliding_window", default=0)
    if not slides or config.items("compress_ratios"):
        return ["full"] * depth
    if "max_window_layers" not in config.values:
        raise InputError("sliding_window: add layer_types, to say which layers see only the window")
    full = min(config.number("max_window_layers", default=0), depth)
    return ["full"] * full + ["window"] * (depth - full)


def _layer(config: _Config, index: int, kind: str) -> _Layer:
    if kind == "recurrent":
        return _kda_layer(config) if "linear_attn_config" in config.values else _gdn_layer(config)
    if config.items("compress_ratios"):
        return _compressed_layer(config, index)
    layer = _mla_layer(config, index) if "kv_lora_rank" in config.values else _gqa_layer(config, index)
    if kind == "full":
        return layer
    assert isinstance(layer.shape, Attention)
    return replace(
        layer, shape=replace(layer.shape, window_tokens=config.number("sliding_window"), compression=0)
    )


def _gqa_layer(config: _Config, index: int) -> _Layer:
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    kv_heads = config.number("num_key_value_heads", default=0) or heads
    dim = config.number("head_dim", default=0) or hidden // heads or config.number("head_dim")
    shape = Attention(layers=1, heads=heads, head_dim=dim, kv_heads=kv_heads)
    gates = int(bool(config.values.get("attn_output_gate") or config.values.get("attention_output_gate")))
    parameters = hidden * dim * ((2 + gates) * heads + 2 * kv_heads)
    sparse = config.part("sparse_attention_config")
    if not any(sparse.items("sparse_attention_freq")[index : index + 1]):
        return _Layer(shape, parameters)
    shape = replace(
        shape,
        top_k=sparse.number("sparse_topk_blocks") * sparse.number("sparse_block_size"),
        indexers=1,
        index_heads=sparse.number("sparse_num_index_heads"),
        index_dim=sparse.number("sparse_index_dim"),
    )
    return _Layer(shape, parameters, hidden * shape.index_dim * (shape.index_heads + 1))


def _mla_layer(config: _Config, index: int) -> _Layer:
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    rank, query_rank = config.number("kv_lora_rank"), config.number("q_lora_rank", default=0)
    rotary, plain = config.number("qk_rope_head_dim", default=0), config.number("qk_nope_head_dim")
    value = config.number("v_head_dim")
    shape = Attention(1, heads, head_dim=plain + rotary, value_dim=value, latent_dim=rank + rotary)
    gates = int(bool(config.values.get("mla_use_output_gate")))
    split = heads * ((query_rank or hidden) * shape.head_dim + rank * (plain + value))
    split += (1 + gates) * heads * value * hidden
    replicated = hidden * (query_rank + shape.latent_dim)
    if "index_topk" in config.values:
        shape = _with_indexer(config, shape, "shared" not in config.items("indexer_types")[index : index + 1])
        shape = replace(shape, index_compression=config.number("index_kpool", default=0) or 1)
    return _Layer(shape, split, replicated + _indexer_parameters(config, shape))


def _compressed_layer(config: _Config, index: int) -> _Layer:
    """DeepSeek-V4 and V4.1: a window of plain rows, and the whole context compressed."""
    hidden, heads, dim = (config.number(key) for key in ("hidden_size", "num_attention_heads", "head_dim"))
    query_rank, output_rank = config.number("q_lora_rank"), config.number("o_lora_rank")
    ratio = parse_whole(config.items("compress_ratios", config.number("num_hidden_layers"))[index])
    sources = config.items("kv_source_layer_ids")
    shape = Attention(
        1,
        heads,
        head_dim=dim,
        latent_dim=dim,
        window_tokens=config.number("sliding_window"),
        compression=ratio,
        shares_kv=int(bool(ratio and sources and index not in sources)),
    )
    if ratio in (1, 2, 4):
        shape = _with_indexer(config, shape, not sources or index in config.items("index_source_layer_ids"))
    if index > config.number("candidate_source_layer_id", default=MAX_LAYERS):
        candidates = config.number("candidate_topk_blocks") * config.number("candidate_block_size")
        shape = replace(shape, index_candidates=candidates)
    split = heads * dim * (query_rank + output_rank) + config.number("o_groups") * output_rank * hidden
    compressor = shape.kv_layers * 2 * hidden * (2 * (dim + shape.index_dim) if ratio == 4 else dim)
    return _Layer(shape, split, hidden * (query_rank + dim) + compressor + _indexer_parameters(config, shape))


def _with_indexer(config: _Config, shape: Attention, owns_one: bool) -> Attention:
    return replace(
        shape,
        top_k=config.number("index_topk"),
        indexers=int(owns_one),
        index_heads=config.number("index_n_heads"),
        index_dim=config.number("index_head_dim"),
    )


def _indexer_parameters(config: _Config, shape: Attention) -> int:
    hidden = config.number("hidden_size")
    queries = config.number("q_lora_rank", default=hidden) * shape.index_heads * shape.index_dim
    return shape.indexers * (queries + hidden * (shape.index_dim + shape.index_heads))


def _kda_layer(config: _Config) -> _Layer:
    linear = config.part("linear_attn_config")
    heads, dim = linear.number("num_heads"), linear.number("head_dim")
    conv_values = 3 * heads * dim * (linear.number("short_conv_kernel_size") - 1)
    projections = 5 if linear.values.get("use_full_rank_gate") else 4
    shape = Recurrent(1, heads, dim, dim, conv_values, mid_chunk_checkpoint=True)
    return _Layer(shape, projections * config.number("hidden_size") * heads * dim)


def _gdn_layer(config: _Config) -> _Layer:
    heads = config.number("linear_num_value_heads")
    key_dim, value_dim = config.number("linear_key_head_dim"), config.number("linear_value_head_dim")
    channels = 2 * config.number("linear_num_key_heads") * key_dim + heads * value_dim
    shape = Recurrent(1, heads, key_dim, value_dim, channels * (config.number("linear_conv_kernel_dim") - 1))
    return _Layer(shape, config.number("hidden_size") * (channels + 2 * heads * value_dim))


def _merge(layers: list[Attention]) -> tuple[Attention, ...]:
    sets: dict[Attention, Counter[str]] = {}
    for layer in layers:
        counts = sets.setdefault(replace(layer, shares_kv=0, indexers=0), Counter())
        counts.update(layers=1, shares_kv=layer.shares_kv, indexers=layer.indexers)
    return tuple(replace(shape, **counts) for shape, counts in sets.items())


def _count_expert_layers(config: _Config, depth: int) -> int:
    if types := config.items("mlp_layer_types", depth):
        return types[:depth].count("sparse")
    dense = config.number("first_k_dense_replace", default=0) + len(config.items("mlp_only_layers"))
    return max(depth - dense, 0) // (config.number("decoder_sparse_step", default=0) or 1)


def _precision(config: _Config, has_experts: bool) -> Precision:
    scheme = config.part("quantization_config").values
    if not scheme:
        return Precision("bf16", "bf16")
    if "fp4" in (scheme.get("expert_dtype"), config.values.get("expert_dtype")):
        return Precision("mxfp4", "fp8")
    # Quantisers disagree on keys, but all name the format somewhere.
    ignored = ("kv_cache_scheme", "ignore", "exclude", "exclude_modules", "modules_to_not_convert")
    text = json.dumps({key: value for key, value in scheme.items() if key not in ignored}).lower()
    marks: dict[str, WeightDtype] = {"nvfp4": "nvfp4", "fp4": "mxfp4", 'bits": 4': "int4"}
    for mark, dtype in marks.items():
        if mark in text:
            return Precision(dtype, "bf16" if has_experts else dtype)
    if "fp8" in text or 'bits": 8' in text:
        return Precision("fp8", "fp8")
    raise InputError("quantization_config: the weight format is not FP8, NVFP4, MXFP4 or INT4")


def _drafts(
    config: _Config, last: _Layer, feed_forward: int, layer_experts: int, experts: int
) -> dict[str, Draft]:
    keys = "num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_transformer_layers"
    if not (layers := config.number(*keys, default=0)):
        return {}
    shape = last.shape
    assert isinstance(shape, Attention)
    if config.items("compress_ratios"):
        shape = Attention(1, shape.heads, shape.head_dim, 0, 1, shape.latent_dim, shape.window_tokens, 0)
    draft_experts = config.number("dspark_n_routed_experts", default=experts)
    method: Literal["mtp", "dspark"] = "dspark" if "dspark_block_size" in config.values else "mtp"
    draft = Draft(
        method,
        layers,
        dense_parameters=layers * (last.split_parameters + last.replicated_parameters + feed_forward),
        expert_parameters=layers * layer_experts * draft_experts // (experts or 1),
        attention=replace(shape, layers=layers, indexers=0),
    )
    return {method: draft}
