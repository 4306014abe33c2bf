"""A trace's figures in the terminal."""

from typing import Any

from kvsim.report.text.console import console, table
from kvsim.trace.stats import GAP_CAP_S
from kvsim.util.format import count, number, percent, rate, seconds
from kvsim.workload.demand import DAY_S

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
    return facts | _demand_facts(stats["demand"], _arrivals(stats))


def _arrivals(stats: dict[str, Any]) -> str:
    return "requests" if stats["sessions"] is None else "sessions"


def _demand_facts(demand: dict[str, Any], arrivals: str) -> dict[str, str]:
    facts = {}
    if demand["mean_session_s"]:
        facts["Mean session"] = f"{seconds(demand['mean_session_s'])}, with each pause cut to an hour"
    if demand["rate"]:
        facts["Arrivals"] = f"{number(demand['rate'])} {arrivals}/s"
    if demand["peak_rate"]:
        facts["Arrivals"] += f", and {number(demand['peak_rate'])} in the busiest hour"
    if demand["peak_live_sessions"]:
        facts["Live sessions"] = (
            f"{number(demand['mean_live_sessions'])} on average, and {count(demand['peak_live_sessions'])} at most"
        )
    return facts


def _peak_lines(stats: dict[str, Any]) -> list[str]:
    """The working, so that a reader can change any figure in it."""
    peak, demand = stats["peak_load"], stats["demand"]
    lines = [
        f"{count(peak['daily_users'])} daily users x {peak['per_user']:g} a day / {DAY_S:,} s x a peak factor of "
        f"{peak['peak_factor']:.3g} ({peak['peak_factor_basis']}) = {number(peak['rate'])} {_arrivals(stats)}/s"
    ]
    options = f"--rate {rate(peak['rate']).replace(',', '')}"
    if peak["live_sessions"]:
        lines += [
            f"  x {number(demand['requests_per_arrival'])} requests each = {number(peak['requests_per_s'])} requests/s",
            f"  x {seconds(demand['mean_session_s'])} each = {count(peak['live_sessions'])} live sessions, at the "
            "recorded pace",
        ]
    return [*lines, f"To simulate that peak, give {options}."]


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
    if stats["peak_load"]:
        out.print()
        for line in _peak_lines(stats):
            out.print(line)
