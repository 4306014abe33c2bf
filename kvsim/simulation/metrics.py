"""From the record of each request to the figures of a run. docs/metrics.md defines them."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation.causes import CAUSES
from kvsim.simulation.simulate import Outcome
from kvsim.workload.load import Load
from kvsim.workload.load_spec import GRACE_S
from kvsim_kernels.sim.clock import PS_PER_S
from kvsim_kernels.sim.state import Status

Metrics = dict[str, Any]
"""By name. None stands for a figure that the run does not define, such as a mean of no requests."""
HitWindow = Literal["profile", "with-warmup"]

MOST_REJECTED = 0.01
_Rows = NDArray[Any]
_Mask = NDArray[np.bool_]


def measure(outcome: Outcome, load: Load, gpus: int, hit_window: HitWindow = "profile") -> Metrics:
    """`hit_window` chooses the requests behind the hit rates and the token counts that they come from."""
    rows = outcome.rows
    done, counted = rows["status"] == Status.DONE, is_counted(rows)
    source = rows["source"][counted]
    metrics = {
        "concurrency": load.concurrency,
        "requests": len(source),
        "sessions_played": int(np.count_nonzero(np.bincount(load.session[source] + 1)[1:])) or None,
        "compactions": int(np.count_nonzero(load.prompts.is_compaction[source])),
        "compacted_requests": int(np.count_nonzero(load.prompts.is_compacted[source])),
        **_token_sources(rows, done if hit_window == "with-warmup" else counted),
        "theoretical_hit": _ratio(
            load.theoretical_hit_blocks[source].sum(), load.listed_blocks[source].sum()
        ),
        **_speeds(rows, counted, gpus),
        "p90_wait_s": _statistics(_waits_s(outcome, load))["p90"],
        "preemptions": _total(rows["preemptions"], ~rows["warmup"]),
        "recomputed_tokens": _total(rows["recomputed_tokens"], ~rows["warmup"]),
        "unfinished": int(np.count_nonzero(rows["status"] == Status.UNFINISHED)),
        "rejected": _count_rejected(rows, load),
        "peak_kv_usage": outcome.peak_kv_usage,
        "host_written_bytes": outcome.host_written_bytes,
        "host_read_bytes": outcome.host_read_bytes,
        "store_written_bytes": outcome.store_written_bytes,
        "store_read_bytes": outcome.store_read_bytes,
        "transferred_bytes": outcome.transferred_bytes,
        "writes_per_read": _ratio(
            outcome.host_written_bytes + outcome.store_written_bytes,
            outcome.host_read_bytes + outcome.store_read_bytes,
        ),
    }
    rejected_share = _ratio(metrics["rejected"], metrics["rejected"] + len(source))
    return metrics | {"valid": rejected_share is not None and rejected_share <= MOST_REJECTED}


def is_counted(rows: _Rows) -> _Mask:
    return (rows["status"] == Status.DONE) & ~rows["warmup"]


def is_rejected(rows: _Rows) -> _Mask:
    return (rows["status"] == Status.OVER_CONTEXT) | (rows["status"] == Status.OVER_POOL)


def _count_rejected(rows: _Rows, load: Load) -> int:
    """A lead-in is more of the same load, so it counts only if the run ended there."""
    is_lead_in = rows["warmup"] & (load.driver == "sessions" and not rows["warmup"].all())
    return int(np.count_nonzero(is_rejected(rows) & ~is_lead_in))


def hides_waits(metrics: Mapping[str, Any]) -> bool:
    """Whether the TTFT flatters a run, because the requests that waited longest never finished."""
    return bool(metrics["requests"] and metrics["p90_wait_s"] > 2 * metrics["p90_ttft_s"])


def _waits_s(outcome: Outcome, load: Load) -> NDArray[np.float64]:
    """TTFTs, with those of unfinished requests. One that has no token yet counts until the end of the run."""
    rows, (start_s, end_s) = outcome.rows, outcome.window_s
    if load.duration_s:
        end_s = start_s + load.duration_s + GRACE_S
    chosen = ~rows["warmup"] & ~is_rejected(rows)
    sent, first = rows["sent_ps"][chosen], rows["first_token_ps"][chosen]
    return np.where(first > 0, (first - sent) / PS_PER_S, end_s - sent / PS_PER_S)


def _token_sources(rows: _Rows, chosen: _Mask) -> Metrics:
    prompt, gpu, host = (
        _total(rows[name], chosen) for name in ("prompt_tokens", "gpu_hit_tokens", "host_hit_tokens")
    )
    return {
        "gpu_hit": _ratio(gpu, prompt),
        "host_hit": _ratio(host, prompt),
        "prefill_avoided": gpu / prompt + host / prompt if prompt else None,
        "prompt_tokens": prompt,
        "gpu_hit_tokens": gpu,
        "host_hit_tokens": host,
        "computed_tokens": prompt - gpu - host,
        **{cause.metric: _total(rows[cause.field], chosen) for cause in CAUSES},
    }


def _speeds(rows: _Rows, counted: _Mask, gpus: int) -> Metrics:
    sent, first, finish, prompt, output = (
        rows[name][counted]
        for name in ("sent_ps", "first_token_ps", "finish_ps", "prompt_tokens", "output_tokens")
    )
    elapsed_s = int(finish.max() - sent.min()) / PS_PER_S if len(sent) else 0.0
    inputs, outputs = int(prompt.sum(dtype=np.int64)), int(output.sum(dtype=np.int64))
    latency_s = (finish - sent) / PS_PER_S
    itl_s = _statistics((finish - first)[output > 1] / PS_PER_S / (output[output > 1] - 1))
    spreads = {
        "input_tokens": _statistics(prompt),
        "output_tokens": _statistics(output),
        "ttft_s": _statistics((first - sent) / PS_PER_S),
        "itl_s": itl_s,
        "latency_s": _statistics(latency_s),
        "interactivity": _inverted(itl_s),
        "e2e_interactivity": _inverted(_statistics(latency_s / output)),
    }
    return {
        "elapsed_s": elapsed_s,
        "total_tokens_per_s": _ratio(inputs + outputs, elapsed_s),
        "input_tokens_per_s": _ratio(inputs, elapsed_s),
        "output_tokens_per_s": _ratio(outputs, elapsed_s),
        "tokens_per_s_per_gpu": _ratio(inputs + outputs, elapsed_s * gpus),
        **{f"{kind}_{name}": value for name, spread in spreads.items() for kind, value in spread.items()},
    }


def _statistics(values: NDArray[Any]) -> Metrics:
    if not len(values):
        return dict.fromkeys(("mean", "p50", "p90"))
    ordered = np.sort(values)
    p50, p90 = (_quantile(ordered, share) for share in (0.5, 0.9))
    return {"mean": float(values.mean()), "p50": p50, "p90": p90}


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
