"""A measured point: what was set, and what was seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvsim.simulation._expected_errors import HOST_HIT_FLOOR, ROOMY_SHORTFALL

Kind = Literal["text", "name", "count", "whole", "number", "fraction", "gb", "gib", "seconds"]

# A `name` is text whose case means nothing.
SETTINGS: dict[str, Kind] = {
    "date": "text",
    "model": "text",
    "gpu": "text",
    "engine": "name",
    "image": "text",
    "precision": "name",
    "kv_dtype": "name",
    "corpus": "name",
    "pacing": "name",
    "warmup": "name",
    "duration_s": "seconds",
    "concurrency": "count",
    "gpus": "count",
    "workers": "count",
    "tp": "count",
    "dp": "count",
    "dcp": "count",
    "decode_workers": "whole",
    "decode_tp": "count",
    "decode_dp": "count",
    "memory_fraction": "fraction",
    "max_running_per_rank": "number",  # SGLang's limits are divided by `dp`, not always evenly
    "chunk_tokens_per_rank": "number",
    "long_prefill_threshold": "whole",
    "prefill_interval": "whole",
    "block_size": "count",
    "match_unit": "count",
    "retention_interval": "whole",
    "window_ratio": "number",
    "decode_memory_fraction": "fraction",
    "decode_max_running_per_rank": "number",
    "reported_pool_tokens": "count",
    "pool_gib_per_rank": "gib",
    "host_backend": "name",
    "host_policy": "name",
    "host_gb_per_rank": "gb",
    "host_gb_total": "gb",
    "host_ratio": "number",
    "draft_tokens": "whole",
    "acceptance_length": "number",
    "router": "name",
    "settings_basis": "name",
    "hit_window": "name",
}
MEASURED: dict[str, Kind] = {
    "gpu_hit": "fraction",
    "host_hit": "fraction",
    "theoretical_hit": "fraction",
    "peak_kv_usage": "fraction",
    "total_tokens_per_s": "number",
    "output_tokens_per_s": "number",
    "requests": "number",
    "mean_input_tokens": "number",
    "p50_input_tokens": "number",
    "p90_input_tokens": "number",
    "mean_output_tokens": "number",
    "mean_ttft_s": "seconds",
    "p50_ttft_s": "seconds",
    "p90_ttft_s": "seconds",
    "mean_itl_s": "seconds",
    "p50_itl_s": "seconds",
    "p90_itl_s": "seconds",
    "mean_latency_s": "seconds",
}
LABELS: dict[str, Kind] = dict.fromkeys(("id", "sweep", "other_settings", "flags", "source"), "text")
COLUMNS = SETTINGS | MEASURED | LABELS

_USUAL_THEORETICAL_HIT = 0.97


@dataclass(frozen=True)
class Setup:
    """All that a prediction may read. Empty cells are absent."""

    columns: Mapping[str, Any]
    other: Mapping[str, str] = field(default_factory=dict)  # `other_settings`, and columns of unknown names
    flags: frozenset[str] = frozenset()  # the names alone, since a flag's value can be a measurement


@dataclass(frozen=True)
class Point:
    id: str
    place: str  # the file, and the line
    sweep: str
    setup: Setup
    measured: Mapping[str, float]

    @property
    def lanes(self) -> int:
        """Its concurrency; 1 where only a scenario gives that."""
        return self.setup.columns.get("concurrency", 1)

    @property
    def has_tier_split(self) -> bool:
        """Whether its hits can be told apart: some P/D runs count the KV that decoders receive as hits."""
        return "transfer_counted_as_hit" not in self.setup.flags

    @property
    def prefill_avoided(self) -> float | None:
        no_tier = 0.0 if self.setup.columns.get("host_backend") == "none" else None
        gpu_hit, host_hit = self.measured.get("gpu_hit"), self.measured.get("host_hit", no_tier)
        return None if gpu_hit is None or host_hit is None else gpu_hit + host_hit

    @property
    def is_under_pressure(self) -> bool:
        ceiling = self.measured.get("theoretical_hit", _USUAL_THEORETICAL_HIT)
        shortfall = round(ceiling - self.measured.get("gpu_hit", ceiling), 9)
        return self.measured.get("host_hit", 0) > HOST_HIT_FLOOR or shortfall > ROOMY_SHORTFALL
