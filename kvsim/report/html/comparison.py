"""The page of a comparison with measurements."""

from collections.abc import Iterator

import polars as pl

from kvsim.report.html.study import basis_labels
from kvsim.report.page import Block, Chart, Label, Page, Section, Text
from kvsim.report.series import Origin, origin_of
from kvsim.report.text.columns import Column
from kvsim.report.text.comparison import FORMATS, GROUP_TITLES, comparison_notes, further_scores
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.util.format import MISSING, count, counted
from kvsim.validation.compare import ComparisonRecord
from kvsim.validation.scores import TITLES, error, format_error, scores, shown_metrics


def comparison_page(comparison: ComparisonRecord) -> Page:
    table, summary = comparison.table, scores(comparison.table)
    rows = table.to_dicts()
    points = counted(len(rows), "point")
    origin = Origin(points, f"{origin_of(rows, points).basis} {comparison.credit}".strip())
    has_pairs = any(table.select(error(metric)).to_series().count() for metric in shown_metrics(table))
    chart = Chart(
        "accuracy",
        "A point on the diagonal is predicted exactly. "
        f"Where points are few, a line shows the {COVERAGE:.0%} range of each prediction.",
        (table, origin),
        None if has_pairs else "a point with both a measurement and a prediction",
    )
    labels = [*basis_labels(rows), Label(points)]
    if failed := table["error"].count():
        labels.append(Label(f"{failed:,} not predicted", is_caveat=True))
    sections = [
        Section("Errors", _scores(summary)),
        Section("Points", _points(table), is_detail=len(rows) > 12),
        Section("Assumed and ignored settings", _settings(table), is_detail=True),
    ]
    return Page(
        "comparison",
        "Predicted against measured",
        labels,
        [*_verdict(summary), *further_scores(comparison)],
        list(_warnings(table)),
        [chart],
        [section for section in sections if section.blocks],
        comparison_notes(comparison),
    )


def _verdict(summary: pl.DataFrame) -> Iterator[str]:
    for group, title in GROUP_TITLES.items():
        scored = summary.filter(pl.col("points") > 0, group=group).select("metric", "error").rows()
        if scored:
            errors = (
                f"{format_error(name, size)} for {_in_a_sentence(TITLES[name])}" for name, size in scored
            )
            yield f"{title}: the error is {', '.join(errors)}."


def _in_a_sentence(title: str) -> str:
    return title if title.split()[0].isupper() else title[0].lower() + title[1:]


def _warnings(table: pl.DataFrame) -> Iterator[str]:
    for name, failure, audit, is_valid in table.select("id", "error", "audit", "valid").iter_rows():
        if failure:
            yield f"{name}: not predicted: {failure}"
        elif not is_valid:
            yield f"{name}: the prediction is not valid: over 1% of its requests were rejected, or none finished."
        if audit:
            yield f"{name}: audit: {audit}"


def _scores(summary: pl.DataFrame) -> list[Block]:
    rows = summary.filter(pl.col("points") > 0).to_dicts()
    if not rows:
        return []
    titles = [GROUP_TITLES[row["group"]] for row in rows]
    columns = [
        Column(
            "group", [title * (title not in titles[:at]) for at, title in enumerate(titles)], is_label=True
        ),
        Column("metric", [TITLES[row["metric"]] for row in rows], is_label=True),
        Column("points", [count(row["points"]) for row in rows]),
        Column("error", [format_error(row["metric"], row["error"]) for row in rows]),
        Column("bias", [format_error(row["metric"], row["bias"], "+") for row in rows]),
    ]
    note = "Hit rates: the mean, in percentage points. Others: the median. A bias above 0 is a prediction too high."
    return [columns, Text(note, "dim")]


def _points(table: pl.DataFrame) -> list[Block]:
    columns = [
        Column("point", table["id"].to_list(), is_label=True),
        Column("", ["measured\npredicted\nerror"] * len(table), is_label=True),
    ]
    for metric in shown_metrics(table):
        write, figures = FORMATS[metric], table.select(metric, f"predicted_{metric}", error=error(metric))
        cells = [
            f"{write(measured)}\n{write(predicted)}\n{format_error(metric, size, '+')}"
            for measured, predicted, size in figures.iter_rows()
        ]
        columns.append(Column(TITLES[metric], cells))
    return [columns]


def _settings(table: pl.DataFrame) -> list[Block]:
    noted = table.filter(pl.any_horizontal(pl.col("assumed", "ignored").is_not_null()))
    columns = [
        Column(header, [(cell or MISSING).replace(" | ", ", ") for cell in noted[name]], is_label=True)
        for header, name in (("point", "id"), ("assumed", "assumed"), ("ignored", "ignored"))
        if noted[name].count()
    ]
    return [columns] if columns else []
