"""The settings of a workload, and what they mean for a given trace."""

from dataclasses import dataclass, replace
from typing import Literal

from kvsim import _limits
from kvsim._errors import InputError
from kvsim.trace._trace import Trace

Driver = Literal["auto", "agentx", "open-loop", "sequential"]
Pacing = Literal["v1", "no-tree-cap", "gap-cut"]
Warmup = Literal["10-per-lane", "timed-600s", "primers", "none"]

GRACE_S = 30
"""How long after the end of sending a request may finish and still count."""
_AGENTX_DURATION_S = 3600.0


@dataclass(frozen=True)
class LoadSpec:
    driver: Driver = "auto"
    concurrency: int | None = None
    duration_s: float | None = None
    """None means an hour under `agentx`, and the whole trace under the other drivers."""
    seed: int = 42
    pacing: Pacing = "v1"
    warmup: Warmup = "10-per-lane"
    fork_effect: bool = True
    """Whether a fork's prompt matches its parent's only up to the first difference in message roles."""


def _check(spec: LoadSpec) -> None:
    if spec.concurrency is not None and not 1 <= spec.concurrency <= _limits.MAX_CONCURRENCY:
        raise InputError(
            f"workload.concurrency is {spec.concurrency:,}. Give a number from 1 to {_limits.MAX_CONCURRENCY:,}."
        )
    if spec.duration_s is not None and not 0 < spec.duration_s <= _limits.MAX_DURATION_S:
        raise InputError(
            f"workload.duration is {spec.duration_s:g} s. "
            f"Give more than 0 and at most {_limits.MAX_DURATION_S:,} s."
        )


def complete_spec(trace: Trace, spec: LoadSpec) -> LoadSpec:
    """Choose the driver and fill in its defaults."""
    _check(spec)
    driver = spec.driver
    if driver == "auto":
        driver = "open-loop" if spec.concurrency is None else "agentx" if trace._sessions else "sequential"
    if driver == "open-loop":
        return replace(spec, driver=driver, concurrency=None)
    if driver == "sequential":
        return replace(spec, driver=driver, concurrency=spec.concurrency or 1)
    if not trace._sessions:
        raise InputError(
            f'{trace.name} marks no sessions, and workload.driver = "agentx" plays sessions. Set the driver to '
            '"open-loop" to send by timestamp, or to "sequential" to keep a number of requests in flight.'
        )
    if spec.concurrency is None:
        raise InputError('workload.driver = "agentx" needs a number of sessions. Give --concurrency.')
    duration_s = spec.duration_s or _AGENTX_DURATION_S
    if spec.concurrency * duration_s > _limits.MAX_SESSION_HOURS * 3600:
        raise InputError(
            f"{spec.concurrency:,} sessions for {duration_s / 3600:g} hours is over the limit of "
            f"{_limits.MAX_SESSION_HOURS:,} session-hours. Lower workload.duration or the concurrency."
        )
    return replace(spec, driver=driver, duration_s=duration_s)


def spec_warnings(trace: Trace, given: LoadSpec, driver: Driver) -> list[str]:
    """Settings that the driver ignores, and choices that the user may not expect."""
    warnings = []
    ignored = [] if driver == "agentx" else ["pacing", "warmup", "fork_effect"]
    if driver == "open-loop":
        ignored.append("concurrency")
    for name in ignored:
        if getattr(given, name) != getattr(LoadSpec, name):
            warnings.append(f"workload.{name} has no effect under the {driver} driver.")
    if driver == "agentx" and trace._global_ids and not given.fork_effect:
        warnings.append(f"workload.fork_effect has no effect on {trace.name}, whose block ids are global.")
    if given.driver == "auto" and driver == "sequential" and trace._kind != "synthetic":
        warnings.append(
            f"{trace.name} marks no sessions, so the concurrency counts requests in flight: they go in file order, "
            'and their timestamps are ignored. Set workload.driver to "sequential" to confirm that, or to '
            '"open-loop" to send by timestamp.'
        )
    if given.driver == "auto" and driver == "open-loop" and trace._sessions and not trace._global_ids:
        warnings.append(
            f"With no concurrency, all sessions of {trace.name} start together and each request goes at its "
            "recorded time. Give --concurrency to replay them in a closed loop."
        )
    return warnings
