"""Several seeds as one figure, and how far a real run may be from it."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from kvsim.simulation._calibration import Basis
from kvsim.simulation._causes import CAUSES
from kvsim.simulation._expected_errors import (
    COVERAGE,
    HOST_HIT_FLOOR,
    RATIOS,
    ROOMY_SHORTFALL,
    SHARES,
    expected_errors,
)
from kvsim.simulation._metrics import Metrics

RANGED = (*SHARES, *RATIOS, "p90_interactivity")
UNCERTAINTY_SUFFIXES = ("_std", "_low", "_high")

_DEVIATIONS = NormalDist().inv_cdf((1 + COVERAGE) / 2)
# The cliff is a feedback loop: lost context is computed again, and the new copy pushes out more.
_CLIFF_LOST_SHARE = 0.25  # of the computed tokens
_COLLAPSED_HIT = 0.25  # below it the fall is over, and memory changes little


def combine_seeds(runs: Sequence[Metrics], basis: Basis) -> Metrics:
    """The mean of each metric, and for those in `RANGED` the seeds' spread and a range."""
    metrics = dict(runs[0]) if len(runs) == 1 else _mean(runs)
    metrics["near_cliff"] = _is_near_cliff(metrics)
    errors = expected_errors(basis, under_pressure=_is_under_pressure(metrics))
    errors.setdefault("p90_interactivity", errors["mean_itl_s"])
    for name in RANGED:
        values = _defined(runs, name)
        spread = stdev(values) if len(values) > 1 else None
        low, high = _range(name, metrics[name], spread or 0.0, errors[name])
        metrics |= {f"{name}_std": spread, f"{name}_low": low, f"{name}_high": high}
    return metrics


def _mean(runs: Sequence[Metrics]) -> Metrics:
    mean: Metrics = {name: fmean(values) if (values := _defined(runs, name)) else None for name in runs[0]}
    # Totals come from the means of their parts, so that rounding leaves the sums exact.
    mean["computed_tokens"] = sum(mean[cause.metric] for cause in CAUSES)
    mean["prompt_tokens"] = mean["gpu_hit_tokens"] + mean["host_hit_tokens"] + mean["computed_tokens"]
    return mean | {"concurrency": runs[0]["concurrency"], "valid": all(run["valid"] for run in runs)}


def _defined(runs: Sequence[Metrics], name: str) -> list[float]:
    return [run[name] for run in runs if run[name] is not None]


def _range(name: str, value: float | None, spread: float, error: float) -> tuple[float | None, float | None]:
    if value is None:
        return None, None
    if name in SHARES:
        width = math.hypot(error, _DEVIATIONS * spread)
        return max(value - width, 0.0), min(value + width, 1.0)
    factor = math.exp(math.hypot(error, _DEVIATIONS * spread / value if value else 0))
    return value / factor, value * factor


def _is_under_pressure(metrics: Metrics) -> bool:
    """The rule by which the measured errors are split, applied to a prediction."""
    if metrics["gpu_hit"] is None:
        return True
    roomy_hit = (metrics["theoretical_hit"] or 0) - ROOMY_SHORTFALL
    return bool(metrics["host_hit"] > HOST_HIT_FLOOR or metrics["gpu_hit"] < roomy_hit)


def _is_near_cliff(metrics: Metrics) -> bool:
    """Whether context that was lost makes up much of the prefill work, while there are hits left to lose."""
    if not metrics["evicted_miss_tokens"]:
        return False
    lost = metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"]
    return bool(
        lost >= _CLIFF_LOST_SHARE * metrics["computed_tokens"]
        and metrics["prefill_avoided"] >= _COLLAPSED_HIT
    )
