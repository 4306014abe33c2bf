"""`kvsim list`."""

import click

from kvsim.cli import options


@click.command("list")
@options.JSON
def list_names(as_json: bool) -> None:
    """List the built-in presets, models, GPUs and workloads."""
    from kvsim.api.list import entries
    from kvsim.report.text.console import console
    from kvsim.report.text.list import print_names
    from kvsim.util.fields import to_json

    if as_json:
        print(to_json(list(entries())))
    else:
        print_names(console(), entries())
