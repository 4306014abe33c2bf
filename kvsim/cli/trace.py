"""`kvsim trace stats`, `convert` and `synth`."""

from pathlib import Path
from typing import Annotated

import typer

from kvsim.cli.options import BlockSizeOption, JsonOption, SkipBadOption

app = typer.Typer(no_args_is_help=True, help="Look at a trace, compile one, or generate one.")

TraceArgument = Annotated[
    str,
    typer.Argument(
        metavar="TRACE",
        help="A file, a folder, an archive, an `hf://` address, `agentx`, `agentx-256k`, `chat` or `rag`.",
    ),
]


@app.command()
def stats(
    trace: TraceArgument,
    block_size: BlockSizeOption = None,
    skip_bad: SkipBadOption = False,
    daily_users: Annotated[
        str | None, typer.Option(metavar="N", help="Work out the rate and the live sessions at their peak.")
    ] = None,
    per_user: Annotated[
        str | None,
        typer.Option(metavar="N", help="A user's sessions, or lone requests, in a day. Default: 1."),
    ] = None,
    peak_factor: Annotated[
        str | None,
        typer.Option(
            metavar="FACTOR",
            help="The busiest hour's rate over the day's mean. Default: the trace's if it spans a day, else 3.",
        ),
    ] = None,
    as_json: JsonOption = False,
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


@app.command()
def convert(
    trace: TraceArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it, as in `mine.kvtrace`.")],
    block_size: BlockSizeOption = None,
    skip_bad: SkipBadOption = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace whatever FILE holds.")] = False,
) -> None:
    """Compile a trace to one small file, which opens at once wherever a trace is asked for."""
    from kvsim.api import trace as api
    from kvsim.util.units import format_bytes

    requests, size_bytes = api.convert(trace, out, block_size, skip_bad, overwrite)
    print(f"Wrote {out}: {requests:,} requests in {format_bytes(size_bytes)}.")


@app.command()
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
    from kvsim.api import trace as api

    written = api.synth(
        out,
        sessions=sessions,
        seed=seed,
        context_scale=context_scale,
        max_context=max_context,
        think_time_scale=think_time_scale,
        subagent_share=subagent_share,
        overwrite=overwrite,
    )
    counts = ", ".join(f"{count:,} {what}" for what, count in written.items())
    print(f"Wrote a stand-in for AgentX, not a recording, to {out}: {counts}.")
