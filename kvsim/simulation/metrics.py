"""The table of metrics, and how each follows from a run's `Sample`.

A new metric is one row of `SECTIONS`. From there it reaches `--json`, tables and saved sweeps, is averaged over
seeds, is compared by `kvsim check`, and is listed in the docs. For a range, also name it in `uncertainty.RANGED`.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from kvsim.simulation.sample import STATISTICS, HitWindow, Sample, ratio
from kvsim.simulation.simulate import Outcome
from kvsim.util.format import compact, count, dram, number, percent, rate, seconds, times
from kvsim.util.units import format_bytes
from kvsim.workload.replay.load import Load

Metrics = dict[str, Any]
"""By name. None stands for a figure that the run does not define, such as a mean of no requests."""

MOST_REJECTED = 0.01


class Tolerance(Enum):
    """How `kvsim check` compares a figure with its saved value."""

    POINTS = auto()  # by their difference
    RELATIVE = auto()  # by their ratio
    EXACT = auto()
    UNCHECKED = auto()  # words, and what follows from figures that are compared already


class Unit(NamedTuple):
    name: str
    write: Callable[[Any], str]
    write_short: Callable[[Any], str]  # for a column of a wide table
    tolerance: Tolerance = Tolerance.RELATIVE
    dtype: type = float  # of a column that holds only nulls


SHARE = Unit("share", percent, percent, Tolerance.POINTS)
CHANCE = Unit("share", "{:.0%}".format, "{:.0%}".format, Tolerance.UNCHECKED)
RATIO = Unit("ratio", number, number)
GAIN = Unit("ratio", times, times)
COUNT = Unit("count", count, compact)
SETTING = Unit("count", count, count, Tolerance.EXACT, int)
TOKENS = Unit("tokens", count, compact)
THROUGHPUT = Unit("tokens/s", number, compact)
RATE = Unit("1/s", number, number)
RATE_SETTING = Unit("1/s", rate, rate, Tolerance.EXACT)
SPEED = Unit("tokens/s", number, number)
SECONDS = Unit("s", seconds, seconds)
BYTES = Unit("bytes", format_bytes, dram)
FLAG = Unit("flag", str, str, Tolerance.EXACT, bool)
TEXT = Unit("text", str, str, Tolerance.EXACT, str)


class Metric(NamedTuple):
    name: str
    unit: Unit
    meaning: str
    formula: Callable[[Sample], Any] | None = None  # None if it comes from a point or a study, not one run
    is_checked: bool = True

    @property
    def tolerance(self) -> Tolerance:
        return self.unit.tolerance if self.is_checked else Tolerance.UNCHECKED


class Cause(NamedTuple):
    """Why a prompt token was computed and not reused, and what a user can do about it."""

    name: str
    label: str
    knob: str
    """`{role}` is the section of the workers that prefill, `{keeping}` their key for checkpoints, and `{room}`
    how to make the tiers hold more."""

    @property
    def field(self) -> str:
        """Of the kernel's `Row`."""
        return f"{self.name}_misses"

    @property
    def metric(self) -> str:
        return f"{self.name}_miss_tokens"


CAUSES = (
    Cause("new", "never seen before", "none: no cache can hold them"),
    Cause("evicted", "evicted from every tier", "{room}, or enlarge the GPU pool"),
    Cause("rounding", "lost to block rounding", "lower {role}.block_size or match_unit"),
    Cause("checkpoint", "no window or state kept", "{room}, or keep more: {role}.{keeping}"),
    Cause("other_rank", "cached on another rank", "router.policy or affinity, or a shared store"),
)


LINKS = {
    "gpu_link_busy": "GPU to host",
    "dram_busy": "DRAM",
    "network_busy": "network",
    "disk_read_busy": "disk reads",
    "disk_write_busy": "disk writes",
}
"""The metric of each kind of link, with its name in a sentence."""


def _distribution(name: str, unit: Unit, meaning: str) -> Iterator[Metric]:
    """A row for each statistic of an entry of `Sample.statistics`. `{}` in `meaning` stands for the statistic."""

    def row(kind: str) -> Metric:
        return Metric(f"{kind}_{name}", unit, meaning.format(kind), lambda run: run.statistics[name][kind])

    return map(row, STATISTICS)


def _misses(cause: Cause) -> Metric:
    return Metric(
        cause.metric, TOKENS, f"Computed tokens: {cause.label}", lambda run: run.tokens(cause.field)
    )


