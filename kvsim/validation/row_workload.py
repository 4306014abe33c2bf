"""The load that a measured row was run under."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.config.workload import parse_rate
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError, located
from kvsim.validation.points.base import RATE_OF_REQUESTS, SHARED_PREFIXES, Lengths, Setup
from kvsim.validation.row_keys import FIXED_LENGTH_COLUMNS
from kvsim.validation.row_settings import RowSettings
from kvsim.workload import generator_of
from kvsim.workload.agentx import STAND_INS
from kvsim.workload.fixed import FIXED

ACCEPTANCE = "speculation.acceptance_length"
_TRACE = "workload.trace"
# A run plays a part of its trace. The means of measured AgentX runs are within this factor of the whole corpus's.
_MOST_APART = 4.0
_NAME_THE_WORKLOAD = "give its requests with --trace, or its shared prefix as workload.fixed.prefix_tokens"

Traces = Callable[[Scenario], Trace]


def workload_settings(setup: Setup) -> dict[str, Any]:
    """A row's own lengths and arrivals. Unlike its other cells, none of them can be left out of a prediction."""
    columns, arrivals = setup.columns, _arrival_settings(setup)
    if not setup.has_nominal_lengths:
        return arrivals
    if missing := [name for name in ("input_tokens", "output_tokens") if name not in columns]:
        raise InputError(f"it has only one of its two lengths; add {missing[0]}")
    if columns.get("corpus", FIXED.name) != FIXED.name:
        raise InputError(f"it has both corpus={columns['corpus']} and fixed lengths; empty one of them")
    lengths = {rule.key: columns[name] for name, rule in FIXED_LENGTH_COLUMNS.items() if name in columns}
    return {_TRACE: FIXED.name, **lengths, **arrivals}


