"""A comparison in the terminal."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
from rich.console import Console

from kvsim.report.text.columns import Column, print_columns
from kvsim.util import format as formats
from kvsim.validation.compare import ComparisonRecord
from kvsim.validation.scores import (
    LEAST_SCORED_CONCURRENCY,
    TITLES,
    cliff_positions,
    format_error,
    peer_scores,
    scores,
    shown_metrics,
    tier_gains,
)

_MOST_ROWS = 40
_MOST_NOTES = 12
FORMATS: dict[str, Callable[[Any], str]] = {
    "gpu_hit": formats.percent,
    "prefill_avoided": formats.percent,
    "total_tokens_per_s": formats.compact,
    "mean_itl_s": formats.seconds,
    "p50_ttft_s": formats.seconds,
    "mean_ttft_s": formats.seconds,
}
GROUP_TITLES = {
    "all": f"Concurrency {LEAST_SCORED_CONCURRENCY} and up",
    "under_pressure": "Of those, under pressure",
    "low_concurrency": "Lower concurrency",
    "fixed_length": "Fixed lengths",
}


def print_comparison(console: Console, comparison: ComparisonRecord) -> None:
    table = comparison.table
    if len(table) <= _MOST_ROWS:
        _print_points(console, table)
    else:
        console.print(f"{len(table)} points. --out DIR saves each one's figures and notes.\n")
    _print_scores(console, scores(table))
    if sentences := list(further_scores(comparison)):
        console.print("\n".join(sentences) + "\n")
    for title, column in (("Not predicted", "error"), ("Audit", "audit")):
        noted = table.drop_nulls(column).group_by(column, maintain_order=True).agg("id")
        _print_list(
            console, title, [f"{_first_and_more(names)}: {note}" for note, names in noted.iter_rows()]
        )
    ignored = Counter(item for cell in table["ignored"].drop_nulls() for item in cell.split(" | "))
    _print_list(
        console, "Ignored settings", [f"{item}, in {count} of the points" for item, count in ignored.items()]
    )
    if len(table) == 1:
        _print_list(console, "Assumed", [cell.replace(" | ", ", ") for cell in table["assumed"].drop_nulls()])
    for note in comparison_notes(comparison):
        console.print(note)


def _first_and_more(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def further_scores(comparison: ComparisonRecord) -> Iterator[str]:
    """Those that only some tables allow."""
    if len(gains := tier_gains(comparison.table)):
        median, worst = gains.select(pl.col("error").abs().median(), worst=pl.col("error").abs().max()).row(0)
        yield (
            f"A tier's gain in throughput, over {formats.counted(len(gains), 'pair')} of runs: "
            f"the median error is {median:.0%}, and the worst {worst:.0%}."
        )
    if len(cliffs := cliff_positions(comparison.table)):
        size, lean = cliffs.select(pl.col("error").abs().median(), lean=pl.col("error").median()).row(0)
        outside = cliffs["is_bound"].sum()
        yield (
            f"The cliff's position, in {formats.counted(len(cliffs), 'sweep')}: the median error is {size:.0%}, "
            f"and it leans {abs(lean):.0%} {'late' if lean > 0 else 'early'}."
            + (
                f" In {outside} of them a cliff lies outside the sweep, so the true error is larger."
                if outside
                else ""
            )
        )
    for metric, points, mean, median, peer_mean, peer_median in peer_scores(comparison.table).iter_rows():
        yield (
            f"{TITLES[metric]} on the peer's {formats.counted(points, 'point')}: the mean error is {mean:.1%} against "
            f"the peer's {peer_mean:.1%}, and the median {median:.1%} against {peer_median:.1%}."
        )


def comparison_notes(comparison: ComparisonRecord) -> list[str]:
    """What a reader must know to weigh the errors."""
    table = comparison.table
    notes = [comparison.credit] if comparison.credit else []
    if comparison.credit:
        notes.append(
            "The shipped calibration was fitted to InferenceX's points; "
            "docs/validation/accuracy.md has held-out errors."
        )
    if (table["workload"] == "stand-in").any():
        notes.append("The workload is the stand-in for the AgentX corpus, not the corpus itself.")
    if overloaded := table.filter("overloaded")["id"].to_list():
        notes.append(
            f"Predicted to be overloaded, so that its waits depend on the run's length: {_first_and_more(overloaded)}."
        )
    if table["overloaded"].eq(False).any():
        notes.append(
            "At a rate that the server keeps up with, throughput is the load's own. Judge by the latencies."
        )
    bases = Counter(table["timing"].drop_nulls())
    return [
        *notes,
        "Timing: " + ", ".join(f"{basis} for {count}" for basis, count in sorted(bases.items())) + ".",
    ]


def _print_points(console: Console, table: pl.DataFrame) -> None:
    """Each point takes two lines: as measured, then as predicted."""
    rows = table.to_dicts()
    columns = [
        Column("Point", [cell for row in rows for cell in (row["id"], "")], is_label=True),
        Column("", ["measured", "predicted"] * len(rows), is_label=True),
    ]
    for metric in shown_metrics(table):
        cells = [FORMATS[metric](row[name]) for row in rows for name in (metric, f"predicted_{metric}")]
        columns.append(Column(TITLES[metric].replace(" ", "\n"), cells))
    print_columns(console, columns)
    console.print()


def _print_scores(console: Console, errors: pl.DataFrame) -> None:
    cells = {
        (group, metric): f"{format_error(metric, error)} ({points})"
        for group, metric, points, error, _ in errors.iter_rows()
        if points
    }
    if not cells:
        return
    metrics = [metric for metric in TITLES if any((group, metric) in cells for group in GROUP_TITLES)]
    columns = [Column("Error (points)", [TITLES[metric] for metric in metrics], is_label=True)]
    for group, title in GROUP_TITLES.items():
        if any((group, metric) in cells for metric in metrics):
            figures = [cells.get((group, metric), formats.MISSING) for metric in metrics]
            columns.append(Column(textwrap.fill(title, 14), figures))
    print_columns(console, columns)
    console.print("Hit rates: mean absolute error. Others: median error.\n")


def _print_list(console: Console, title: str, items: list[str]) -> None:
    if items:
        more = [f"and {len(items) - _MOST_NOTES} more"] if len(items) > _MOST_NOTES else []
        console.print(f"{title}:\n" + "".join(f"  {item}\n" for item in items[:_MOST_NOTES] + more))
