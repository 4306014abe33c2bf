"""Reads a run of `vllm bench serve --save-result`, or of SGLang's `bench_serving`."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError
from kvsim.util.fields import located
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

# The tools' ITL is the time between two chunks of a stream. Their TPOT is what kvsim calls ITL.
_TIMES = {
    f"{ours}_{name}": f"{theirs}_{metric}_ms"
    for ours, theirs in {"mean": "mean", "p50": "median", "p90": "p90", "p99": "p99"}.items()
    for name, metric in {"ttft_s": "ttft", "itl_s": "tpot"}.items()
}
_UNRELATED_PROMPTS = ("random", "random-ids", "sharegpt")  # SGLang's data sets that share no prefix
_WITH_IMAGES = ("image", "random-image", "mmmu")
_SHARED_PREFIX = "generated-shared-prefix"
_KV_DTYPES = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8", "bf16": "bf16", "bfloat16": "bf16"}


def _point(run: Mapping[str, Any], path: Path) -> Point:
    completed, seconds, inputs, outputs = (
        figure(run, key) or 0
        for key in ("completed", "duration", "total_input_tokens", "total_output_tokens")
    )
    if completed and not seconds:
        raise InputError("duration: is missing or 0; save the result again")
    prompts = figure(run, "num_prompts") or len(_numbers(run, "input_lens")) or completed
    values: Values = {column: figure(run, key, 1e-3) or None for column, key in _TIMES.items()}
    values["mean_latency_s"] = figure(run, "mean_e2el_ms", 1e-3) or figure(run, "mean_e2e_latency_ms", 1e-3)
    if completed:
        values |= {
            "requests": completed,
            "prompts": completed,
            # With no limit, all prompts are sent at once.
            "concurrency": min(figure(run, "max_concurrency") or prompts, prompts),
            "mean_input_tokens": inputs / completed,
            "mean_output_tokens": outputs / completed,
            "total_tokens_per_s": (inputs + outputs) / seconds,
            "output_tokens_per_s": outputs / seconds,
            "requests_per_s": completed / seconds,
        }
        values |= _lengths(run, values) | _drafts(run) | _hits(run)
    server, other, flags = _server(run.get("server_info"))
    rate = str(run.get("request_rate", "inf"))
    if rate.lower() not in ("inf", "infinity", "none", "trace"):
        shape = str(run.get("burstiness") or 1)
        values |= {"rate": rate, "arrival_cv": gamma_cv(shape), "concurrency": figure(run, "max_concurrency")}
        flags.append(RATE_OF_REQUESTS)
    dataset = _dataset(run) or "random"
    flags += [RANDOM_PROMPTS] + [SHARED_PREFIXES] * (dataset not in _UNRELATED_PROMPTS)
    other["labelled_model"] = run.get("model_id") or dig(run, "server_info.model_path")
    obstacle = failures(completed, prompts - completed) or _obstacle(run, outputs)
    return run_point(path, server | values, other, flags, obstacle)


def _dataset(run: Mapping[str, Any]) -> str:
    """Empty for vLLM's file, which does not say."""
    return str(run.get("dataset_name") or "").strip().lower()


def _obstacle(run: Mapping[str, Any], outputs: float) -> str | None:
    if run.get("ramp_up_strategy") or run.get("request_rate") == "trace":
        return "its requests followed a ramp or a timetable; repeat the run with one concurrency or rate"
    if _dataset(run) in _WITH_IMAGES or figure(run, "total_input_vision_tokens"):
        return "its prompts hold images, which are not modelled; repeat the run with text"
    if not outputs:
        return "it generated no tokens; only text generation is modelled"
    return None


def _numbers(run: Mapping[str, Any], key: str) -> list[float]:
    with located(key):
        if not isinstance(items := run.get(key) or [], list):
            raise InputError("expected a list of numbers")
        return [parse_number(item) for item in items]


