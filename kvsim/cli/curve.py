"""`kvsim curve`."""

from typing import Annotated, Any

import typer

from kvsim.cli.options import BlockSizeOption, JsonOption, SkipBadOption, joined
from kvsim.util.fields import to_json

_CAVEAT = (
    "This ignores timing: requests are served one at a time. For a deployment under load, use kvsim sweep."
)


def curve(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help="A trace file or folder, or `agentx`.")],
    block_size: BlockSizeOption = None,
    capacity_blocks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B", help="Capacities in blocks. By default, 1, 2, 5, 10, ... up to the ceiling."
        ),
    ] = None,
    capacity: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B", help="Capacities in bytes, as in `300GB,1.5TB`, with `--bytes-per-token`."
        ),
    ] = None,
    bytes_per_token: Annotated[
        float | None, typer.Option(metavar="BYTES", help="The KV bytes of one token, over all layers.")
    ] = None,
    skip: Annotated[
        str, typer.Option(metavar="FRACTION", help="The share of requests that only warm the cache.")
    ] = "0",
    optimal: Annotated[bool, typer.Option("--optimal", help="Add the bound of Belady's policy.")] = False,
    order: Annotated[
        str,
        typer.Option(
            metavar="interleaved|start|file",
            help="Serve several sessions at a time, or requests by their start times, or as listed.",
        ),
    ] = "auto",
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="The sessions that are interleaved. The default is 32.")
    ] = None,
    skip_bad: SkipBadOption = False,
    as_json: JsonOption = False,
) -> None:
    """Hit rate against cache capacity, in one pass. It ignores timing; `sweep` does not."""
    from kvsim.studies.curve import curve_rows

    rows = curve_rows(
        trace,
        block_size,
        joined(capacity_blocks),
        joined(capacity),
        bytes_per_token,
        skip,
        optimal,
        order,
        concurrency,
        skip_bad,
    )
    if as_json:
        print(to_json(rows))
        typer.echo(_CAVEAT, err=True)
    else:
        _print_table(rows)


def _print_table(rows: list[dict[str, Any]]) -> None:
    from kvsim.report.text.console import console, table
    from kvsim.util.units import format_bytes

    first = rows[0]
    columns = [
        (header, key, write)
        for header, key, write in (
            ("Capacity, blocks", "capacity_blocks", "{:,}".format),
            ("Size", "capacity_bytes", format_bytes),
            ("LRU hit tokens", "hit_tokens", "{:,}".format),
            ("LRU", "hit_rate", "{:.2%}".format),
            ("Optimal", "optimal_hit_rate", "{:.2%}".format),
        )
        if key in first
    ]
    shown = table(*(header for header, _, _ in columns), text_columns=0)
    for row in rows:
        shown.add_row(*(write(row[key]) for _, key, write in columns))
    terminal = console()
    terminal.print(shown)
    terminal.print(
        f"\nAn infinite cache hits {first['ceiling_hit_rate']:.2%} of the {first['prompt_tokens']:,} tokens scored. "
        f"A block is {first['block_size']:,} tokens."
    )
    if first["concurrency"]:
        terminal.print(
            f"Sessions play {first['concurrency']:,} at a time, at their recorded pace. More need a larger cache: "
            "give yours with --concurrency."
        )
    if first["stand_in"]:
        terminal.print("The workload is a stand-in, generated from statistics.")
    terminal.print(_CAVEAT)
