"""The load of a result, of any kind, as results are ordered, grouped and named by it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kvsim.util.format import rate
from kvsim.util.grouping import group

_RATE_UNITS = {"sessions": "sessions/s", "open-loop": "requests/s"}
_UNKNOWN_UNIT = "arrivals/s"
_SINGULAR = {
    "sessions": "session",
    "sessions/s": "session/s",
    "requests/s": "request/s",
    _UNKNOWN_UNIT: "arrival/s",
}


@dataclass(frozen=True, order=True)
class LoadLevel:
    kind: Literal["concurrency", "rate", "timestamps"]
    amount: float = 0
    unit: str = field(default="", compare=False)  # a point that failed does not say what arrives

    def __str__(self) -> str:
        return at_loads([self]).removeprefix("at ")

    @property
    def figure(self) -> str:
        if self.kind == "timestamps":
            return "open loop"
        return rate(self.amount) if self.kind == "rate" else f"{self.amount:,}"


def load_of(row: Mapping[str, Any]) -> LoadLevel:
    if row["concurrency"]:
        return LoadLevel("concurrency", row["concurrency"], "sessions")
    if row.get("rate"):
        return LoadLevel("rate", row["rate"], _RATE_UNITS.get(row.get("driver") or "", _UNKNOWN_UNIT))
    return LoadLevel("timestamps")


def loads_of(rows: Iterable[Mapping[str, Any]]) -> list[LoadLevel]:
    """Each once, from the lowest."""
    loads = list(map(load_of, rows))
    unit = shared_unit([load for load in loads if load.kind == "rate"])
    return sorted({LoadLevel("rate", load.amount, unit) if load.kind == "rate" else load for load in loads})


def shared_unit(loads: Sequence[LoadLevel]) -> str:
    """Of loads of one kind."""
    units = {load.unit for load in loads} - {_UNKNOWN_UNIT}
    return units.pop() if len(units) == 1 else _UNKNOWN_UNIT


def at_loads(loads: Sequence[LoadLevel]) -> str:
    """`at 16, 32 and 64 sessions`."""

    def phrase(alike: Sequence[LoadLevel]) -> str:
        if alike[0].kind == "timestamps":
            return "at the trace's own pace"
        figures, unit = listed([load.figure for load in alike]), shared_unit(alike)
        return f"at {figures} {_SINGULAR.get(unit, unit) if figures == '1' else unit}"

    return listed([phrase(alike) for alike in group(loads, lambda load: load.kind).values()])


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
