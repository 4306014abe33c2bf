"""`kvsim plan`."""

import sys
from pathlib import Path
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
        str | None,
        typer.Option(metavar="RATE", help="The least output tokens a second; 0 for any. Default: 20."),
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N",
            help="The sessions to serve. For a given deployment, a list to choose from.",
        ),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(metavar="PER_S", help="The same, as sessions or requests that arrive a second."),
    ] = None,
    trace: options.TraceOption = None,
    settings: options.SetOption = None,
    plugin: options.PluginOption = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Plan for each value, as in `gpu=h100,b200`. `host.size` lists the sizes to choose from, "
            "which otherwise go up to the scenario's own.",
        ),
    ] = None,
    pd: Annotated[
        bool | None,
        typer.Option(
            "--pd/--no-pd",
            help="Also try separate prefill and decode workers. Default: if workers, tp and dp are all auto.",
            show_default=False,
        ),
    ] = None,
    gpu_price: options.GpuPriceOption = None,
    dram_price: options.DramPriceOption = None,
    disk_price: options.DiskPriceOption = None,
    seeds: options.SeedsOption = 1,
    ensemble: options.EnsembleOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Save a report and the winning scenario here. The same command resumes."
        ),
    ] = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
    threads: options.ThreadsOption = None,
    scheduler: options.SchedulerOption = None,
    block_size: options.BlockSizeOption = None,
    skip_bad: options.SkipBadOption = False,
) -> None:
    """Find the cheapest fleet for a demand, or the most that a deployment holds, within latency targets.

    For a fleet, set `workers` to `auto`, and `tp`, `dp` or `pp` too if they are open:
    `--set serving.workers=auto --set serving.tp=auto --concurrency 2000`.
    """
    import kvsim

    made = kvsim.plan(
        scenarios,
        p90_ttft=p90_ttft,
        p90_interactivity=p90_interactivity,
        concurrency=options.joined(concurrency),
        rate=options.joined(rate),
        trace=trace,
        settings=options.parse_settings(settings),
        vary=options.parse_varied(vary),
        pd=pd,
        gpu_price=options.parse_named(gpu_price),
        dram_price=dram_price,
        disk_price=disk_price,
        seeds=seeds,
        ensemble=ensemble,
        out=out,
        overwrite=overwrite,
        threads=threads,
        scheduler=scheduler,
        block_size=block_size,
        skip_bad=skip_bad,
    )
    if as_json:
        print(to_json(made._record.rows))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.plan import print_plan

        print_plan(console(), made._record)
    if out is not None:
        print(f"Saved in {out}", file=sys.stderr)
    if any(row["error"] for row in made._record.rows):
        raise typer.Exit(1)