def row_load(setup: Setup, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The row's `concurrency` or `rate`, for `resolve`, unless the user has set one."""
    if not overrides.keys().isdisjoint(("workload.concurrency", "workload.rate")):
        return {}
    kind = "rate" if "rate" in setup.columns else "concurrency"
    return {kind: setup.columns.get(kind)}


def _arrival_settings(setup: Setup) -> dict[str, Any]:
    """Beside a rate, a concurrency is the client's limit. A benchmark of a stated size measures from its start."""
    columns = setup.columns
    if "rate" not in columns:
        return {}
    with located("rate"):
        rate = parse_rate(columns["rate"])
    settings = {
        "workload.arrival_cv": columns.get("arrival_cv"),
        "workload.max_in_flight": columns.get("concurrency"),
    }
    if "prompts" in columns:
        settings["workload.duration"] = columns["prompts"] / rate
    if "prompts" in columns or "duration_s" in columns:
        settings["workload.lead_in"] = 0
    return {key: value for key, value in settings.items() if value is not None}


def with_own_lengths(
    setup: Setup, layout: Scenario, overrides: Mapping[str, Any], trace: Traces
) -> tuple[Setup, list[str]]:
    """A row that names no corpus is never set against a workload that its lengths contradict.

    It gets those lengths as a fixed-length workload, with a note, or is refused. `layout` is its scenario so far.
    """
    seen, is_forced = setup.lengths, overrides.get(_TRACE) not in (None, FIXED.name)
    if setup.has_nominal_lengths:
        seen = replace(seen, **{name: setup.columns[name] for name in ("input_tokens", "output_tokens")})
    if is_forced:
        if conflict := seen.conflict(_lengths(trace(layout)), _MOST_APART):
            raise InputError(f"{conflict}; give the trace that it was run with, or no --trace")
        return setup, []
    has_prefix = bool(setup.columns.get("prefix_tokens") or FIXED.settings_in(layout).prefix_tokens)
    if not setup.is_fixed_length and generator_of(layout) is not FIXED:
        if not seen.is_known:
            return setup, []
        if not (conflict := seen.conflict(_lengths(trace(layout)), _MOST_APART)):
            is_agentx = seen.shows_reuse or not setup.columns.keys().isdisjoint(("pacing", "warmup"))
            if seen.input_tokens and not is_agentx and _TRACE not in layout.settings:
                raise InputError(
                    "its lengths could be those of AgentX or of long random prompts; say which with "
                    "--trace agentx or --trace fixed, or fill in corpus, or input_tokens and output_tokens"
                )
            return setup, []
        if seen.shows_reuse and not has_prefix:
            raise InputError(f"{conflict}, and its prompts share prefixes; {_NAME_THE_WORKLOAD}")
        if not (seen.input_tokens and seen.output_tokens):
            raise InputError(f"{conflict}; add input_tokens and output_tokens, or give its --trace")
    if (seen.shows_reuse or SHARED_PREFIXES in setup.flags) and not has_prefix:
        raise InputError(f"its prompts share prefixes, and it does not say which; {_NAME_THE_WORKLOAD}")
    if setup.has_nominal_lengths:
        return setup, []
    if not (seen.input_tokens and seen.output_tokens):
        if "workload.fixed.input_tokens" in layout.settings and generator_of(layout) is FIXED:
            return setup, []
        raise InputError("it does not say its lengths; add input_tokens and output_tokens")
    ratio = setup.columns.get("length_ratio", FIXED.settings_in(layout).length_ratio)
    own = {
        "input_tokens": max(round(2 * seen.input_tokens / (1 + ratio)), 1),
        "output_tokens": max(round(2 * seen.output_tokens / (1 + ratio)), 1),
    }
    notes = [f"workload.fixed.{name}={tokens} (from its mean length)" for name, tokens in own.items()]
    if setup.in_flight and "workload.rate" not in overrides:
        own["concurrency"] = setup.in_flight
        notes.append(f"workload.concurrency={setup.in_flight} (the requests in flight at both scrapes)")
    return replace(setup, columns={**own, **setup.columns}), notes


def _lengths(trace: Trace) -> Lengths:
    prompt, reply = float(trace._requests.input_tokens.mean()), float(trace._requests.output_tokens.mean())
    return Lengths(prompt, reply, prompt / max(reply, 1))


def load_settings(
    row: RowSettings, setup: Setup, layout: Scenario, trace: Traces, has_scenario: bool
) -> None:
    """What the benchmark tools do, and no column says."""
    if generator_of(layout) is not FIXED:
        row.ignored += [
            f"{name}={setup.columns[name]} (the workload is not of fixed lengths)"
            for name in FIXED_LENGTH_COLUMNS
            if name in setup.columns and name != "prompts"
        ]
        has_sessions = layout.workload.trace in STAND_INS or trace(layout)._sessions
        if (
            has_sessions
            and layout.rate
            and (RATE_OF_REQUESTS in setup.flags or layout.workload.max_in_flight)
        ):
            raise InputError(
                "its rate counts single requests or has a limit, and a trace with sessions arrives as whole sessions; "
                "repeat the run with single turns, or with a concurrency alone"
            )
        # A measured run of sessions is a harness's replay: in its order, at its pace, and with no compaction.
        if layout.workload.driver == "auto" and has_sessions and not layout.rate:
            row.put("workload.driver", "agentx", "workload.driver=agentx")
        if "workload.overflow" not in layout.settings:
            row.put("workload.overflow", "reject", "workload.overflow=reject")
        return
    if layout.workload.driver != "auto":
        row.put("workload.driver", "auto", "workload.driver=auto")
    if (
        not has_scenario
        and not FIXED.settings_in(layout).prefix_tokens
        and row.values.get("host.backend", "none") == "none"
    ):
        for role in layout.roles:
            if f"{role}.prefix_caching" not in row.values:
                row.assume(f"{role}.prefix_caching", False, "as in InferenceX's fixed-length runs")


def check_acceptance(row: RowSettings, layout: Scenario, overrides: Mapping[str, Any]) -> None:
    """The catalog's acceptance lengths are for real text, which the prompts of a fixed-length run are not."""
    key = "speculation.draft_tokens"
    drafts = (layout.settings if key in overrides else layout.settings | row.values).get(key)
    if generator_of(layout) is FIXED and drafts and ACCEPTANCE not in layout.settings | row.values:
        raise InputError(
            "it drafts on random prompts, and does not say how many drafts were accepted; add acceptance_length"
        )
