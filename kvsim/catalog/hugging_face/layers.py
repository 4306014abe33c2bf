"""A model from a Hugging Face config.json: its layers by kind, and their parameters, counted."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from kvsim.catalog.hugging_face.config import Config
from kvsim.catalog.hugging_face.extras import encoder_parameters, rotary_values
from kvsim.catalog.hugging_face.quantisation import DenseParts, read_precision
from kvsim.catalog.model import Attention, Draft, FamilyName, Model, Precision, Recurrent
from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_label, parse_table
from kvsim.util.limits import MAX_LAYERS
from kvsim.util.units import parse_number, parse_whole

_LAYER_TYPES = {
    "full_attention": "full",
    "attention": "full",
    "deepseek_sparse_attention": "full",
    "sliding_attention": "window",
    "chunked_attention": "chunked",
    "linear_attention": "recurrent",
}
_BLOCK_TYPES = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
# What a config leaves to its model's code, by the start of `model_type`.
_TIED_BY_DEFAULT = (
    "gemma",
    "cohere",
    "starcoder2",
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "opt",
    "smollm3",
    "ernie4_5",
)
_UNGATED = ("gpt_neox", "gptj", "gpt_bigcode", "opt", "falcon", "starcoder2", "persimmon", "arcee", "apertus")
_UNGATED_ACTIVATIONS = ("gelu_new", "gelu_fast", "relu", "relu2", "xielu")
_EXPERT_WIDTHS = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
_HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
_KV_HEADS = (
    "num_key_value_heads_per_layer",
    "num_key_value_heads",
    "num_kv_heads",
    "num_attention_groups",
    "num_query_groups",
    "multi_query_group_num",
)
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "gpt_oss": 2}
_ALL_WINDOWS = ("mistral", "mixtral", "phi3", "starcoder2")  # the types whose window is that of every layer


@dataclass(frozen=True)
class _Layer:
    """One layer's attention or recurrence."""

    shape: Attention | Recurrent | None
    split_parameters: int
    replicated_parameters: int = 0

    @property
    def output_values(self) -> int:
        if isinstance(self.shape, Attention):
            return self.shape.heads * (self.shape.value_dim or self.shape.head_dim)
        return self.shape.heads * self.shape.value_dim if self.shape else 0


