"""[workload]: what is sent, and when."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from kvsim._fields import (
    Count,
    Total,
)
from kvsim._limits import MAX_CONCURRENCY
from kvsim._units import parse_whole
from kvsim.config.values import parse_duration

Concurrency = Annotated[int, partial(parse_whole, least=1, most=MAX_CONCURRENCY)]


@dataclass(frozen=True)
class WorkloadSettings:
    trace: str = "agentx"
    trace_block_size: Count | None = None
    concurrency: tuple[Concurrency, ...] = ()
    duration: Annotated[float, parse_duration] | None = None
    seed: Total = 42
    driver: Literal["auto", "agentx", "open-loop", "sequential"] = "auto"
    pacing: Literal["v1", "no-tree-cap", "gap-cut"] = "v1"
    warmup: Literal["10-per-lane", "timed-600s", "primers", "none"] = "10-per-lane"
    fork_effect: bool = True
