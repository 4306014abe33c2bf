"""`kvsim list`."""

from kvsim.cli.options import JsonOption


def list_names(as_json: JsonOption = False) -> None:
    """List the built-in presets, models, GPUs and workloads."""
    from kvsim.api.list import entries
    from kvsim.report.text.console import console
    from kvsim.report.text.list import print_names
    from kvsim.util.fields import to_json

    if as_json:
        print(to_json(list(entries())))
    else:
        print_names(console(), entries())