def model_from_config(document: object, name: str) -> Model:
    config = Config(parse_table(document))
    config.refuse_unmodelled()
    if config.is_type("nemotron_h"):
        config = _paired_blocks(config)
    hidden, vocabulary = config.number("hidden_size"), config.number("vocab_size")
    depth = config.number("num_hidden_layers")
    if depth > MAX_LAYERS:
        raise InputError(f"num_hidden_layers: {depth:,} is above the limit of {MAX_LAYERS:,}")
    blocks = [Config(block) for block in config.items("block_configs", depth, Mapping)[:depth]]
    kinds = _layer_kinds(config, depth)
    layers = _searched_layers(config, blocks) or [_layer(config, *each) for each in enumerate(kinds)]
    attending = [layer for layer in layers if isinstance(layer.shape, Attention)]
    recurrent = [layer.shape for layer in layers if isinstance(layer.shape, Recurrent)]

    experts = config.number(
        "n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0
    )
    expert_layers = _count_expert_layers(config, depth) if experts else 0
    expert_width = config.number(*_EXPERT_WIDTHS) if experts else 0
    latent = config.number("routed_expert_hidden_size", "moe_latent_size", default=0)
    matrices = _feed_forward_matrices(config)
    layer_experts = experts * matrices * (latent or hidden) * expert_width
    widths = [_dense_width(config, blocks, index) for index in range(depth)]
    shared_experts = config.number(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0
    )
    shared_width = config.number(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
        # Gemma 4 runs its dense layer beside the experts.
        default=widths[-1] if config.get("enable_moe_block") else shared_experts * expert_width,
    )
    dense_layers = config.number("mlp_blocks", default=depth - expert_layers)
    routing = hidden * (experts + 2 * latent)
    replicated = sum(layer.replicated_parameters for layer in layers) + expert_layers * routing
    feed_forward = matrices * hidden * (expert_layers * shared_width + sum(widths[:dense_layers]))
    mixing = sum(layer.split_parameters for layer in layers)
    split = mixing + feed_forward + vocabulary * hidden

    sources = config.items("kv_source_layer_ids")
    family: FamilyName = "gemma-3" if config.is_type("gemma3") else "standard"
    if config.items("compress_ratios"):
        family = "deepseek-v4.1" if sources else "deepseek-v4"
    engram_rows = sum(map(parse_whole, config.items("engram_num_embeddings")))
    routed = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_top_k")
    attention = _merge([layer.shape for layer in layers if isinstance(layer.shape, Attention)])
    context_tokens, head_dim = _context_tokens(config), max((each.head_dim for each in attention), default=0)
    model = Model(
        name=parse_label(name),
        hidden_size=hidden,
        vocabulary=vocabulary,
        context_tokens=context_tokens,
        attention=attention,
        encoder_parameters=encoder_parameters(config),
        rotary_values=rotary_values(config, context_tokens, head_dim),
        dense_parameters=split + replicated,
        replicated_parameters=replicated,
        precisions={"bf16": Precision("bf16", "bf16")},
        expert_parameters=expert_layers * layer_experts,
        experts=experts,
        experts_per_token=config.number(*routed) if experts else 0,
        expert_layers=expert_layers,
        expert_width=expert_width,
        recurrent=replace(recurrent[0], layers=len(recurrent)) if recurrent else None,
        plain_layers=depth - len(attending) - len(recurrent),
        tied_embeddings=bool(config.get("tie_word_embeddings", config.is_type(*_TIED_BY_DEFAULT))),
        family=family,
        prefill_layers=max(map(parse_whole, sources), default=0),
        engram=engram_rows * config.number("engram_head_dim", default=0) * 33 // 32,  # FP8, with scales
    )
    outputs = min(hidden * sum(layer.output_values for layer in layers), mixing)
    inputs = mixing - outputs + sum(layer.replicated_parameters for layer in layers)
    precision = read_precision(config, model, DenseParts(inputs, outputs, feed_forward))
    draft_forward = matrices * hidden * (shared_width if experts else widths[-1]) + routing
    drafts = _drafts(config, attending[-1], draft_forward, layer_experts, experts)
    config.refuse_unread()
    return replace(model, precisions={precision.experts: precision}, drafts=drafts)


def _paired_blocks(config: Config) -> Config:
    """Nemotron-H's blocks either mix tokens or are feed-forward. A layer here is a block that mixes."""
    pattern = str(config.get("hybrid_override_pattern", ""))
    blocks = config.items("layers_block_type") or [_BLOCK_TYPES.get(each, each) for each in pattern]
    if unknown := set(blocks) - set(_BLOCK_TYPES.values()):
        raise InputError(f"hybrid_override_pattern: {min(map(str, unknown))} blocks are not modelled")
    types = {"mamba": "linear_attention", "attention": "full_attention"}
    mixers = [types[block] for block in blocks if block in types]
    if config.get("mamba_ssm_cache_dtype", "float32") != "float32":
        raise InputError("mamba_ssm_cache_dtype: is not read; remove it, and set state_dtype in the scenario")
    for unread in ("mamba_hidden_act", "use_mamba_kernels", "mamba_proj_bias"):
        config.get(unread)
    return config.amended(
        {
            "num_hidden_layers": len(mixers),
            "layer_types": mixers,
            "moe_layers": list(range(blocks.count("moe"))),
            "mlp_blocks": blocks.count("mlp"),
            "head_dim": config.number("head_dim", "attention_head_dim", default=0),
            "hidden_act": config.get("mlp_hidden_act", "relu2"),
            "rotary_dim": 0,
        }
    )


