"""The statistics of one run's requests, from which `metrics` takes its figures."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation.overload import is_overloaded
from kvsim.simulation.simulate import Outcome
from kvsim.workload.replay.drivers import GRACE_S
from kvsim.workload.replay.load import Load
from kvsim_kernels.sim.drivers.agentx.state import PS_PER_US
from kvsim_kernels.sim.state import PS_PER_S, Status

HitWindow = Literal["profile", "with-warmup"]

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
STATISTICS = ("mean", *_PERCENTILES)
# A request starves if its wait is past both of these.
_STARVED_S = 60
_STARVED_TIMES_P90 = 10

_Rows = NDArray[Any]
_Mask = NDArray[np.bool_]
_Statistics = dict[str, Any]  # by the names in `STATISTICS`, and None for no values


def _chosen(rows: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[Any]:
    """A mask as an index would copy field by field, and a long replay has no room for a copy of all its rows."""
    return rows if mask.all() else rows.compress(mask)


class Sample:
    """What the formulas read: one run, and what several of them share."""

    def __init__(self, outcome: Outcome, load: Load, gpus: int, hit_window: HitWindow) -> None:
        self.outcome, self.load, self.gpus = outcome, load, gpus
        self.rows = rows = outcome.rows
        done, rejected, self._measured = _has(rows, Status.DONE), is_rejected(rows), ~rows["warmup"]
        counted = _chosen(rows, done & self._measured)
        self.source = counted["source"].astype(np.intp)  # each counted request's place in the load
        self.unfinished = int(np.count_nonzero(_has(rows, Status.UNFINISHED)))
        # A lead-in is more of the same load, so it counts only if the run ended there.
        has_lead_in = load.driver != "agentx" and self._measured.any()
        self.rejected = int(np.count_nonzero(rejected & self._measured if has_lead_in else rejected))

        self._behind_hits = _chosen(rows, done) if hit_window == "with-warmup" else counted
        self.prompt_tokens = self.tokens("prompt_tokens")
        self.gpu_hit_tokens = self.tokens("gpu_hit_tokens")
        self.host_hit_tokens = self.tokens("host_hit_tokens")

        sent, first, finish, prompt, output = (
            counted[name].copy()
            for name in ("sent_ps", "first_token_ps", "finish_ps", "prompt_tokens", "output_tokens")
        )
        self.elapsed_s = int(finish.max() - sent.min()) / PS_PER_S if len(sent) else 0.0
        self.served = counted  # the requests behind the throughputs
        if load.is_steady_rate and len(sent):
            assert load.duration_s
            self.elapsed_s, since_s = load.duration_s, rows["finish_ps"] / PS_PER_S - outcome.window_s[0]
            self.served = _chosen(rows, done & (since_s > 0) & (since_s <= load.duration_s))
        self.input_tokens = _total(self.served["prompt_tokens"])
        self.output_tokens = _total(self.served["output_tokens"])
        latency_s, has_gaps = (finish - sent) / PS_PER_S, output > 1
        itl_s = _statistics((finish - first)[has_gaps] / PS_PER_S / (output[has_gaps] - 1))
        self.is_overloaded = is_overloaded(outcome, load)
        self.waits_s = self._wait_percentiles(~rejected)
        self.statistics = {
            "input_tokens": _statistics(prompt),
            "output_tokens": _statistics(output),
            "ttft_s": _statistics((first - sent) / PS_PER_S),
            "itl_s": itl_s,
            "latency_s": _statistics(latency_s),
            "load_wait_s": _statistics(counted["load_wait_ps"][counted["host_hit_tokens"] > 0] / PS_PER_S),
            "interactivity": _inverted(itl_s),
            "e2e_interactivity": _inverted(_statistics(latency_s / output)),
        }

    def tokens(self, field: str) -> int:
        """The total over the requests behind the hit rates."""
        return _total(self._behind_hits[field])

    def after_warmup(self, field: str) -> int:
        return _total(self.rows[field][self._measured])

    def live_sessions(self) -> float | None:
        load, s = self.load, self.outcome.state
        if load.driver not in ("sessions", "agentx") or not load.spec.rate:
            return load.concurrency if load.driver != "sequential" else None
        if self.is_overloaded:  # they pile up in the queue, and are not served
            return None
        start_us, end_us = s.driver_window.start_ps // PS_PER_US, s.driver_window.end_ps // PS_PER_US
        lanes = s.driver_lanes.array[: s.driver_loop.lanes]
        staying_us = np.clip(end_us - lanes["taken_us"][~lanes["vacant"]], 0, end_us - start_us)
        return ratio(s.driver_loop.session_us + int(staying_us.sum()), end_us - start_us)

    def goodput(self) -> float | None:
        spec, served = self.load.spec, self.served
        first, output = served["first_token_ps"], served["output_tokens"]
        is_prompt = (first - served["sent_ps"]) / PS_PER_S <= spec.slo_ttft_s
        is_fluent = (served["finish_ps"] - first) / PS_PER_S <= spec.slo_itl_s * (output - 1)
        return ratio(int(np.count_nonzero(is_prompt & (is_fluent | (output == 1)))), self.elapsed_s)

    def drive_writes_per_day(self) -> float | None:
        outcome, loaded_s = self.outcome, self.outcome.totals_s
        # After the last request the clock may have run on, to a time-out that was no longer needed.
        if not self.unfinished:
            last_s = int(self.rows["finish_ps"].max(initial=0)) / PS_PER_S
            loaded_s = min(loaded_s, last_s - outcome.window_s[0])
        return ratio(outcome.disk_written_bytes * 86_400, max(loaded_s, 0) * outcome.drive_bytes)

    def _wait_percentiles(self, taken: _Mask) -> _Statistics:
        """Of the TTFTs, with those of unfinished requests. One that has no token yet counts until the run's end."""
        rows, load, (start_s, end_s) = self.rows, self.load, self.outcome.window_s
        if load.duration_s:
            end_s = start_s + load.duration_s + GRACE_S
        sent, first = rows["sent_ps"][taken], rows["first_token_ps"][taken]
        waits_s = np.where(first > 0, (first - sent) / PS_PER_S, end_s - sent / PS_PER_S)
        found = _statistics(waits_s[self._measured[taken]])
        if not load.spec.concurrency or found["p90"] is None:
            return found
        # A session that waits sends nothing more, so by requests it hardly counts. Here it counts by its time.
        if not len(starved := np.flatnonzero(waits_s > max(_STARVED_S, _STARVED_TIMES_P90 * found["p90"]))):
            return found
        starved = starved[np.argsort(-waits_s[starved])]
        since_s = sent[starved] / PS_PER_S
        stuck_s = np.clip(since_s + waits_s[starved], start_s, end_s) - np.clip(since_s, start_s, end_s)
        tenth_s = (1 - _PERCENTILES["p90"]) * load.spec.concurrency * (end_s - start_s)
        if (at := np.searchsorted(np.cumsum(stuck_s), tenth_s, side="right")) == len(starved):
            return found
        wait_s = float(waits_s[starved[at]])
        return found | {"p90": wait_s, "p99": max(found["p99"], wait_s)}


