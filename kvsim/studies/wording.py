"""How a verdict groups points, and names their loads, sizes and waits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from kvsim.api.result import Result
from kvsim.simulation.metrics import hides_waits
from kvsim.studies.gains import (
    WAIT,
)
from kvsim.util.format import seconds
from kvsim.util.units import format_bytes

Item = TypeVar("Item")
Key = TypeVar("Key")
ByLoad = dict[int | None, list[Result]]  # for each concurrency, from the lowest


def ttft_text(result: Result) -> str:
    metrics = result.metrics
    return f"over {seconds(metrics[WAIT])}" if hides_waits(metrics) else seconds(metrics["p90_ttft_s"])


def size_text(result: Result) -> str:
    return format_bytes(result.metrics["host_bytes"])


def by_load(results: Iterable[Result]) -> ByLoad:
    ordered = sorted(results, key=lambda r: (r.metrics["concurrency"] or 0, r.metrics["host_bytes"]))
    return group(ordered, lambda result: result.metrics["concurrency"])


def group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def at_loads(loads: Sequence[int | None]) -> str:
    if None in loads:
        return "at the trace's own pace"
    return f"at {listed([str(load) for load in loads])} session{'s' * (list(loads) != [1])}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