def _of_outcome(name: str, unit: Unit, meaning: str) -> Metric:
    return Metric(name, unit, meaning, lambda run: getattr(run.outcome, name))


def _busy(link: str, meaning: str) -> Metric:
    return Metric(f"{link}_busy", SHARE, meaning, lambda run: run.outcome.busy[f"{link}_busy"])


def _is_valid(run: Sample) -> bool:
    rejected_share = ratio(run.rejected, run.rejected + len(run.source))
    return rejected_share is not None and rejected_share <= MOST_REJECTED


# A sweep fills these where it also holds the same point with no tier, no disk or no DRAM.
GAINS = (
    Metric(
        "extra_prefill_avoided",
        SHARE,
        "The difference in `prefill_avoided` from the point that `gain_against` names. It is not `host_hit`, "
        "because a tier changes the GPU's hits too",
    ),
    Metric("throughput_gain", GAIN, "The ratio of `total_tokens_per_s` to that point's. 1 is no gain"),
    Metric("throughput_gain_low", GAIN, "The low end of its range, from paired runs", is_checked=False),
    Metric("throughput_gain_high", GAIN, "The high end of that range", is_checked=False),
    Metric("tier_pays", FLAG, "Whether the gain is sure, at a load that is not overloaded", is_checked=False),
    Metric(
        "gain_against",
        TEXT,
        "The same point with `no tier`, if the sweep holds it; or else with `no disk`, or else with `no DRAM`",
        is_checked=False,
    ),
)
# The rows with a formula are in the order of a result's columns.
SECTIONS: dict[str, tuple[Metric, ...]] = {
    "Load": (
        Metric(
            "concurrency",
            SETTING,
            "Live sessions, idle ones included; requests in flight under the sequential driver; null in "
            "an open loop",
            lambda run: run.load.concurrency,
        ),
        Metric(
            "rate",
            RATE_SETTING,
            "Sessions, or lone requests, that arrive in a second; null under any other load",
            lambda run: run.load.spec.rate,
        ),
        Metric(
            "live_sessions",
            COUNT,
            "Sessions under way, idle ones included: the concurrency, or at a rate their mean over the window. "
            "Null if that rate overloads the deployment",
            Sample.live_sessions,
        ),
        Metric("requests", COUNT, "Requests that count", lambda run: len(run.source)),
        Metric(
            "sessions_played",
            COUNT,
            "The different sessions of the trace among them; null if it marks none",
            lambda run: int(np.count_nonzero(np.bincount(run.load.session[run.source] + 1)[1:])) or None,
        ),
        Metric(
            "compactions",
            COUNT,
            "Requests that are the first after a compaction",
            lambda run: int(np.count_nonzero(run.load.prompts.is_compaction[run.source])),
        ),
        Metric(
            "compacted_requests",
            COUNT,
            "Requests that are shorter than recorded, to fit the context",
            lambda run: int(np.count_nonzero(run.load.prompts.is_compacted[run.source])),
        ),
    ),
    "Where prompt tokens came from": (
        Metric(
            "gpu_hit",
            SHARE,
            "The share of `prompt_tokens` found in the GPU pool. A P/D transfer is never a hit",
            lambda run: ratio(run.gpu_hit_tokens, run.prompt_tokens),
        ),
        Metric(
            "host_hit",
            SHARE,
            "The share of `prompt_tokens` loaded from any tier: a host pool, a store or a disk",
            lambda run: ratio(run.host_hit_tokens, run.prompt_tokens),
        ),
        Metric(
            "disk_hit",
            SHARE,
            "The share of `prompt_tokens` read from a disk. It is a part of `host_hit`",
            lambda run: ratio(run.tokens("disk_hit_tokens"), run.prompt_tokens),
        ),
        Metric(
            "prefill_avoided",
            SHARE,
            "`gpu_hit` + `host_hit`",
            lambda run: (
                run.gpu_hit_tokens / total + run.host_hit_tokens / total
                if (total := run.prompt_tokens)
                else None
            ),
        ),
        Metric(
            "prompt_tokens",
            TOKENS,
            "`gpu_hit_tokens` + `host_hit_tokens` + `computed_tokens`, exactly, at each request's first "
            "admission",
            lambda run: run.prompt_tokens,
        ),
        Metric("gpu_hit_tokens", TOKENS, "The tokens behind `gpu_hit`", lambda run: run.gpu_hit_tokens),
        Metric("host_hit_tokens", TOKENS, "The tokens behind `host_hit`", lambda run: run.host_hit_tokens),
        Metric(
            "disk_hit_tokens",
            TOKENS,
            "The tokens behind `disk_hit`",
            lambda run: run.tokens("disk_hit_tokens"),
        ),
        Metric(
            "computed_tokens",
            TOKENS,
            "Prompt tokens that were no hit. The `_miss_tokens` add up to it",
            lambda run: run.prompt_tokens - run.gpu_hit_tokens - run.host_hit_tokens,
        ),
        *map(_misses, CAUSES),
        Metric(
            "theoretical_hit",
            SHARE,
            "The hit rate of an infinite cache, in the trace's blocks. A partial last block counts as a "
            "whole one, so with prompts of a few blocks `prefill_avoided` can exceed it",
            lambda run: ratio(
                run.load.theoretical_hit_blocks[run.source].sum(), run.load.listed_blocks[run.source].sum()
            ),
        ),
    ),
    "Throughput and latency": (
        Metric(
            "elapsed_s",
            SECONDS,
            "From the first send to the last finish of the requests that count. In a steady run at a rate it is "
            "the window, and throughputs are of the requests that finish in it",
            lambda run: run.elapsed_s,
        ),
        Metric(
            "requests_per_s",
            RATE,
            "Requests served, over `elapsed_s`",
            lambda run: ratio(len(run.served), run.elapsed_s),
        ),
        Metric(
            "goodput", RATE, "Those of them within `workload.slo_ttft` and `workload.slo_itl`", Sample.goodput
        ),
        Metric(
            "total_tokens_per_s",
            THROUGHPUT,
            "Input and output over `elapsed_s`, for the whole deployment",
            lambda run: ratio(run.input_tokens + run.output_tokens, run.elapsed_s),
        ),
        Metric(
            "input_tokens_per_s",
            THROUGHPUT,
            "Input alone, cached tokens included",
            lambda run: ratio(run.input_tokens, run.elapsed_s),
        ),
        Metric(
            "output_tokens_per_s",
            THROUGHPUT,
            "Output alone",
            lambda run: ratio(run.output_tokens, run.elapsed_s),
        ),
        Metric(
            "tokens_per_s_per_gpu",
            THROUGHPUT,
            "The total, over all GPUs of both roles",
            lambda run: ratio(run.input_tokens + run.output_tokens, run.elapsed_s * run.gpus),
        ),
        *_distribution("input_tokens", TOKENS, "The {} length of a prompt"),
        *_distribution("output_tokens", TOKENS, "The {} length of a reply"),
        *_distribution("ttft_s", SECONDS, "The {} time from send to first token, with the queue"),
        *_distribution("itl_s", SECONDS, "The {} of (latency - TTFT) / (output tokens - 1)"),
        *_distribution("latency_s", SECONDS, "The {} time from send to finish"),
        *_distribution("interactivity", SPEED, "1 / the {} ITL"),
        *_distribution("e2e_interactivity", SPEED, "1 / the {} of latency / output tokens"),
        Metric(
            "p90_wait_s",
            SECONDS,
            "The p90 TTFT with the unfinished requests. One with no token yet counts its wait until the end. If "
            "a tenth of the sessions [starve](#overload), it is their wait",
            lambda run: run.waits_s["p90"],
        ),
        Metric("p99_wait_s", SECONDS, "The p99 of the same", lambda run: run.waits_s["p99"]),
        Metric(
            "preemptions", COUNT, "Preemptions after the warm-up", lambda run: run.after_warmup("preemptions")
        ),
        Metric(
            "recomputed_tokens",
            TOKENS,
            "The work that preemptions made the engine redo",
            lambda run: run.after_warmup("recomputed_tokens"),
        ),
        Metric(
            "unfinished",
            COUNT,
            "Requests that the end of the run cut off",
            lambda run: run.unfinished,
        ),
        Metric(
            "rejected",
            COUNT,
            "Requests that could not fit the pool, or passed the context limit and were not compacted. "
            "Under `agentx`, warm-up is included",
            lambda run: run.rejected,
        ),
    ),
    "Memory and links": (
        Metric("gpus", SETTING, "The deployment's GPUs"),
        Metric("host_bytes", BYTES, "All the DRAM that holds KV"),
        Metric("disk_bytes", BYTES, "All the disk that holds KV"),
        _of_outcome("peak_kv_usage", SHARE, "The most of any rank's GPU pool that running requests held"),
        _of_outcome("host_written_bytes", BYTES, "To a host pool, such as HiCache's"),
        _of_outcome("host_read_bytes", BYTES, "From a host pool"),
        _of_outcome("store_written_bytes", BYTES, "To Mooncake, LMCache or the OffloadingConnector"),
        _of_outcome("store_read_bytes", BYTES, "From those stores"),
        _of_outcome("disk_written_bytes", BYTES, "To a disk"),
        _of_outcome("disk_read_bytes", BYTES, "From a disk"),
        _of_outcome(
            "disk_dropped_bytes", BYTES, "Offered to a disk that was full, or too far behind, to take them"
        ),
        Metric(
            "drive_writes_per_day",
            RATIO,
            "How often a day at this load would write the disk's whole capacity: `disk.size`, or that of `disk.count` "
            "devices. Null with no disk",
            Sample.drive_writes_per_day,
        ),
        _of_outcome("transferred_bytes", BYTES, "From prefill to decode"),
        *_distribution(
            "load_wait_s", SECONDS, "The {} wait that its load added, of a request with a host hit"
        ),
        _busy(
            "gpu_link",
            "The share of the time for which the busiest link between a GPU and its host carried KV",
        ),
        _busy("dram", "The same for a node's DRAM"),
        _busy("network", "The same for a GPU's NIC"),
        _busy("disk_read", "The same for a disk's reads"),
        _busy("disk_write", "The same for a disk's writes"),
        Metric(
            "writes_per_read",
            RATIO,
            "Bytes written for each byte read back, over host pools and stores; null if nothing was read",
            lambda run: ratio(
                run.outcome.host_written_bytes + run.outcome.store_written_bytes,
                run.outcome.host_read_bytes + run.outcome.store_read_bytes,
            ),
        ),
    ),
    "What a tier buys": GAINS,
    "How far to trust a result": (
        Metric(
            "valid",
            FLAG,
            f"False if over {MOST_REJECTED:.0%} of `requests` + `rejected` were rejected, or if no request "
            "counts. Verdicts and plans leave such runs out",
            _is_valid,
        ),
        Metric(
            "overloaded",
            FLAG,
            "In an open loop, whether the queue keeps growing on any seed. There is then no steady state, and the "
            "latencies depend on the length of the run. Null in a closed loop",
            lambda run: run.is_overloaded,
        ),
        Metric(
            "near_cliff",
            FLAG,
            "Whether a small change in load or memory is likely to move the figures a lot",
            is_checked=False,
        ),
        Metric("collapse_chance", CHANCE, "The share of the perturbed runs in which the cache collapses"),
        Metric("scenario", TEXT, "The scenario's name", is_checked=False),
        Metric("trace", TEXT, "The trace's name", is_checked=False),
        Metric("workload", TEXT, "`real`, `stand-in` or `synthetic`"),
        Metric("driver", TEXT, "The load driver that ran"),
        Metric(
            "timing",
            TEXT,
            "`calibrated`: this model, GPU and engine were measured. `borrowed`: the model was, "
            "elsewhere. `roofline`: it never was",
            is_checked=False,
        ),
        Metric("seed", SETTING, "The first seed"),
        Metric(
            "seeds",
            SETTING,
            "How many seeds ran. With several, each figure is a mean, and `valid` needs them all",
        ),
        Metric("ensemble", SETTING, "The perturbed runs behind the ranges", is_checked=False),
        Metric(
            "warnings",
            TEXT,
            "A list of the warnings that apply to this result. In a table it is text, one to a line, or null",
            is_checked=False,
        ),
        Metric("error", TEXT, "In a sweep or a plan, why the point could not run", is_checked=False),
    ),
}
METRICS = {metric.name: metric for section in SECTIONS.values() for metric in section}


def measure(outcome: Outcome, load: Load, gpus: int, hit_window: HitWindow = "profile") -> Metrics:
    """`hit_window` chooses the requests behind the hit rates and the token counts that they come from."""
    run = Sample(outcome, load, gpus, hit_window)
    return {name: metric.formula(run) for name, metric in METRICS.items() if metric.formula}


def hides_waits(metrics: Mapping[str, Any]) -> bool:
    """Whether the TTFT flatters a run, because the requests that waited longest are too few, or never finished."""
    return bool(metrics["requests"] and metrics["p90_wait_s"] > 2 * metrics["p90_ttft_s"])
