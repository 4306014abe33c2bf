"""Where a simulated run's time went, so that a fit can tell what other efficiencies would have given."""

import math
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


@dataclass(frozen=True)
class Response:
    """If each part's time is scaled by s, a metric is scaled by about (shares . s + the rest) ** gain."""

    shares: Vector  # by efficiency
    gain: float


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
    gain = 1 / (1 - min(batched * (1 - waiting), _MOST_FEEDBACK))
    found = {metric: Response(each, gain) for metric, each in shares.items()}
    return found | {"total_tokens_per_s": Response(latency, -gain * waiting)}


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
