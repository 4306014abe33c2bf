"""`kvsim run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvsim.cli import options
from kvsim.util.fields import to_json


def run(
    scenario: options.ScenarioArgument,
    trace: options.TraceOption = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N", help="Sessions at once. Default: the scenario's first.")
    ] = None,
    rate: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Sessions, or lone requests, that arrive in a second. Not with --concurrency."
        ),
    ] = None,
    settings: options.SetOption = None,
    plugin: options.PluginOption = None,
    seeds: options.SeedsOption = 1,
    ensemble: options.EnsembleOption = None,
    requests: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the per-request table: .parquet, .csv or .jsonl."),
    ] = None,
    overwrite: options.OverwriteOption = False,
    as_json: options.JsonOption = False,
    block_size: options.BlockSizeOption = None,
    skip_bad: options.SkipBadOption = False,
) -> None:
    """Simulate one point, and say why each token was computed."""
    from kvsim.api import run as api

    given: dict[str, Any] = {
        "trace": trace,
        "concurrency": concurrency,
        "rate": rate,
        "settings": options.parse_settings(settings),
        "seeds": seeds,
        "ensemble": ensemble,
        "block_size": block_size,
        "skip_bad": skip_bad,
    }
    if requests is None:
        result = api.run(scenario, **given)
    else:
        result = api.run_and_save_requests(scenario, requests, overwrite, **given)
    if as_json:
        print(to_json(result.metrics))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.run import print_result

        print_result(console(), result._record)
