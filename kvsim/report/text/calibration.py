"""What `kvsim calibrate` prints."""

import polars as pl
from rich.console import Console

from kvsim.report.text.columns import Column, print_columns
from kvsim.spec import PARTS
from kvsim.util.format import counted, number, percent

_TITLES = {"throughput": "Throughput", "itl": "ITL", "ttft": "TTFT"}


def print_calibration(console: Console, table: pl.DataFrame) -> None:
    for row in table.to_dicts():
        points = counted(row["points"], "point")
        console.print(
            f"{row['model']} ({row['precision']}) on {row['gpu']} under {row['engine']}: {points}\n"
        )
        kinds = [kind for kind in _TITLES if row[f"{kind}_error_before"] is not None]
        errors = [
            Column(when.title(), [percent(row[f"{kind}_error_{when}"]) for kind in kinds])
            for when in ("before", "after")
        ]
        print_columns(
            console, [Column("Median error", [_TITLES[kind] for kind in kinds], is_label=True), *errors]
        )
        console.print()
        parts = [
            Column("Part of the time", [part.replace("_", " ") for part in PARTS], is_label=True),
            Column("Against the shipped", [f"{number(row[f'{part}_factor'])}x" for part in PARTS]),
            Column("Identified", ["yes" if part in row["identified"] else "no" for part in PARTS]),
        ]
        print_columns(console, parts)
        if row["timing"] != "calibrated":
            console.print(
                "\nResults on agent sessions will not be called calibrated: that takes a close fit to runs on prompts "
                "of at least 16k tokens, which time both prefill and decode."
            )
        if row["next_runs"]:
            console.print("\nThe runs that would narrow the answers most:")
            for at, run in enumerate(row["next_runs"], 1):
                console.print(f"  {at}. {run}")
        console.print()
