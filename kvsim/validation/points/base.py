"""A measured point, which is what was set and what was seen, and the contract of the readers that give one."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from kvsim.simulation.uncertainty import HOST_HIT_FLOOR, ROOMY_SHORTFALL
from kvsim.util.cells import Kind
from kvsim.workload.fixed import FIXED

# A `name` is text whose case means nothing.
SETTINGS: dict[str, Kind] = {
    "date": "text",
    "model": "text",
    "gpu": "text",
    "engine": "name",
    "version": "text",
    "image": "text",
    "precision": "name",
    "kv_dtype": "name",
    "corpus": "name",
    "pacing": "name",
    "warmup": "name",
    "duration_s": "seconds",
    "input_tokens": "count",
    "output_tokens": "count",
    "length_ratio": "fraction",
    "prefix_tokens": "whole",
    "prefix_groups": "count",
    "prompts": "count",
    "rate": "number",
    "arrival_cv": "number",
    "concurrency": "count",
    "gpus": "count",
    "workers": "count",
    "tp": "count",
    "dp": "count",
    "pp": "count",
    "dcp": "count",
    "ep": "count",
    "decode_workers": "whole",
    "decode_tp": "count",
    "decode_dp": "count",
    "decode_pp": "count",
    "memory_fraction": "fraction",
    "max_running_per_rank": "number",  # SGLang's limits are divided by `dp`, not always evenly
    "chunk_tokens_per_rank": "number",
    "long_prefill_threshold": "whole",
    "prefill_interval": "whole",
    "stream_interval": "count",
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
    "requests_per_s": "number",
    "requests": "number",
    "mean_input_tokens": "number",
    "p50_input_tokens": "number",
    "p90_input_tokens": "number",
    "mean_output_tokens": "number",
    "mean_ttft_s": "seconds",
    "p50_ttft_s": "seconds",
    "p90_ttft_s": "seconds",
    "p99_ttft_s": "seconds",
    "mean_itl_s": "seconds",
    "p50_itl_s": "seconds",
    "p90_itl_s": "seconds",
    "p99_itl_s": "seconds",
    "mean_latency_s": "seconds",
}
# Another simulator's predictions, and the measured figure that each stands beside. Only the scores read them.
PEER = {"peer_ttft_s": "mean_ttft_s", "peer_itl_s": "mean_itl_s"}
LABELS = ("id", "sweep", "other_settings", "flags", "source", "script")
COLUMNS: dict[str, Kind] = {
    **SETTINGS,
    **MEASURED,
    **dict.fromkeys(PEER, "seconds"),
    **dict.fromkeys(LABELS, "text"),
}
# What a result file says of its prompts: that they are lone requests, and that some begin alike.
RANDOM_PROMPTS, SHARED_PREFIXES = "random_prompts", "shared_prefixes"
RATE_OF_REQUESTS = "rate_of_requests"  # its rate counts every turn, where a scenario's counts sessions

USUAL_THEORETICAL_HIT = 0.97
_NOT_OF_A_PAIR = (
    "host_",
    "host.",
    "lmcache_",
    "mooncake_",
    "decode_store_",
    "date",
    "hit_window",
    "settings_basis",
)
_LANES_AT_A_RATE = 32
CHANCE_HITS = 0.05  # a chat template and a warm-up request give a few


@dataclass(frozen=True)
class Lengths:
    """Means over the requests. Each is None where it is unknown."""

    input_tokens: float | None = None
    output_tokens: float | None = None
    input_per_output: float | None = None
    shows_reuse: bool = False  # whether prompts were found in a cache

    @classmethod
    def of(cls, figures: Mapping[str, float | None]) -> "Lengths":
        """From measured or simulated metrics. The two throughputs give the ratio, and so a missing length."""
        prompt = figures.get("mean_input_tokens") or figures.get("p50_input_tokens")
        reply = figures.get("mean_output_tokens")
        total, output = figures.get("total_tokens_per_s"), figures.get("output_tokens_per_s")
        ratio = total / output - 1 if total and output and total > output else None
        if ratio:
            prompt, reply = prompt or (reply and reply * ratio), reply or (prompt and prompt / ratio)
        hits = (figures.get("gpu_hit") or 0) + (figures.get("host_hit") or 0)
        reuse = max(hits, figures.get("theoretical_hit") or 0)
        return cls(prompt or None, reply or None, ratio, reuse > CHANCE_HITS)

    @property
    def is_known(self) -> bool:
        return bool(self.input_tokens or self.output_tokens or self.input_per_output)

    def conflict(self, played: "Lengths", most_apart: float) -> str | None:
        """The first of its figures that differs from the workload's by more than that factor."""
        for what, own, other in (
            ("input tokens a request", self.input_tokens, played.input_tokens),
            ("output tokens a request", self.output_tokens, played.output_tokens),
            ("input tokens for each output token", self.input_per_output, played.input_per_output),
        ):
            if own and other and max(own / other, other / own) > most_apart:
                return f"it had {own:,.0f} {what}, and the workload has {other:,.0f}"
        return None


