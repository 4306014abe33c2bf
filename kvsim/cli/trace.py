"""`kvsim trace stats`, `convert` and `synth`."""

from pathlib import Path
from typing import Any

import click

from kvsim.cli import options

trace_commands = options.Commands("trace", help="Look at a trace, compile one, or generate one.")

TRACE_ARGUMENT = click.argument(
    "trace",
    metavar="TRACE",
    help="A file, a folder, an archive, an `hf://` address, `agentx`, `agentx-256k`, `chat` or `rag`.",
)


@trace_commands.command()
@TRACE_ARGUMENT
@options.BLOCK_SIZE
@options.SKIP_BAD
@click.option("--daily-users", metavar="N", help="Work out the rate and the live sessions at their peak.")
@click.option("--per-user", metavar="N", help="A user's sessions, or lone requests, in a day. Default: 1.")
@click.option(
    "--peak-factor",
    metavar="FACTOR",
    help="The busiest hour's rate over the day's mean. Default: the trace's if it spans a day, else 3.",
)
@options.JSON
def stats(
    trace: str,
    block_size: int | None,
    skip_bad: bool,
    daily_users: str | None,
    per_user: str | None,
    peak_factor: str | None,
    as_json: bool,
) -> None:
    """Show a trace's lengths, pauses, reuse and load, to check that it was read as you meant."""
    from kvsim.api import trace as api
    from kvsim.report.text.trace_stats import print_trace_stats
    from kvsim.util.fields import to_json

    figures = api.stats(trace, block_size, skip_bad, daily_users, per_user, peak_factor)
    if as_json:
        print(to_json(figures))
    else:
        print_trace_stats(figures)


@trace_commands.command()
@TRACE_ARGUMENT
@click.option(
    "--out", type=Path, required=True, metavar="FILE", help="Where to write it, as in `mine.kvtrace`."
)
@options.BLOCK_SIZE
@options.SKIP_BAD
@click.option("--overwrite", is_flag=True, help="Replace whatever FILE holds.")
def convert(trace: str, out: Path, block_size: int | None, skip_bad: bool, overwrite: bool) -> None:
    """Compile a trace to one small file, which opens at once wherever a trace is asked for."""
    from kvsim.api import trace as api
    from kvsim.util.units import format_bytes

    requests, size_bytes = api.convert(trace, out, block_size, skip_bad, overwrite)
    print(f"Wrote {out}: {requests:,} requests in {format_bytes(size_bytes)}.")


@trace_commands.command()
@click.option(
    "--out",
    type=Path,
    required=True,
    metavar="FILE",
    help="Where to write it: .jsonl, .jsonl.gz or .jsonl.xz.",
)
@click.option(
    "--sessions", type=options.WHOLE_NUMBER, default=393, metavar="N", help="How many sessions to write."
)
@click.option("--seed", type=options.WHOLE_NUMBER, default=42, metavar="N", help="Which draw to write.")
@click.option(
    "--context-scale", type=float, default=1.0, metavar="FACTOR", help="Multiply the length of every prompt."
)
@click.option(
    "--max-context",
    type=options.WHOLE_NUMBER,
    metavar="TOKENS",
    help="Leave out longer requests. 256000 gives agentx-256k.",
)
@click.option(
    "--think-time-scale",
    type=float,
    default=1.0,
    metavar="FACTOR",
    help="Multiply the time in which a session has nothing in flight.",
)
@click.option(
    "--subagent-share",
    type=float,
    metavar="FRACTION",
    help="The share of requests made by subagents. The corpus has 0.425.",
)
@click.option("--overwrite", is_flag=True, help="Replace whatever FILE holds.")
def synth(out: Path, **given: Any) -> None:
    """Write the AgentX stand-in as WEKA JSONL. All 393 sessions take about 1.8 GB uncompressed."""
    from kvsim.api import trace as api

    written = api.synth(out, **given)
    counts = ", ".join(f"{count:,} {what}" for what, count in written.items())
    print(f"Wrote a stand-in for AgentX, not a recording, to {out}: {counts}.")
