"""`kvsim list`."""

from itertools import groupby

from kvsim.cli.options import JsonOption

_HEADINGS = {"preset": "Presets", "model": "Models", "gpu": "GPUs", "workload": "Workloads"}


def list_names(as_json: JsonOption = False) -> None:
    """List the built-in presets, models, GPUs and workloads."""
    from kvsim.api.list import entries
    from kvsim.report.text.console import console, table
    from kvsim.util.fields import to_json

    if as_json:
        print(to_json(list(entries())))
        return
    for kind, group in groupby(entries(), key=lambda entry: entry["kind"]):
        listing = table(_HEADINGS[kind], "", text_columns=2)
        listing.columns[0].no_wrap = True
        for entry in group:
            listing.add_row(entry["name"], entry["description"])
        console().print(listing, "")
