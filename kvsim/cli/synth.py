"""`kvsim trace synth`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kvsim.util.errors import InputError


def synth(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to write it: .jsonl, .jsonl.gz or .jsonl.xz.")
    ],
    sessions: Annotated[int, typer.Option(metavar="N", help="How many sessions to write.")] = 393,
    seed: Annotated[int, typer.Option(metavar="N", help="Which draw to write.")] = 42,
    context_scale: Annotated[
        float, typer.Option(metavar="FACTOR", help="Multiply the length of every prompt.")
    ] = 1.0,
    max_context: Annotated[
        int | None,
        typer.Option(metavar="TOKENS", help="Leave out longer requests. 256000 gives agentx-256k."),
    ] = None,
    think_time_scale: Annotated[
        float,
        typer.Option(metavar="FACTOR", help="Multiply the time in which a session has nothing in flight."),
    ] = 1.0,
    subagent_share: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION", help="The share of requests made by subagents. The corpus has 0.425."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace whatever FILE holds.")] = False,
) -> None:
    """Write the AgentX stand-in as WEKA JSONL. All 393 sessions take about 1.8 GB uncompressed."""
    from kvsim.report.text.console import progress_bar
    from kvsim.util.outputs import claim_file
    from kvsim.workload.agentx.corpus import CorpusSettings, draw_records
    from kvsim.workload.agentx.session_record import SessionRecord
    from kvsim.workload.agentx.synth import write_weka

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
    counts = ", ".join(f"{count:,} {what}" for what, count in written.items())
    print(f"Wrote a stand-in for AgentX, not a recording, to {out}: {counts}.")
