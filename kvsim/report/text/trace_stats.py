"""A trace's figures in the terminal."""

from typing import Any

from kvsim.report.text.console import console, table
from kvsim.trace.stats import GAP_CAP_S
from kvsim.util.format import count, number, percent, seconds

_SPREADS = (
    ("input_tokens", "Input tokens", count),
    ("output_tokens", "Output tokens", count),
    ("new_tokens", "New tokens", count),
    ("gap_s", "End-to-start gap, s", number),
    ("think_time_s", "Recorded think time, s", number),
    ("requests_per_session", "Requests in a session", number),
    ("id_runs", "Runs of consecutive ids", number),
)
_STATISTICS = ("p50", "p90", "p99", "mean", "max")


def _facts(stats: dict[str, Any]) -> dict[str, str]:
    facts = {
        "Format": f"{stats['format']}, with blocks of {stats['block_size']} tokens",
        "Sessions": "none marked" if stats["sessions"] is None else count(stats["sessions"]),
        "Requests": count(stats["requests"]),
    }
    if stats["subagent_requests"]:
        facts["In subagents"] = (
            f"{stats['subagent_requests']:,} ({percent(stats['subagent_requests'] / stats['requests'])}); "
            f"groups: {stats['subagent_groups']:,}; sessions: {stats['sessions_with_subagents']:,}"
        )
    if stats["skipped_records"]:
        facts["Broken records dropped"] = count(stats["skipped_records"])
    facts["Blocks listed / distinct"] = f"{stats['listed_blocks']:,} / {stats['distinct_blocks']:,}"
    facts["Infinite-cache hit rate"] = f"{stats['infinite_cache_hit']:.2%}"
    facts["First to last start"] = seconds(stats["span_s"])
    if stats["mean_capped_gap_s"] is not None:
        facts[f"Mean gap, capped at {GAP_CAP_S} s"] = seconds(stats["mean_capped_gap_s"])
    return facts


def print_trace_stats(stats: dict[str, Any]) -> None:
    out = console()
    out.print(
        stats["name"] + " (a stand-in generated from statistics, not a recording)" * stats["stand_in"],
        style="bold",
    )
    facts = _facts(stats)
    width = max(map(len, facts))
    for label, text in facts.items():
        out.print(f"{label:<{width}}  {text}")
    spreads = table("", *_STATISTICS)
    for key, label, write in _SPREADS:
        if stats[key]:
            spreads.add_row(label, *(write(stats[key][statistic]) for statistic in _STATISTICS))
    out.print()
    out.print(spreads)
