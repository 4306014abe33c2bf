"""`kvsim check`."""

from pathlib import Path
from typing import Annotated

import typer

from kvsim.cli import options
from kvsim.util.errors import warn
from kvsim.util.fields import to_json


def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `kvsim sweep --out` wrote.")],
    tolerance: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[METRIC=]SHARE",
            help="How far a figure may move, as in `2%`, `any` or `p90_ttft_s=10%`. "
            "Default: 0.5 points for hit rates, and 1% for the rest.",
        ),
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the outcome as JUnit XML.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    scenario: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]FILE", help="Where a scenario file is now, if it moved."),
    ] = None,
    as_saved: Annotated[
        bool, typer.Option("--as-saved", help="Run the saved settings, and read no scenario file.")
    ] = False,
    trace: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where the trace is now, if it moved.")
    ] = None,
    settings: options.SetOption = None,
    plugin: options.PluginOption = None,
    as_json: options.JsonOption = False,
    threads: options.ThreadsOption = None,
) -> None:
    """Run a saved sweep again, and exit 1 if its figures have drifted."""
    import kvsim

    checked = kvsim.check(
        folder,
        tolerance=options.parse_named(tolerance),
        junit=junit,
        overwrite=overwrite,
        scenario=options.parse_named(scenario),
        as_saved=as_saved,
        trace=trace,
        settings=options.parse_settings(settings),
        threads=threads,
    )
    if as_json:
        print(to_json(checked._record.rows))
        warn(*checked.warnings)  # a point that passes has no row to carry them
    else:
        from kvsim.report.text.check import print_check
        from kvsim.report.text.console import console

        print_check(console(), checked._record)
    if not checked.passed:
        raise typer.Exit(1)
