"""`kvsim run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kvsim.cli import options
from kvsim.util.fields import to_json


@click.command()
@options.SCENARIO_ARGUMENT
@options.TRACE
@click.option("--concurrency", metavar="N", help="Sessions at once. Default: the scenario's first.")
@click.option(
    "--rate", metavar="N", help="Sessions, or lone requests, that arrive in a second. Not with --concurrency."
)
@options.SET
@options.PLUGIN
@options.SEEDS
@options.ENSEMBLE
@click.option(
    "--requests", type=Path, metavar="FILE", help="Save the per-request table: .parquet, .csv or .jsonl."
)
@options.OVERWRITE
@options.JSON
@options.BLOCK_SIZE
@options.SKIP_BAD
def run(
    scenario: str,
    trace: str | None,
    concurrency: str | None,
    rate: str | None,
    settings: Sequence[str],
    seeds: int,
    ensemble: int | None,
    requests: Path | None,
    overwrite: bool,
    as_json: bool,
    block_size: int | None,
    skip_bad: bool,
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
