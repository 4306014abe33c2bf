"""Where a simulated run's time went, so that a fit can tell what other efficiencies would have given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation._deployment import Deployment
from kvsim.simulation._efficiencies import Vector
from kvsim.simulation._metrics import is_counted
from kvsim.simulation._simulate import Outcome
from kvsim_kernels._sim.clock import PS_PER_S
from kvsim_kernels._sim.state import Term

_QUANTILES = {"p50": 0.5, "p90": 0.9}
_NEIGHBOURS = 0.05  # a quantile moves as do the requests within this much of its rank
_MOST_FEEDBACK = 0.6
_TINY = 1e-12


@dataclass(frozen=True)
class Response:
    """How a metric moves with the efficiencies. The fields may be stacked, a row for each of several metrics."""

    shares: Vector  # of a time, by efficiency; the last is the front end's, and the others are the steps'
    gain: Vector  # the power by which batching amplifies a change in the steps
    power: Vector  # of that time in the metric: 1 for a latency, below 0 for throughput

    @classmethod
    def stack(cls, responses: Sequence["Response"]) -> "Response":
        return cls(
            *(np.array([getattr(each, name) for each in responses]) for name in ("shares", "gain", "power"))
        )

    def mean(self) -> "Response":
        return Response(self.shares.mean(axis=0), self.gain.mean(axis=0), self.power.mean(axis=0))

    def log_change(self, shift: Vector) -> tuple[Vector, Vector]:
        """The change in ln(metric) when the log times move by `shift`, and its slope along each."""
        parts = self.shares * np.exp(shift)
        before, after = (each[..., :-1].sum(axis=-1) + _TINY for each in (self.shares, parts))
        steps = before * (after / before) ** self.gain
        time = steps + parts[..., -1] + 1 - self.shares.sum(axis=-1)
        parts[..., :-1] *= np.expand_dims(self.gain * steps / after, -1)
        return self.power * np.log(time), np.expand_dims(self.power / time, -1) * parts


def responses(outcome: Outcome, deployment: Deployment, concurrency: int) -> dict[str, Response]:
    """For each timed metric, from a run with `record_terms`. Empty if nothing was decoded."""
    chosen = is_counted(outcome.rows) & (outcome.rows["output_tokens"] > 1)
    if outcome.row_terms is None or not chosen.any():
        return {}
    rows, parts = outcome.rows[chosen], outcome.row_terms[chosen]
    # No efficiency scales a stall, so its column takes the front end, the last of the efficiencies.
    parts[:, 0, Term.STALL] = deployment.serving.costs.front_end_token_s * PS_PER_S * rows["prompt_tokens"]
    parts[:, 1, Term.STALL] = 0
    ttft, decoding = rows["first_token_ps"] - rows["sent_ps"], rows["finish_ps"] - rows["first_token_ps"]
    gaps = rows["output_tokens"] - 1
    shares = _statistics("ttft_s", ttft, parts[:, 0])
    shares |= _statistics("itl_s", decoding / gaps, parts[:, 1] / gaps[:, None])
    latency_ps = float(np.sum(ttft + decoding, dtype=np.float64))
    latency = parts.sum(axis=(0, 1)) / latency_ps

    # Slower steps leave more requests in each batch, which slows them further, until the lanes send less.
    in_flight = latency_ps / float(rows["finish_ps"].max() - rows["sent_ps"].min()) / concurrency
    waiting = 1 - math.exp(-in_flight)
    batched = shares["mean_itl_s"][[Term.DECODE_TOKENS, Term.DECODE_CONTEXT]].sum()
    batched += shares["mean_itl_s"][Term.WEIGHTS] / 2
    gain = np.array(1 / (1 - min(batched * (1 - waiting), _MOST_FEEDBACK)))
    found = {metric: Response(each, gain, np.array(1.0)) for metric, each in shares.items()}
    return found | {"total_tokens_per_s": Response(latency, gain, np.array(-waiting))}


def _statistics(name: str, times: NDArray[Any], parts: Vector) -> dict[str, Vector]:
    order = np.argsort(times)
    groups = {"mean": order} | {
        statistic: order[int((rank - _NEIGHBOURS) * len(order)) : int((rank + _NEIGHBOURS) * len(order)) + 1]
        for statistic, rank in _QUANTILES.items()
    }
    shares = {}
    for statistic, group in groups.items():
        spent = parts[group].sum(axis=0).clip(0)
        shares[f"{statistic}_{name}"] = spent / max(times[group].sum(dtype=np.float64), spent.sum(), 1.0)
    return shares
