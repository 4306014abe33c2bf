"""The caveats that go with any printed result."""

from collections.abc import Iterable, Mapping
from typing import Any

CLIFF = "near the cache cliff, where a small change in load or memory moves the figures a lot."

_WORKLOADS = {"stand-in": "a stand-in made from published statistics", "real": "a real trace"}
_TIMINGS = {
    "calibrated": "calibrated on measured runs",
    "borrowed": "borrowed from measured runs of related systems",
    "roofline": "a roofline estimate, since this model has no measured runs",
}


def basis_notes(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Whether the workload is real, and whether the timing is calibrated."""
    ran = [row for row in rows if row.get("workload")]
    traces = dict.fromkeys(f"{row['trace']}, {_WORKLOADS[row['workload']]}" for row in ran)
    timings: dict[str, dict[str, None]] = {}
    for row in ran:
        timings.setdefault(_TIMINGS[row["timing"]], {})[f"{row['scenario']} {row.get('gpu', '')}".strip()] = (
            None
        )
    notes = [f"Workload: {'; '.join(traces)}."] if ran else []
    notes += [
        f"Timing{' of ' + ', '.join(names) if len(timings) > 1 else ''}: {text}."
        for text, names in timings.items()
    ]
    if ran and ran[0]["seeds"] > 1:
        notes.append(f"Figures are means over {ran[0]['seeds']} seeds.")
    return notes
