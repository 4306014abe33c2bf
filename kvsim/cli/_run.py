"""`kvsim run`."""

from pathlib import Path
from typing import Annotated

import typer

from kvsim._errors import InputError
from kvsim._json import to_json
from kvsim.cli import _options as options

_TABLE_SUFFIXES = (".parquet", ".pq", ".csv", ".json", ".jsonl")


def run(
    scenario: options.ScenarioArgument,
    trace: options.TraceOption = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N", help="Sessions at once. Default: the scenario's first.")
    ] = None,
    settings: options.SetOption = None,
    seeds: options.SeedsOption = 1,
    requests: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the per-request table: .parquet, .csv or .jsonl."),
    ] = None,
    as_json: options.JsonOption = False,
    block_size: options.BlockSizeOption = None,
    skip_bad: options.SkipBadOption = False,
) -> None:
    """Simulate one point, and say why each token was computed."""
    import kvsim

    if requests is not None and requests.suffix.lower() not in _TABLE_SUFFIXES:
        raise InputError(f"--requests {requests}: end the name in .parquet, .csv or .jsonl")
    result = kvsim.run(
        scenario,
        trace=trace,
        concurrency=concurrency,
        settings=options.parse_settings(settings),
        seeds=seeds,
        block_size=block_size,
        skip_bad=skip_bad,
    )
    if requests is not None:
        from kvsim.report._frames import write_table

        if requests.resolve() == Path(result._point.scenario.workload.trace).resolve():
            raise InputError(f"--requests {requests}: that is the trace. Give another name.")
        write_table(result.requests, requests)
    if as_json:
        print(to_json(result.metrics))
    else:
        from kvsim.report._console import console
        from kvsim.report._run_text import print_result

        print_result(console(), result)
