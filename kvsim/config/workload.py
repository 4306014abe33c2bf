"""[workload]: what is sent, and when."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from kvsim.config.values import parse_duration
from kvsim.spec import IDLE_TIMEOUT_S, Driver, Overflow, Pacing, Warmup
from kvsim.util.fields import Count, Total
from kvsim.util.limits import MAX_CONCURRENCY
from kvsim.util.units import parse_whole

Concurrency = Annotated[int, partial(parse_whole, least=1, most=MAX_CONCURRENCY)]


@dataclass(frozen=True)
class WorkloadSettings:
    trace: str = "agentx"
    """`agentx`, `agentx-256k`, `fixed`, a path, or `hf://...`."""
    trace_block_size: Count | None = None
    """Tokens for each hash id, where the trace does not settle it."""
    concurrency: tuple[Concurrency, ...] = ()
    """The points of a sweep. One that was chosen for a built-in trace yields to a log's timestamps."""
    duration: Annotated[float, parse_duration] | None = None
    """Of the measured window.

    Default: `agentx`: an hour; `sessions`: about 1,000 sessions or 50,000 requests, and at least an hour; else
        the whole trace
    """
    seed: Total = 42
    """Of the draw of sessions, start points, a generated workload and random routing."""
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
