"""`kvsim compare` and `kvsim calibrate`, which read the same measurements."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kvsim.cli import options
from kvsim.util.fields import to_json

PointsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="POINTS...",
        help="A CSV of measured points; result files of `vllm bench serve`, `bench_serving`, aiperf or InferenceX; "
        "two Prometheus scrapes, before and after; or a shipped table: `inferencex` or `fixed-length`.",
    ),
]
ScenarioOption = Annotated[
    str | None,
    typer.Option(
        "--scenario", metavar="SCENARIO", help="The settings that the points lack. Result files need it."
    ),
]
SeedsOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Runs of each point. Default: 1 to 8, more at low concurrency."),
]
SkipBadOption = Annotated[
    bool, typer.Option("--skip-bad", help="Drop rows that cannot be read, and say how many.")
]


def compare(
    points: PointsArgument,
    scenario: ScenarioOption = None,
    trace: options.TraceOption = None,
    settings: options.SetOption = None,
    plugin: options.PluginOption = None,
    seeds: SeedsOption = None,
    ensemble: options.EnsembleOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the tables and a report here.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
    skip_bad: SkipBadOption = False,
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
        raise typer.Exit(1)


def calibrate(
    points: PointsArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The calibration to write, as TOML.")],
    scenario: ScenarioOption = None,
    trace: options.TraceOption = None,
    settings: options.SetOption = None,
    plugin: options.PluginOption = None,
    seeds: SeedsOption = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
    skip_bad: SkipBadOption = False,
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
