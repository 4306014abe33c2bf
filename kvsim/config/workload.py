"""[workload]: what is sent, and when."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from kvsim.config.values import parse_duration
from kvsim.spec import IDLE_TIMEOUT_S, SLO_ITL_S, SLO_TTFT_S, Driver, Overflow, Pacing, Warmup
from kvsim.util.errors import InputError
from kvsim.util.fields import Count, Total
from kvsim.util.limits import MAX_CONCURRENCY, MAX_DURATION_S, MAX_RATE
from kvsim.util.units import expected, parse_seconds, parse_whole, split_quantity

Concurrency = Annotated[int, partial(parse_whole, least=1, most=MAX_CONCURRENCY)]

_RATE_UNIT = re.compile(r"(?:[rq]ps)?|(?:req(?:uests?)?|sessions?)? ?(?:/|per ) ?([a-z]+)", re.IGNORECASE)
_MOST_CV = 10
_MOST_SPEEDUP = 10_000


def parse_rate(value: object) -> float:
    """Arrivals a second: `2.5`, `2.5/s`, `150/min`, `9000 per hour`."""
    what = f"a rate such as 2.5 or 150/min, from one a day to {MAX_RATE:,} a second"
    number, unit = split_quantity(value, what)
    if not (match := _RATE_UNIT.fullmatch(unit)):
        raise expected(what, value)
    try:
        rate = float(number) / parse_seconds(f"1{match[1] or 's'}")
    except InputError:
        raise expected(what, value) from None
    if not 1 / 86_400 <= rate <= MAX_RATE:
        raise expected(what, value)
    return rate


def parse_cv(value: object) -> float:
    number, unit = split_quantity(value, what := f"a coefficient of variation, from 0 to {_MOST_CV}")
    if unit or number > _MOST_CV:
        raise expected(what, value)
    return float(round(number, 6))


def _parse_speedup(value: object) -> float:
    number, unit = split_quantity(value, what := f"a factor such as 2, from 0.001 to {_MOST_SPEEDUP:,}")
    if (
        unit.lower() not in ("", "x", "\N{MULTIPLICATION SIGN}")
        or not 0.001 <= float(number) <= _MOST_SPEEDUP
    ):
        raise expected(what, value)
    return float(number)


def parse_pause(value: object) -> float:
    if (seconds := parse_seconds(value)) > MAX_DURATION_S:
        raise expected(f"a time up to the limit of {MAX_DURATION_S // 86_400} days", value)
    return seconds


Rate = Annotated[float, parse_rate]
Variation = Annotated[float, parse_cv]
"""The standard deviation over the mean."""


@dataclass(frozen=True)
class WorkloadSettings:
    trace: str = "agentx"
    """`agentx`, `agentx-256k`, `chat`, `rag`, `fixed`, a path, or `hf://...`."""
    trace_block_size: Count | None = None
    """Tokens for each hash id, where the trace does not settle it."""
    concurrency: tuple[Concurrency, ...] = ()
    """The points of a sweep. One that was chosen for a built-in trace yields to a log's timestamps."""
    rate: tuple[Rate, ...] = ()
    """In place of `concurrency`: the sessions, or lone requests, that arrive in a second. `"150/min"` works too."""
    arrival_cv: Variation = 1.0
    """At a rate, the deviation of the gaps between arrivals over their mean. 0 is even, 1 Poisson, and more bursty."""
    stages: tuple[Rate, ...] = ()
    """The rates of a staged benchmark. Those before a point's own rate run first, each for `duration`, and drain."""
    max_in_flight: Concurrency | None = None
    """A benchmark client's limit on lone requests at a rate. The time that it holds one back is not in the TTFT."""
    speedup: Annotated[float, _parse_speedup] = 1.0
    """Divides all of the trace's own times, so 2 replays it in half the time."""
    duration: Annotated[float, parse_duration] | None = None
    """Of the measured window.

    Default: `agentx`: an hour; `sessions`: about 1,000 sessions or 50,000 requests, and at least an hour; at a
        rate, [enough for a steady state](workloads.md#arrivals-at-a-rate); else the whole trace
    """
    lead_in: Annotated[float, parse_pause] | None = None
    """The time before the window, in which the load runs unmeasured.

    Default: under `sessions` or at a rate, until the cache and the queue have settled; else none
    """
    slo_ttft: Annotated[float, parse_duration] = SLO_TTFT_S
    """The longest TTFT of a request that counts towards `goodput`.

    Default: `5s`
    """
    slo_itl: Annotated[float, parse_duration] = SLO_ITL_S
    """The longest ITL of such a request.

    Default: `50ms`
    """
    seed: Total = 42
    """Of the draw of sessions, start points, arrivals, a generated workload and random routing."""
    driver: Driver = "auto"
    """When requests are sent: `auto`, `sessions`, `agentx`, `open-loop` or `sequential`."""
    overflow: Overflow = "compact"
    """What a prompt over the context limit does: `compact`, as agents do, or `reject`."""
    output_tokens: Count | None = None
    """The length of replies that the trace records with none. A trace with no lengths at all needs it."""
    idle_timeout: Annotated[float, parse_duration] = IDLE_TIMEOUT_S
    """Under `sessions`, the pause after which a user has left.

    Default: `1h`
    """
    pacing: Pacing = "v1"
    """Under `agentx`: `v1`, `no-tree-cap` or `gap-cut`."""
    warmup: Warmup = "10-per-lane"
    """Under `agentx`: `10-per-lane`, `timed-600s`, `primers` or `none`."""
    fork_effect: bool = True
    """Under `agentx`, a fork matches its parent only up to the first difference in message roles."""
