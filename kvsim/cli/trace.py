"""`kvsim trace stats` and `kvsim trace convert`."""

from pathlib import Path
from typing import Annotated

import typer

from kvsim.cli.options import BlockSizeOption, JsonOption, SkipBadOption
from kvsim.util.errors import warn

app = typer.Typer(no_args_is_help=True, help="Look at a trace, compile one, or generate one.")

_SUFFIXES_OF_OTHER_FORMATS = (".parquet", ".json", ".jsonl", ".csv", ".gz", ".xz", ".zst")

TraceArgument = Annotated[
    str,
    typer.Argument(
        metavar="TRACE", help="A file, a folder, an archive, an `hf://` address, `agentx` or `agentx-256k`."
    ),
]


@app.command()
def stats(
    trace: TraceArgument,
    block_size: BlockSizeOption = None,
    skip_bad: SkipBadOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show a trace's lengths, pauses and reuse, to check that it was read as you meant."""
    from kvsim.report.text.trace_stats import print_trace_stats
    from kvsim.trace.stats import trace_stats
    from kvsim.util.fields import to_json
    from kvsim.workload.sources import load_trace

    figures = trace_stats(load_trace(trace, block_size=block_size, skip_bad=skip_bad))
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
    from kvsim.trace.stored import write_trace
    from kvsim.util.outputs import claim_file
    from kvsim.util.units import format_bytes
    from kvsim.workload.sources import load_trace

    file = claim_file(out, "trace convert", [block_size, skip_bad], inputs=[trace], overwrite=overwrite)
    compiled = load_trace(trace, block_size=block_size, skip_bad=skip_bad)
    write_trace(compiled, file, compressed=True)
    if out.suffix.lower() in _SUFFIXES_OF_OTHER_FORMATS:
        warn(
            f"{out}: is a compiled trace, which only kvsim reads, and no {out.suffix} file. End its name in .kvtrace."
        )
    print(f"Wrote {out}: {len(compiled):,} requests in {format_bytes(file.path.stat().st_size)}.")
