"""How far a real run may be from a prediction: quantiles of perturbed runs, padded, within physical bounds."""

import math
from collections.abc import Iterable, Mapping, Sequence

from kvsim.simulation.expected_errors import COVERAGE, SHARES, padding_key
from kvsim.simulation.metrics import Metrics

Range = tuple[float, float]
Padding = Mapping[str, float]
"""By metric, the error that no perturbed input explains: a difference for a share, else a log ratio."""

_RATES = ("total_tokens_per_s", "tokens_per_s_per_gpu", "output_tokens_per_s")
RANGED = (*SHARES, *_RATES, "mean_ttft_s", "p50_ttft_s", "p90_ttft_s", "mean_itl_s", "p90_interactivity")
_PADDED_LIKE = dict.fromkeys(_RATES, _RATES[0]) | {
    "mean_ttft_s": "p90_ttft_s",
    "p90_interactivity": "mean_itl_s",
}


def figure_ranges(metrics: Metrics, members: Sequence[Metrics], padding: Padding) -> dict[str, Range]:
    """For those of `RANGED` that the figures and the members define. Each range holds its figure."""
    ranges = {}
    for name in RANGED:
        # A member that finishes nothing has no latency, but it does have a throughput.
        values = [member[name] or 0.0 for member in members if member[name] is not None or name in _RATES]
        if values and (value := metrics[name]) is not None:
            pad = padding.get(padding_key(name, metrics), padding.get(_PADDED_LIKE.get(name, name), 0.0))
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
        return 1.0  # an open loop sets its own pace
    waiting = run["requests"] * run["mean_latency_s"] / (run["concurrency"] * run["elapsed_s"])
    return 1 / (1 - waiting) if waiting < 1 else math.inf


def _order(ranges: dict[str, Range], lesser: str, greater: str) -> None:
    """Neither end of a figure can pass that of one which is greater in every run."""
    if lesser in ranges and greater in ranges:
        (low, high), (greater_low, greater_high) = ranges[lesser], ranges[greater]
        ranges[lesser] = low, min(high, greater_high)
        ranges[greater] = max(low, greater_low), greater_high
