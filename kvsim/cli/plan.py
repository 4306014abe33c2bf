"""`kvsim plan`."""

from typing import Annotated

import typer

from kvsim.cli import options
from kvsim.util.fields import to_json


def plan(
    scenarios: options.ScenariosArgument,
    p90_ttft: Annotated[
        str | None, typer.Option(metavar="TIME", help="The longest wait for a first token. Default: 5s.")
    ] = None,
    p90_interactivity: Annotated[
        str | None, typer.Option(metavar="RATE", help="The least output tokens a second for a request.")
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(metavar="N", help="The sessions to hold, or a list to choose from. Default: any."),
    ] = None,
    trace: options.TraceOption = None,
    settings: options.SetOption = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Plan for each value, as in `gpu=h100,b200`. `host.size` lists the sizes to choose from, "
            "which otherwise go up to the scenario's own.",
        ),
    ] = None,
    gpu_price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[GPU=]DOLLARS", help="For an hour, as in `2.5` or `h100=2`. Default: the catalog's."
        ),
    ] = None,
    dram_price: Annotated[
        str | None, typer.Option(metavar="DOLLARS", help="For a TB for an hour. Default: 0.30.")
    ] = None,
    seeds: options.SeedsOption = 1,
    ensemble: options.EnsembleOption = None,
    as_json: options.JsonOption = False,
    threads: options.ThreadsOption = None,
    block_size: options.BlockSizeOption = None,
    skip_bad: options.SkipBadOption = False,
) -> None:
    """Find the most sessions, and the least DRAM, that meet latency targets, and what they cost."""
    import kvsim

    made = kvsim.plan(
        scenarios,
        p90_ttft=p90_ttft,
        p90_interactivity=p90_interactivity,
        concurrency=options.joined(concurrency),
        trace=trace,
        settings=options.parse_settings(settings),
        vary=options.parse_varied(vary),
        gpu_price=options.parse_named(gpu_price),
        dram_price=dram_price,
        seeds=seeds,
        ensemble=ensemble,
        threads=threads,
        block_size=block_size,
        skip_bad=skip_bad,
    )
    if as_json:
        print(to_json(made._record.rows))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.plan import print_plan

        print_plan(console(), made._record)
    if any(row["error"] for row in made._record.rows):
        raise typer.Exit(1)
