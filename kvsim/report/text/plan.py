"""A plan, for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console

from kvsim.report.text.columns import (
    Column,
    Rows,
    cost_columns,
    label_columns,
    metric_column,
    print_columns,
    print_paragraphs,
    range_columns,
)
from kvsim.report.text.notes import basis_notes, price_notes
from kvsim.studies.describe import command_text
from kvsim.studies.loads import load_of
from kvsim.studies.planner.fleet_plan import DemandRecord, FleetRecord
from kvsim.studies.planner.plan import PlanRecord
from kvsim.util.format import MISSING, count, dollars, dram, number, rate, seconds
from kvsim.util.grouping import group

_MOST_FRONTIER_ROWS = 8
_MOST_SKIPPED = 6


def advised(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row of a given deployment, with the load that its figures and prices belong to."""
    return {**row, **{kind: row.get(f"safe_{kind}") or row[kind] for kind in ("concurrency", "rate")}}


def print_plan(console: Console, plan: PlanRecord | FleetRecord) -> None:
    console.print(f"Targets: {plan.targets}", style="bold")
    if isinstance(plan, FleetRecord):
        print_fleets(console, plan)
        print_paragraphs(console, plan.verdict)
        print_frontiers(console, plan)
        _print_skipped(console, plan)
        if command := rerun_command(plan):
            console.print("To run the answer again:")
            console.print(f"  {command}\n", soft_wrap=True)
    else:
        print_deployments(console, plan)
        print_paragraphs(console, plan.verdict)
    prices = price_notes(plan.prices, plan.points)
    for note in [*basis_notes(plan.rows), *prices, f"The search took {plan.runs:,} runs."]:
        console.print(note, style="dim")


def rerun_command(plan: FleetRecord) -> str | None:
    """For the answer to the greatest demand."""
    answer = plan.demands[-1].answers[0]
    if answer.fleet is None:
        return None
    space = answer.search.space
    return command_text(
        "run", [space.source], {"settings": space.settings(answer.fleet, answer.search.demand)}
    )


def _token_cost_columns(rows: Rows) -> list[Column]:
    return [
        metric_column(rows, "$ per 1M\ntokens,\nin + out", "dollars_per_million_tokens", dollars, spare=5),
        metric_column(
            rows, "$ per 1M\noutput\ntokens", "dollars_per_million_output_tokens", dollars, spare=6
        ),
    ]


def _latency_columns(rows: Rows) -> list[Column]:
    """The TTFT is the one that the target is held to."""
    waits = [max(row["p90_ttft_s"], row["p90_wait_s"]) if row.get("p90_ttft_s") else None for row in rows]
    return [
        Column("p90\nTTFT", list(map(seconds, waits))),
        *range_columns(rows, "p90_ttft_s", number, spare=2, unit=", s"),
        metric_column(rows, "p90 inter-\nactivity,\ntok/s", "p90_interactivity", spare=1),
    ]


def _filled(columns: list[Column]) -> list[Column]:
    return [
        column
        for column in columns
        if not set(column.cells) <= {MISSING, "", "none"} or "least" in column.header
    ]


def print_deployments(console: Console, plan: PlanRecord) -> None:
    rows = plan.rows
    if not any(row["meets_targets"] for row in rows):
        return
    columns = [*label_columns(rows, plan.varied_keys), metric_column(rows, "GPUs", "gpus", spare=2)]
    least = ["not tried" if row["largest_host_bytes"] == 0 else dram(row["host_bytes"]) for row in rows]
    for kind, write in (("concurrency", count), ("rate", rate)):
        unit = next((load_of(row).unit for row in rows if row[kind]), "")
        columns += [
            metric_column(list(map(advised, rows)), f"plan for,\n{unit}", kind, write),
            metric_column(rows, f"most {unit}\nas modelled", kind, write, spare=1),
            metric_column(rows, f"most {unit}\nwith no DRAM", f"{kind}_without_dram", write, spare=3),
        ]
    columns += [
        Column("least\nDRAM,\nin all", least),
        metric_column(rows, "disk,\nin all", "disk_bytes", dram, spare=2),
        metric_column(rows, "total\ntok/s", "total_tokens_per_s", spare=7),
        *_latency_columns(rows),
        *cost_columns(rows),
        *_token_cost_columns(rows),
    ]
    print_columns(console, _filled(columns))
    if any(advised(row) != row for row in rows):
        console.print("Figures and prices are those at the load to plan for.", style="dim")


def fleet_columns(rows: Rows, plan: FleetRecord) -> list[Column]:
    """What tells fleets apart, their latencies and their costs."""
    labels = [column for column in label_columns(rows, plan.varied_keys) if len(set(column.cells)) > 1]
    return _filled(
        [
            *labels,
            Column("workers x layout", [row["layout"] for row in rows], is_label=True),
            Column("router", [row["router"] for row in rows], is_label=True),
            metric_column(rows, "GPUs", "gpus"),
            metric_column(rows, "DRAM,\nin all", "host_bytes", spare=1),
            metric_column(rows, "disk,\nin all", "disk_bytes", dram, spare=1),
            *_latency_columns(rows),
            *cost_columns(rows),
        ]
    )


def print_fleets(console: Console, plan: FleetRecord) -> None:
    pairs = [(answer, row) for answer, row in zip(plan.answers, plan.rows, strict=True) if answer.result]
    for demand, members in group(pairs, lambda pair: pair[0].search.demand).items():
        rows = [row for _, row in members]
        console.print(f"The cheapest fleets for {demand}", style="bold")
        print_columns(console, [*fleet_columns(rows, plan), *_filled(_token_cost_columns(rows))])


def _near_answer(plan: FleetRecord, record: DemandRecord) -> Rows:
    """Of the frontier, the fleets on both sides of where it crosses the targets."""
    rows = plan.frontier(record)
    crossing = next((at for at, row in enumerate(rows) if row["meets_targets"]), len(rows))
    first = max(crossing - _MOST_FRONTIER_ROWS // 2 + 1, 0)
    return rows[first : first + _MOST_FRONTIER_ROWS]


def print_frontiers(console: Console, plan: FleetRecord) -> None:
    for record in plan.demands:
        if len(rows := _near_answer(plan, record)) > 1:
            console.print(f"What less or more money buys for {record.demand}, on one seed", style="bold")
            print_columns(console, [*fleet_columns(rows, plan), outcome_column(rows)])
            console.print()


def outcome_column(rows: Rows) -> Column:
    return Column(
        "short of",
        [row["limited_by"] or ("margin" if row["is_cheaper"] else MISSING) for row in rows],
        spare=1,
    )


def skipped_layouts(plan: FleetRecord) -> dict[str, str]:
    return {layout: reason for record in plan.demands for layout, reason in record.skipped.items()}


def _print_skipped(console: Console, plan: FleetRecord) -> None:
    if not (skipped := skipped_layouts(plan)):
        return
    console.print("Skipped without a run", style="bold")
    for layout, reason in list(skipped.items())[:_MOST_SKIPPED]:
        console.print(f"{layout}: {reason if len(skipped) <= 2 else reason.partition(': ')[0]}")
    if (more := len(skipped) - _MOST_SKIPPED) > 0:
        console.print(f"And {more} more, which --json and the report of --out list.")
    console.print()
