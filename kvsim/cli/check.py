"""`kvsim check`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from kvsim.cli import options
from kvsim.util.errors import warn
from kvsim.util.fields import to_json


@click.command()
@click.argument("folder", type=Path, metavar="DIR", help="A folder that `kvsim sweep --out` wrote.")
@click.option(
    "--tolerance",
    multiple=True,
    metavar="[METRIC=]SHARE",
    help="How far a figure may move, as in `2%`, `any` or `p90_ttft_s=10%`. "
    "Default: 0.5 points for hit rates, and 1% for the rest.",
)
@click.option("--junit", type=Path, metavar="FILE", help="Write the outcome as JUnit XML.")
@options.OVERWRITE
@click.option(
    "--scenario", multiple=True, metavar="[NAME=]FILE", help="Where a scenario file is now, if it moved."
)
@click.option("--as-saved", is_flag=True, help="Run the saved settings, and read no scenario file.")
@click.option("--trace", metavar="PATH", help="Where the trace is now, if it moved.")
@options.SET
@options.PLUGIN
@options.JSON
@options.THREADS
def check(
    folder: Path,
    tolerance: Sequence[str],
    junit: Path | None,
    overwrite: bool,
    scenario: Sequence[str],
    as_saved: bool,
    trace: str | None,
    settings: Sequence[str],
    as_json: bool,
    threads: int | None,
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
        sys.exit(1)
