"""The step-time model: FLOPs and bytes against a GPU's peaks, each part scaled by one efficiency."""

import functools
import math
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import NormalDist

import numpy as np

from kvsim.catalog._cache_format import CacheFormat
from kvsim.catalog._gpu import Gpu
from kvsim.catalog._model import BYTES_PER_PARAMETER, Attention, Draft, Model, Precision
from kvsim.simulation._efficiencies import Efficiencies
from kvsim.simulation._roofline_attention import AttentionRoofline, AttentionTime
from kvsim.simulation._step_costs import StepCosts
from kvsim_kernels._jit import Floats

FRONT_END_S = 0.02  # HTTP, routing and the hand-over between processes, whatever the prompt
_ACTIVATION_BYTES = 2
_ACTIVATION_PASSES = 20  # over a token's hidden vector in each layer: norms, residuals, casts, routing
_DISPATCH_BYTES = 3  # for each value of a token that visits an expert: FP8 out, BF16 back
_ROUTING_EVENNESS = 1.0  # the shape of the gamma distribution of the experts' popularity; 1 is exponential
_ALL_EXPERTS = 0.98  # the share of experts touched at which the table of weight reads ends

# What a layer's collectives add to its fixed delay, as shares of it.
_ALL_REDUCE_HOP = 0.05  # for each doubling of TP
_EXPERT_EXCHANGE = 0.3  # DP attention: dispatch and combine
_CONTEXT_EXCHANGE = 0.15  # DCP: gathering queries and merging partial results
_BETWEEN_NODES = 0.5


@dataclass(frozen=True)
class Layout:
    """How one worker runs the model."""

    precision: Precision
    cache: CacheFormat
    tp: int = 1
    dp: int = 1
    dcp: int = 1
    ep: int = 1
    prefill_cp: int = 1
    draft: Draft | None = None
    draft_tokens: int = 0
    decoder_replay: bool = False

    @property
    def gpus(self) -> int:
        return self.tp * self.dp


def step_costs(model: Model, gpu: Gpu, layout: Layout, efficiencies: Efficiencies) -> StepCosts:
    roofline = _Roofline(model, gpu, layout)
    token, chunk = roofline.prefill_attention()
    request = roofline.decode_attention()
    prefill_query_s = token.fixed_s / efficiencies.prefill_attention
    decode_query_s = request.fixed_s / efficiencies.decode_attention
    prefill_scale = roofline.prefill_share / efficiencies.prefill_tokens
    return StepCosts(
        step_s=roofline.serial_layers() * efficiencies.layer_us * 1e-6,
        prefill_step_s=model.layers * efficiencies.prefill_layer_us * 1e-6,
        weights_s=tuple((roofline.weight_reads_s() / efficiencies.weight_read).tolist()),
        shared_prefill_token_s=roofline.expert_token_s * prefill_scale,
        shared_decode_request_s=(1 + layout.draft_tokens)
        * roofline.expert_token_s
        / efficiencies.decode_tokens,
        prefill_token_s=roofline.own_token_s * prefill_scale + prefill_query_s,
        prefill_chunk_s=(roofline.prefill_chunk_s() + chunk.fixed_s) / efficiencies.prefill_tokens,
        prefill_context_s=chunk.context_s / efficiencies.prefill_attention,
        prefill_pair_s=token.context_s / efficiencies.prefill_attention,
        decode_request_s=roofline.decode_request_s() / efficiencies.decode_tokens + decode_query_s,
        decode_context_s=request.context_s / efficiencies.decode_attention,
        prefill_query_s=prefill_query_s,
        decode_query_s=decode_query_s,
        front_end_s=FRONT_END_S,
        front_end_token_s=efficiencies.front_end_us * 1e-6,
    )


