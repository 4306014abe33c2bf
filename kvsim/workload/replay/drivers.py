"""Chooses the driver for a trace, fills in its defaults, and warns of the settings that it ignores."""

from dataclasses import replace

import numpy as np

from kvsim.spec import Driver, LoadSpec
from kvsim.trace.columns import run_heads
from kvsim.trace.sessions import timeline
from kvsim.trace.trace import Trace, once_per_trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.workload.agentx.session_stats import is_agentx
from kvsim.workload.replay import arrivals

GRACE_S = 30
"""How long after the end of sending a request may finish and still count."""
_HOUR_S = 3600.0
# By default the `sessions` driver runs for as long as either of these takes at the recorded pace.
_ENOUGH_SESSIONS = 1_000
_ENOUGH_REQUESTS = 50_000
_LEAD_IN_SHARE = 0.05  # of the window, at least
_SETTLED_PAUSES = 0.99
_SETTLED_REQUESTS = 0.8
_NOTABLE_PAUSES = 0.05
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


@once_per_trace
def _sped_up(trace: Trace, speedup: float) -> Trace:
    requests, groups = trace._requests, trace._groups
    return replace(
        trace,
        _requests=replace(
            requests, start_s=requests.start_s / speedup, api_time_s=requests.api_time_s / speedup
        ),
        _groups=replace(groups, start_s=groups.start_s / speedup, duration_s=groups.duration_s / speedup),
    )


def at_pace(trace: Trace, spec: LoadSpec) -> Trace:
    """The trace with all its times divided by the speedup."""
    return trace if spec.speedup == 1 else _sped_up(trace, spec.speedup)


def _auto_driver(trace: Trace, spec: LoadSpec) -> Driver:
    if spec.concurrency is None:
        has_several = trace._sessions and len(trace._sessions.id) > 1
        if has_several and not trace._global_ids:
            raise InputError(
                f"{trace.name} does not say when its sessions start. Give --concurrency, the number of them at "
                'a time, or --rate, or set workload.driver = "open-loop" to start them all together.'
            )
        return "open-loop"
    if not trace._sessions:
        return "sequential"
    return "agentx" if is_agentx(trace) or _changed(spec, _OWN_SETTINGS["agentx"]) else "sessions"


def _stable_duration_s(trace: Trace, concurrency: int, idle_timeout_s: float) -> float:
    line = timeline(trace, idle_timeout_s)
    lane_s = min(_ENOUGH_SESSIONS * line.length_s.mean(), _ENOUGH_REQUESTS * line.slot_s.mean())
    return float(round(min(max(lane_s / concurrency, _HOUR_S), limits.MAX_DURATION_S)))


@once_per_trace
def _settling_s(trace: Trace, idle_timeout_s: float) -> float:
    """How long sessions must arrive until nearly all reuse, and most requests, are those of sessions that arrived.

    The sessions that a run starts with are as many as the recorded pace gives, and the server's pace may differ.
    """
    line = timeline(trace, idle_timeout_s)
    clock_s = np.cumsum(line.gap_s)
    age_s, pauses_s = clock_s - clock_s[run_heads(line.first)], line.gap_s[line.gap_s > 0]
    pause_s = np.quantile(pauses_s, _SETTLED_PAUSES) if len(pauses_s) else 0.0
    return float(max(np.quantile(age_s, _SETTLED_REQUESTS), pause_s))


