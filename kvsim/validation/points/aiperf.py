"""Reads an aiperf summary, with the server metrics beside it."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.files import read_text
from kvsim.util.units import parse_number
from kvsim.validation.points.base import RANDOM_PROMPTS, RATE_OF_REQUESTS, SHARED_PREFIXES, Point, Reader
from kvsim.validation.points.results import (
    Values,
    dig,
    failures,
    figure,
    gamma_cv,
    hit_shares,
    run_point,
    uniform_lengths,
)

_SERVER_METRICS = "server_metrics_export.csv"
_DEFAULT_ENTRIES = 100  # the prompts that aiperf makes, and then sends again and again

_AIPERF = {
    "theoretical_hit": ("theoretical_prefix_cache_hit", "avg"),
    "total_tokens_per_s": ("total_token_throughput", "avg"),
    "output_tokens_per_s": ("output_token_throughput", "avg"),
    "requests_per_s": ("request_throughput", "avg"),
    "p99_ttft_s": ("time_to_first_token", "p99"),
    "p99_itl_s": ("inter_token_latency", "p99"),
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


def _csv_point(text: str, path: Path) -> Point:
    """The CSV has the JSON's figures under titles such as `Request Latency (ms)`, and no settings."""
    document: dict[str, Any] = {}
    for row in _sections(text, "Metric"):
        title, _, unit = row["Metric"].rstrip(")").partition(" (")
        figures = {"avg" if key == "Value" else key: cell for key, cell in row.items() if cell}
        document[title.lower().replace(" ", "_")] = figures | {"unit": unit}
    with located(str(path)):
        if "request_count" not in document:
            raise InputError("has no Request Count; give the whole of aiperf's summary")
        return _point(document, path)


def _point(document: Mapping[str, Any], path: Path) -> Point:
    values: Values = {
        column: figure(
            document, f"{metric}.{statistic}", _UNIT_SCALES.get(str(dig(document, f"{metric}.unit")), 1)
        )
        for column, (metric, statistic) in _AIPERF.items()
    }
    config = document.get("input_config")
    load, obstacle = _load(config)
    prompts, flags = _synthetic_prompts(config, values, figure(document, "input_sequence_length.std") or 0)
    if (server := path.with_name(_SERVER_METRICS)).is_file():
        with located(_SERVER_METRICS):
            values |= _server_figures(read_text(server))
    failed = figure(document, "error_request_count.avg") or 0
    if prompts:  # a replay of sessions goes on past requests that are too long
        obstacle = obstacle or failures(values["requests"] or 0, failed)
    return run_point(
        path, values | load | prompts, {}, flags + [RATE_OF_REQUESTS] * bool(load["rate"]), obstacle
    )


def _items(config: object, key: str) -> list[Mapping[str, Any]]:
    found = dig(config, key)
    return [each for each in found if isinstance(each, Mapping)] if isinstance(found, list) else []


def _load(config: object) -> tuple[Values, str | None]:
    """Older releases describe the load in `loadgen`, and newer ones in `phases`."""
    phases = [
        phase
        for phase in _items(config, "phases")
        if phase.get("kind", phase.get("name")) != "warmup" and not phase.get("exclude_from_results")
    ]
    if phases:
        load, rate = phases[0], phases[0].get("rate")
        concurrency, seconds = load.get("concurrency", None if rate else 1), load.get("duration")
        pattern, shape = load.get("type"), load.get("smoothness")
    else:
        load = dig(config, "loadgen")
        rate = dig(load, "request_rate")
        concurrency, seconds = dig(load, "concurrency"), dig(load, "benchmark_duration")
        pattern = dig(load, "arrival_pattern") or dig(load, "request_rate_mode")
        shape = dig(load, "arrival_smoothness")
    limits: tuple[str, ...] = (
        "concurrency_ramp",
        "concurrency_ramp_duration",
        "prefill_concurrency",
        "rate_series",
    )
    limits += ("rate_ramp", "request_rate_ramp_duration", "user_centric_rate")
    is_timetabled = pattern in ("fixed_schedule", "user_centric") or dig(config, "input.fixed_schedule")
    obstacle = None
    if len(phases) > 1 or is_timetabled or any(dig(load, name) for name in limits):
        obstacle = (
            "its load followed a ramp, a timetable or a prefill limit; repeat it with one concurrency or rate"
        )
    cv = None if not rate else 0.0 if pattern == "constant" else gamma_cv(shape or 1)
    return {"concurrency": concurrency, "duration_s": seconds, "rate": rate, "arrival_cv": cv}, obstacle


def _synthetic_prompts(config: object, measured: Values, spread: float) -> tuple[Values, list[str]]:
    """The fixed-length workload and its flags, if the run made up single turns."""
    inputs, outputs, requests = (
        measured[name] for name in ("mean_input_tokens", "mean_output_tokens", "requests")
    )
    if datasets := _items(config, "datasets"):
        dataset = datasets[0]
        is_recorded = any(key in dataset for key in ("path", "records", "dataset"))
        turns = dataset.get("turns")
        turns = (dig(turns, "mean") or dig(turns, "value") or 2) if isinstance(turns, Mapping) else turns
        prefixes, entries = dataset.get("prefix_prompts"), figure(dataset, "entries")
        system = figure(prefixes, "shared_system_length")
        is_busted = dig(dataset, "prompts.cache_bust.target") not in (None, "none")
    elif dig(config, "loadgen"):
        given = dig(config, "input")
        is_recorded = any(dig(given, key) for key in ("file", "public_dataset", "custom_dataset_type"))
        turns, prefixes = dig(given, "conversation.turn.mean"), dig(given, "prompt.prefix_prompt")
        entries = figure(given, "conversation.num_dataset_entries") or figure(given, "conversation.num")
        system, is_busted = figure(prefixes, "shared_system_prompt_length"), False
    else:
        return {}, []
    if is_recorded or turns not in (None, 1) or not (inputs and outputs and requests):
        return {}, []
    values = uniform_lengths(inputs, spread, outputs) | {"prompts": requests}
    entries, pool = entries or _DEFAULT_ENTRIES, figure(prefixes, "pool_size")
    prefix = figure(prefixes, "length") if pool else system
    if is_busted:
        return values, [RANDOM_PROMPTS]
    if requests > entries:
        return values | {"prefix_tokens": values["input_tokens"], "prefix_groups": entries}, [SHARED_PREFIXES]
    if prefix:
        values |= {"prefix_tokens": min(prefix, values["input_tokens"]), "prefix_groups": pool or 1}
    return values, [RANDOM_PROMPTS]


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
        return hit_shares(gpu, host, prompt - gpu - host)
    sources = ("local_cache_hit", "external_kv_transfer", "local_compute")
    return hit_shares(*(total("vllm:prompt_tokens_by_source", "source", source) for source in sources))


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


JSON_READER = Reader(
    lambda entry: "request_count" in entry.document, lambda entry: [_point(entry.document, entry.path)]
)
CSV_READER = Reader(
    lambda entry: entry.text.lstrip().startswith("Metric,"),
    lambda entry: [_csv_point(entry.text, entry.path)],
)
