"""How two points that ran on the same seeds differ, and whether that is more than noise."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

from kvsim.simulation._result import Result

THROUGHPUT = "total_tokens_per_s"
WAIT = "p90_wait_s"  # not the TTFT, which leaves out the requests that an overload starves

# Repeats of real runs differ by 1.5% to 6% in throughput, and by 7.5% on the cache cliff.
_LEAST_NOISE = {THROUGHPUT: 0.03, "tokens_per_s_per_gpu": 0.03, WAIT: 0.25}
_CLIFF_FACTOR = 2.5
_LEAST_EXTRA_PREFILL = 0.01
_SEEDS_THAT_SHOW_NOISE = 3


@dataclass(frozen=True)
class Change:
    ratio: float
    noise: float  # as a share

    @property
    def rises(self) -> bool:
        return self.ratio > 1 + self.noise

    @property
    def falls(self) -> bool:
        return self.ratio < 1 / (1 + self.noise)


def change(new: Result, old: Result, metric: str) -> Change:
    """Of two valid results."""
    logs = [
        math.log(one.metrics[metric] / other.metrics[metric])
        for one, other in zip(new._runs, old._runs, strict=True)
    ]
    noise = _LEAST_NOISE[metric]
    if len(logs) < _SEEDS_THAT_SHOW_NOISE and (new.metrics["near_cliff"] or old.metrics["near_cliff"]):
        noise *= _CLIFF_FACTOR
    if len(logs) > 1:
        noise = max(noise, math.expm1(2 * stdev(logs) / math.sqrt(len(logs))))
    return Change(new.metrics[metric] / old.metrics[metric], noise)


def is_better(new: Result, old: Result) -> bool:
    """More throughput, or as much with a wait that more hits have shortened, as in an open loop."""
    throughput = change(new, old, THROUGHPUT)
    if throughput.rises or throughput.falls:
        return throughput.rises
    return extra_prefill_avoided(new, old) >= _LEAST_EXTRA_PREFILL and change(new, old, WAIT).falls


def extra_prefill_avoided(new: Result, old: Result) -> float:
    return float(new.metrics["prefill_avoided"] - old.metrics["prefill_avoided"])


def baselines(results: Sequence[Result]) -> dict[Result, Result]:
    """For each result that has one, the result that differs only in having no tier."""
    keys = {result: _apart_from_tier(result) for result in results}
    without = {key: result for result, key in keys.items() if not result.metrics["host_bytes"]}
    return {result: without[key] for result, key in keys.items() if key in without}


def _apart_from_tier(result: Result) -> str:
    settings = result._point.scenario.plain_settings()
    kept = {
        k: v for k, v in settings.items() if not k.startswith("host.") and k not in ("name", "description")
    }
    return json.dumps(kept, sort_keys=True)


def fill_gains(results: Sequence[Result]) -> None:
    for result, baseline in baselines(results).items():
        new, old = result.metrics, baseline.metrics
        if new["requests"] and old["requests"]:
            new["extra_prefill_avoided"] = extra_prefill_avoided(result, baseline)
            new["throughput_gain"] = new[THROUGHPUT] / old[THROUGHPUT]
        if new["host_bytes"] and new["valid"] and old["valid"]:
            new["tier_pays"] = is_better(result, baseline)
