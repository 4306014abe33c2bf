"""How far to trust a prediction.

A point's runs become one set of figures. Each range is the middle of the perturbed runs, padded by the error that
the cross-validation in experiments/accuracy leaves unexplained, and held within physical bounds.
"""

import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from kvsim.simulation.metrics import CAUSES, Metrics
from kvsim.timing.calibration import Basis

PADDING = Path(__file__).parent / "data" / "padding.toml"
COVERAGE = 0.8

# What puts a point under pressure, whether measured or predicted.
HOST_HIT_FLOOR = 0.01
ROOMY_SHORTFALL = 0.03  # a pool with room to spare still stays this far below the theoretical hit rate

SHARES = ("gpu_hit", "host_hit", "prefill_avoided")  # errors are differences
RATIOS = ("total_tokens_per_s", "p50_ttft_s", "p90_ttft_s", "mean_itl_s")  # errors are |ln(ratio)|

UNCERTAINTY_SUFFIXES = ("_std", "_low", "_high")
COLLAPSE_SHORTFALL = 0.10  # of the prompt tokens, against an infinite cache

# The cliff is a feedback loop: lost context is computed again, and the new copy pushes out more.
_CLIFF_LOST_SHARE = 0.25  # of the computed tokens
_CLIFF_LEAST_HIT = 0.25  # below it the fall is over, and memory changes little

Range = tuple[float, float]
Padding = Mapping[str, float]
"""By metric, the error that no perturbed input explains: a difference for a share, else a log ratio."""

_RATES = ("total_tokens_per_s", "tokens_per_s_per_gpu", "output_tokens_per_s", "requests_per_s")
RANGED = (*SHARES, *_RATES, "mean_ttft_s", "p50_ttft_s", "p90_ttft_s", "mean_itl_s", "p90_interactivity")
_PADDED_LIKE = dict.fromkeys(_RATES, _RATES[0]) | {
    "mean_ttft_s": "p90_ttft_s",
    "p90_interactivity": "mean_itl_s",
}


def padding_key(name: str, metrics: Mapping[str, Any]) -> str:
    """Hit rates err far more where the prediction itself shows pressure, so those have a padding of their own."""
    if name not in SHARES:
        return name
    shortfall = (metrics["theoretical_hit"] or 0) - metrics["gpu_hit"]
    is_pressed = metrics["host_hit"] > HOST_HIT_FLOOR or shortfall > ROOMY_SHORTFALL
    return (
        f"{name}_under_pressure"
        if is_pressed and metrics["evicted_miss_tokens"] + metrics["host_hit_tokens"]
        else name
    )


@cache
def shipped_padding() -> dict[str, dict[str, float]]:
    return tomllib.loads(PADDING.read_text(encoding="utf-8"))


def padding(basis: Basis) -> dict[str, float]:
    """By metric, the half-width that is added in quadrature to the members', for what no input explains."""
    return dict(shipped_padding()[basis])


def ranged_metrics(runs: Sequence[Metrics], members: Sequence[Metrics], padding: Padding) -> Metrics:
    """The mean of each metric over the seeds' `runs`, and for those in `RANGED` their spread and a range.

    With no `members`, the ranges and `collapse_chance` are None.
    """
    metrics = dict(runs[0]) if len(runs) == 1 else _mean(runs)
    chance = fmean(map(has_collapsed, members)) if members else None
    metrics["near_cliff"] = _is_near_cliff(metrics)
    metrics["collapse_chance"] = chance
    ranges = figure_ranges(metrics, members, padding)
    for name in RANGED:
        values = _defined(runs, name)
        low, high = ranges.get(name, (None, None))
        spread = stdev(values) if len(values) > 1 else None
        metrics |= {f"{name}_std": spread, f"{name}_low": low, f"{name}_high": high}
    return metrics


def has_collapsed(metrics: Mapping[str, Any]) -> bool:
    """Whether the cache loses much of what an infinite one would hold, or the run is stuck altogether."""
    if not metrics["prompt_tokens"]:
        return not metrics["rejected"]
    if not metrics["evicted_miss_tokens"]:
        return False
    unreachable = metrics["new_miss_tokens"] + metrics["rounding_miss_tokens"]
    return bool(metrics["computed_tokens"] - unreachable > COLLAPSE_SHORTFALL * metrics["prompt_tokens"])


def may_collapse(metrics: Mapping[str, Any]) -> bool:
    """Whether the members disagree, with each other or with the figures."""
    return metrics["collapse_chance"] not in (None, has_collapsed(metrics))


def _mean(runs: Sequence[Metrics]) -> Metrics:
    mean: Metrics = {name: fmean(values) if (values := _defined(runs, name)) else None for name in runs[0]}
    # Totals come from the means of their parts, so that rounding leaves the sums exact.
    mean["computed_tokens"] = sum(mean[cause.metric] for cause in CAUSES)
    mean["prompt_tokens"] = mean["gpu_hit_tokens"] + mean["host_hit_tokens"] + mean["computed_tokens"]
    mean["overloaded"] = None if mean["overloaded"] is None else mean["overloaded"] > 0
    load = {name: runs[0][name] for name in ("concurrency", "rate")}
    return mean | load | {"valid": all(run["valid"] for run in runs)}


