"""[workload]: what is sent, and when."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from kvsim.config.values import RequestLimit, parse_duration
from kvsim.util.fields import (
    Count,
    Fraction,
    Total,
    Whole,
)
from kvsim.util.limits import MAX_CONCURRENCY
from kvsim.util.units import parse_whole

FIXED = "fixed"
"""The name of the trace that [workload.fixed] describes."""

IDLE_TIMEOUT_S = 3600.0
"""A user who is silent for this long has left."""

Driver = Literal["auto", "sessions", "agentx", "open-loop", "sequential"]
Overflow = Literal["compact", "reject"]
Pacing = Literal["v1", "no-tree-cap", "gap-cut"]
Warmup = Literal["10-per-lane", "timed-600s", "primers", "none"]
Concurrency = Annotated[int, partial(parse_whole, least=1, most=MAX_CONCURRENCY)]


@dataclass(frozen=True)
class WorkloadSettings:
    trace: str = "agentx"
    trace_block_size: Count | None = None
    concurrency: tuple[Concurrency, ...] = ()
    duration: Annotated[float, parse_duration] | None = None
    seed: Total = 42
    driver: Driver = "auto"
    overflow: Overflow = "compact"
    output_tokens: Count | None = None
    idle_timeout: Annotated[float, parse_duration] = IDLE_TIMEOUT_S
    pacing: Pacing = "v1"
    warmup: Warmup = "10-per-lane"
    fork_effect: bool = True


_TEN_FOR_EACH_CLIENT = RequestLimit(10, is_multiple=True)


@dataclass(frozen=True)
class FixedSettings:
    """[workload.fixed]: prompts of random tokens, as `vllm bench serve` and InferenceX send them."""

    input_tokens: Count = 1024  # the whole prompt, its shared prefix included
    output_tokens: Count = 128
    length_ratio: Fraction = 1.0  # each length is uniform between this share of the nominal and the nominal
    requests: Annotated[RequestLimit, RequestLimit.parse] = _TEN_FOR_EACH_CLIENT
    prefix_tokens: Whole = 0
    prefix_groups: Count = 1
