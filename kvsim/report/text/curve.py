"""A curve of hit rates, for the terminal."""

from typing import Any

from rich.console import Console

from kvsim.report.text.console import table
from kvsim.util.units import format_bytes

CAVEAT = (
    "This ignores timing: requests are served one at a time. For a deployment under load, use kvsim sweep."
)


def print_curve(console: Console, rows: list[dict[str, Any]]) -> None:
    first = rows[0]
    columns = [
        (header, key, write)
        for header, key, write in (
            ("Capacity, blocks", "capacity_blocks", "{:,}".format),
            ("Size", "capacity_bytes", format_bytes),
            ("LRU hit tokens", "hit_tokens", "{:,}".format),
            ("LRU", "hit_rate", "{:.2%}".format),
            ("Optimal", "optimal_hit_rate", "{:.2%}".format),
        )
        if key in first
    ]
    shown = table(*(header for header, _, _ in columns), text_columns=0)
    for row in rows:
        shown.add_row(*(write(row[key]) for _, key, write in columns))
    console.print(shown)
    console.print(
        f"\nAn infinite cache hits {first['ceiling_hit_rate']:.2%} of the {first['prompt_tokens']:,} tokens scored. "
        f"A block is {first['block_size']:,} tokens."
    )
    if first["concurrency"]:
        console.print(
            f"Sessions play {first['concurrency']:,} at a time, at their recorded pace. More need a larger cache: "
            "give yours with --concurrency."
        )
    if first["stand_in"]:
        console.print("The workload is a stand-in, generated from statistics.")
    if first["workload"] == "synthetic":
        console.print("The workload is synthetic.")
    console.print(CAVEAT)
