"""Chooses the driver for a trace, fills in its defaults, and warns of the settings that it ignores."""

from dataclasses import replace

from kvsim.spec import Driver, LoadSpec
from kvsim.trace.sessions import timeline
from kvsim.trace.trace import Trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.workload.agentx.session_stats import is_agentx

GRACE_S = 30
"""How long after the end of sending a request may finish and still count."""
_HOUR_S = 3600.0
# By default the `sessions` driver runs for as long as either of these takes at the recorded pace.
_ENOUGH_SESSIONS = 1_000
_ENOUGH_REQUESTS = 50_000
_OWN_SETTINGS = {"sessions": ("idle_timeout_s",), "agentx": ("pacing", "warmup", "fork_effect")}


def _check(spec: LoadSpec) -> None:
    if spec.concurrency is not None and not 1 <= spec.concurrency <= limits.MAX_CONCURRENCY:
        raise InputError(
            f"workload.concurrency is {spec.concurrency:,}. Give a number from 1 to {limits.MAX_CONCURRENCY:,}."
        )
    if spec.duration_s is not None and not 0 < spec.duration_s <= limits.MAX_DURATION_S:
        raise InputError(
            f"workload.duration is {spec.duration_s:g} s. "
            f"Give more than 0 and at most {limits.MAX_DURATION_S:,} s."
        )


def _changed(spec: LoadSpec, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(spec, name) != getattr(LoadSpec, name)]


def _auto_driver(trace: Trace, spec: LoadSpec) -> Driver:
    if spec.concurrency is None:
        has_several = trace._sessions and len(trace._sessions.id) > 1
        if has_several and not trace._global_ids:
            raise InputError(
                f"{trace.name} does not say when its sessions start. Give --concurrency, the number of them at "
                'a time, or set workload.driver = "open-loop" to start them all together.'
            )
        return "open-loop"
    if not trace._sessions:
        return "sequential"
    return "agentx" if is_agentx(trace) or _changed(spec, _OWN_SETTINGS["agentx"]) else "sessions"


def _stable_duration_s(trace: Trace, concurrency: int, idle_timeout_s: float) -> float:
    line = timeline(trace, idle_timeout_s)
    lane_s = min(_ENOUGH_SESSIONS * line.length_s.mean(), _ENOUGH_REQUESTS * line.slot_s.mean())
    return float(round(min(max(lane_s / concurrency, _HOUR_S), limits.MAX_DURATION_S)))


def complete_spec(trace: Trace, spec: LoadSpec) -> LoadSpec:
    """Choose the driver and fill in its defaults."""
    _check(spec)
    driver = _auto_driver(trace, spec) if spec.driver == "auto" else spec.driver
    if driver == "open-loop":
        return replace(spec, driver=driver, concurrency=None)
    if driver == "sequential":
        return replace(spec, driver=driver, concurrency=spec.concurrency or 1)
    if not trace._sessions:
        raise InputError(
            f'{trace.name} marks no sessions, and workload.driver = "{driver}" plays sessions. Set the driver to '
            '"open-loop" to send by timestamp, or to "sequential" to keep a number of requests in flight.'
        )
    if spec.concurrency is None:
        raise InputError(f'workload.driver = "{driver}" needs a number of sessions. Give --concurrency.')
    duration_s = spec.duration_s or (
        _HOUR_S if driver == "agentx" else _stable_duration_s(trace, spec.concurrency, spec.idle_timeout_s)
    )
    if spec.concurrency * duration_s > limits.MAX_SESSION_HOURS * 3600:
        raise InputError(
            f"{spec.concurrency:,} sessions for {duration_s / 3600:g} hours is over the limit of "
            f"{limits.MAX_SESSION_HOURS:,} session-hours. Lower workload.duration or the concurrency."
        )
    return replace(spec, driver=driver, duration_s=duration_s)


def spec_warnings(trace: Trace, given: LoadSpec, driver: Driver) -> list[str]:
    """Settings that the driver ignores, and choices that the user may not expect."""
    ignored = tuple(name for owner, names in _OWN_SETTINGS.items() if owner != driver for name in names)
    warnings = [
        f"workload.{name.removesuffix('_s')} has no effect under the {driver} driver."
        for name in _changed(given, ignored + ("concurrency",) * (driver == "open-loop"))
    ]
    if driver == "agentx" and trace._global_ids and not given.fork_effect:
        warnings.append(f"workload.fork_effect has no effect on {trace.name}, whose block ids are global.")
    if given.output_tokens and trace._kind != "synthetic" and trace._requests.output_tokens.all():
        warnings.append(f"workload.output_tokens has no effect on {trace.name}, which records every length.")
    if given.driver == "auto" and driver == "agentx" and not is_agentx(trace):
        warnings.append(
            f"workload.{_changed(given, _OWN_SETTINGS[driver])[0]} is a setting of the AgentX harness, so "
            f"{trace.name} is played as that plays it: in file order, with its pauses cut. Leave the setting out "
            'to size for your own sessions, or set workload.driver = "agentx" to confirm.'
        )
    if given.driver == "auto" and driver == "sequential" and trace._kind != "synthetic":
        warnings.append(
            f"{trace.name} marks no sessions, so the concurrency counts requests in flight: they go in file order, "
            'and their timestamps are ignored. Set workload.driver to "sequential" to confirm that, or to '
            '"open-loop" to send by timestamp.'
        )
    if driver == "sequential" and len(trace) < (given.concurrency or 1):
        warnings.append(f"{trace.name} has only {len(trace):,} requests, so no more are ever in flight.")
    if driver == "sequential" and trace._sessions and (given.concurrency or 1) > 1:
        warnings.append(
            f"the sequential driver sends several turns of one session of {trace.name} at once, which no client "
            "does. Leave out workload.driver to play them as sessions."
        )
    return warnings
