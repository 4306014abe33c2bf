"""Reads one run's result file: an InferenceX aggregate, or an aiperf summary with its server metrics."""

import csv
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvsim._errors import InputError
from kvsim._fields import located
from kvsim._files import read_text
from kvsim._units import parse_number
from kvsim.validation._cells import parse_cell
from kvsim.validation._point import COLUMNS, MEASURED, Point, Setup

AIPERF_SUMMARY = "profile_export_aiperf"
_SERVER_METRICS = "server_metrics_export.csv"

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
_AIPERF = {
    "theoretical_hit": ("theoretical_prefix_cache_hit", "avg"),
    "total_tokens_per_s": ("total_token_throughput", "avg"),
    "output_tokens_per_s": ("output_token_throughput", "avg"),
    "requests": ("request_count", "avg"),
    "mean_output_tokens": ("output_sequence_length", "avg"),
    "mean_latency_s": ("request_latency", "avg"),
} | {
    f"{statistic}_{name}": (metric, "avg" if statistic == "mean" else statistic)
    for statistic in ("mean", "p50", "p90")
    for name, metric in {
        "input_tokens": "input_sequence_length",
        "ttft_s": "time_to_first_token",
        "itl_s": "inter_token_latency",
    }.items()
}
_UNIT_SCALES = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9, "%": 1e-2}


def json_point(document: object, path: Path) -> Point:
    with located(str(path)):
        if isinstance(document, Mapping) and "request_metrics" in document:
            return _aggregate_point(document, path)
        if isinstance(document, Mapping) and "request_count" in document:
            return _aiperf_point(document, path)
        raise InputError(f"is neither an InferenceX aggregate nor aiperf's {AIPERF_SUMMARY}.json")


def is_aiperf_csv(text: str) -> bool:
    return text.lstrip().startswith("Metric,")


def aiperf_csv_point(text: str, path: Path) -> Point:
    """The CSV has the JSON's figures under titles such as `Request Latency (ms)`, and no settings."""
    document: dict[str, Any] = {}
    for row in _sections(text, "Metric"):
        title, _, unit = row["Metric"].rstrip(")").partition(" (")
        figures = {"avg" if key == "Value" else key: cell for key, cell in row.items() if cell}
        document[title.lower().replace(" ", "_")] = figures | {"unit": unit}
    return json_point(document, path)


def _dig(document: object, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def _aggregate_point(document: Mapping[str, Any], path: Path) -> Point:
    values = {column: _dig(document, source) for column, source in _AGGREGATE.items()}
    by_source = [
        _dig(document, f"server_metrics.tokens.prompt_by_source.{source}")
        for source in ("gpu_cache_hit", "cpu_or_external_cache_hit", "computed")
    ]
    # The file's own hit rates can be per query, and queued requests query again and again.
    values |= _hit_shares(*(parse_number(tokens or 0) for tokens in by_source))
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
    return _point(path, values, other, flags)


def _aiperf_point(document: Mapping[str, Any], path: Path) -> Point:
    values: dict[str, Any] = {}
    for column, (metric, statistic) in _AIPERF.items():
        if (figure := _dig(document, f"{metric}.{statistic}")) is not None:
            with located(metric):
                values[column] = parse_number(figure) * _UNIT_SCALES.get(str(document[metric].get("unit")), 1)
    values["concurrency"] = _dig(document, "input_config.loadgen.concurrency")
    values["duration_s"] = _dig(document, "input_config.loadgen.benchmark_duration")
    if (server := path.with_name(_SERVER_METRICS)).is_file():
        with located(_SERVER_METRICS):
            values |= _server_figures(read_text(server))
    return _point(path, values, {}, [])


def _server_figures(text: str) -> dict[str, Any]:
    rows = list(_sections(text, "Endpoint"))

    def total(metric: str, label: str = "", *values: str) -> float:
        matching = (row for row in rows if row.get("Metric", "").removesuffix("_total") == metric)
        return sum(
            parse_number(row.get("total") or 0) for row in matching if not label or row.get(label) in values
        )

    if prompt := total("sglang:prompt_tokens"):
        gpu = total("sglang:cached_tokens", "cache_source", "device")
        host = total("sglang:cached_tokens", "cache_source", "host", "storage")
        return _hit_shares(gpu, host, prompt - gpu - host)
    sources = ("local_cache_hit", "external_kv_transfer", "local_compute")
    return _hit_shares(*(total("vllm:prompt_tokens_by_source", "source", source) for source in sources))


def _sections(text: str, first_column: str) -> Iterator[dict[str, str]]:
    """aiperf writes several tables into one CSV, each under a header of its own."""
    header: list[str] = []
    try:
        for cells in csv.reader(line for line in text.split("\n") if line and not line.startswith("#")):
            if cells[0] == first_column:
                header = cells
            elif header:
                yield dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"is not CSV ({error}); export it again") from None


def _hit_shares(gpu: float, host: float, computed: float) -> dict[str, Any]:
    prompt = gpu + host + computed
    return {"gpu_hit": gpu / prompt, "host_hit": host / prompt} if prompt else {}


def _point(path: Path, values: Mapping[str, Any], other: Mapping[str, str], flags: list[str]) -> Point:
    parsed = {}
    for column, value in values.items():
        if value is not None:
            with located(column):
                parsed[column] = parse_cell(str(value), COLUMNS[column], ".")
    measured = {column: parsed.pop(column) for column in MEASURED if column in parsed}
    name = path.resolve().parent.name if path.stem == AIPERF_SUMMARY else path.stem
    return Point(name, str(path), "runs", Setup(parsed, other, frozenset(flags)), measured)
