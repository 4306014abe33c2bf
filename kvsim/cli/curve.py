"""`kvsim curve`."""

from typing import Annotated

import typer

from kvsim.cli.options import BlockSizeOption, JsonOption, SkipBadOption, joined
from kvsim.util.fields import to_json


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
    from kvsim.api.curve import curve_rows
    from kvsim.report.text.console import console
    from kvsim.report.text.curve import CAVEAT, print_curve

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
        typer.echo(CAVEAT, err=True)
    else:
        print_curve(console(), rows)
