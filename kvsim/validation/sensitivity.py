"""Where a simulated run's time went, so that a fit can tell what other coefficients would have given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.deploy.timing import Timing
from kvsim.engines.role import RoleConfig
from kvsim.simulation.sample import is_counted
from kvsim.simulation.simulate import Outcome
from kvsim.spec import StepCosts, Vector
from kvsim.timing.borrowing import DIRECTIONS
from kvsim.timing.coefficients import COEFFICIENTS, FITTED
from kvsim_kernels.sim.state import PS_PER_S
from kvsim_kernels.sim.step_time import Term

_QUANTILES = {"p50": 0.5, "p90": 0.9}
_NEIGHBOURS = 0.05  # a quantile moves as do the requests within this much of its rank
_MOST_FEEDBACK = 0.6
_TINY = 1e-12
_NUDGE = 1e-3
_IS_FRONT_END = DIRECTIONS["front_end"]
_WEIGHTS = (Term.DECODE_WEIGHTS, Term.PREFILL_WEIGHTS)
_FRONT_END, _FRONT_END_TOKEN = len(Term), len(Term) + 1  # two more terms, which the core does not record


@dataclass(frozen=True)
class Response:
    """How a metric moves with the coefficients. The fields may be stacked, a row for each of several metrics."""

    shares: Vector  # of a time, by fitted coefficient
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
        # The costs add up. The coefficients that only shape them, whose shares may be negative, act as powers.
        parts = self.shares * _IS_COST * np.exp(shift)
        before, after = ((each * _IS_COST) @ (1 - _IS_FRONT_END) + _TINY for each in (self.shares, parts))
        steps = before * (after / before) ** self.gain
        time = steps + parts @ _IS_FRONT_END + np.maximum(1 - self.shares @ _IS_COST, 0)
        parts *= _IS_FRONT_END + (1 - _IS_FRONT_END) * np.expand_dims(self.gain * steps / after, -1)
        shapes = self.shares * (1 - _IS_COST) * np.expand_dims(self.gain, -1)
        change = np.log(time / np.maximum(self.shares @ _IS_COST, 1)) + (shapes * shift).sum(axis=-1)
        return self.power * change, np.expand_dims(self.power, -1) * (
            parts / np.expand_dims(time, -1) + shapes
        )


_IS_COST = np.array([float(COEFFICIENTS[name].part is not None) for name in FITTED])


class Sensitivity:
    """How one role's costs move with the log time of each fitted coefficient."""

    def __init__(self, timing: Timing, setup: RoleConfig) -> None:
        def nudged(name: str) -> StepCosts:
            factor = math.exp(-_NUDGE if COEFFICIENTS[name].is_share else _NUDGE)
            return timing.costs(setup, {**timing.coefficients, name: timing.coefficients[name] * factor})

        self.costs, self._nudged = timing.costs(setup), list(map(nudged, FITTED))
        self._verified = setup.settings.dp * (1 + setup.checkpoint.draft_tokens)

    def of_terms(self, times: Vector) -> Vector:
        """By term and coefficient. Reads of weights are taken at the mean size of the steps that took `times`."""

        def count(term: Term) -> float:
            return float(times[term]) / (_cost(self.costs, term) + _TINY)

        decodes = self._verified * count(Term.DECODE_REQUEST) / (count(Term.STEP) + _TINY)
        tokens = (
            max(decodes, 1),
            max(decodes + count(Term.PREFILL_TOKEN) / (count(Term.PREFILL_STEP) + _TINY), 1),
        )

        def terms(costs: StepCosts) -> Vector:
            found = np.array(
                [*(_cost(costs, term) for term in Term), costs.front_end_s, costs.front_end_token_s]
            )
            found[list(_WEIGHTS)] = costs.weights_at(tokens)
            return np.log(found + _TINY**2)

        return (np.array(list(map(terms, self._nudged))) - terms(self.costs)).T / _NUDGE


def _cost(costs: StepCosts, term: Term) -> float:
    return 0.0 if term in _WEIGHTS else getattr(costs, f"{term.name.lower()}_s")


def responses(
    outcome: Outcome,
    first: Sensitivity,
    last: Sensitivity,
    concurrency: int,
    thinks: bool,
    overloaded: bool | None = None,
) -> dict[str, Response]:
    """For each timed metric, from a run with `record_terms`. Empty if nothing finished.

    `first` is of the role that prefills, and `last` of the one that decodes. Clients that `think` pause between
    requests. `overloaded` is None in a closed loop.
    """
    chosen = is_counted(outcome.rows)
    if outcome.row_terms is None or not chosen.any():
        return {}
    rows = outcome.rows[chosen]
    terms = np.zeros((len(rows), 2, len(Term) + 2))
    terms[:, :, : len(Term)] = outcome.row_terms[chosen]
    terms[:, 0, _FRONT_END] = first.costs.front_end_s * PS_PER_S
    terms[:, 0, _FRONT_END_TOKEN] = first.costs.front_end_token_s * PS_PER_S * rows["prompt_tokens"]
    totals = terms.sum(axis=0).clip(0)
    before, after = first.of_terms(totals[0]), last.of_terms(totals[1])
    ttft, decoding = rows["first_token_ps"] - rows["sent_ps"], rows["finish_ps"] - rows["first_token_ps"]
    shares = {name: each @ before for name, each in _statistics("ttft_s", ttft, terms[:, 0]).items()}
    if (decodes := rows["output_tokens"] > 1).any():
        gaps = rows["output_tokens"][decodes] - 1
        by_term = _statistics("itl_s", decoding[decodes] / gaps, terms[decodes, 1] / gaps[:, None])
        shares |= {name: each @ after for name, each in by_term.items()}
    latency_ps = float(np.sum(ttft + decoding, dtype=np.float64))
    latency = (totals[0] @ before + totals[1] @ after) / latency_ps

    # Slower steps leave more requests in each batch, which slows them further, until the lanes send less.
    in_flight = latency_ps / float(rows["finish_ps"].max() - rows["sent_ps"].min()) / concurrency
    waiting = 1 - math.exp(-in_flight) if thinks else 1.0
    if overloaded is not None:  # arrivals never slow down, but a batch that is full grows no more
        waiting = float(overloaded)
    batched = totals[1, [Term.SHARED_DECODE_REQUEST, Term.DECODE_REQUEST, Term.DECODE_CONTEXT]].sum()
    batched = (batched + totals[1, Term.DECODE_WEIGHTS] / 2) / (totals[1].sum() + _TINY)
    gain = np.array(1 / (1 - min(batched * (1 - waiting), _MOST_FEEDBACK)))
    found = {metric: Response(_positive(each), gain, np.array(1.0)) for metric, each in shares.items()}
    if overloaded is False:  # the throughput is the load's own
        return found
    if overloaded:  # the wait is that of a backlog, which is out of all proportion to the steps
        found = {metric: each for metric, each in found.items() if not metric.endswith("ttft_s")}
    return found | {"total_tokens_per_s": Response(_positive(latency), gain, np.array(-waiting))}


def _positive(shares: Vector) -> Vector:
    return np.where(_IS_COST > 0, shares.clip(0), shares)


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
