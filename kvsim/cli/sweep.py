"""`kvsim sweep`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kvsim.cli import options
from kvsim.util.fields import to_json


def sweep(
    scenarios: options.ScenariosArgument,
    trace: options.TraceOption = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N,...", help="Sessions at once. Default: each scenario's list."),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N,N,...",
            help="Sessions, or lone requests, that arrive in a second. Not with --concurrency.",
        ),
    ] = None,
    settings: options.SetOption = None,
    plugin: options.PluginOption = None,
    vary: options.VaryOption = None,
    gpu_price: options.GpuPriceOption = None,
    dram_price: options.DramPriceOption = None,
    disk_price: options.DiskPriceOption = None,
    seeds: options.SeedsOption = 1,
    ensemble: options.EnsembleOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save the results and a report here. The same command resumes."),
    ] = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
    threads: options.ThreadsOption = None,
    scheduler: options.SchedulerOption = None,
    block_size: options.BlockSizeOption = None,
    skip_bad: options.SkipBadOption = False,
) -> None:
    """Simulate a grid of points, for one scenario or several side by side, and give a verdict."""
    import kvsim

    study = kvsim.sweep(
        scenarios,
        trace=trace,
        concurrency=options.joined(concurrency),
        rate=options.joined(rate),
        settings=options.parse_settings(settings),
        vary=options.parse_varied(vary),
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
        print(to_json(study._record.rows))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.sweep import print_study

        print_study(console(), study._record)
    if out is not None:
        print(f"Saved in {out}", file=sys.stderr)
    if len(study.results) < len(study._record.rows):
        raise typer.Exit(1)
