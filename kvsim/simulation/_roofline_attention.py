"""What attention costs one GPU at its peaks, for each kind of layer.

Every cost is the longer of its arithmetic and its memory traffic. The work that a window or a top-k bounds is
charged in full to each token, since an agent's context is far longer than either.
"""

from dataclasses import dataclass

from kvsim.catalog._cache_format import CacheFormat
from kvsim.catalog._gpu import Gpu
from kvsim.catalog._model import Attention, Recurrent

_SCORE_BYTES = 8  # an indexer writes each FP32 score, and the top-k reads it back
_STATE_FLOPS = 8  # for each value of a recurrent state and each token: decay, read, correct, write


@dataclass(frozen=True)
class AttentionTime:
    """Seconds for one request's pass over some layers."""

    fixed_s: float = 0.0  # whatever the context
    context_s: float = 0.0  # for each token of context

    def __add__(self, other: "AttentionTime") -> "AttentionTime":
        return AttentionTime(self.fixed_s + other.fixed_s, self.context_s + other.context_s)


@dataclass(frozen=True)
class AttentionRoofline:
    gpu: Gpu
    cache: CacheFormat
    tp: int
    dcp: int
    indexer_ranks: int  # GPUs that share out the queries; plain TP repeats the indexer on each

    def decode(self, layers: Attention, queries: int) -> AttentionTime:
        """`queries` tokens of one request, which read its dense rows together."""
        query_s = self._pair_s(layers, absorbed=True)
        row_s = max(queries * query_s, self._row_s(layers))
        window_s = max(queries * query_s, self._read_s(self.cache.window_row_bytes(layers, self.tp)))
        key_s = max(queries * self._score_s(layers), self._key_s(layers)) / self.dcp
        return self._total(layers, queries, window_s, row_s, key_s)

    def prefill_token(self, layers: Attention) -> AttentionTime:
        """One token of a chunk long enough to be bound by arithmetic."""
        pair_s = self._pair_s(layers, absorbed=not _expands(layers))
        return self._total(layers, 1, pair_s, pair_s, self._score_s(layers) / self.indexer_ranks)

    def prefill_context_s(self, layers: Attention) -> float:
        """For each token before a chunk: reading it once, and expanding it from its latent."""
        row_s = self._row_s(layers)
        if _expands(layers):
            row_s += layers.latent_dim * self._pair_s(layers, absorbed=False)
        return self._total(layers, 0, 0.0, row_s, self._key_s(layers) / self.dcp).context_s

    def recurrent_token_s(self, layers: Recurrent) -> float:
        values = layers.layers * layers.heads * layers.key_dim * layers.value_dim
        return _STATE_FLOPS * values / self.tp / self.gpu.flops_per_s("bf16")

    def state_copy_s(self, layers: Recurrent) -> float:
        """Reading, or writing, one request's states."""
        return layers.layers * self._read_s(self.cache.state_bytes(layers, self.tp))

    def _total(
        self, layers: Attention, queries: int, window_s: float, row_s: float, key_s: float
    ) -> AttentionTime:
        fixed_s = layers.layers * layers.window_tokens * window_s
        if not layers.compression:
            return AttentionTime(fixed_s)
        if not layers.top_k:
            return AttentionTime(fixed_s, layers.layers * row_s / layers.compression)
        # Each query gathers rows of its own, so no read is shared.
        gather_s = max(self._pair_s(layers, absorbed=True), self._row_s(layers))
        fixed_s += layers.layers * queries * layers.top_k * gather_s
        if layers.index_candidates:
            return AttentionTime(fixed_s + layers.indexers * layers.index_candidates * key_s)
        return AttentionTime(
            fixed_s, layers.indexers * key_s / (layers.compression * layers.index_compression)
        )

    def _pair_s(self, layers: Attention, absorbed: bool) -> float:
        """One query against one row, over this GPU's heads."""
        width = layers.head_dim + (layers.value_dim or layers.head_dim)
        if absorbed and layers.latent_dim:
            width = 2 * layers.latent_dim
        return 2 * width * layers.heads / self.tp / self.gpu.flops_per_s("bf16")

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