def _defined(runs: Sequence[Metrics], name: str) -> list[float]:
    return [run[name] for run in runs if run[name] is not None]


def _is_near_cliff(metrics: Metrics) -> bool:
    """Whether context that was lost makes up much of the prefill work, while there are hits left to lose."""
    if not metrics["evicted_miss_tokens"]:
        return False
    lost = metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"]
    return bool(
        lost >= _CLIFF_LOST_SHARE * metrics["computed_tokens"]
        and metrics["prefill_avoided"] >= _CLIFF_LEAST_HIT
    )


def figure_ranges(metrics: Metrics, members: Sequence[Metrics], padding: Padding) -> dict[str, Range]:
    """For those of `RANGED` that the figures and the members define. Each range holds its figure."""
    ranges = {}
    for name in RANGED:
        # A member that finishes nothing has no latency, but it does have a throughput.
        values = [member[name] or 0.0 for member in members if member[name] is not None or name in _RATES]
        if values and (value := metrics[name]) is not None:
            pad = padding.get(padding_key(name, metrics), padding.get(_PADDED_LIKE.get(name, name), 0.0))
            if (
                name in _RATES
                and metrics["rate"]
                and not any(run["overloaded"] for run in (metrics, *members))
            ):
                pad = 0.0  # the throughput is the load's own
            if name in SHARES:
                ranges[name] = _share_range(value, values, pad, metrics["theoretical_hit"] or 1.0)
            else:
                low, high = _padded_ratios(value, middle_of(values), pad)
                if name in _RATES:
                    high = min(high, max((run[name] or 0) * _headroom(run) for run in (metrics, *members)))
                ranges[name] = low, high
    _order(ranges, "gpu_hit", "prefill_avoided")
    _order(ranges, "host_hit", "prefill_avoided")
    _order(ranges, "p50_ttft_s", "p90_ttft_s")
    if ranges.get("host_hit") == (0, 0):
        ranges["gpu_hit"] = ranges["prefill_avoided"]
    return ranges


def gain_range(gain: float, tiered: Sequence[Metrics], bare: Sequence[Metrics], padding: Padding) -> Range:
    """Of a tier's throughput over that with none. Members are paired, so an error that both share cancels."""
    ends = ratio_range(gain, tiered, bare, _RATES[0])
    pad = padding.get("throughput_gain", 0.0)
    low, high = _padded_ratios(gain, ends, pad)
    # What is unexplained errs in the size of a gain. It makes none where the tier changes nothing.
    least, most = (math.exp(abs(math.log(end)) / 2) for end in ends)
    return max(low, ends[0] / least), min(high, ends[1] * most)


def ratio_range(ratio: float, above: Sequence[Metrics], below: Sequence[Metrics], name: str) -> Range:
    """The middle of the paired members' ratios, stretched to hold `ratio`."""
    pairs = zip(above, below, strict=False)
    low, high = middle_of(
        [one[name] / other[name] for one, other in pairs if one[name] and other[name]] or [ratio]
    )
    return min(low, ratio), max(high, ratio)


def middle_of(values: Iterable[float]) -> Range:
    """The central `COVERAGE`, by Hazen's rule, since each member stands for an equal slice of its inputs."""
    ordered = sorted(values)

    def quantile(share: float) -> float:
        below, weight = divmod(max(share * len(ordered) - 0.5, 0), 1)
        low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
        return low + weight * (high - low)

    return quantile((1 - COVERAGE) / 2), quantile((1 + COVERAGE) / 2)


def _share_range(value: float, values: Sequence[float], pad: float, infinite_hit: float) -> Range:
    if not (value or any(values)):  # no tier, no prefix caching, or nothing to find
        return 0.0, 0.0
    low, high = middle_of(values)
    down, up = (math.hypot(max(gap, 0), pad) for gap in (value - low, high - value))
    # The infinite cache counts whole blocks, so with short prompts a hit rate itself can pass it.
    return max(value - down, 0.0), min(value + up, max(infinite_hit, value))


def _padded_ratios(value: float, ends: Range, pad: float) -> Range:
    if not value:
        return 0.0, ends[1]
    up = math.hypot(math.log(max(ends[1] / value, 1)), pad)
    down = math.hypot(math.log(max(value / ends[0], 1)), pad) if ends[0] else math.inf
    return value * math.exp(-down), value * math.exp(up)


def _headroom(run: Metrics) -> float:
    """How many times its throughput the run's load could send, if every reply came at once."""
    if not (run["concurrency"] and run["requests"]):
        return math.inf if run["overloaded"] else 1.0  # an open loop sets the pace while the server keeps up
    waiting = run["requests"] * run["mean_latency_s"] / (run["concurrency"] * run["elapsed_s"])
    return 1 / (1 - waiting) if waiting < 1 else math.inf


def _order(ranges: dict[str, Range], lesser: str, greater: str) -> None:
    """Neither end of a figure can pass that of one which is greater in every run."""
    if lesser in ranges and greater in ranges:
        (low, high), (greater_low, greater_high) = ranges[lesser], ranges[greater]
        ranges[lesser] = low, min(high, greater_high)
        ranges[greater] = max(low, greater_low), greater_high
