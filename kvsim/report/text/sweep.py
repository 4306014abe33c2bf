"""A sweep, for the terminal."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from rich.console import Console

from kvsim.report.text.columns import (
    Column,
    Rows,
    cost_columns,
    label_columns,
    load_columns,
    metric_column,
    print_columns,
    print_paragraphs,
    range_columns,
)
from kvsim.report.text.notes import CLIFF, basis_notes, price_notes
from kvsim.simulation.metrics import LINKS, hides_waits
from kvsim.simulation.uncertainty import may_collapse
from kvsim.studies.advice import bottleneck_link, busiest_link
from kvsim.studies.gains import is_overloaded
from kvsim.studies.grid import exceeds_setting
from kvsim.studies.loads import load_of
from kvsim.studies.sweep import StudyRecord
from kvsim.util.format import MISSING, compact, number, percent, seconds

_MARKS = {
    "~": f"is {CLIFF}",
    "#": "is overloaded: its waits are too long for any use, so the verdict gives it no credit.",
    "^": "is overloaded: its queue keeps growing, so it has no steady state, and a longer run has longer waits.",
    "*": "is overloaded: some requests starve or never finish, so its p90 TTFT is a lower bound on their wait.",
    "!": "is not valid: over 1% of its requests were rejected, or none finished.",
    "x": "failed.",
}


def print_study(console: Console, study: StudyRecord) -> None:
    # Scenarios stand side by side at each load.
    rows = sorted(study.rows, key=load_of)
    names = dict.fromkeys(row["scenario"] for row in study.rows)
    console.print(" against ".join(names), style="bold")
    marks = [_mark(row) for row in rows]
    columns = [*label_columns(rows, study.varied_keys), *_figure_columns(rows, study.varied_keys)]
    ends = [load_of(row) != load_of(after) for row, after in pairwise([*rows, rows[-1]])]
    breaks = ends if sum(ends) + 1 < len(rows) else ()
    print_columns(console, [*columns, Column("", marks)] if any(marks) else columns, breaks)
    for mark, meaning in _MARKS.items():
        if mark in marks:
            console.print(f"{mark} {meaning}")
    print_paragraphs(console, study.verdict)
    if note := _baseline_note(rows):
        console.print(note, style="dim")
    for note in [*basis_notes(rows), *price_notes(study.prices, [result.point for result in study.results])]:
        console.print(note, style="dim")


def _baseline_note(rows: Rows) -> str:
    lacks = dict.fromkeys(row["gain_against"] for row in rows if row["gain_against"])
    has_disk = any(row["disk_bytes"] for row in rows)
    if lacks:
        return f"Gains are against the same point with {' or '.join(lacks)}." * has_disk
    if has_disk:
        return "To see what the disk buys, add a run without it: --vary disk.size=0,..."
    is_tiered = all(row["host_bytes"] != 0 for row in rows)
    return "To see what the tier buys, add a run without it: --vary host.size=0,..." * is_tiered


def _figure_columns(rows: Rows, varied_keys: Sequence[str]) -> list[Column]:
    has_gains = any((row["host_bytes"] or row["disk_bytes"]) and row["throughput_gain"] for row in rows)
    has_disk = any(row["disk_bytes"] for row in rows)
    is_open = any(row.get("overloaded") is not None for row in rows)
    columns = [
        *load_columns(rows, "ses-\nsions"),
        metric_column(rows, "GPU\nhit", "gpu_hit"),
        metric_column(rows, "host\nhit", "host_hit"),
        metric_column(rows, "com-\nputed", "prefill_avoided", lambda avoided: percent(1 - avoided)),
    ]
    if _hides_dram(rows):
        columns.insert(-3, metric_column(rows, "DRAM,\nin all", "host_bytes", spare=1))
    if has_disk:
        columns.insert(-1, metric_column(rows, "of it,\nfrom\ndisk", "disk_hit", spare=1))
    if has_gains:
        columns.append(metric_column(rows, "extra\nprefill\navoided", "extra_prefill_avoided"))
    if any(row["valid"] and may_collapse(row) for row in rows):
        columns.append(metric_column(rows, "col-\nlapse\nchance", "collapse_chance", spare=2))
    if is_open:
        columns.append(metric_column(rows, "served\nreq/s", "requests_per_s"))
        columns.append(metric_column(rows, "good-\nput\nreq/s", "goodput", spare=1))
    columns.append(metric_column(rows, "total\ntok/s", "total_tokens_per_s", spare=3 * is_open))
    columns += range_columns(rows, "total_tokens_per_s", spare=4 if is_open else 3 if has_gains else 1)
    if any(row["total_tokens_per_s_std"] for row in rows):
        columns.append(metric_column(rows, "seeds'\nspread", "total_tokens_per_s_std", compact, spare=1))
    if has_gains:
        columns.append(metric_column(rows, "gain", "throughput_gain", spare=1))
        columns += range_columns(rows, "throughput_gain", "{:.2f}".format, spare=2)
    gpus_differ = len({row["gpus"] for row in rows} - {None}) > 1
    return [
        metric_column(rows, "GPUs", "gpus", spare=1),
        *columns,
        metric_column(rows, "tok/s\nper GPU", "tokens_per_s_per_gpu", spare=1 if gpus_differ else 4),
        metric_column(rows, "output\ntok/s", "output_tokens_per_s", spare=5),
        metric_column(rows, "p50\nTTFT", "p50_ttft_s", spare=4),
        Column("p90\nTTFT", [_p90_ttft(row) for row in rows]),
        *range_columns(rows, "p90_ttft_s", number, spare=4 if has_gains else 2, unit=", s"),
        *([metric_column(rows, "p99\nTTFT", "p99_wait_s", spare=2)] if is_open else []),
        metric_column(rows, "p90 inter-\nactivity,\ntok/s", "p90_interactivity"),
        *([metric_column(rows, "drive\nwrites\na day", "drive_writes_per_day", spare=2)] if has_disk else []),
        *_link_columns(rows, varied_keys),
        *cost_columns(rows, spare=2),
    ]


def _link_columns(rows: Rows, varied_keys: Sequence[str]) -> list[Column]:
    if not (any(key.endswith("bandwidth") for key in varied_keys) or any(map(bottleneck_link, rows))):
        return []
    links = [(busiest_link(row), row) for row in rows]
    cells = [f"{LINKS[link]} {row[link]:.0%}" if row[link] else MISSING for link, row in links]
    return [Column("busiest\nlink", cells, spare=2)]


def _hides_dram(rows: Rows) -> bool:
    """Whether the settings in the table leave the total unsaid."""
    if "host.size" in rows[0]:
        return any(exceeds_setting(row["host_bytes"], row["host.size"]) for row in rows)
    return len({row["host_bytes"] for row in rows}) > 1


def _p90_ttft(row: Mapping[str, Any]) -> str:
    return f">{seconds(row['p90_wait_s'])}" if hides_waits(row) else seconds(row["p90_ttft_s"])


def _mark(row: Mapping[str, Any]) -> str:
    if not row["valid"]:
        return "x" if row["error"] else "!"
    if row["overloaded"]:
        return "^"
    return "*" if hides_waits(row) else "#" if is_overloaded(row) else "~" if row["near_cliff"] else ""
