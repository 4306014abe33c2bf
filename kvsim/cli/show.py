"""`kvsim show`."""

from typing import Annotated

import typer

from kvsim.cli.options import JsonOption, PluginOption, ScenarioArgument, SetOption, parse_settings


def show(
    scenario: ScenarioArgument,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="The point to show. Default: the scenario's first.")
    ] = None,
    rate: Annotated[str | None, typer.Option(metavar="N", help="In place of a concurrency.")] = None,
    settings: SetOption = None,
    plugin: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the resolved settings, where each came from, and the memory arithmetic."""
    from kvsim.api import show as _show
    from kvsim.util.fields import to_json

    shown = _show.show(scenario, concurrency=concurrency, rate=rate, settings=parse_settings(settings))
    print(to_json(shown) if as_json else shown)
