"""`kvsim sweep`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kvsim.cli import options
from kvsim.util.fields import to_json


@click.command()
@options.SCENARIOS_ARGUMENT
@options.TRACE
@click.option(
    "--concurrency", multiple=True, metavar="N,N,...", help="Sessions at once. Default: each scenario's list."
)
@click.option(
    "--rate",
    multiple=True,
    metavar="N,N,...",
    help="Sessions, or lone requests, that arrive in a second. Not with --concurrency.",
)
@options.SET
@options.PLUGIN
@options.VARY
@options.GPU_PRICE
@options.DRAM_PRICE
@options.DISK_PRICE
@options.SEEDS
@options.ENSEMBLE
@click.option(
    "--out", type=Path, metavar="DIR", help="Save the results and a report here. The same command resumes."
)
@options.OVERWRITE
@options.JSON
@options.THREADS
@options.SCHEDULER
@options.BLOCK_SIZE
@options.SKIP_BAD
def sweep(scenarios: Sequence[str], out: Path | None, as_json: bool, **given: Any) -> None:
    """Simulate a grid of points, for one scenario or several side by side, and give a verdict."""
    import kvsim

    study = kvsim.sweep(scenarios, out=out, **options.study_arguments(given))
    if as_json:
        print(to_json(study._record.rows))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.sweep import print_study

        print_study(console(), study._record)
    if out is not None:
        print(f"Saved in {out}", file=sys.stderr)
    if len(study.results) < len(study._record.rows):
        sys.exit(1)
