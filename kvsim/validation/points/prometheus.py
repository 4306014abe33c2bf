"""Reads what a server did between two scrapes of its Prometheus metrics."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvsim.util.errors import InputError
from kvsim.validation.points.base import CHANCE_HITS, SHARED_PREFIXES, Point, Reader
from kvsim.validation.points.results import Values, hit_shares, run_point

_STEADY = 0.2  # how far the requests in flight may differ between the scrapes of one load
_MOST_PROMPTS = 5_000  # more of a steady load say nothing new

Count = Callable[..., float]
"""A counter's growth, summed over the series that have the given labels."""


@dataclass(frozen=True)
class Scrape:
    path: Path
    engine: str
    samples: list[Sample]  # named without the engine's prefix and without `_total`

    def series(self, name: str, **labels: str) -> list[Sample]:
        return [each for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def total(self, name: str, **labels: str) -> float:
        return sum(each.value for each in self.series(name, **labels))

    @property
    def in_flight(self) -> float:
        """SGLang's TP ranks can each report the queue that they share."""
        found = (each for name in _DIALECTS[self.engine].queues for each in self.series(name))
        by_queue = {
            (
                each.name,
                *sorted(item for item in each.labels.items() if item[0] not in ("tp_rank", "moe_ep_rank")),
            ): each
            for each in found
            if not each.labels.get("priority")
        }
        return sum(each.value for each in by_queue.values())


def _parse(text: str, path: Path) -> Scrape:
    try:
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    except (ValueError, IndexError):
        raise InputError(
            f"{path}: is not in Prometheus's text format. Save the server's /metrics again."
        ) from None
    engines = set(_ENGINE_METRIC.findall(text))
    if len(engines) > 1:
        raise InputError(f"{path}: holds metrics of both vLLM and SGLang. Scrape one server.")
    named = (
        each._replace(name=re.sub(rf"^{_PREFIX}|_total$", "", each.name))
        for each in samples
        if math.isfinite(each.value)
    )
    return Scrape(path, engines.pop(), list(named))


def _pairs(scrapes: Sequence[Scrape]) -> list[Point]:
    if len(scrapes) % 2:
        raise InputError(
            f"{scrapes[-1].path}: one scrape holds only totals since the server started. "
            "Give two, from before and after the run."
        )
    return [_point(*pair) for pair in zip(scrapes[::2], scrapes[1::2], strict=True)]


def _point(before: Scrape, after: Scrape) -> Point:
    def grown(name: str, **labels: str) -> float:
        return after.total(name, **labels) - before.total(name, **labels)

    def mean(histogram: str) -> float | None:
        count = grown(f"{histogram}_count")
        return grown(f"{histogram}_sum") / count if count > 0 else None

    _check_pair(before, after, grown)
    requests = grown("e2e_request_latency_seconds_count")
    inputs, outputs = grown("prompt_tokens"), grown("generation_tokens")
    ttft_s, latency_s = mean("time_to_first_token_seconds"), mean("e2e_request_latency_seconds")
    itl_s = mean("request_time_per_output_token_seconds")
    if not itl_s and ttft_s and latency_s and latency_s > ttft_s and outputs > requests:
        itl_s = (latency_s - ttft_s) / (outputs / requests - 1)
    values: Values = {
        "engine": after.engine,
        "requests": requests,
        "prompts": min(round(requests), _MOST_PROMPTS),
        "mean_input_tokens": inputs / requests,
        "mean_output_tokens": outputs / requests,
        "mean_ttft_s": ttft_s,
        "mean_itl_s": itl_s,
        "mean_latency_s": latency_s,
    }
    if seconds := _seconds_between(before, after):
        values |= {
            "total_tokens_per_s": (inputs + outputs) / seconds,
            "output_tokens_per_s": outputs / seconds,
        }
    own, other = _DIALECTS[after.engine].values(after, grown)
    other["labelled_model"] = after.series("prompt_tokens")[0].labels.get("model_name")
    has_reuse = grown("prefix_cache_hits") > CHANCE_HITS * grown("prefix_cache_queries")
    point = run_point(after.path, values | own, other, ["pool_per_rank", *[SHARED_PREFIXES] * has_reuse])
    loads = before.in_flight, after.in_flight
    in_flight = round(sum(loads) / 2) if math.isclose(*loads, rel_tol=_STEADY) else 0
    return replace(point, setup=replace(point.setup, in_flight=in_flight))


def _check_pair(before: Scrape, after: Scrape, grown: Count) -> None:
    pair = f"{before.path} and {after.path}"
    needed = ("prompt_tokens", "generation_tokens", "e2e_request_latency_seconds_count")
    models = {
        each.labels.get("model_name") for one in (before, after) for each in one.series("prompt_tokens")
    }
    if before.engine != after.engine or len(models) > 1:
        raise InputError(f"{pair}: are of more than one engine or model. Give two scrapes of one server.")
    starts = [{each.value for each in one.series("process_start_time_seconds")} for one in (before, after)]
    if any(grown(name) < 0 for name in needed) or (all(starts) and starts[0] != starts[1]):
        raise InputError(
            f"{pair}: the counters did not run on from the first to the second. Give the earlier scrape first; "
            "if it is, the server was restarted between them, so scrape it again."
        )
    if missing := [name for name in needed if not after.series(name)]:
        raise InputError(f"{after.path}: has no {after.engine}:{missing[0]}. Save the whole of /metrics.")
    if not all(grown(name) for name in needed) or grown(needed[-1]) < 1:
        raise InputError(f"{pair}: no request finished between them. Scrape before and after a run.")


def _seconds_between(before: Scrape, after: Scrape) -> float | None:
    """A server's own page has no times. A page from Prometheus's federation has."""
    start, end = (
        max((float(each.timestamp) for each in one.samples if each.timestamp), default=None)
        for one in (before, after)
    )
    return end - start if start and end and end > start else None


def _vllm_values(after: Scrape, grown: Count) -> tuple[Values, Values]:
    """The older `prefix_cache_*` counters give hit rates only if no queued request was counted twice."""
    sources = ("local_cache_hit", "external_kv_transfer", "local_compute")
    values = hit_shares(*(grown("prompt_tokens_by_source", source=source) for source in sources))
    prompt = grown("prompt_tokens")
    if not values and math.isclose(grown("prefix_cache_queries"), prompt, rel_tol=0.02):
        gpu, host = grown("prefix_cache_hits"), grown("external_prefix_cache_hits")
        values = hit_shares(gpu, host, max(prompt - gpu - host, 0))
    if drafts := grown("spec_decode_num_drafts"):
        values["draft_tokens"] = round(grown("spec_decode_num_draft_tokens") / drafts)
        values["acceptance_length"] = 1 + grown("spec_decode_num_accepted_tokens") / drafts
    configs = after.series("cache_config_info")
    config: Mapping[str, str] = configs[0].labels if configs else {}
    other = {"prefix_caching": config.get("enable_prefix_caching")}
    if config.get("cache_dtype", "").startswith("fp8"):
        values["kv_dtype"] = "fp8"
    if len(configs) == 1 and config.get("num_gpu_blocks", "").isdecimal():  # DP ranks report their sum
        values["block_size"], other["num_gpu_blocks"] = config.get("block_size"), config["num_gpu_blocks"]
    return values, other


def _sglang_values(after: Scrape, grown: Count) -> tuple[Values, Values]:
    cached = grown("cached_tokens")
    sources = {each.labels.get("cache_source", "") for each in after.series("cached_tokens")}
    host = sum(
        grown("cached_tokens", cache_source=name) for name in sources if name.startswith(("host", "storage"))
    )
    values = hit_shares(cached - host, host, max(grown("prompt_tokens") - cached, 0))
    if pools := after.series("max_total_num_tokens"):
        values["reported_pool_tokens"] = pools[0].value or None
    if verified := grown("spec_verify_calls"):
        values["acceptance_length"] = max(grown("generation_tokens") / verified, 1)
    if (drafts := after.series("spec_num_draft_tokens")) and drafts[0].value > 1:
        values["draft_tokens"] = drafts[0].value - 1
    return values, {}


class _Dialect(NamedTuple):
    queues: tuple[str, ...]  # the gauges that add up to the requests in flight
    values: Callable[[Scrape, Count], tuple[Values, Values]]  # columns, and other settings


# By the prefix of the metrics' names, which is the engine's name.
_DIALECTS = {
    "vllm": _Dialect(("num_requests_running", "num_requests_waiting"), _vllm_values),
    "sglang": _Dialect(("num_running_reqs", "num_queue_reqs"), _sglang_values),
}
_PREFIX = rf"({'|'.join(_DIALECTS)})[:_]"
_ENGINE_METRIC = re.compile(
    rf"^(?:# TYPE )?{_PREFIX}(?:prompt_tokens|num_requests_running|num_running_reqs)", re.MULTILINE
)

READER = Reader(
    lambda entry: bool(_ENGINE_METRIC.search(entry.text)),
    lambda entry: [_parse(entry.text, entry.path)],
    _pairs,
)
