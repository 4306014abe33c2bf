"""`kvsim compare` and `kvsim calibrate`, which read the same measurements."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from kvsim.cli import options
from kvsim.util.fields import to_json

POINTS_ARGUMENT = click.argument(
    "points",
    nargs=-1,
    required=True,
    metavar="POINTS...",
    help="A CSV of measured points; result files of `vllm bench serve`, `bench_serving`, aiperf or InferenceX; "
    "two Prometheus scrapes, before and after; or a shipped table: `inferencex` or `fixed-length`.",
)
SCENARIO = click.option(
    "--scenario", metavar="SCENARIO", help="The settings that the points lack. Result files need it."
)
SEEDS = click.option(
    "--seeds",
    type=options.WHOLE_NUMBER,
    metavar="N",
    help="Runs of each point. Default: 1 to 8, more at low concurrency.",
)
SKIP_BAD = click.option("--skip-bad", is_flag=True, help="Drop rows that cannot be read, and say how many.")


@click.command()
@POINTS_ARGUMENT
@SCENARIO
@options.TRACE
@options.SET
@options.PLUGIN
@SEEDS
@options.ENSEMBLE
@click.option("--out", type=Path, metavar="DIR", help="Save the tables and a report here.")
@options.OVERWRITE
@options.JSON
@SKIP_BAD
def compare(
    points: Sequence[str],
    scenario: str | None,
    trace: str | None,
    settings: Sequence[str],
    seeds: int | None,
    ensemble: int | None,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    skip_bad: bool,
) -> None:
    """Predict measured points from their settings, score the errors, and audit their labels."""
    import kvsim
    from kvsim.report.text.comparison import print_comparison
    from kvsim.report.text.console import console

    comparison = kvsim.compare(
        points,
        scenario=scenario,
        trace=trace,
        settings=options.parse_settings(settings),
        seeds=seeds,
        ensemble=ensemble,
        out=out,
        overwrite=overwrite,
        skip_bad=skip_bad,
    )
    if as_json:
        print(to_json(comparison.table.to_dicts()))
    else:
        print_comparison(console(), comparison._record)
    if out is not None:
        print(f"Saved in {out}", file=sys.stderr)
    if comparison.table["error"].count():
        sys.exit(1)


@click.command()
@POINTS_ARGUMENT
@click.option("--out", type=Path, required=True, metavar="FILE", help="The calibration to write, as TOML.")
@SCENARIO
@options.TRACE
@options.SET
@options.PLUGIN
@SEEDS
@options.OVERWRITE
@options.JSON
@SKIP_BAD
def calibrate(
    points: Sequence[str],
    out: Path,
    scenario: str | None,
    trace: str | None,
    settings: Sequence[str],
    seeds: int | None,
    overwrite: bool,
    as_json: bool,
    skip_bad: bool,
) -> None:
    """Fit step times to measured points."""
    import kvsim
    from kvsim.report.text.calibration import print_calibration
    from kvsim.report.text.console import console

    table = kvsim.calibrate(
        points,
        out=out,
        scenario=scenario,
        trace=trace,
        settings=options.parse_settings(settings),
        seeds=seeds,
        overwrite=overwrite,
        skip_bad=skip_bad,
    )
    if as_json:
        print(to_json(table.to_dicts()))
    else:
        print_calibration(console(), table)
    print(f"Saved. Use it with --set timing.calibration={out}", file=sys.stderr)
