"""`kvsim curve`."""

from collections.abc import Sequence

import click

from kvsim.cli import options
from kvsim.util.fields import to_json


@click.command()
@click.argument("trace", metavar="TRACE", help="A trace file or folder, or `agentx`.")
@options.BLOCK_SIZE
@click.option(
    "--capacity-blocks",
    multiple=True,
    metavar="A,B",
    help="Capacities in blocks. By default, 1, 2, 5, 10, ... up to the ceiling.",
)
@click.option(
    "--capacity",
    multiple=True,
    metavar="A,B",
    help="Capacities in bytes, as in `300GB,1.5TB`, with `--bytes-per-token`.",
)
@click.option(
    "--bytes-per-token", type=float, metavar="BYTES", help="The KV bytes of one token, over all layers."
)
@click.option(
    "--skip", default="0", metavar="FRACTION", help="The share of requests that only warm the cache."
)
@click.option("--optimal", is_flag=True, help="Add the bound of Belady's policy.")
@click.option(
    "--order",
    default="auto",
    metavar="interleaved|start|file",
    help="Serve several sessions at a time, or requests by their start times, or as listed.",
)
@click.option(
    "--concurrency",
    type=options.WHOLE_NUMBER,
    metavar="N",
    help="The sessions that are interleaved. The default is 32.",
)
@options.SKIP_BAD
@options.JSON
def curve(
    trace: str,
    block_size: int | None,
    capacity_blocks: Sequence[str],
    capacity: Sequence[str],
    bytes_per_token: float | None,
    skip: str,
    optimal: bool,
    order: str,
    concurrency: int | None,
    skip_bad: bool,
    as_json: bool,
) -> None:
    """Hit rate against cache capacity, in one pass. It ignores timing; `sweep` does not."""
    from kvsim.api.curve import curve_rows
    from kvsim.report.text.console import console
    from kvsim.report.text.curve import CAVEAT, print_curve

    rows = curve_rows(
        trace,
        block_size,
        options.joined(capacity_blocks),
        options.joined(capacity),
        bytes_per_token,
        skip,
        optimal,
        order,
        concurrency,
        skip_bad,
    )
    if as_json:
        print(to_json(rows))
        click.echo(CAVEAT, err=True)
    else:
        print_curve(console(), rows)