def _lengths(run: Mapping[str, Any], values: Values) -> Values:
    """The spread of the lengths, and the shared prefixes, as far as the file gives them."""
    dataset, found = _dataset(run), Values()
    if dataset == _SHARED_PREFIX and run.get("gsp_group_distribution") in (None, "uniform"):
        ratio, prefix = figure(run, "gsp_range_ratio") or 1, figure(run, "gsp_system_prompt_len")
        if prefix:
            tokens = min(prefix * (1 + ratio) / 2, values["mean_input_tokens"])
            found = {"prefix_tokens": round(tokens), "prefix_groups": run.get("gsp_num_groups")}
    elif dataset in ("random", "random-ids") and (least := figure(run, "random_range_ratio")) is not None:
        found["length_ratio"] = max(least, 0.001)
    elif inputs := _numbers(run, "input_lens"):
        spread = statistics.pstdev(inputs)
        found = uniform_lengths(values["mean_input_tokens"], spread, values["mean_output_tokens"])
    return found


def _drafts(run: Mapping[str, Any]) -> Values:
    if drafts := figure(run, "spec_decode_num_drafts"):
        tokens = round((figure(run, "spec_decode_draft_tokens") or 0) / drafts)
        return {"draft_tokens": tokens or None, "acceptance_length": run.get("spec_decode_acceptance_length")}
    return {"acceptance_length": figure(run, "accept_length") or None}


def _hits(run: Mapping[str, Any]) -> Values:
    prompt, cached, gpu = (
        figure(run, f"cache_report.{name}_tokens")
        for name in ("total_prompt", "total_cached", "device_cached")
    )
    if not prompt or cached is None:
        return {}
    gpu = cached if gpu is None else gpu
    return hit_shares(gpu, cached - gpu, prompt - cached)


def _server(info: object) -> tuple[Values, Values, list[str]]:
    """Columns, other settings and flags from the arguments that an aggregated SGLang server reports."""
    if (
        not isinstance(info, Mapping)
        or "tp_size" not in info
        or info.get("disaggregation_mode", "null") != "null"
    ):
        return {}, {}, []
    gpus, copies = figure(info, "tp_size") or 1, figure(info, "dp_size") or 1
    dp = copies if info.get("enable_dp_attention") else 1
    chunk, limit = info.get("chunked_prefill_size"), figure(info, "max_running_requests")
    drafts = figure(info, "speculative_num_draft_tokens") if info.get("speculative_algorithm") else None
    values = {
        "engine": "sglang",
        "version": info.get("version"),
        "workers": copies / dp,
        "tp": gpus / dp,
        "dp": dp,
        "ep": info.get("ep_size"),
        "kv_dtype": _KV_DTYPES.get(str(info.get("kv_cache_dtype"))),
        "block_size": info.get("page_size"),
        "chunk_tokens_per_rank": None if chunk == -1 else chunk,  # the server has already divided it by dp
        "max_running_per_rank": limit and limit / dp,
        "reported_pool_tokens": info.get("max_total_num_tokens"),
        "draft_tokens": drafts - 1 if drafts else 0,
    }
    if not info.get("enable_hierarchical_cache") and not info.get("enable_lmcache"):
        values["host_backend"] = "none"
    elif info.get("enable_hierarchical_cache") and not info.get("hicache_storage_backend"):
        size = (
            {"host_gb_per_rank": gb}
            if (gb := info.get("hicache_size"))
            else {"host_ratio": info.get("hicache_ratio")}
        )
        values |= {"host_backend": "hicache", "host_policy": info.get("hicache_write_policy"), **size}
    other = {
        "prefix_caching": not info.get("disable_radix_cache"),
        "schedule_policy": info.get("schedule_policy"),
        "tokenizer_worker_num": info.get("tokenizer_worker_num"),
    }
    return values, other, ["pool_per_rank"]


READER = Reader(
    lambda entry: {"completed", "total_input_tokens", "duration"} <= entry.document.keys(),
    lambda entry: [_point(entry.document, entry.path)],
)
