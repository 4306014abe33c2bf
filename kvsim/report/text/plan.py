"""A plan, for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console

from kvsim.report.text.columns import (
    Column,
    label_columns,
    metric_column,
    print_columns,
    print_paragraphs,
    range_columns,
)
from kvsim.report.text.notes import basis_notes
from kvsim.studies.planner.plan import PlanRecord
from kvsim.util.format import MISSING, count, dollars, dram, number


def advised_concurrency(row: Mapping[str, Any]) -> int | None:
    """The load that a row's figures and prices belong to."""
    advised: int | None = row["safe_concurrency"] or row["concurrency"]
    return advised


def _least_dram(row: Mapping[str, Any]) -> str:
    return "not tried" if row["largest_host_bytes"] == 0 else dram(row["host_bytes"])


def print_plan(console: Console, plan: PlanRecord) -> None:
    rows = plan.rows
    console.print(f"Targets: {plan.targets}", style="bold")
    columns = [
        *label_columns(rows, plan.varied_keys),
        metric_column(rows, "GPUs", "gpus", spare=2),
        Column("plan for\nsessions", [count(advised_concurrency(row)) for row in rows]),
        Column("least\nDRAM", [_least_dram(row) for row in rows]),
        metric_column(rows, "most, as\nmodelled", "concurrency", spare=1),
        metric_column(rows, "most with\nno DRAM", "concurrency_without_dram", count, spare=1),
        metric_column(rows, "total\ntok/s", "total_tokens_per_s", spare=4),
        metric_column(rows, "p90\nTTFT", "p90_ttft_s"),
        *range_columns(rows, "p90_ttft_s", number, spare=2, unit=", s"),
        metric_column(rows, "p90 inter-\nactivity", "p90_interactivity", spare=1),
        metric_column(rows, "an hour", "dollars_per_hour", dollars, spare=3),
        metric_column(rows, "a million\ntokens", "dollars_per_million_tokens", dollars),
        metric_column(rows, "a million\noutput", "dollars_per_million_output_tokens", dollars, spare=5),
    ]
    if any(row["meets_targets"] for row in rows):
        print_columns(console, [column for column in columns if set(column.cells) != {MISSING}])
        if any(advised_concurrency(row) != row["concurrency"] for row in rows):
            console.print("Figures and prices are those at the sessions to plan for.", style="dim")
    print_paragraphs(console, plan.verdict)
    notes = basis_notes(rows)
    if prices := dict.fromkeys(dollars(price) for row in rows if (price := row.get("dollars_per_gpu_hour"))):
        notes.append(
            f"Prices an hour: {' or '.join(prices)} a GPU (--gpu-price), {dollars(plan.prices.dram_tb_hour)} a TB of "
            "DRAM (--dram-price). Tokens include cached input."
        )
    for note in [*notes, f"The search took {sum(row['runs'] for row in rows)} runs."]:
        console.print(note, style="dim")