def _context_tokens(config: Config) -> int:
    """YaRN stretches the context, whether or not max_position_embeddings says so."""
    tokens = config.number("max_position_embeddings")
    rope = config.part("rope_scaling" if "rope_scaling" in config.values else "rope_parameters")
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return tokens
    with located("rope_scaling"):
        factor = parse_number(rope.get("factor", 1))
    return min(max(tokens, int(rope.number("original_max_position_embeddings", default=0) * factor)), 2**30)


def _feed_forward_matrices(config: Config) -> int:
    """A gated layer has three. Most configs do not say, and leave it to their model's code."""
    if isinstance(is_gated := config.get("gated_mlp", config.get("mlp_gated")), bool):
        return 2 + is_gated
    is_ungated = config.is_type(*_UNGATED) or config.get("model_type") in ("phi", "nemotron")
    activation = config.get("hidden_act", config.get("activation_function"))
    return (
        2
        if is_ungated or (activation in _UNGATED_ACTIVATIONS and not config.is_type("gemma", "bitnet"))
        else 3
    )


def _dense_width(config: Config, blocks: list[Config], index: int) -> int:
    if not blocks:
        keys = (
            "dense_intermediate_size",
            "intermediate_size_mlp",
            "intermediate_size",
            "ffn_hidden_size",
            "ffn_dim",
        )
        unstated = 4 * config.number("hidden_size") if config.is_type("falcon", "gpt2", "gptj") else 0
        width = config.number(*keys, default=unstated, layer=index)
        if not (width or "moe_intermediate_size" in config.values):
            raise InputError("no intermediate_size, without which the weights cannot be counted")
        return width
    layer, hidden = blocks[index].part("ffn"), config.number("hidden_size")
    if layer.get("no_op") or layer.get("replace_with_linear"):
        return 0 if layer.get("no_op") else hidden // 3
    if "ffn_mult" not in layer.values:
        return layer.number("intermediate_size")
    return -(-int(2 * parse_number(layer.get("ffn_mult")) * hidden / 3) // 256) * 256


def _searched_layers(config: Config, blocks: list[Config]) -> list[_Layer]:
    """Nemotron's layers, each of a shape that a search chose. Some have no attention."""
    layers = []
    for index, block in enumerate(blocks):
        with located(f"block_configs[{index}]"):
            attention = block.part("attention")
            if attention.get("no_op") or attention.get("replace_with_linear"):
                layers.append(
                    _Layer(None, 0 if attention.get("no_op") else config.number("hidden_size") ** 2)
                )
                continue
            heads = config.number("num_attention_heads")
            kv_heads = attention.number("num_key_value_heads", default=0)
            layer = _gqa_layer(
                config, index, kv_heads or max(heads // attention.number("n_heads_in_group"), 1)
            )
            window = attention.number("window_length", "sliding_window", default=0)
            layers.append(_with_window(layer, window) if window else layer)
            for table in (attention, block.part("ffn")):
                if key := next(filter(table.get, ("mamba", "moe", "llama4", "sparsify")), None):
                    raise InputError(f"{key}: such a layer is not modelled")
    return layers


def _layer_kinds(config: Config, depth: int) -> list[str]:
    if set(config.items("attn_type_list")) - {1}:
        raise InputError("attn_type_list: a model with lightning attention is not modelled")
    if config.get("mamba_ssm_dtype", "float32") != "float32":
        raise InputError("mamba_ssm_dtype: is not read; remove it, and set state_dtype in the scenario")
    is_chunked = config.get("attention_chunk_size") not in (None, config.get("sliding_window"))
    if is_chunked and "layer_types" not in config.values:
        if not config.is_type("llama4"):
            raise InputError(
                "attention_chunk_size: add layer_types, to say which layers see only their chunk"
            )
        period = config.number("no_rope_layer_interval", default=4) or 1
        rotates = config.items("no_rope_layers", depth) or [number % period for number in range(1, depth + 1)]
        return ["chunked" if each else "full" for each in rotates[:depth]]
    pattern = config.items("hybrid_layer_pattern", depth)
    if pattern and "layer_types" not in config.values:
        return ["window" if each else "full" for each in pattern[:depth]]
    if types := config.items("layer_types", depth):
        if unknown := sorted(map(str, set(types) - set(_LAYER_TYPES))):
            raise InputError(f"layer_types: {unknown[0]} layers are not modelled")
        return [_LAYER_TYPES[name] for name in types[:depth]]
    if linear := config.part("linear_attn_config").items("kda_layers"):
        return ["recurrent" if number in linear else "full" for number in range(1, depth + 1)]
    for key, between in (("full_attention_interval", "recurrent"), ("sliding_window_pattern", "window")):
        usual = [period for start, period in _WINDOW_PERIODS.items() if config.is_type(start)]
        if period := config.number(key, default=sum(usual) if between == "window" else 0):
            return [between if number % period else "full" for number in range(1, depth + 1)]
    slides = config.values.get("use_sliding_window", True) and config.number("sliding_window", default=0)
    if not slides or slides >= config.number("max_position_embeddings") or config.items("compress_ratios"):
        return ["full"] * depth
    if "max_window_layers" not in config.values:
        if config.is_type(*_ALL_WINDOWS):
            return ["window"] * depth
        raise InputError("sliding_window: add layer_types, to say which layers see only the window")
    full = min(config.number("max_window_layers", default=0), depth)
    return ["full"] * full + ["window"] * (depth - full)


def _layer(config: Config, index: int, kind: str) -> _Layer:
    if kind == "recurrent" and config.is_type("nemotron_h"):
        return _mamba_layer(config)
    if kind == "recurrent":
        return _kda_layer(config) if "linear_attn_config" in config.values else _gdn_layer(config)
    if config.items("compress_ratios"):
        return _compressed_layer(config, index)
    if "kv_lora_rank" in config.values:
        layer = _mla_layer(config, index)
    else:
        layer = _gqa_layer(_own_heads(config, kind), index)
    if kind == "chunked":
        return _with_window(layer, config.number("attention_chunk_size"), chunked=True)
    return layer if kind == "full" else _with_window(layer, config.number("sliding_window", layer=index))


def _with_window(layer: _Layer, tokens: int, chunked: bool = False) -> _Layer:
    assert isinstance(layer.shape, Attention)
    return replace(layer, shape=replace(layer.shape, window_tokens=tokens, compression=0, chunked=chunked))


def _own_heads(config: Config, kind: str) -> Config:
    """The config as one kind of layer sees it: window and full layers may differ in their heads."""
    window = {key: config.get(f"swa_{key}") for key in _HEAD_KEYS} | config.part(
        "attention_other_setting"
    ).values
    full = {
        "head_dim": config.get("global_head_dim"),
        "num_key_value_heads": config.get("num_global_key_value_heads"),
    }
    own = {key: value for key, value in (window if kind == "window" else full).items() if value}
    return config.amended(own)


def _gqa_layer(config: Config, index: int, kv_heads: int = 0) -> _Layer:
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads_per_layer", "num_attention_heads", layer=index)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    kv_heads = kv_heads or config.number(*_KV_HEADS, default=0, layer=index) or heads
    dim = config.number("head_dim", "kv_channels", default=0) or hidden // heads or config.number("head_dim")
    value = config.number("v_head_dim", default=0) or dim
    shape = Attention(1, heads, head_dim=dim, value_dim=0 if value == dim else value, kv_heads=kv_heads)
    gates = int(bool(config.values.get("attn_output_gate") or config.values.get("attention_output_gate")))
    parameters = hidden * ((heads + kv_heads) * (dim + value) + gates * heads * value)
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


def _mla_layer(config: Config, index: int) -> _Layer:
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


def _compressed_layer(config: Config, index: int) -> _Layer:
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


def _with_indexer(config: Config, shape: Attention, owns_one: bool) -> Attention:
    return replace(
        shape,
        top_k=config.number("index_topk"),
        indexers=int(owns_one),
        index_heads=config.number("index_n_heads"),
        index_dim=config.number("index_head_dim"),
    )


def _indexer_parameters(config: Config, shape: Attention) -> int:
    hidden = config.number("hidden_size")
    queries = config.number("q_lora_rank", default=hidden) * shape.index_heads * shape.index_dim
    return shape.indexers * (queries + hidden * (shape.index_dim + shape.index_heads))


def _kda_layer(config: Config) -> _Layer:
    linear = config.part("linear_attn_config")
    heads, dim = linear.number("num_heads"), linear.number("head_dim")
    rows = max(linear.number("short_conv_kernel_size") - 1, 1)
    conv_values = 3 * heads * dim * rows
    projections = 5 if linear.values.get("use_full_rank_gate") else 4
    shape = Recurrent(1, heads, dim, dim, conv_values, mid_chunk_checkpoint=True, conv_rows=rows)
    return _Layer(shape, projections * config.number("hidden_size") * heads * dim)


def _gdn_layer(config: Config) -> _Layer:
    heads = config.number("linear_num_value_heads")
    key_dim, value_dim = config.number("linear_key_head_dim"), config.number("linear_value_head_dim")
    channels = 2 * config.number("linear_num_key_heads") * key_dim + heads * value_dim
    rows = max(config.number("linear_conv_kernel_dim") - 1, 1)
    shape = Recurrent(1, heads, key_dim, value_dim, channels * rows, conv_rows=rows)
    return _Layer(shape, config.number("hidden_size") * (channels + 2 * heads * value_dim))


def _mamba_layer(config: Config) -> _Layer:
    heads, dim, state = (
        config.number(key) for key in ("mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    )
    channels, rows = (
        heads * dim + 2 * config.number("n_groups") * state,
        max(config.number("conv_kernel") - 1, 1),
    )
    shape = Recurrent(1, heads, state, dim, channels * rows, conv_rows=rows)
    return _Layer(shape, config.number("hidden_size") * (channels + heads + 2 * heads * dim))


def _merge(layers: list[Attention]) -> tuple[Attention, ...]:
    sets: dict[Attention, Counter[str]] = {}
    for layer in layers:
        counts = sets.setdefault(replace(layer, shares_kv=0, indexers=0), Counter())
        counts.update(layers=1, shares_kv=layer.shares_kv, indexers=layer.indexers)
    return tuple(
        replace(shape, layers=counts["layers"], shares_kv=counts["shares_kv"], indexers=counts["indexers"])
        for shape, counts in sets.items()
    )


def _count_expert_layers(config: Config, depth: int) -> int:
    if types := config.items("mlp_layer_types", depth):
        return types[:depth].count("sparse")
    if isinstance(config.get("moe_layer_freq"), list):
        return sum(map(bool, config.items("moe_layer_freq", depth)[:depth]))
    if listed := config.get("moe_layers_enum") or config.get("moe_layers"):
        return min(len(listed if isinstance(listed, list) else str(listed).split(",")), depth)
    steps = "decoder_sparse_step", "moe_layer_freq", "moe_layer_interval", "interleave_moe_layer_step"
    first = config.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
    dense = first + len(config.items("mlp_only_layers"))
    return max(depth - dense, 0) // (config.number(*steps, default=0) or 1)


def _drafts(
    config: Config, last: _Layer, feed_forward: int, layer_experts: int, experts: int
) -> dict[str, Draft]:
    keys = "num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_transformer_layers", "num_mtp_layers"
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
