"""How two points that ran on the same seeds differ, and whether that is more than noise."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import stdev
from typing import Any, NamedTuple

from kvsim.simulation.metrics import Metrics
from kvsim.simulation.uncertainty import gain_range, has_collapsed, ratio_range
from kvsim.studies.evaluate import PointResult
from kvsim.studies.levels import DISK, DRAM, LEVELS, Level, levels_of

Baselines = dict[PointResult, PointResult]

THROUGHPUT = "total_tokens_per_s"
WAIT = "p90_wait_s"  # not the TTFT, which leaves out the requests that an overload starves

# Past these waits nobody would run a deployment, so its throughput is no reason to buy it.
OVERLOADED_WAIT_S = 120
COLLAPSED_WAIT_S = 60

# Repeats of real runs differ by 1.5% to 6% in throughput, and by 7.5% on the cache cliff.
_LEAST_NOISE = {THROUGHPUT: 0.03, "tokens_per_s_per_gpu": 0.03, WAIT: 0.15}
_CLIFF_FACTOR = 2.5
_SEEDS_THAT_SHOW_NOISE = 3
_CHANCE_WORTH_A_WORD = 0.2
_CLEAR_WAIT = 0.5  # among many members, a smaller fall in the wait turns up by luck


class Change(NamedTuple):
    ratio: float
    noise: float  # as a share
    low: float  # of the paired members' ratios; with no members, the ratio itself
    high: float

    @property
    def rises(self) -> bool:
        return self.ratio > 1 + self.noise and self.low > 1

    @property
    def falls(self) -> bool:
        return self.ratio < 1 / (1 + self.noise) and self.high < 1


def change(new: PointResult, old: PointResult, metric: str) -> Change:
    """Of two valid results."""
    logs = [
        math.log(one.metrics[metric] / other.metrics[metric])
        for one, other in zip(new.runs, old.runs, strict=True)
    ]
    noise = _LEAST_NOISE[metric]
    is_measured = new.members or len(logs) >= _SEEDS_THAT_SHOW_NOISE
    if not is_measured and (new.metrics["near_cliff"] or old.metrics["near_cliff"]):
        noise *= _CLIFF_FACTOR
    if len(logs) > 1:
        noise = max(noise, math.expm1(2 * stdev(logs) / math.sqrt(len(logs))))
    ratio = new.metrics[metric] / old.metrics[metric]
    return Change(ratio, noise, *ratio_range(ratio, new.members, old.members, metric))


def is_overloaded(metrics: Mapping[str, Any]) -> bool:
    """Of a valid run."""
    wait_s = metrics[WAIT] or 0
    is_too_slow = wait_s > OVERLOADED_WAIT_S or (wait_s > COLLAPSED_WAIT_S and has_collapsed(metrics))
    return bool(metrics["overloaded"] or is_too_slow)


def is_better(new: PointResult, old: PointResult) -> bool:
    """More throughput, or as much with a shorter wait, as in an open loop. Either is beyond the noise."""
    throughput = change(new, old, THROUGHPUT)
    if throughput.rises or throughput.falls:
        return throughput.rises
    return change(new, old, WAIT).falls


def pays(tiered: PointResult, bare: PointResult) -> bool:
    return not is_overloaded(tiered.metrics) and is_better(tiered, bare)


def may_be_better(new: PointResult, old: PointResult) -> bool:
    """Whether the prediction is better, if only by luck, or enough of the members are much better."""
    clear = sum(_helps(*pair, _CLEAR_WAIT) for pair in zip(new.members, old.members, strict=True))
    return seems_better(new, old) or 0 < clear >= _CHANCE_WORTH_A_WORD * len(new.members)


def seems_better(new: PointResult, old: PointResult) -> bool:
    return _helps(new.metrics, old.metrics)


def members_helped(new: PointResult, old: PointResult) -> int:
    return sum(map(_helps, new.members, old.members))


def _helps(new: Metrics, old: Metrics, wait_noise: float = _LEAST_NOISE[WAIT]) -> bool:
    if not (new["requests"] and old["requests"]):
        return bool(new["requests"])
    ratio, level = new[THROUGHPUT] / old[THROUGHPUT], 1 + _LEAST_NOISE[THROUGHPUT]
    return bool(ratio > level or (ratio >= 1 / level and new[WAIT] * (1 + wait_noise) < old[WAIT]))


def extra_prefill_avoided(new: PointResult, old: PointResult) -> float:
    return float(new.metrics["prefill_avoided"] - old.metrics["prefill_avoided"])


def without(results: Sequence[PointResult], levels: Iterable[Level]) -> Baselines:
    """For each result that has one, the result that differs only in having none of `levels`."""
    dropped = frozenset(levels)
    found = {_identity(result, levels_of(result)): result for result in results}
    wanted = {result: _identity(result, levels_of(result) - dropped) for result in results}
    return {result: found[key] for result, key in wanted.items() if key in found}


def baselines(results: Sequence[PointResult]) -> Baselines:
    """What each result's gain is held against: the same point with no tier, or else no disk, or else no DRAM."""
    chosen = without(results, LEVELS)
    for level in (DISK, DRAM):
        pairs = {new: old for new, old in without(results, [level]).items() if level.is_in(new)}
        chosen = pairs | chosen
    used = {_identity(old, levels_of(old)): old for old in chosen.values()}
    return {r: used[key] for r in results if (key := _identity(r, levels_of(r))) in used} | chosen


def _identity(result: PointResult, kept: frozenset[Level]) -> Hashable:
    """Of the point with only the levels `kept`. A disk with no DRAM still has the host's back end and links."""
    ignored = ("disk.",) * (DISK not in kept) + (
        () if DRAM in kept else DRAM.size_keys if kept else ("host.",)
    )
    return kept, tuple(
        setting
        for setting in result.point.setting_texts
        if not setting[0].startswith(ignored) and setting[0] not in ("name", "description")
    )


def _lack(baseline: PointResult) -> str:
    return "no disk" if DRAM.is_in(baseline) else "no DRAM" if DISK.is_in(baseline) else "no tier"


def fill_gains(results: Sequence[PointResult]) -> None:
    for result, baseline in baselines(results).items():
        new, old = result.metrics, baseline.metrics
        if new["requests"] and old["requests"]:
            new["gain_against"] = _lack(baseline)
            new["extra_prefill_avoided"] = extra_prefill_avoided(result, baseline)
            new["throughput_gain"] = gain = new[THROUGHPUT] / old[THROUGHPUT]
            if result.members:
                ends = gain_range(gain, result.members, baseline.members, result.padding)
                new["throughput_gain_low"], new["throughput_gain_high"] = ends
        if levels_of(result) != levels_of(baseline) and new["valid"] and old["valid"]:
            new["tier_pays"] = pays(result, baseline)
