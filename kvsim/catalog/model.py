"""A model's shape, and the bytes of its weights and its cache: all that memory arithmetic and the roofline read."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from kvsim.util.errors import InputError
from kvsim.util.fields import Bytes, Count, Label, Number, Total, Whole, build
from kvsim.util.limits import MAX_EXPERTS, MAX_LAYERS

WeightDtype = Literal["bf16", "fp8", "nvfp4", "mxfp4", "int4", "int8", "fp32"]
KvLayout = Literal["plain", "packed", "mxfp8", "fp4"]
FamilyName = Literal["standard", "gemma-3", "deepseek-v4", "deepseek-v4.1"]

# Scales included: NVFP4 has a byte for 16 values, MXFP4 a byte for 32, and INT4 two bytes for 32.
BYTES_PER_PARAMETER = {"bf16": 2.0, "fp8": 1.0, "nvfp4": 0.5625, "mxfp4": 0.53125, "int4": 0.5625}
BYTES_PER_PARAMETER |= {"int8": 1.0, "fp32": 4.0}

USUAL_INT4_GROUP = 128  # of AWQ, GPTQ and compressed-tensors
_INT4_SCALE_BYTES = 2
_VALUE_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1}
_ROTARY_VALUES = 64  # which the packed layout keeps in BF16
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True)
class Family:
    """What related models share beyond their shapes. families.toml has the values."""

    compressions: tuple[
        Whole, ...
    ] = ()  # that a layer may have, if every layer is a window over compressed rows
    hyper_connections: bool = False  # whether every layer mixes several residual streams
    block_unit_tokens: Count = 1  # a block holds a multiple of this
    workspace_bytes: Whole = 0  # that a step needs beyond the usual, for each hidden value of its tokens
    has_replay: bool = False  # whether windows can be computed again, in place of being cached
    kv_layouts: tuple[KvLayout, ...] = ("plain", "packed")

    @property
    def is_compressed(self) -> bool:
        return bool(self.compressions)


@cache
def families() -> dict[str, Family]:
    tables = tomllib.loads(Path(__file__).with_name("families.toml").read_text("utf-8"))
    return {name: build(Family, table) for name, table in tables.items()}


@dataclass(frozen=True)
class Attention:
    """A set of equal attention layers."""

    layers: Count
    heads: Count
    head_dim: Count  # of a query or key; for MLA, before the projections are absorbed
    value_dim: Whole = 0  # 0: as head_dim
    kv_heads: Count = 1
    latent_dim: Whole = 0  # above 0: a token keeps one row this wide for all heads, on every TP rank
    window_tokens: Whole = 0  # the newest tokens, kept as they are
    compression: Whole = 1  # tokens in each row of the whole context; 0: the layers see only the window
    top_k: Whole = 0  # sparse attention: the rows that a query reads; 0: all
    shares_kv: Whole = 0  # how many of the layers read another layer's rows and keep none
    indexers: Whole = 0  # how many of the layers score the context to choose the top k
    index_heads: Whole = 0
    index_dim: Whole = 0
    index_compression: Count = 1  # rows in each index key
    index_candidates: Whole = 0  # the most keys that an indexer scores; 0: all
    chunked: bool = False  # the window does not slide: it starts at the last multiple of its length

    def __post_init__(self) -> None:
        if max(self.shares_kv, self.indexers) > self.layers:
            raise InputError("shares_kv and indexers cannot exceed layers")
        if not (self.compression or self.window_tokens):
            raise InputError("compression = 0 needs window_tokens")
        if self.chunked and self.compression:
            raise InputError("chunked needs compression = 0, and the chunk's length in window_tokens")

    @property
    def mean_window_tokens(self) -> int:
        """That a query in a long context reads."""
        return self.window_tokens // 2 if self.chunked else self.window_tokens

    @property
    def kv_layers(self) -> int:
        """The layers that keep rows of the whole context."""
        return self.layers - self.shares_kv if self.compression else 0

    @property
    def index_key_layers(self) -> int:
        return min(self.indexers, self.kv_layers)


@dataclass(frozen=True)
class Recurrent:
    """Linear-attention layers (KDA, GDN), each with a state of heads x key_dim x value_dim."""

    layers: Count
    heads: Count
    key_dim: Count
    value_dim: Count
    conv_values: Whole = 0  # BF16 values of the short convolution's state, in one layer
    mid_chunk_checkpoint: bool = False  # whether the kernel can leave a state inside a prefill chunk
    conv_rows: Count = 3  # the tokens that conv_values are of


@dataclass(frozen=True)
class Precision:
    """One checkpoint of a model."""

    experts: WeightDtype
    dense: WeightDtype
    checkpoint: Bytes | None = None  # where known; without Engram tables, drafts and encoders
    kv_dtype: Literal["fp8"] | None = None  # where the checkpoint asks the engines for it
    int4_group: Count = 32  # the values that share a scale

    def parameter_bytes(self, dtype: str) -> float:
        return 0.5 + _INT4_SCALE_BYTES / self.int4_group if dtype == "int4" else BYTES_PER_PARAMETER[dtype]

    @property
    def draft_experts(self) -> WeightDtype:
        """NVIDIA's quantiser leaves a model's own drafter as it is."""
        return "bf16" if self.experts == "nvfp4" else self.experts


@dataclass(frozen=True)
class Draft:
    """A drafter for speculative decoding."""

    method: Literal["mtp", "eagle3", "dspark", "dflash"]
    layers: Count = 1
    dense_parameters: Total = 0
    expert_parameters: Total = 0
    attention: Attention | None = None  # its layers, if they keep KV
    acceptance: tuple[Number, ...] = ()  # tokens a step, for 1, 2, ... draft tokens
    acceptance_without_thinking: tuple[Number, ...] = ()

    @property
    def is_parallel(self) -> bool:
        """Whether one pass drafts all tokens, where MTP and EAGLE take a pass for each."""
        return self.method in ("dspark", "dflash")


@dataclass(frozen=True)
class Model:
    name: Label
    hidden_size: Count
    vocabulary: Count
    context_tokens: Count
    attention: tuple[Attention, ...]
    dense_parameters: Total  # all that every token passes through, with the output head
    precisions: dict[str, Precision]  # the first is the default
    expert_parameters: Total = 0  # all routed experts of all layers
    experts: Whole = 0  # in one layer
    experts_per_token: Whole = 0
    expert_layers: Whole = 0
    expert_width: Whole = 0  # of one expert's hidden layer
    replicated_parameters: Total = 0  # the dense ones that TP does not split: routers, low-rank projections
    encoder_parameters: Total = 0  # of images and sound, in BF16; loaded, but no text passes through them
    rotary_values: Total = 0  # in the tables of positions, which every GPU keeps
    recurrent: Recurrent | None = None
    plain_layers: Whole = 0  # with neither attention nor recurrence
    tied_embeddings: bool = False  # whether the output head is the embedding
    family: FamilyName = "standard"  # picks its `traits`, and any cache layout that engines have for it alone
    prefill_layers: Whole = 0  # under decoder replay, the layers that see every prompt token; 0: all
    engram: Bytes = 0  # lookup tables, on the GPUs or in DRAM
    drafts: dict[str, Draft] = field(default_factory=dict)  # the first is the default
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    estimated: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not (self.only_window_tokens or any(layers.kv_layers for layers in self.attention)):
            raise InputError(
                "attention: some layer must keep the whole context, or else all a sliding window; no other kind is "
                "modelled"
            )
        if not (self.precisions and self.dense_parameters):
            raise InputError("a model needs dense_parameters and one entry in precisions")
        routes = 0 < self.experts_per_token <= self.experts and self.expert_layers
        if (self.experts or self.expert_parameters) and not routes:
            raise InputError("experts need expert_layers, and experts_per_token up to experts")
        if self.experts > MAX_EXPERTS or self.layers > MAX_LAYERS:
            raise InputError(f"the limits are {MAX_LAYERS:,} layers and {MAX_EXPERTS:,} experts")
        if (ratios := self.traits.compressions) and not all(
            each.latent_dim and each.window_tokens and each.compression in ratios for each in self.attention
        ):
            raise InputError(
                f"a {self.family} layer has a latent row, a window, and a compression in {ratios}"
            )

    @property
    def traits(self) -> Family:
        return families()[self.family]

    @property
    def layers(self) -> int:
        recurrent = self.recurrent.layers if self.recurrent else 0
        return sum(each.layers for each in self.attention) + recurrent + self.plain_layers

    @property
    def only_window_tokens(self) -> int:
        """The shortest window, if every layer has a plain sliding one. Else 0."""
        slides = all(not (each.compression or each.chunked or each.shares_kv) for each in self.attention)
        is_plain = slides and not (self.recurrent or self.traits.is_compressed)
        return min((each.window_tokens for each in self.attention), default=0) * is_plain

    @property
    def has_sparse_latent(self) -> bool:
        return any(layers.top_k and layers.latent_dim for layers in self.attention)

    @property
    def distinct_kv_heads(self) -> int:
        """A latent row serves all heads, so it counts as one."""
        return max(1 if layers.latent_dim else layers.kv_heads for layers in self.attention)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden_size

    @property
    def parameters(self) -> int:
        return (
            self.dense_parameters
            + self.expert_parameters
            + self.embedding_parameters * (not self.tied_embeddings)
        )

    @property
    def active_parameters(self) -> int:
        return self.dense_parameters + self.expert_parameters * self.experts_per_token // (self.experts or 1)

    def expert_bytes(self, precision: Precision) -> int:
        return round(self.expert_parameters * precision.parameter_bytes(precision.experts))

    def dense_bytes(self, precision: Precision) -> int:
        """All but the routed experts, with both the embedding and the output head, even where they are one."""
        table_bytes = self.embedding_bytes(precision)
        if precision.checkpoint:
            return (
                max(precision.checkpoint - self.expert_bytes(precision), 0)
                + self.tied_embeddings * table_bytes
            )
        body = max(self.dense_parameters - self.embedding_parameters, 0)
        return round(body * precision.parameter_bytes(precision.dense)) + 2 * table_bytes

    @property
    def sparse_attention(self) -> Attention | None:
        """The first layers that attend to a top k."""
        return next((layers for layers in self.attention if layers.top_k), None)

    def embedding_bytes(self, precision: Precision) -> int:
        """Quantisers leave the embedding and the output head alone."""
        return self.embedding_parameters * (4 if precision.dense == "fp32" else 2)


@dataclass(frozen=True)
class CacheFormat:
    """The bytes of a cached row or state. Each figure is for one layer on one GPU."""

    kv_dtype: str = "bf16"
    layout: KvLayout = "plain"  # of FP8 latent rows
    index_dtype: str = "fp8"
    state_dtype: str = "fp32"

    def row_bytes(self, attention: Attention, tp: int) -> int:
        """A row of the whole context: one token, or as many as the layer compresses into one."""
        return self._row_bytes(attention, tp, self.layout)

    def window_row_bytes(self, attention: Attention, tp: int) -> int:
        return self._row_bytes(attention, tp, "mxfp8" if self.layout == "fp4" else self.layout)

    def index_key_bytes(self, attention: Attention) -> int:
        if not attention.latent_dim:
            return attention.index_dim * _VALUE_BYTES[self.kv_dtype]
        return attention.index_dim // (2 if self.index_dtype == "fp4" else 1) + _INDEX_SCALE_BYTES

    def state_bytes(self, recurrent: Recurrent, tp: int) -> int:
        matrices = recurrent.heads * recurrent.key_dim * recurrent.value_dim
        return (matrices * _VALUE_BYTES[self.state_dtype] + 2 * recurrent.conv_values) // tp

    def token_bytes(self, attention: Attention, tp: int) -> float:
        """What one more token of context adds to all the layers of the set, index keys included."""
        keys = attention.index_key_layers * self.index_key_bytes(attention) / attention.index_compression
        return (attention.kv_layers * self.row_bytes(attention, tp) + keys) / (attention.compression or 1)

    def _row_bytes(self, attention: Attention, tp: int, layout: KvLayout) -> int:
        width = attention.latent_dim
        if not width:
            head_values = attention.head_dim + (attention.value_dim or attention.head_dim)
            return -(-attention.kv_heads // tp) * head_values * _VALUE_BYTES[self.kv_dtype]
        if self.kv_dtype != "fp8" or layout == "plain":
            return width * _VALUE_BYTES[self.kv_dtype]
        if layout == "packed":
            # DeepSeek-V4's rows have 8 bytes of scales; those of sparse MLA have 16.
            return width + _ROTARY_VALUES + (8 if attention.window_tokens else 16)
        return width + width // 32 if layout == "mxfp8" else width // 2 + width // 16
