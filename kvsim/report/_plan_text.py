"""A plan, for the terminal."""

from typing import TYPE_CHECKING

from rich.console import Console

from kvsim.report._columns import print_columns
from kvsim.report._format import compact, count, dollars, dram, number, seconds
from kvsim.report._notes import basis_notes
from kvsim.report._rows_text import label_columns, metric_column, print_paragraphs

if TYPE_CHECKING:
    from kvsim.studies._plan_result import Plan


def print_plan(console: Console, plan: "Plan") -> None:
    rows = plan._rows
    console.print(f"Targets: {plan._targets}", style="bold")
    columns = [
        *label_columns(rows, plan._varied_keys),
        metric_column(rows, "GPUs", "gpus", count, spare=2),
        metric_column(rows, "most\nsessions", "concurrency", count),
        metric_column(rows, "least\nDRAM", "host_bytes", dram),
        metric_column(rows, "on fresh\nseeds", "safe_concurrency", count, spare=1),
        metric_column(rows, "with no\nDRAM", "concurrency_without_dram", count, spare=1),
        metric_column(rows, "total\ntok/s", "total_tokens_per_s", compact, spare=4),
        metric_column(rows, "p90\nTTFT", "p90_ttft_s", seconds),
        metric_column(rows, "p90 inter-\nactivity", "p90_interactivity", number, spare=1),
        metric_column(rows, "an hour", "dollars_per_hour", dollars, spare=3),
        metric_column(rows, "a million\ntokens", "dollars_per_million_tokens", dollars),
        metric_column(rows, "a million\noutput", "dollars_per_million_output_tokens", dollars, spare=5),
    ]
    if any(row["meets_targets"] for row in rows):
        print_columns(console, columns)
    print_paragraphs(console, plan.verdict)
    notes = basis_notes(rows)
    if prices := dict.fromkeys(dollars(price) for row in rows if (price := row.get("dollars_per_gpu_hour"))):
        notes.append(
            f"Prices an hour: {' or '.join(prices)} a GPU (--gpu-price), {dollars(plan._prices.dram_tb_hour)} a TB of "
            "DRAM (--dram-price). Tokens include cached input."
        )
    for note in [*notes, f"The search took {sum(row['runs'] for row in rows)} runs."]:
        console.print(note, style="dim")
