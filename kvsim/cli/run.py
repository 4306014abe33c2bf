"""`kvsim run`."""

from pathlib import Path
from typing import Annotated

import typer

from kvsim.cli import options
from kvsim.util.errors import InputError
from kvsim.util.fields import to_json

_TABLE_SUFFIXES = (".parquet", ".pq", ".csv", ".json", ".jsonl")


def run(
    scenario: options.ScenarioArgument,
    trace: options.TraceOption = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N", help="Sessions at once. Default: the scenario's first.")
    ] = None,
    settings: options.SetOption = None,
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
    import kvsim

    if requests is not None and requests.suffix.lower() not in _TABLE_SUFFIXES:
        raise InputError(f"--requests {requests}: end the name in .parquet, .csv or .jsonl")
    changes, file = options.parse_settings(settings), None
    if requests is not None:
        from kvsim.scenario.resolve import resolve
        from kvsim.util.outputs import claim_file

        resolved = resolve(scenario, trace=trace, settings=changes)
        inputs = [scenario, resolved.workload.trace, *resolved.files]
        question = [concurrency, changes, seeds, block_size, skip_bad]
        file = claim_file(requests, "run", question, inputs=inputs, overwrite=overwrite)
    result = kvsim.run(
        scenario,
        trace=trace,
        concurrency=concurrency,
        settings=changes,
        seeds=seeds,
        ensemble=ensemble,
        block_size=block_size,
        skip_bad=skip_bad,
    )
    if file is not None:
        from kvsim.report.export import write_table

        write_table(result.requests, file)
    if as_json:
        print(to_json(result.metrics))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.run import print_result

        print_result(console(), result)
