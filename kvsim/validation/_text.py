"""A comparison in the terminal."""

import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

import polars as pl
from rich.console import Console

from kvsim.report import _format as formats
from kvsim.report._columns import Column, print_columns
from kvsim.simulation._efficiencies import NAMES
from kvsim.validation._comparison import Comparison
from kvsim.validation._scores import HEADLINE, LEAST_SCORED_CONCURRENCY, format_error

_MOST_ROWS = 40
_MOST_NOTES = 12
FORMATS: dict[str, Callable[[Any], str]] = {
    "gpu_hit": formats.percent,
    "prefill_avoided": formats.percent,
    "total_tokens_per_s": formats.compact,
    "mean_itl_s": formats.seconds,
    "p50_ttft_s": formats.seconds,
}
GROUP_TITLES = {
    "all": f"Concurrency {LEAST_SCORED_CONCURRENCY} and up",
    "under_pressure": "Of those, under pressure",
    "low_concurrency": "Lower concurrency",
}


def print_comparison(console: Console, comparison: Comparison) -> None:
    table = comparison.table
    if len(table) <= _MOST_ROWS:
        _print_points(console, table)
    else:
        console.print(f"{len(table)} points. --out DIR saves each one's figures and notes.\n")
    _print_scores(console, comparison.scores)
    for title, column in (("Not predicted", "error"), ("Audit", "audit")):
        noted = table.drop_nulls(column).select("id", column)
        _print_list(console, title, [f"{name}: {note}" for name, note in noted.iter_rows()])
    ignored = Counter(item for cell in table["ignored"].drop_nulls() for item in cell.split(" | "))
    _print_list(
        console, "Ignored settings", [f"{item}, in {count} of the points" for item, count in ignored.items()]
    )
    if len(table) == 1:
        _print_list(console, "Assumed", [cell.replace(" | ", ", ") for cell in table["assumed"].drop_nulls()])
    for note in comparison_notes(comparison):
        console.print(note)


def comparison_notes(comparison: Comparison) -> list[str]:
    """What a reader must know to weigh the errors."""
    table = comparison.table
    notes = [comparison._credit] if comparison._credit else []
    if comparison._credit:
        notes.append(
            "The shipped calibration was fitted to InferenceX's points; docs/accuracy.md has held-out errors."
        )
    if (table["workload"] == "stand-in").any():
        notes.append("The workload is the stand-in for the AgentX corpus, not the corpus itself.")
    bases = Counter(table["timing"].drop_nulls())
    return [
        *notes,
        "Timing: " + ", ".join(f"{basis} for {count}" for basis, count in sorted(bases.items())) + ".",
    ]


def print_efficiencies(console: Console, table: pl.DataFrame) -> None:
    systems = [" ".join(names) for names in table.select("model", "gpu", "engine").iter_rows()]
    columns = [
        Column("System", systems, is_label=True),
        Column("points", list(map(str, table["points"])), spare=2),
    ]
    columns += [Column(name.replace("_", "\n"), list(map(formats.number, table[name]))) for name in NAMES]
    print_columns(console, columns)


def _print_points(console: Console, table: pl.DataFrame) -> None:
    """Each point takes two lines: as measured, then as predicted."""
    rows = table.to_dicts()
    columns = [
        Column("Point", [cell for row in rows for cell in (row["id"], "")], is_label=True),
        Column("", ["measured", "predicted"] * len(rows), is_label=True),
    ]
    for metric, title in HEADLINE.items():
        cells = [FORMATS[metric](row[name]) for row in rows for name in (metric, f"predicted_{metric}")]
        columns.append(Column(title.replace(" ", "\n"), cells))
    print_columns(console, columns)
    console.print()


def _print_scores(console: Console, scores: pl.DataFrame) -> None:
    if not scores["points"].sum():
        return
    columns = [Column("Error (points)", list(HEADLINE.values()), is_label=True)]
    for group, title in GROUP_TITLES.items():
        rows = scores.filter(group=group).select("metric", "error", "points").rows()
        if any(points for _, _, points in rows):
            cells = [f"{format_error(metric, error)} ({points})" for metric, error, points in rows]
            columns.append(Column(textwrap.fill(title, 14), cells))
    print_columns(console, columns)
    console.print("Hit rates: mean absolute error. Others: median error.\n")


def _print_list(console: Console, title: str, items: list[str]) -> None:
    if items:
        more = [f"and {len(items) - _MOST_NOTES} more"] if len(items) > _MOST_NOTES else []
        console.print(f"{title}:\n" + "".join(f"  {item}\n" for item in items[:_MOST_NOTES] + more))
