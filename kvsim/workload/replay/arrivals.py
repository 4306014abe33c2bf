"""Arrivals at a rate: their times, and the lead-in and window that a steady state takes."""

import math

import numpy as np

from kvsim.spec import LoadSpec
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Floats, Ints

ENOUGH_REQUESTS = 10_000
"""In a window, for a steady p99."""
_AMPLE_REQUESTS = 50_000
_LEAST_WINDOW_S = 600.0
_HOUR_S = 3600.0
_LEAD_IN_SHARE = 0.2  # of the window
_ARRIVAL_STREAM = 1  # keeps the times independent of what else is drawn from the seed


def steady_window_s(requests_per_s: float) -> float:
    """An hour, or more to hold enough requests, or less where it would hold far more than enough."""
    usual_s = min(max(_AMPLE_REQUESTS / requests_per_s, _LEAST_WINDOW_S), _HOUR_S)
    return min(max(usual_s, ENOUGH_REQUESTS / requests_per_s), limits.MAX_DURATION_S)


def lone_window_s(spec: LoadSpec, recorded_requests: int = 1) -> float:
    """Of lone requests. By default it holds whole passes over a recording, so that it has the recording's mix."""
    assert spec.rate
    if spec.requests:
        return min(spec.requests / spec.rate, spec.duration_s or math.inf)
    if spec.duration_s:
        return spec.duration_s
    passes = math.ceil(round(steady_window_s(spec.rate) * spec.rate) / recorded_requests)
    return min(max(passes, 1) * recorded_requests / spec.rate, limits.MAX_DURATION_S)


def lone_lead_in_s(spec: LoadSpec, window_s: float) -> float:
    assert spec.rate
    if spec.lead_in_s is not None:
        return spec.lead_in_s
    if spec.stages or spec.warmup_requests == 0:
        return 0.0
    least_s = _LEAD_IN_SHARE * max(window_s, _LEAST_WINDOW_S)
    return min(max(least_s, (spec.warmup_requests or 0) / spec.rate), limits.MAX_DURATION_S)


def earlier_stages(spec: LoadSpec) -> list[float]:
    """The rates that run before the one that is measured."""
    assert spec.rate
    stages = list(spec.stages)
    if spec.rate in stages:
        return stages[: stages.index(spec.rate)]
    return [rate for rate in stages if rate < spec.rate]


def arrivals_in(rate: float, length_s: float) -> int:
    return max(round(rate * length_s), 1) if length_s else 0


def lone_requests(spec: LoadSpec) -> int:
    """How many a run at a rate sends in all, if its trace has no length of its own."""
    assert spec.rate
    window_s = lone_window_s(spec)
    measured = arrivals_in(spec.rate, lone_lead_in_s(spec, window_s)) + arrivals_in(spec.rate, window_s)
    total = measured + sum(arrivals_in(rate, window_s) for rate in earlier_stages(spec))
    check_size(spec, total)
    return total


def check_size(spec: LoadSpec, requests: float) -> None:
    if requests > limits.MAX_TRACE_REQUESTS:
        raise InputError(
            f"a rate of {spec.rate:g} a second comes to {requests:,.0f} requests with the lead-in, over the limit of "
            f"{limits.MAX_TRACE_REQUESTS:,}. Lower the rate, workload.duration or workload.lead_in."
        )


def arrival_random(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, _ARRIVAL_STREAM])


def arrival_times_s(count: int, length_s: float, cv: float, random: np.random.Generator) -> Floats:
    """Gaps are gamma-distributed, and scaled so that exactly `count` arrive: Poisson arrivals if `cv` is 1."""
    if not cv:
        return np.linspace(0, length_s, count, endpoint=False, dtype=np.float64)
    # A very bursty draw can underflow to nothing but zeros.
    ends = np.cumsum(random.gamma(cv**-2, size=count + 1) + np.finfo(float).tiny)
    return ends[:-1] / ends[-1] * length_s


def arrival_times_us(rate: float, spans_s: tuple[float, ...], cv: float, random: np.random.Generator) -> Ints:
    """Over spans that follow each other. Each has its own share of the arrivals, to the nearest one."""
    parts, start_us = [], 0
    for span_s in spans_s:
        span_us = round(span_s * 1e6)
        times_s = arrival_times_s(arrivals_in(rate, span_s), span_s, cv, random)
        parts.append(start_us + np.minimum((times_s * 1e6).astype(np.int64), max(span_us - 1, 0)))
        start_us += span_us
    return np.concatenate(parts)
