"""The step-time model: each operation's FLOPs and bytes against a GPU's peaks, and the delays of each layer."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import (
    BYTES_PER_PARAMETER,
    Attention,
    CacheFormat,
    Draft,
    Model,
    Precision,
    Recurrent,
)
from kvsim.spec import Parallelism, StepCosts, Vector
from kvsim.timing.coefficients import Coefficients

ACTIVATION_BYTES = 2
DISPATCH_BYTES = 3  # for each value of a token that visits an expert: FP8 out, BF16 back
ALL_REDUCE_GROWTH = 0.15  # of its delay, for each doubling of TP beyond two GPUs
_TABLE_TOKENS = (0, *sorted({round(2 ** (half / 2)) for half in range(29)}))
_US = 1e-6
_SCORE_BYTES = 8  # an indexer writes each FP32 score, and the top-k reads it back
_STATE_FLOPS = 8  # for each value of a recurrent state and each token: decay, read, correct, write

Phase = Literal["prefill", "decode"]


class Layout(NamedTuple):
    """How one worker runs the model."""

    precision: Precision
    cache: CacheFormat
    parallelism: Parallelism
    draft: Draft | None = None
    draft_tokens: int = 0
    decoder_replay: bool = False
    front_end: Literal["python", "rust"] = "python"
    prompt_tokens: int | None = None  # where all prompts are about this long


def step_costs(model: Model, gpu: Gpu, layout: Layout, coefficients: Coefficients) -> StepCosts:
    roofline = _Roofline(model, gpu, layout, coefficients)
    token, chunk = roofline.prefill_attention()
    request = roofline.decode_attention()
    step_s, weights_s = roofline.delays_s(), roofline.weights_s()
    verified = (1 + layout.draft_tokens) * coefficients["decode_slowdown"]
    return StepCosts(
        step_s=step_s,
        prefill_step_s=model.layers * coefficients["prefill_layer_us"] * _US,
        launch_s=roofline.launch_s(),
        weights_s=tuple(weights_s.tolist()),
        weights_tokens=_TABLE_TOKENS,
        shared_prefill_token_s=roofline.expert_token_s * roofline.prefill_share,
        shared_decode_request_s=roofline.expert_token_s * verified,
        prefill_token_s=roofline.own_token_s * roofline.prefill_share + token.fixed_s,
        prefill_chunk_s=roofline.prefill_chunk_s() + chunk.fixed_s,
        prefill_context_s=chunk.context_s,
        prefill_pair_s=token.context_s,
        decode_request_s=roofline.decode_request_s() + request.fixed_s,
        decode_context_s=request.context_s,
        front_end_s=coefficients["front_end_ms"] / 1e3
        + coefficients["front_end_steps"] * (step_s + weights_s[1]),
        front_end_token_s=coefficients[f"{layout.front_end}_token_us"] * _US,
    )


def arithmetic_format(gpu: Gpu, dtype: str) -> str:
    """A format that the GPU cannot multiply is widened to BF16."""
    if gpu.flops_per_s(dtype) <= gpu.flops_per_s("bf16"):
        return "bf16"
    return "fp8" if dtype == "int8" else dtype


def dense_coefficient(gpu: Gpu, dtype: str) -> str:
    name = arithmetic_format(gpu, dtype)
    return "dense_fp4" if name.endswith("fp4") else f"dense_{name}"


@dataclass(frozen=True)
class AttentionTime:
    """Seconds for one request's pass over some layers."""

    fixed_s: float = 0.0  # whatever the context
    context_s: float = 0.0  # for each token of context

    def __add__(self, other: "AttentionTime") -> "AttentionTime":
        return AttentionTime(self.fixed_s + other.fixed_s, self.context_s + other.context_s)


def kernel_of(layers: Attention) -> str:
    """A latent window is gathered by the same kernel as a top-k."""
    if layers.top_k or (layers.latent_dim and layers.window_tokens):
        return "sparse"
    return "mla" if layers.latent_dim else "gqa"


