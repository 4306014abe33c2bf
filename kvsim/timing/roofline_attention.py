"""What attention costs one GPU, for each kind of layer.

Every cost is the longer of its arithmetic and its memory traffic, over the share of the peak that its kernel reaches.
The work that a window or a top-k bounds is charged in full to each token, unless contexts are known to be shorter.
"""

from dataclasses import dataclass
from typing import Literal

from kvsim.catalog.cache_format import CacheFormat
from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Attention, Recurrent
from kvsim.timing.efficiencies import Coefficients

_SCORE_BYTES = 8  # an indexer writes each FP32 score, and the top-k reads it back
_STATE_FLOPS = 8  # for each value of a recurrent state and each token: decay, read, correct, write

Phase = Literal["prefill", "decode"]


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


@dataclass(frozen=True)
class AttentionRoofline:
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
        fixed_s = passes * self._reached(layers.window_tokens, 1, phase) * window_s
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
