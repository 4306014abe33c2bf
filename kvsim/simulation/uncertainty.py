"""The runs of one point as one set of figures, with how far to trust them."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from kvsim.simulation.causes import CAUSES
from kvsim.simulation.metrics import Metrics
from kvsim.simulation.ranges import RANGED, Padding, figure_ranges

UNCERTAINTY_SUFFIXES = ("_std", "_low", "_high")
COLLAPSE_SHORTFALL = 0.10  # of the prompt tokens, against an infinite cache

# The cliff is a feedback loop: lost context is computed again, and the new copy pushes out more.
_CLIFF_LOST_SHARE = 0.25  # of the computed tokens
_COLLAPSED_HIT = 0.25  # below it the fall is over, and memory changes little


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
    return mean | {"concurrency": runs[0]["concurrency"], "valid": all(run["valid"] for run in runs)}


def _defined(runs: Sequence[Metrics], name: str) -> list[float]:
    return [run[name] for run in runs if run[name] is not None]


def _is_near_cliff(metrics: Metrics) -> bool:
    """Whether context that was lost makes up much of the prefill work, while there are hits left to lose."""
    if not metrics["evicted_miss_tokens"]:
        return False
    lost = metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"]
    return bool(
        lost >= _CLIFF_LOST_SHARE * metrics["computed_tokens"]
        and metrics["prefill_avoided"] >= _COLLAPSED_HIT
    )
