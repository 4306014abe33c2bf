"""The caveats that go with any printed result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvsim.simulation.point import Point
from kvsim.simulation.uncertainty import COLLAPSE_SHORTFALL
from kvsim.studies.prices import Prices
from kvsim.util.format import count, percent
from kvsim.util.grouping import group

CLIFF = "near the cache cliff, where a small change in load or memory moves the figures a lot."
COLLAPSE = f"that share of the perturbed runs lose over {COLLAPSE_SHORTFALL * 100:.0f} points of hits."

_WORKLOADS = {
    "stand-in": "a stand-in made from published statistics",
    "synthetic": "synthetic requests",
    "real": "a real trace",
}
_DRIVERS = {
    "sessions": "drawn from the whole trace, with their recorded pauses",
    "agentx": "in the order and at the pace of the AgentX harness",
    "open-loop": "sent by their timestamps",
    "sequential": "sent with no pauses, so a session here is a client with one request in flight",
}
_DRIVERS_AT_A_RATE = {
    "sessions": "arriving at the rate, each turn after its reply and its pause",
    "open-loop": "sent at the rate, in the trace's order",
}
TIMINGS = {
    "calibrated": "calibrated on measured runs",
    "borrowed": "borrowed from measured runs of this model on shorter prompts, or on another GPU or engine",
    "roofline": "a roofline estimate, since this model has no measured runs",
}


def basis_notes(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Whether the workload is real, and whether the timing is calibrated."""
    ran = [row for row in rows if row.get("workload")]
    traces = dict.fromkeys(f"{row['trace']}, {_WORKLOADS[row['workload']]}" for row in ran)
    timings: dict[str, dict[str, None]] = {}
    for row in ran:
        timings.setdefault(TIMINGS[row["timing"]], {})[f"{row['scenario']} {row.get('gpu', '')}".strip()] = (
            None
        )
    notes = [f"Workload: {'; '.join(traces)}."] if ran else []
    notes += _load_notes(ran)
    notes += [
        f"Timing{' of ' + ', '.join(names) if len(timings) > 1 else ''}: {text}."
        for text, names in timings.items()
    ]
    if ran and ran[0]["seeds"] > 1:
        notes.append(f"Figures are means over {ran[0]['seeds']} seeds.")
    if members := max((row.get("ensemble") or 0 for row in ran), default=0):
        notes.append(f"Ranges come from {members} runs with other speeds, pools and seeds (--ensemble).")
    return notes


def price_notes(prices: Prices, points: Sequence[Point]) -> list[str]:
    return [f"An hour of {item} costs {price}: {basis}." for item, price, basis in prices.basis(points)]


def _load_notes(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """How much of the trace was played, and how much of it had to be cut to fit."""
    paces = group(rows, lambda row: (_DRIVERS_AT_A_RATE if row.get("rate") else _DRIVERS)[row["driver"]])
    for pace, alike in paces.items():
        played = [row["sessions_played"] for row in alike if row.get("sessions_played")]
        yield f"Sessions played: {_extent(played, count)}, {pace}." if played else f"Requests are {pace}."
    if compacted := [row for row in rows if row.get("compacted_requests")]:
        shares = _extent([row["compacted_requests"] / row["requests"] for row in compacted], percent)
        times = _extent([row["compactions"] for row in compacted], count)
        yield f"Compactions to fit the context limit: {times}, which shorten {shares} of the requests."


def _extent(values: Sequence[float], write: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys((write(min(values)), write(max(values)))))
