"""The coefficients between a GPU's peaks and an engine's real step time. See docs/reference/timing.md."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kvsim.spec import Vector

Coefficients = Mapping[str, float]


class Coefficient(NamedTuple):
    """`guess` and `deviation`, on a log scale, are the prior of the fit. With no deviation it is not fitted."""

    part: str | None  # of the `PARTS`, which a build's correction scales
    guess: float
    deviation: float
    least: float
    most: float
    is_share: bool = False  # of a peak, so that more is faster
    meaning: str = ""


def _delay(part: str, guess: float, meaning: str, deviation: float = 0.6) -> Coefficient:
    return Coefficient(part, guess, deviation, 0.0, 200 * guess, meaning=meaning)


def _share(part: str, guess: float, meaning: str, deviation: float = 0.4) -> Coefficient:
    return Coefficient(part, guess, deviation, 0.002, 1.0, True, meaning)


def _shape(value: float, least: float, most: float, meaning: str, deviation: float = 0.0) -> Coefficient:
    return Coefficient(None, value, deviation, least, most, meaning=meaning)


COEFFICIENTS = {
    "step_us": _delay("delays", 400, "The host's time in a step that the GPU does not hide, with sampling"),
    "layer_us": _delay("delays", 40, "The kernels of one layer, whatever their work"),
    "experts_layer_us": _delay("delays", 25, "More for a layer with experts: routing, sorting, combining"),
    "quantised_layer_us": _delay("delays", 8, "More where dense products take quantised activations"),
    "fp8_experts_layer_us": _delay("delays", 12, "More where experts do, with a scale for each block"),
    "latent_layer_us": _delay("delays", 20, "More for a layer with latent attention"),
    "indexer_layer_us": _delay("delays", 35, "More for a layer with an indexer"),
    "hyper_layer_us": _delay("delays", 30, "More for a layer with hyper-connections and compressors", 0.3),
    "recurrent_layer_us": _delay("delays", 15, "More for a recurrent layer"),
    "draft_pass_us": _delay("delays", 150, "One pass of a drafter, apart from its layers"),
    "all_reduce_us": _delay("delays", 7, "One all-reduce between two GPUs; a layer has two"),
    "exchange_us": _delay("delays", 50, "Under DP attention, a layer's dispatch and combine"),
    "context_exchange_us": _delay("delays", 25, "Under DCP, gathering a layer's queries and merging results"),
    "network_us": _delay("delays", 50, "More for a layer whose collectives leave the scale-up domain"),
    "prefill_layer_us": _delay("launches", 60, "More for each layer in a step with prefill"),
    "launch_layer_us": _delay(
        "launches", 400, "The host launching a layer of such a step, beside the GPU's work"
    ),
    "launch_experts_us": _delay("launches", 300, "More for a layer with experts"),
    "launch_latent_us": _delay("launches", 300, "More for a layer with latent attention"),
    "launch_recurrent_us": _delay("launches", 700, "More for a recurrent layer"),
    "dense_read": _share("weights", 0.8, "Reading dense weights, of the memory bandwidth", 0.2),
    "expert_read": _share("weights", 0.7, "Reading the experts that a step touches", 0.25),
    "dense_bf16": _share("tokens", 0.7, "Dense matrix products in BF16, of that format's peak"),
    "dense_fp8": _share("tokens", 0.55, "The same in FP8"),
    "dense_fp4": _share("tokens", 0.4, "The same in FP4"),
    "experts_bf16": _share("tokens", 0.45, "Experts' matrix products in BF16, or in a format widened to it"),
    "experts_fp8": _share("tokens", 0.3, "The same in FP8"),
    "experts_nvfp4": _share("tokens", 0.3, "The same in NVFP4"),
    "experts_mxfp4": _share("tokens", 0.2, "The same in MXFP4, whose activations are FP8"),
    "activation_passes": _delay(
        "tokens", 25, "Passes over a token's hidden vector in a layer, at full bandwidth"
    ),
    "hyper_passes": _delay("tokens", 120, "More in a layer with hyper-connections and compressors"),
    "expert_passes": _delay("tokens", 4, "More for each expert that the token visits on a GPU"),
    "all_reduce_link": _share("tokens", 0.6, "All-reduce, of the link's bandwidth"),
    "exchange_link": _share("tokens", 0.5, "Dispatch and combine, of the link's bandwidth"),
    "request_us": _delay("tokens", 8, "The host's time and sampling, for each token that a step verifies"),
    "gqa_prefill": _share("prefill_attention", 0.7, "GQA in prefill, of the BF16 peak"),
    "mla_prefill": _share("prefill_attention", 0.65, "Dense MLA in prefill"),
    "sparse_prefill": _share("prefill_attention", 0.45, "Attention over gathered rows, in prefill", 0.8),
    "indexer_prefill": _share(
        "prefill_attention", 0.3, "Scoring the context and choosing the top k, in prefill", 0.8
    ),
    "recurrent_prefill": _share("prefill_attention", 0.03, "A recurrent layer's chunked scan", 0.8),
    "gqa_decode": _share(
        "decode_attention", 0.75, "GQA in decode, of the bandwidth or the peak that binds it"
    ),
    "mla_decode": _share("decode_attention", 0.6, "Dense MLA in decode"),
    "sparse_decode": _share("decode_attention", 0.4, "Attention over gathered rows, in decode", 0.8),
    "indexer_decode": _share("decode_attention", 0.3, "The indexer in decode", 0.8),
    "recurrent_decode": _share("decode_attention", 0.7, "Reading and writing recurrent states"),
    "front_end_ms": _delay("front_end", 12, "HTTP, routing and the hand-over between processes"),
    "front_end_steps": _delay("front_end", 1, "Steps that are already scheduled when a request arrives", 0.4),
    # Published stock servers level off at 400,000 to 490,000 cached prompt tokens a second.
    "python_token_us": _delay("front_end", 2.2, "A Python front end's time for each prompt token", 0.1),
    "rust_token_us": _delay("front_end", 0.5, "The same for a Rust one"),
    "decode_slowdown": _shape(1, 0.01, 100, "A decoded token's work against a prefilled one's", 0.3),
    "dense_decode_slowdown": _shape(1, 0.01, 100, "The same for its dense products", 0.1),
    "routing_evenness": _shape(1, 0.2, 20, "The shape of the gamma distribution of experts' popularity", 0.5),
    "draft_novelty": _shape(0.7, 0.05, 1, "How far a draft token's experts differ from those before it", 0.4),
    "expert_imbalance": _shape(
        1, 0, 1, "Under EP, how much of its excess tokens the busiest GPU's peers wait for"
    ),
    "overlap": _shape(1, 0, 1, "1: reading weights and multiplying by them add in quadrature; 0: in full"),
    "replication": _shape(
        1, 0, 1, "The share of the routers and low-rank projections that every TP rank repeats"
    ),
    "softmax_width": _shape(100, 0, 1000, "A score's softmax, as further values in its key and value"),
    "fp8_attention": _shape(0.8, 0.5, 1, "Dense attention's arithmetic on FP8 rows, against BF16 ones"),
    "sparse_heads": _shape(64, 0, 128, "The heads to which the sparse latent kernels pad a GPU's own"),
}
NAMES = tuple(COEFFICIENTS)
GUESSES: Coefficients = {name: each.guess for name, each in COEFFICIENTS.items()}
FITTED = tuple(name for name, each in COEFFICIENTS.items() if each.deviation)

_SIGNS = np.array([-1.0 if COEFFICIENTS[name].is_share else 1.0 for name in FITTED])
_BEST_SHARE = 0.95  # that a fit may reach: no kernel runs at the data sheet's peak
LEAST_LOG_TIMES = np.where(_SIGNS < 0, -np.log(_BEST_SHARE), -np.inf)


def log_times(coefficients: Coefficients) -> Vector:
    """For each of `FITTED`, the logarithm of the time that it stands for, up to a constant. Fits work on these."""
    return _SIGNS * np.log(np.maximum([coefficients[name] for name in FITTED], 1e-9))


def from_log_times(times: Vector) -> dict[str, float]:
    """The nearest coefficients inside the bounds."""
    values = np.exp(_SIGNS * np.maximum(times, LEAST_LOG_TIMES)).tolist()
    bounded = {
        name: min(max(value, COEFFICIENTS[name].least), COEFFICIENTS[name].most)
        for name, value in zip(FITTED, values, strict=True)
    }
    return {**GUESSES, **bounded}
