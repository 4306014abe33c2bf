"""`kvsim show`."""

from collections.abc import Sequence

import click

from kvsim.cli import options


@click.command()
@options.SCENARIO_ARGUMENT
@click.option(
    "--concurrency",
    type=options.WHOLE_NUMBER,
    metavar="N",
    help="The point to show. Default: the scenario's first.",
)
@click.option("--rate", metavar="N", help="In place of a concurrency.")
@options.SET
@options.PLUGIN
@options.JSON
def show(
    scenario: str, concurrency: int | None, rate: str | None, settings: Sequence[str], as_json: bool
) -> None:
    """Show the resolved settings, where each came from, and the memory arithmetic."""
    from kvsim.api import show as _show
    from kvsim.util.fields import to_json

    shown = _show.show(
        scenario, concurrency=concurrency, rate=rate, settings=options.parse_settings(settings)
    )
    print(to_json(shown) if as_json else shown)
