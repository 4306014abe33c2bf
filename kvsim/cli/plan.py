"""`kvsim plan`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kvsim.cli import options
from kvsim.util.fields import to_json


@click.command()
@options.SCENARIOS_ARGUMENT
@click.option("--p90-ttft", metavar="TIME", help="The longest wait for a first token. Default: 5s.")
@click.option(
    "--p90-interactivity", metavar="RATE", help="The least output tokens a second; 0 for any. Default: 20."
)
@click.option(
    "--concurrency",
    multiple=True,
    metavar="N",
    help="The sessions to serve. For a given deployment, a list to choose from.",
)
@click.option(
    "--rate", multiple=True, metavar="PER_S", help="The same, as sessions or requests that arrive a second."
)
@options.TRACE
@options.SET
@options.PLUGIN
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B",
    help="Plan for each value, as in `gpu=h100,b200`. `host.size` lists the sizes to choose from, "
    "which otherwise go up to the scenario's own.",
)
@click.option(
    "--pd/--no-pd",
    default=None,
    help="Also try separate prefill and decode workers. Default: if workers, tp and dp are all auto.",
)
@options.GPU_PRICE
@options.DRAM_PRICE
@options.DISK_PRICE
@options.SEEDS
@options.ENSEMBLE
@click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help="Save a report and the winning scenario here. The same command resumes.",
)
@options.OVERWRITE
@options.JSON
@options.THREADS
@options.SCHEDULER
@options.BLOCK_SIZE
@options.SKIP_BAD
def plan(scenarios: Sequence[str], out: Path | None, as_json: bool, **given: Any) -> None:
    """Find the cheapest fleet for a demand, or the most that a deployment holds, within latency targets.

    For a fleet, set `workers` to `auto`, and `tp`, `dp` or `pp` too if they are open:
    `--set serving.workers=auto --set serving.tp=auto --concurrency 2000`.
    """
    import kvsim

    made = kvsim.plan(scenarios, out=out, **options.study_arguments(given))
    if as_json:
        print(to_json(made._record.rows))
    else:
        from kvsim.report.text.console import console
        from kvsim.report.text.plan import print_plan

        print_plan(console(), made._record)
    if out is not None:
        print(f"Saved in {out}", file=sys.stderr)
    if any(row["error"] for row in made._record.rows):
        sys.exit(1)