@dataclass(frozen=True)
class Setup:
    """All that a prediction may read. Empty cells are absent."""

    columns: Mapping[str, Any]
    other: Mapping[str, str] = field(default_factory=dict)  # `other_settings`, and columns of unknown names
    flags: frozenset[str] = frozenset()  # the names alone, since a flag's value can be a measurement
    # For a run that names no corpus, its reported lengths are all that describes the workload.
    lengths: Lengths = field(default_factory=Lengths)
    in_flight: int = 0  # requests that a server held throughout, where the client's concurrency is unknown
    obstacle: str | None = None  # why the run cannot be predicted

    @property
    def without_tier(self) -> str:
        """A digest that is equal for runs that differ in nothing but their tier."""
        settings = {**self.columns, **self.other}
        kept = sorted(
            (name, str(value)) for name, value in settings.items() if not name.startswith(_NOT_OF_A_PAIR)
        )
        return hashlib.sha256(repr(kept).encode()).hexdigest()[:8]

    @property
    def run_date(self) -> date | None:
        try:
            return date.fromisoformat(self.columns.get("date", ""))
        except ValueError:
            return None

    @property
    def has_nominal_lengths(self) -> bool:
        return "input_tokens" in self.columns or "output_tokens" in self.columns

    @property
    def is_fixed_length(self) -> bool:
        return (
            self.has_nominal_lengths
            or RANDOM_PROMPTS in self.flags
            or self.columns.get("corpus") == FIXED.name
        )


@dataclass(frozen=True)
class Point:
    id: str
    place: str  # the file, and the line
    sweep: str
    setup: Setup
    measured: Mapping[str, float]
    peer: Mapping[str, float] = field(default_factory=dict)  # by the measured figure's name
    overall_hit: float | None = None  # the sum of both hit rates, where only that is known

    @property
    def lanes(self) -> int:
        """Its concurrency; 1 where only a scenario gives that. A run at a rate counts as one of middling size."""
        columns = self.setup.columns
        return _LANES_AT_A_RATE if "rate" in columns else columns.get("concurrency", 1)

    @property
    def has_tier_split(self) -> bool:
        """Whether its hits can be told apart: some P/D runs count the KV that decoders receive as hits."""
        return "transfer_counted_as_hit" not in self.setup.flags

    @property
    def prefill_avoided(self) -> float | None:
        no_tier = 0.0 if self.setup.columns.get("host_backend") == "none" else None
        gpu_hit, host_hit = self.measured.get("gpu_hit"), self.measured.get("host_hit", no_tier)
        return self.overall_hit if gpu_hit is None or host_hit is None else gpu_hit + host_hit

    @property
    def theoretical_hit(self) -> float:
        """As measured, or else the usual one of its kind of workload."""
        return self.measured.get(
            "theoretical_hit", 0.0 if self.setup.is_fixed_length else USUAL_THEORETICAL_HIT
        )

    @property
    def is_under_pressure(self) -> bool:
        ceiling = self.theoretical_hit
        most_gpu_hit = ceiling if self.overall_hit is None else self.overall_hit
        shortfall = round(ceiling - self.measured.get("gpu_hit", most_gpu_hit), 9)
        return self.measured.get("host_hit", 0) > HOST_HIT_FLOOR or shortfall > ROOMY_SHORTFALL


@dataclass(frozen=True)
class Entry:
    """What a reader is offered: a file's text, or else one of the JSON documents in it."""

    path: Path
    text: str = ""
    document: Mapping[str, Any] = field(default_factory=dict)
    skip_bad: bool = False  # whether to drop the rows that cannot be read


@dataclass(frozen=True)
class Reader:
    """One format of measurements.

    `read` gives an entry's points. Where a point takes several files it gives parts instead, and `join` makes
    points of all the parts, which come in the order of their files.
    """

    recognises: Callable[[Entry], bool]
    read: Callable[[Entry], Sequence[Any]]
    join: Callable[[Sequence[Any]], Sequence[Point]] | None = None
