"""Reads the JSON in which InferenceX aggregates one run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvsim.util.units import parse_number
from kvsim.validation.points.base import Point, Reader
from kvsim.validation.points.results import dig, hit_shares, run_point

_AGGREGATE = {
    "concurrency": "conc",
    "reported_pool_tokens": "server_metrics.kv_cache.gpu_total_tokens",
    "theoretical_hit": "request_metrics.cache.theoretical_cache_hit_rate",
    "peak_kv_usage": "server_metrics.kv_cache.gpu_usage_pct",
    "total_tokens_per_s": "request_metrics.throughput.total.tokens_per_second",
    "output_tokens_per_s": "request_metrics.throughput.output.tokens_per_second",
    "requests": "num_requests_successful",
    "mean_output_tokens": "request_metrics.tokens.output_actual.mean",
    "mean_latency_s": "request_metrics.latency.e2el.mean",
} | {
    f"{statistic}_{name}": f"request_metrics.{path}.{statistic}"
    for statistic in ("mean", "p50", "p90")
    for name, path in {
        "input_tokens": "tokens.input",
        "ttft_s": "latency.ttft",
        "itl_s": "latency.itl",
    }.items()
}


def _point(document: Mapping[str, Any], path: Path) -> Point:
    values = {column: dig(document, source) for column, source in _AGGREGATE.items()}
    by_source = [
        dig(document, f"server_metrics.tokens.prompt_by_source.{source}")
        for source in ("gpu_cache_hit", "cpu_or_external_cache_hit", "computed")
    ]
    # The file's own hit rates can be per query, and queued requests query again and again.
    values |= hit_shares(*(parse_number(tokens or 0) for tokens in by_source))
    # A logged pool is a sum whose terms the file does not give, except for a single engine.
    if document.get("disagg") or str(document.get("dp_attention")).lower() == "true":
        del values["reported_pool_tokens"]
    labels = {
        "model": document.get("infmax_model_prefix"),
        "gpu": re.sub(r"^cluster:|-.*", "", str(document.get("hw", ""))),
        "engine": str(document.get("framework", "")).removeprefix("dynamo-"),
        "gpus": None if document.get("is_multinode") else document.get("tp"),
        "offload": document.get("kv_offloading"),
    }
    other = {f"labelled_{key}": str(value) for key, value in labels.items() if value}
    flags = (
        ["transfer_counted_as_hit"] if document.get("disagg") and (values.get("host_hit") or 0) >= 0.5 else []
    )
    return run_point(path, values, other, flags)


READER = Reader(
    lambda entry: "request_metrics" in entry.document, lambda entry: [_point(entry.document, entry.path)]
)