class AttentionRoofline(NamedTuple):
    """What attention costs one GPU, for each kind of layer.

    Every cost is the longer of its arithmetic and its memory traffic, over the share of the peak that its kernel
    reaches. The work that a window or a top-k bounds is charged in full to each token, unless contexts are known
    to be shorter.
    """

    gpu: Gpu
    cache: CacheFormat
    coefficients: Coefficients
    tp: int = 1
    dcp: int = 1
    indexer_ranks: int = 1  # GPUs that share out the queries; plain TP repeats the indexer on each
    prompt_tokens: int | None = None  # where all prompts are about this long

    def decode(self, layers: Attention, queries: int) -> AttentionTime:
        """`queries` tokens of one request, which read its dense rows together."""
        query_s = self._pair_s(layers, absorbed=True)
        row_s = max(queries * query_s, self._row_s(layers))
        window_s = max(queries * query_s, self._read_s(self.cache.window_row_bytes(layers, self.tp)))
        key_s = max(queries * self._score_s(layers), self._key_s(layers)) / self.dcp
        return self._total(layers, "decode", queries, window_s, row_s, key_s)

    def prefill_token(self, layers: Attention) -> AttentionTime:
        """One token of a chunk long enough to be bound by arithmetic."""
        pair_s = self._pair_s(layers, absorbed=not _expands(layers))
        return self._total(layers, "prefill", 1, pair_s, pair_s, self._score_s(layers) / self.indexer_ranks)

    def prefill_context_s(self, layers: Attention) -> float:
        """For each token before a chunk: reading it once, and expanding it from its latent."""
        row_s = self._row_s(layers)
        if _expands(layers):
            width = layers.head_dim + (layers.value_dim or layers.head_dim)
            row_s += 2 * layers.latent_dim * width * layers.heads / self.tp / self.gpu.flops_per_s("bf16")
        return self._total(layers, "prefill", 0, 0.0, row_s, self._key_s(layers) / self.dcp).context_s

    def recurrent_token_s(self, layers: Recurrent) -> float:
        values = layers.layers * layers.heads * layers.key_dim * layers.value_dim
        peak_s = _STATE_FLOPS * values / self.tp / self.gpu.flops_per_s("bf16")
        return peak_s / self.coefficients["recurrent_prefill"]

    def state_copy_s(self, layers: Recurrent) -> float:
        """Reading, or writing, one request's states."""
        peak_s = layers.layers * self._read_s(self.cache.state_bytes(layers, self.tp))
        return peak_s / self.coefficients["recurrent_decode"]

    def _total(
        self, layers: Attention, phase: Phase, queries: int, window_s: float, row_s: float, key_s: float
    ) -> AttentionTime:
        passes = layers.layers / self.coefficients[f"{kernel_of(layers)}_{phase}"]
        fixed_s = passes * self._reached(layers.mean_window_tokens, 1, phase) * window_s
        if not layers.compression:
            return AttentionTime(fixed_s)
        if not layers.top_k:
            return AttentionTime(fixed_s, passes * row_s / layers.compression)
        # Each query gathers rows of its own, so no read is shared.
        gather_s = max(self._pair_s(layers, absorbed=True), self._row_s(layers))
        fixed_s += passes * queries * self._reached(layers.top_k, layers.compression, phase) * gather_s
        keys_s = layers.indexers * key_s / self.coefficients[f"indexer_{phase}"]
        compression = layers.compression * layers.index_compression
        if layers.index_candidates:
            return AttentionTime(
                fixed_s + self._reached(layers.index_candidates, compression, phase) * keys_s
            )
        return AttentionTime(fixed_s, keys_s / compression)

    def _reached(self, most_rows: int, compression: int, phase: Phase) -> float:
        """The rows that a query reads on average, where it reads no more than `most_rows`."""
        if self.prompt_tokens is None:
            return most_rows
        rows = self.prompt_tokens / compression
        last = min(rows, most_rows)
        return last if phase == "decode" else last * (1 - last / rows / 2)

    def _pair_s(self, layers: Attention, absorbed: bool) -> float:
        """One query against one row, over this GPU's heads."""
        width = layers.head_dim + (layers.value_dim or layers.head_dim)
        if absorbed and layers.latent_dim:
            width = 2 * layers.latent_dim
        heads = layers.heads / self.tp
        if kernel_of(layers) == "sparse":
            heads = max(heads, self.coefficients["sparse_heads"] if layers.latent_dim else 0)
        elif self.cache.kv_dtype == "fp8" and self.gpu.fp8_tflops:
            heads *= self.coefficients["fp8_attention"]
        return 2 * (width + self.coefficients["softmax_width"]) * heads / self.gpu.flops_per_s("bf16")

    def _score_s(self, layers: Attention) -> float:
        flops = 2 * layers.index_heads * layers.index_dim
        is_fp4 = self.cache.index_dtype == "fp4" and self.gpu.fp4_tflops
        return flops / self.gpu.flops_per_s("mxfp4" if is_fp4 else "fp8") + self._read_s(_SCORE_BYTES)

    def _row_s(self, layers: Attention) -> float:
        return self._read_s(self.cache.row_bytes(layers, self.tp)) / self.dcp

    def _key_s(self, layers: Attention) -> float:
        return self._read_s(self.cache.index_key_bytes(layers))

    def _read_s(self, size_bytes: float) -> float:
        return size_bytes / self.gpu.memory_bandwidth


