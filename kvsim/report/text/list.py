"""The built-in names, for the terminal."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from rich.console import Console

from kvsim.report.text.console import table

_HEADINGS = {"preset": "Presets", "model": "Models", "gpu": "GPUs", "disk": "Disks", "workload": "Workloads"}


def print_names(console: Console, entries: Iterable[Mapping[str, str]]) -> None:
    for kind, group in groupby(entries, key=lambda entry: entry["kind"]):
        listing = table(_HEADINGS[kind], "", text_columns=2)
        listing.columns[0].no_wrap = True
        for entry in group:
            listing.add_row(entry["name"], entry["description"])
        console.print(listing, "")