def _has(rows: _Rows, status: Status) -> _Mask:
    return rows["status"] == status.value  # for the member itself, numpy would widen the column first


def is_counted(rows: _Rows) -> _Mask:
    return _has(rows, Status.DONE) & ~rows["warmup"]


def is_rejected(rows: _Rows) -> _Mask:
    return _has(rows, Status.OVER_CONTEXT) | _has(rows, Status.OVER_POOL)


def ratio(above: float, below: float | None) -> float | None:
    return float(above / below) if below else None


def _statistics(values: NDArray[Any]) -> _Statistics:
    if not len(values):
        return dict.fromkeys(STATISTICS)
    ordered = np.sort(values)
    return {"mean": float(values.sum()) / len(values)} | {
        kind: _quantile(ordered, share) for kind, share in _PERCENTILES.items()
    }


def _quantile(ordered: NDArray[Any], share: float) -> float:
    """As `np.quantile`, whose overhead is a tenth of a small run."""
    below, weight = divmod(share * (len(ordered) - 1), 1)
    low, high = float(ordered[int(below)]), float(ordered[min(int(below) + 1, len(ordered) - 1)])
    return low + weight * (high - low)


def _inverted(statistics: _Statistics) -> _Statistics:
    return {kind: ratio(1, value) for kind, value in statistics.items()}


def _total(column: NDArray[Any]) -> int:
    return int(column.sum(dtype=np.int64))
