"""The verbs of `kvsim trace`, which only the command line has."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvsim.report.text.progress import progress_bar
from kvsim.trace.stats import trace_stats
from kvsim.trace.stored import write_trace
from kvsim.util.errors import InputError, located, warn
from kvsim.util.outputs import claim_file
from kvsim.util.units import expected, parse_number
from kvsim.workload.agentx.corpus import CorpusSettings, draw_records
from kvsim.workload.agentx.session_record import SessionRecord
from kvsim.workload.agentx.synth import write_weka
from kvsim.workload.demand import peak_load, trace_demand
from kvsim.workload.sources import load_trace

_SUFFIXES_OF_OTHER_FORMATS = (".parquet", ".json", ".jsonl", ".csv", ".gz", ".xz", ".zst")


def stats(
    trace: str,
    block_size: int | None,
    skip_bad: bool,
    daily_users: str | None = None,
    per_user: str | None = None,
    peak_factor: str | None = None,
) -> dict[str, Any]:
    if daily_users is None and (per_user or peak_factor):
        raise InputError(
            "--per-user and --peak-factor describe daily users. Give their number with --daily-users."
        )
    users, arrivals, factor = (
        _within(option, value, least, most)
        for option, value, least, most in (
            ("--daily-users", daily_users, 1, 10**10),
            ("--per-user", per_user, 0.001, 10**5),
            ("--peak-factor", peak_factor, 1, 24),
        )
    )
    loaded = load_trace(trace, block_size=block_size, skip_bad=skip_bad)
    demand = trace_demand(loaded)
    peak = peak_load(demand, users, arrivals or 1, factor) if users else None
    return trace_stats(loaded) | {"demand": demand, "peak_load": peak}


def _within(option: str, value: str | None, least: float, most: float) -> float | None:
    with located(option):
        if value is not None and not least <= parse_number(value) <= most:
            raise expected(f"a number from {least:,} to {most:,}", value)
        return None if value is None else parse_number(value)


def convert(
    trace: str, out: Path, block_size: int | None, skip_bad: bool, overwrite: bool
) -> tuple[int, int]:
    """Compile a trace to `out`. Returns the number of its requests, and the file's size in bytes."""
    file = claim_file(out, "trace convert", [block_size, skip_bad], inputs=[trace], overwrite=overwrite)
    compiled = load_trace(trace, block_size=block_size, skip_bad=skip_bad)
    write_trace(compiled, file, compressed=True)
    if out.suffix.lower() in _SUFFIXES_OF_OTHER_FORMATS:
        warn(
            f"{out}: is a compiled trace, which only kvsim reads, and no {out.suffix} file. End its name in .kvtrace."
        )
    return len(compiled), file.path.stat().st_size


def synth(
    out: Path,
    *,
    sessions: int,
    seed: int,
    context_scale: float,
    max_context: int | None,
    think_time_scale: float,
    subagent_share: float | None,
    overwrite: bool,
) -> dict[str, int]:
    """Write a draw of the AgentX stand-in to `out`. Returns the counts of what was written."""
    for option, value, least, most in (
        ("--sessions", sessions, 1, 50_000),
        ("--seed", seed, 0, 2**63 - 1),
        ("--context-scale", context_scale, 0.01, 10),
        ("--max-context", max_context, 1024, 100_000_000),
        ("--think-time-scale", think_time_scale, 0, 100),
        ("--subagent-share", subagent_share, 0, 0.9),
    ):
        if value is not None and not least <= value <= most:
            raise InputError(f"{option} {value}: expected a number from {least:,} to {most:,}")
    settings = CorpusSettings(seed, max_context, sessions, context_scale, think_time_scale, subagent_share)
    question = [sessions, seed, context_scale, max_context, think_time_scale, subagent_share]
    file = claim_file(out, "trace synth", question, overwrite=overwrite)
    written = {"sessions": 0, "requests": 0, "in subagents": 0}

    def counted() -> Iterator[SessionRecord]:
        with progress_bar("Writing", sessions) as advance:
            for record in draw_records(settings):
                yield record
                written["sessions"] += 1
                written["requests"] += len(record.requests)
                written["in subagents"] += int((record.requests["group"] >= 0).sum())
                advance(1)
        if not written["sessions"]:
            raise InputError(f"--max-context {max_context}: no request is that short. Raise it.")

    write_weka(file, counted())
    return written