class _Roofline:
    """Seconds of one GPU at its peaks."""

    def __init__(self, model: Model, gpu: Gpu, layout: Layout) -> None:
        self.model, self.gpu, self.layout = model, gpu, layout
        self.attention = AttentionRoofline(gpu, layout.cache, layout.tp, layout.dcp, layout.prefill_cp)
        self.draft = layout.draft if layout.draft_tokens else None
        self.draft_passes = 1 if self.draft and self.draft.is_parallel else layout.draft_tokens
        self.prefill_layers = (model.prefill_layers if layout.decoder_replay else 0) or model.layers
        self.prefill_share = self.prefill_layers / model.layers
        self.replayed_tokens = max(layers.window_tokens for layers in model.attention)

        routed = model.active_parameters - model.dense_parameters
        self.expert_token_s = 2 * routed / layout.gpus / gpu.flops_per_s(layout.precision.experts)
        self.head_token_s = 2 * model.embedding_parameters / layout.tp / gpu.flops_per_s("bf16")
        activations = _ACTIVATION_PASSES * model.hidden_size * _ACTIVATION_BYTES / gpu.memory_bandwidth
        # All that a token costs its own rank, apart from attention and the output head.
        self.own_token_s = self._dense_s(max(model.dense_parameters - model.embedding_parameters, 0))
        self.own_token_s += model.layers * activations + self._collectives_s()

    def serial_layers(self) -> float:
        """The fixed delays of a step, in units of one layer's on a single GPU."""
        layout = self.layout
        layers = self.model.layers
        if self.draft:
            layers += self.draft_passes * (self.draft.layers + 1)  # the 1 is its head and sampling
        return layers * (
            1
            + _ALL_REDUCE_HOP * math.log2(layout.tp)
            + _EXPERT_EXCHANGE * (layout.dp > 1 and self.model.experts > 0)
            + _CONTEXT_EXCHANGE * (layout.dcp > 1)
            + _BETWEEN_NODES * (layout.gpus > self.gpu.scale_up_gpus)
        )

    def weight_reads_s(self) -> Floats:
        """By the tokens in a step: the dense weights, and the experts that those tokens touch."""
        model, precision = self.model, self.layout.precision
        head_bytes = model.embedding_parameters * BYTES_PER_PARAMETER["bf16"]
        dense_bytes = max(model.dense_bytes(precision) - head_bytes, 0)  # the embedding is only looked up
        expert_bytes = float(model.expert_bytes(precision))
        if self.draft:
            draft_bytes = self.draft.dense_parameters * BYTES_PER_PARAMETER[precision.dense]
            dense_bytes += self.draft_passes * (draft_bytes + head_bytes)
            expert_bytes += self.draft.expert_parameters * BYTES_PER_PARAMETER[precision.experts]
        shares = (
            _expert_shares(model.experts, model.experts_per_token, self.layout.ep)
            if model.expert_parameters
            else np.zeros(1)
        )
        return (
            dense_bytes / self.layout.tp + shares * expert_bytes / self.layout.gpus
        ) / self.gpu.memory_bandwidth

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
        drafts = self.layout.draft_tokens
        draft_token_s = self._dense_s(self.draft.dense_parameters) + self.head_token_s if self.draft else 0.0
        return (1 + drafts) * (self.own_token_s + self.head_token_s) + drafts * draft_token_s

    def decode_attention(self) -> AttentionTime:
        model, drafts = self.model, self.layout.draft_tokens
        request = sum(
            (self.attention.decode(layers, 1 + drafts) for layers in model.attention), AttentionTime()
        )
        if model.recurrent:  # one read, and a state written for each token that may be the last accepted
            request += AttentionTime((2 + drafts) * self.attention.state_copy_s(model.recurrent))
        if self.draft:
            for _ in range(self.draft_passes):
                request += self.attention.decode(self._draft_layers(self.draft), drafts // self.draft_passes)
        return request

    def _draft_layers(self, draft: Draft) -> Attention:
        last = self.model.attention[-1]
        indexers = draft.layers if last.indexers else 0
        return draft.attention or replace(last, layers=draft.layers, shares_kv=0, indexers=indexers)

    def _dense_s(self, parameters: int) -> float:
        return 2 * parameters / self.layout.tp / self.gpu.flops_per_s(self.layout.precision.dense)

    def _collectives_s(self) -> float:
        """For each token: two all-reduces a layer under TP, and the trip to its experts under DP."""
        model, gpu, layout = self.model, self.gpu, self.layout
        link = gpu.scale_up_bandwidth
        if layout.tp > gpu.scale_up_gpus:  # a node reduces first, then uses all its network cards
            link = min(link, gpu.network_bandwidth * gpu.scale_up_gpus)
        ring_bytes = 2 * (layout.tp - 1) / layout.tp * model.hidden_size * _ACTIVATION_BYTES
        total_s = 2 * model.layers * ring_bytes / link
        if layout.dp > 1:
            visits = min(model.experts_per_token, layout.gpus - 1) if layout.ep > 1 else layout.dp - 1
            link = gpu.network_bandwidth if layout.gpus > gpu.scale_up_gpus else gpu.scale_up_bandwidth
            total_s += model.expert_layers * visits * model.hidden_size * _DISPATCH_BYTES / layout.tp / link
        return total_s


@functools.lru_cache(maxsize=64)
def _expert_shares(experts: int, experts_per_token: int, ep: int) -> Floats:
    """The share of its experts that the busiest GPU reads for 0, 1, 2, ... tokens."""
    # Blom's expected maximum of `ep` normal draws, over the binomial spread of a GPU's own experts.
    spread = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25)) * math.sqrt(ep / experts)
    shares, one_token = [0.0], experts_per_token / experts
    while shares[-1] < _ALL_EXPERTS:
        visits = (len(shares) - 1) * one_token
        untouched = (1 - one_token) * (1 + visits / _ROUTING_EVENNESS) ** -_ROUTING_EVENNESS
        shares.append(min(1 - untouched + spread * math.sqrt(untouched * (1 - untouched)), 1.0))
    return np.array(shares)