def _at_rate(trace: Trace, spec: LoadSpec) -> LoadSpec:
    assert spec.rate
    if spec.driver in ("agentx", "sequential"):
        raise InputError(
            f'workload.driver = "{spec.driver}" is a closed loop, which takes a concurrency and no rate. '
            'Set it to "auto".'
        )
    if not trace._sessions:
        duration_s = arrivals.lone_window_s(spec, 1 if trace._kind == "synthetic" else len(trace))
        if duration_s > limits.MAX_DURATION_S:
            raise InputError(
                f"{spec.requests:,} requests at {spec.rate:g} a second take over the limit of "
                f"{limits.MAX_DURATION_S // 86_400} days. Raise the rate, or send fewer."
            )
        lead_in_s = arrivals.lone_lead_in_s(spec, duration_s)
        staged_rate = sum(arrivals.earlier_stages(spec))
        arrivals.check_size(spec, spec.rate * (lead_in_s + duration_s) + staged_rate * duration_s)
        return replace(spec, driver="open-loop", duration_s=duration_s, lead_in_s=lead_in_s)
    requests_per_s = spec.rate * len(trace) / len(trace._sessions.id)
    enough_s = min(_ENOUGH_SESSIONS / spec.rate, _ENOUGH_REQUESTS / requests_per_s, limits.MAX_DURATION_S)
    duration_s = spec.duration_s or float(round(max(arrivals.steady_window_s(requests_per_s), enough_s)))
    settled_s = max(_settling_s(trace, spec.idle_timeout_s), arrivals.lone_lead_in_s(spec, 0.0))
    lead_in_s = (
        float(round(min(settled_s, limits.MAX_DURATION_S))) if spec.lead_in_s is None else spec.lead_in_s
    )
    arrivals.check_size(spec, requests_per_s * (lead_in_s + duration_s))
    return replace(spec, driver="sessions", duration_s=duration_s, lead_in_s=lead_in_s)


def complete_spec(trace: Trace, spec: LoadSpec) -> LoadSpec:
    """Choose the driver and fill in its defaults."""
    _check(spec)
    trace = at_pace(trace, spec)
    if spec.rate and (trace._sessions or spec.driver != "sessions"):
        return _at_rate(trace, spec)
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
    if driver == "sessions" and spec.lead_in_s is None:
        # No reuse spans more than the longest pause, so after that long the cache has forgotten how the run began.
        longest_s = float(timeline(trace, spec.idle_timeout_s).gap_s.max())
        spec = replace(spec, lead_in_s=max(longest_s, _LEAD_IN_SHARE * duration_s))
    return replace(spec, driver=driver, duration_s=duration_s)


def _idle_settings(trace: Trace, given: LoadSpec, driver: Driver) -> dict[str, str]:
    """The fields of the spec that have no effect, each with the end of a sentence that says so."""
    names = [name for owner, names in _OWN_SETTINGS.items() if owner != driver for name in names]
    names += ["concurrency"] * (driver == "open-loop") + ["speedup"] * (driver == "sequential")
    names += ["lead_in_s"] * (driver in ("agentx", "sequential"))
    idle = dict.fromkeys(names, f"under the {driver} driver")
    if not given.rate:
        idle |= dict.fromkeys(("arrival_cv", "stages", "max_in_flight"), "without a rate")
    elif driver == "sessions":
        idle |= dict.fromkeys(("stages", "max_in_flight"), "on sessions")
    else:
        idle["speedup"] = "on lone requests at a rate"
    if not np.ptp(trace._requests.start_s):
        idle.setdefault("speedup", f"on {trace.name}, which has no timestamps")
    return idle


def spec_warnings(trace: Trace, given: LoadSpec, driver: Driver) -> list[str]:
    """Settings that the driver ignores, and choices that the user may not expect."""
    idle = _idle_settings(trace, given, driver)
    warnings = [
        f"workload.{name.removesuffix('_s')} has no effect {idle[name]}."
        for name in _changed(given, tuple(idle))
    ]
    if driver == "agentx" and trace._global_ids and not given.fork_effect:
        warnings.append(f"workload.fork_effect has no effect on {trace.name}, whose block ids are global.")
    if given.output_tokens and trace._kind != "synthetic" and trace._requests.output_tokens.all():
        warnings.append(f"workload.output_tokens has no effect on {trace.name}, which records every length.")
    if driver == "sessions" and trace._kind == "synthetic":
        gap_s = timeline(at_pace(trace, given), given.idle_timeout_s).gap_s
        if (cut := (gap_s == given.idle_timeout_s).sum() / max((gap_s > 0).sum(), 1)) > _NOTABLE_PAUSES:
            warnings.append(
                f"workload.idle_timeout cuts {cut:.0%} of the think times of {trace.name} short, and those turns "
                "find a cold cache. Raise it to keep the think time that is set."
            )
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