def _expands(layers: Attention) -> bool:
    """Dense MLA prefills on full keys and values, which are narrower than the latent."""
    return layers.latent_dim > layers.head_dim and not layers.top_k


class _Roofline:
    """Seconds of one GPU."""

    def __init__(self, model: Model, gpu: Gpu, layout: Layout, coefficients: Coefficients) -> None:
        self.model, self.gpu, self.layout, self.coefficients = model, gpu, layout, coefficients
        parallelism = layout.parallelism
        self.attention = AttentionRoofline(
            gpu,
            layout.cache,
            coefficients,
            parallelism.tp,
            parallelism.dcp,
            parallelism.prefill_cp,
            layout.prompt_tokens,
        )
        self.draft = layout.draft if layout.draft_tokens else None
        self.draft_passes = 1 if self.draft and self.draft.is_parallel else layout.draft_tokens
        self.prefill_layers = (model.prefill_layers if layout.decoder_replay else 0) or model.layers
        self.prefill_share = self.prefill_layers / model.layers
        self.replayed_tokens = max(layers.window_tokens for layers in model.attention)
        self.hyper_layers = model.layers * model.traits.hyper_connections
        self.latent_layers = sum(each.layers for each in model.attention if each.latent_dim)
        self.recurrent_layers = model.recurrent.layers if model.recurrent else 0
        self.pass_s = model.hidden_size * ACTIVATION_BYTES / gpu.memory_bandwidth
        # Blom's expected maximum of `ep` normal draws, times the relative spread of a sum over one GPU's experts.
        busiest = NormalDist().inv_cdf((parallelism.ep - 0.375) / (parallelism.ep + 0.25))
        self.excess = busiest * math.sqrt(parallelism.ep / (model.experts or 1))

        body = max(model.dense_parameters - model.embedding_parameters, 1)
        repeated = coefficients["replication"] * min(model.replicated_parameters / body, 1)
        self.body_share = repeated + (1 - repeated) / parallelism.tp  # that one GPU holds
        self.body_token_s = self._dense_s(body * self.body_share, layout.precision.dense)
        self.head_token_s = self._dense_s(model.embedding_parameters / parallelism.tp, "bf16")
        self.expert_products_s, moves_s = self._experts_s() if model.experts else (0.0, 0.0)
        self.expert_token_s = self.expert_products_s + moves_s
        passes = (
            model.layers * coefficients["activation_passes"]
            + self.hyper_layers * coefficients["hyper_passes"]
        )
        # All that a token costs its own rank, apart from attention and the output head.
        self.own_token_s = self.body_token_s + passes * self.pass_s + self._collectives_s()

    def delays_s(self) -> float:
        """What a step takes however little it does. A drafter's layers count as average ones of the model."""
        model, layout, coefficients = self.model, self.layout, self.coefficients
        parallelism = layout.parallelism
        counts = {
            "layer_us": model.layers,
            "experts_layer_us": model.expert_layers,
            "quantised_layer_us": model.layers
            * (arithmetic_format(self.gpu, layout.precision.dense) != "bf16"),
            "fp8_experts_layer_us": model.expert_layers
            * (arithmetic_format(self.gpu, layout.precision.experts) == "fp8"),
            "latent_layer_us": self.latent_layers,
            "indexer_layer_us": sum(each.indexers for each in model.attention),
            "hyper_layer_us": self.hyper_layers,
            "recurrent_layer_us": self.recurrent_layers,
            "all_reduce_us": 2
            * model.layers
            * (parallelism.tp > 1)
            * (1 + ALL_REDUCE_GROWTH * math.log2(parallelism.tp / 2)),
            "exchange_us": model.expert_layers * (parallelism.dp > 1),
            "context_exchange_us": model.layers * (parallelism.dcp > 1),
            "network_us": model.layers * (parallelism.gpus_per_worker > self.gpu.scale_up_gpus),
        }
        total_us = sum(count * coefficients[name] for name, count in counts.items() if count)
        if self.draft:
            pass_us = total_us * self.draft.layers / model.layers + coefficients["draft_pass_us"]
            total_us += self.draft_passes * pass_us
        return (total_us + coefficients["step_us"]) * _US

    def launch_s(self) -> float:
        """A step with prefill runs outside the captured graphs, so the host launches its kernels one by one."""
        counts = {
            "launch_layer_us": self.model.layers,
            "launch_experts_us": self.model.expert_layers,
            "launch_latent_us": self.latent_layers,
            "launch_recurrent_us": self.recurrent_layers,
        }
        return sum(count * self.coefficients[name] for name, count in counts.items()) * _US

    def weights_s(self) -> Vector:
        """For each of `_TABLE_TOKENS` in a step: the reads of weights that its arithmetic does not hide."""
        model, layout, coefficients = self.model, self.layout, self.coefficients
        parallelism = layout.parallelism
        precision, tokens = layout.precision, np.array(_TABLE_TOKENS)
        head_bytes = model.embedding_bytes(precision)
        # The embedding is only looked up.
        dense_bytes = max(model.dense_bytes(precision) - 2 * head_bytes, 0) * self.body_share
        dense_bytes += head_bytes / parallelism.tp
        expert_bytes = float(model.expert_bytes(precision))
        if self.draft:
            draft_bytes = self.draft.dense_parameters * BYTES_PER_PARAMETER[precision.dense]
            dense_bytes += self.draft_passes * (draft_bytes + head_bytes) / parallelism.tp
            expert_bytes += self.draft.expert_parameters * BYTES_PER_PARAMETER[precision.draft_experts]
        read_s = dense_bytes / self.gpu.memory_bandwidth / coefficients["dense_read"]
        total_s = self._exposed_s(read_s, tokens / parallelism.dp * self.body_token_s)
        if model.experts:
            gpu_bytes = expert_bytes / parallelism.gpus_per_worker
            all_s = gpu_bytes / self.gpu.memory_bandwidth / coefficients["expert_read"]
            drafts = layout.draft_tokens
            distinct = tokens * (1 + drafts * coefficients["draft_novelty"]) / (1 + drafts)
            total_s += self._exposed_s(all_s * self._touched(distinct), tokens * self.expert_products_s)
        return total_s

    def prefill_chunk_s(self) -> float:
        """The output head, and under decoder replay the upper layers."""
        skipped_s = (1 - self.prefill_share) * (self.own_token_s + self.expert_token_s)
        return self.head_token_s + self.replayed_tokens * skipped_s

    def prefill_attention(self) -> tuple[AttentionTime, AttentionTime]:
        """For each token of a chunk, and for the chunk as a whole."""
        model, replayed = self.model, self.replayed_tokens
        token = chunk = AttentionTime()
        if model.recurrent:
            token += AttentionTime(self.attention.recurrent_token_s(model.recurrent))
            chunk += AttentionTime(2 * self.attention.state_copy_s(model.recurrent))
        depths = accumulate((layers.layers for layers in model.attention), initial=0)
        for layers, depth in zip(model.attention, depths, strict=False):
            time = self.attention.prefill_token(layers)
            chunk += AttentionTime(0.0, self.attention.prefill_context_s(layers))
            if depth < self.prefill_layers:
                token += time
            else:
                chunk += AttentionTime(replayed * time.fixed_s, replayed * time.context_s)
        return token, chunk

    def decode_request_s(self) -> float:
        """A rank's own time for one request in one step, apart from attention: drafting and verifying."""
        layout, coefficients = self.layout, self.coefficients
        verified = 1 + layout.draft_tokens
        products_s = verified * (self.body_token_s + self.head_token_s)
        if self.draft:
            body_s = self._dense_s(
                self.draft.dense_parameters / layout.parallelism.tp, layout.precision.dense
            )
            products_s += layout.draft_tokens * (body_s + self.head_token_s)
        moves_s = (self.own_token_s - self.body_token_s) * coefficients["decode_slowdown"]
        return products_s * coefficients["dense_decode_slowdown"] + verified * (
            moves_s + coefficients["request_us"] * _US
        )

    def decode_attention(self) -> AttentionTime:
        model, drafts = self.model, self.layout.draft_tokens
        request = sum(
            (self.attention.decode(layers, 1 + drafts) for layers in model.attention), AttentionTime()
        )
        if model.recurrent:  # one read, and a state written for each token that may be the last accepted
            request += AttentionTime((2 + drafts) * self.attention.state_copy_s(model.recurrent))
        if self.draft:
            one_pass = self.attention.decode(self._draft_layers(self.draft), drafts // self.draft_passes)
            request = sum([one_pass] * self.draft_passes, request)
        return request

    def _draft_layers(self, draft: Draft) -> Attention:
        last = self.model.attention[-1]
        indexers = draft.layers if last.indexers else 0
        return draft.attention or replace(last, layers=draft.layers, shares_kv=0, indexers=indexers)

    def _dense_s(self, parameters: float, dtype: str) -> float:
        return (
            2
            * parameters
            / self.gpu.flops_per_s(dtype)
            / self.coefficients[dense_coefficient(self.gpu, dtype)]
        )

    def _exposed_s(self, read_s: Vector | float, products_s: Vector) -> Vector:
        return read_s - self.coefficients["overlap"] * (read_s + products_s - np.hypot(read_s, products_s))

    def _experts_s(self) -> tuple[float, float]:
        """A token's products and moves on the busiest GPU. TP splits the products, but not the moves."""
        model, layout, coefficients = self.model, self.layout, self.coefficients
        dtype = layout.precision.experts
        products_s = 2 * (model.active_parameters - model.dense_parameters) / self.gpu.flops_per_s(dtype)
        products_s /= (
            layout.parallelism.gpus_per_worker * coefficients[f"experts_{arithmetic_format(self.gpu, dtype)}"]
        )
        visits = model.expert_layers * model.experts_per_token / layout.parallelism.ep
        load = 1 + coefficients["expert_imbalance"] * self.excess / math.sqrt(
            coefficients["routing_evenness"]
        )
        return load * products_s, load * visits * coefficients["expert_passes"] * self.pass_s

    def _touched(self, tokens: Vector) -> Vector:
        """The share of its experts that the busiest GPU reads."""
        one_token, evenness = (
            self.model.experts_per_token / self.model.experts,
            self.coefficients["routing_evenness"],
        )
        untouched = (1 - one_token) * (1 + np.maximum(tokens - 1, 0) * one_token / evenness) ** -evenness
        touched = np.minimum(1 - untouched + self.excess * np.sqrt(untouched * (1 - untouched)), 1.0)
        return touched * (tokens > 0)

    def _collectives_s(self) -> float:
        """For each token: two all-reduces a layer under TP, and the trip to its experts under DP."""
        model, gpu, layout = self.model, self.gpu, self.layout
        parallelism = layout.parallelism
        total_s = 0.0
        if parallelism.tp > 1:
            link = gpu.scale_up_bandwidth
            if parallelism.tp > gpu.scale_up_gpus:  # a node reduces first, then uses all its network cards
                link = min(link, gpu.network_bandwidth * gpu.scale_up_gpus)
            ring_bytes = 2 * (parallelism.tp - 1) / parallelism.tp * model.hidden_size * ACTIVATION_BYTES
            total_s += 2 * model.layers * ring_bytes / link / self.coefficients["all_reduce_link"]
        if parallelism.dp > 1:
            gpus = parallelism.gpus_per_worker
            visits = min(model.experts_per_token, gpus - 1) if parallelism.ep > 1 else parallelism.dp - 1
            link = gpu.network_bandwidth if gpus > gpu.scale_up_gpus else gpu.scale_up_bandwidth
            moved_bytes = model.expert_layers * visits * model.hidden_size * DISPATCH_BYTES / parallelism.tp
            total_s += moved_bytes / link / self.coefficients["exchange_link"]
        return total_s
