"""The bytes of a cached row or state. Each figure is for one layer on one GPU."""

from dataclasses import dataclass
from typing import Literal

from kvsim.catalog.model import Attention, Recurrent

KvLayout = Literal["plain", "packed", "mxfp8", "fp4"]

_VALUE_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1}
_ROTARY_VALUES = 64  # which the packed layout keeps in BF16
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True)
class CacheFormat:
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
