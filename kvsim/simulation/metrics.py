"""The table of metrics, and how each follows from a run's requests.

A new metric is one row of `SECTIONS`. From there it reaches `--json`, tables and saved sweeps, is averaged over
seeds, is compared by `kvsim check`, and is listed in the docs. For a range, also name it in `uncertainty.RANGED`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation.overload import is_overloaded
from kvsim.simulation.simulate import Outcome
from kvsim.util.format import compact, count, dram, number, percent, rate, seconds, times
from kvsim.util.units import format_bytes
from kvsim.workload.replay.drivers import GRACE_S
from kvsim.workload.replay.load import Load
from kvsim_kernels.sim.drivers.agentx.state import PS_PER_US
from kvsim_kernels.sim.state import PS_PER_S, Status

Metrics = dict[str, Any]
"""By name. None stands for a figure that the run does not define, such as a mean of no requests."""
HitWindow = Literal["profile", "with-warmup"]

MOST_REJECTED = 0.01
# A request starves if its wait is past both of these.
_STARVED_S = 60
_STARVED_TIMES_P90 = 10
_Rows = NDArray[Any]
_Mask = NDArray[np.bool_]


class Tolerance(Enum):
    """How `kvsim check` compares a figure with its saved value."""

    POINTS = auto()  # by their difference
    RELATIVE = auto()  # by their ratio
    EXACT = auto()
    UNCHECKED = auto()  # words, and what follows from figures that are compared already


@dataclass(frozen=True)
class Unit:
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


@dataclass(frozen=True)
class Metric:
    name: str
    unit: Unit
    meaning: str
    formula: Callable[["Sample"], Any] | None = None  # None if it comes from a point or a study, not one run
    is_checked: bool = True

    @property
    def tolerance(self) -> Tolerance:
        return self.unit.tolerance if self.is_checked else Tolerance.UNCHECKED


@dataclass(frozen=True)
class Cause:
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


class Sample:
    """What the formulas read: one run, and what several of them share."""

    def __init__(self, outcome: Outcome, load: Load, gpus: int, hit_window: HitWindow) -> None:
        self.outcome, self.load, self.gpus = outcome, load, gpus
        self.rows = rows = outcome.rows
        counted = is_counted(rows)
        self.source = rows["source"][counted]  # each counted request's place in the load
        self.rejected = _count_rejected(rows, load)

        self._hit_window = rows["status"] == Status.DONE if hit_window == "with-warmup" else counted
        self.prompt_tokens = self.tokens("prompt_tokens")
        self.gpu_hit_tokens = self.tokens("gpu_hit_tokens")
        self.host_hit_tokens = self.tokens("host_hit_tokens")

        sent, first, finish, prompt, output = (
            rows[name][counted]
            for name in ("sent_ps", "first_token_ps", "finish_ps", "prompt_tokens", "output_tokens")
        )
        self.elapsed_s = int(finish.max() - sent.min()) / PS_PER_S if len(sent) else 0.0
        self.served = counted  # the requests behind the throughputs
        if load.is_steady_rate and len(sent):
            assert load.duration_s
            self.elapsed_s, since_s = load.duration_s, rows["finish_ps"] / PS_PER_S - outcome.window_s[0]
            self.served = (rows["status"] == Status.DONE) & (since_s > 0) & (since_s <= load.duration_s)
        self.input_tokens = _total(rows["prompt_tokens"], self.served)
        self.output_tokens = _total(rows["output_tokens"], self.served)
        latency_s = (finish - sent) / PS_PER_S
        itl_s = _statistics((finish - first)[output > 1] / PS_PER_S / (output[output > 1] - 1))
        self.is_overloaded = is_overloaded(outcome, load)
        self.waits_s = _wait_percentiles(outcome, load)
        self.statistics = {
            "input_tokens": _statistics(prompt),
            "output_tokens": _statistics(output),
            "ttft_s": _statistics((first - sent) / PS_PER_S),
            "itl_s": itl_s,
            "latency_s": _statistics(latency_s),
            "load_wait_s": _statistics(
                rows["load_wait_ps"][counted & (rows["host_hit_tokens"] > 0)] / PS_PER_S
            ),
            "interactivity": _inverted(itl_s),
            "e2e_interactivity": _inverted(_statistics(latency_s / output)),
        }

    def tokens(self, field: str) -> int:
        """The total over the requests behind the hit rates."""
        return _total(self.rows[field], self._hit_window)

    def after_warmup(self, field: str) -> int:
        return _total(self.rows[field], ~self.rows["warmup"])


_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_STATISTICS = ("mean", *_PERCENTILES)


def _distribution(name: str, unit: Unit, meaning: str) -> Iterator[Metric]:
    """A row for each statistic of an entry of `Sample.statistics`. `{}` in `meaning` stands for the statistic."""

    def row(kind: str) -> Metric:
        return Metric(f"{kind}_{name}", unit, meaning.format(kind), lambda run: run.statistics[name][kind])

    return map(row, _STATISTICS)


def _misses(cause: Cause) -> Metric:
    return Metric(
        cause.metric, TOKENS, f"Computed tokens: {cause.label}", lambda run: run.tokens(cause.field)
    )


def _of_outcome(name: str, unit: Unit, meaning: str) -> Metric:
    return Metric(name, unit, meaning, lambda run: getattr(run.outcome, name))


def _live_sessions(run: Sample) -> float | None:
    load, s = run.load, run.outcome.state
    if load.driver not in ("sessions", "agentx") or not load.spec.rate:
        return load.concurrency if load.driver != "sequential" else None
    if run.is_overloaded:  # they pile up in the queue, and are not served
        return None
    start_us, end_us = s.driver_window.start_ps // PS_PER_US, s.driver_window.end_ps // PS_PER_US
    lanes = s.driver_lanes.array[: s.driver_loop.lanes]
    staying_us = np.clip(end_us - lanes["taken_us"][~lanes["vacant"]], 0, end_us - start_us)
    return _ratio(s.driver_loop.session_us + int(staying_us.sum()), end_us - start_us)


def _goodput(run: Sample) -> float | None:
    spec, sent, first, finish, output = (
        run.load.spec,
        *(run.rows[name][run.served] for name in ("sent_ps", "first_token_ps", "finish_ps", "output_tokens")),
    )
    is_prompt = (first - sent) / PS_PER_S <= spec.slo_ttft_s
    is_fluent = ((finish - first) / PS_PER_S <= spec.slo_itl_s * (output - 1)) | (output == 1)
    return _ratio(int(np.count_nonzero(is_prompt & is_fluent)), run.elapsed_s)


def _wear(run: Sample) -> float | None:
    outcome, loaded_s = run.outcome, run.outcome.totals_s
    # After the last request the clock may have run on, to a time-out that was no longer needed.
    if not (run.rows["status"] == Status.UNFINISHED).any():
        loaded_s = min(loaded_s, int(run.rows["finish_ps"].max(initial=0)) / PS_PER_S - outcome.window_s[0])
    return _ratio(outcome.disk_written_bytes * 86_400, max(loaded_s, 0) * outcome.drive_bytes)


def _busy(link: str, meaning: str) -> Metric:
    return Metric(f"{link}_busy", SHARE, meaning, lambda run: run.outcome.busy[f"{link}_busy"])


def _is_valid(run: Sample) -> bool:
    rejected_share = _ratio(run.rejected, run.rejected + len(run.source))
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
            _live_sessions,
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
            lambda run: _ratio(run.gpu_hit_tokens, run.prompt_tokens),
        ),
        Metric(
            "host_hit",
            SHARE,
            "The share of `prompt_tokens` loaded from any tier: a host pool, a store or a disk",
            lambda run: _ratio(run.host_hit_tokens, run.prompt_tokens),
        ),
        Metric(
            "disk_hit",
            SHARE,
            "The share of `prompt_tokens` read from a disk. It is a part of `host_hit`",
            lambda run: _ratio(run.tokens("disk_hit_tokens"), run.prompt_tokens),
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
            lambda run: _ratio(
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
            lambda run: _ratio(int(np.count_nonzero(run.served)), run.elapsed_s),
        ),
        Metric("goodput", RATE, "Those of them within `workload.slo_ttft` and `workload.slo_itl`", _goodput),
        Metric(
            "total_tokens_per_s",
            THROUGHPUT,
            "Input and output over `elapsed_s`, for the whole deployment",
            lambda run: _ratio(run.input_tokens + run.output_tokens, run.elapsed_s),
        ),
        Metric(
            "input_tokens_per_s",
            THROUGHPUT,
            "Input alone, cached tokens included",
            lambda run: _ratio(run.input_tokens, run.elapsed_s),
        ),
        Metric(
            "output_tokens_per_s",
            THROUGHPUT,
            "Output alone",
            lambda run: _ratio(run.output_tokens, run.elapsed_s),
        ),
        Metric(
            "tokens_per_s_per_gpu",
            THROUGHPUT,
            "The total, over all GPUs of both roles",
            lambda run: _ratio(run.input_tokens + run.output_tokens, run.elapsed_s * run.gpus),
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
            lambda run: int(np.count_nonzero(run.rows["status"] == Status.UNFINISHED)),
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
            _wear,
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
            lambda run: _ratio(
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


def is_counted(rows: _Rows) -> _Mask:
    return (rows["status"] == Status.DONE) & ~rows["warmup"]


def is_rejected(rows: _Rows) -> _Mask:
    return (rows["status"] == Status.OVER_CONTEXT) | (rows["status"] == Status.OVER_POOL)


def _count_rejected(rows: _Rows, load: Load) -> int:
    """A lead-in is more of the same load, so it counts only if the run ended there."""
    is_lead_in = rows["warmup"] & (load.driver != "agentx" and not rows["warmup"].all())
    return int(np.count_nonzero(is_rejected(rows) & ~is_lead_in))


def hides_waits(metrics: Mapping[str, Any]) -> bool:
    """Whether the TTFT flatters a run, because the requests that waited longest are too few, or never finished."""
    return bool(metrics["requests"] and metrics["p90_wait_s"] > 2 * metrics["p90_ttft_s"])


def _wait_percentiles(outcome: Outcome, load: Load) -> Metrics:
    """Of the TTFTs, with those of unfinished requests. One that has no token yet counts until the end of the run."""
    rows, (start_s, end_s) = outcome.rows, outcome.window_s
    if load.duration_s:
        end_s = start_s + load.duration_s + GRACE_S
    taken = ~is_rejected(rows)
    sent, first = rows["sent_ps"][taken], rows["first_token_ps"][taken]
    waits_s = np.where(first > 0, (first - sent) / PS_PER_S, end_s - sent / PS_PER_S)
    found = _statistics(waits_s[~rows["warmup"][taken]])
    if not load.spec.concurrency or found["p90"] is None:
        return found
    # A session that waits sends nothing more, so by requests it hardly counts. Here it counts by its time.
    starved = np.flatnonzero(waits_s > max(_STARVED_S, _STARVED_TIMES_P90 * found["p90"]))
    starved = starved[np.argsort(-waits_s[starved])]
    since_s = sent[starved] / PS_PER_S
    stuck_s = np.clip(since_s + waits_s[starved], start_s, end_s) - np.clip(since_s, start_s, end_s)
    tenth_s = (1 - _PERCENTILES["p90"]) * load.spec.concurrency * (end_s - start_s)
    if (at := np.searchsorted(np.cumsum(stuck_s), tenth_s, side="right")) == len(starved):
        return found
    wait_s = float(waits_s[starved[at]])
    return found | {"p90": wait_s, "p99": max(found["p99"], wait_s)}


def _statistics(values: NDArray[Any]) -> Metrics:
    if not len(values):
        return dict.fromkeys(_STATISTICS)
    ordered = np.sort(values)
    return {"mean": float(values.mean())} | {
        kind: _quantile(ordered, share) for kind, share in _PERCENTILES.items()
    }


def _quantile(ordered: NDArray[Any], share: float) -> float:
    """As `np.quantile`, whose overhead is a tenth of a small run."""
    below, weight = divmod(share * (len(ordered) - 1), 1)
    low, high = float(ordered[int(below)]), float(ordered[min(int(below) + 1, len(ordered) - 1)])
    return low + weight * (high - low)


def _inverted(statistics: Metrics) -> Metrics:
    return {kind: _ratio(1, value) for kind, value in statistics.items()}


def _total(column: NDArray[Any], chosen: _Mask) -> int:
    return int(column[chosen].sum(dtype=np.int64))


def _ratio(above: float, below: float | None) -> float | None:
    return float(above / below) if below else None
