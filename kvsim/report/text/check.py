"""A check, for the terminal."""

from rich.console import Console

from kvsim import __version__
from kvsim.studies.check import CheckRecord
from kvsim.studies.drift import Drift, is_figure
from kvsim.util.format import number, percent

_DRIFTS_SHOWN = 6


def print_check(console: Console, check: CheckRecord) -> None:
    failed = check.failed
    for point in failed:
        console.print(str(point.cell), style="bold")
        for line in [*point.faults, *map(describe_drift, point.drifts[:_DRIFTS_SHOWN])]:
            console.print(f"  {line}")
        if hidden := point.drifts[_DRIFTS_SHOWN:]:
            console.print(f"  and {len(hidden)} more, which --json and --junit list")
    for change in dict.fromkeys(change for point in check.points for change in point.changes):
        console.print(f"Changed setting: {change}.")
    if check.saved_version != __version__:
        console.print(f"The sweep was saved by kvsim {check.saved_version}, and this is {__version__}.")
    total = len(check.points)
    if failed:
        console.print(
            f"FAILED: {len(failed)} of {total} points drifted, or could not be checked.", style="bold red"
        )
    else:
        console.print(f"Passed: {total} of {total} points are within the tolerances.", style="bold green")
    console.print(f"Tolerances: {check.tolerances}.", style="dim")


def describe_drift(drift: Drift) -> str:
    saved, now = drift.saved, drift.now
    if not (is_figure(saved) and is_figure(now)) or drift.tolerance is None:
        return f"{drift.metric}: {saved} -> {now}"
    if drift.is_share:
        return f"{drift.metric}: {percent(saved)} -> {percent(now)} ({(now - saved) * 100:+.3g} points)"
    change = f" ({'+' * (now > saved)}{number((now / saved - 1) * 100)}%)" if saved else ""
    return f"{drift.metric}: {number(saved)} -> {number(now)}{change}"
