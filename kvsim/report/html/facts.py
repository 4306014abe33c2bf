"""What a report says of its own set-ups, so that it can be read by someone who has nothing else."""

from collections.abc import Callable, Sequence

from kvsim.simulation.point import Point
from kvsim.studies.describe import (
    engine_text,
    hardware_text,
    layout_text,
    model_text,
    router_text,
    tiers_text,
)
from kvsim.studies.loads import at_loads, loads_of
from kvsim.util.grouping import group

_MOST_VALUES = 8  # of one fact, for one scenario
_MOST_SCENARIOS = 12


def _workload_text(point: Point) -> str:
    labels = point.labels()
    return f"{labels['trace']} ({labels['workload']})"


_FACTS: dict[str, Callable[[Point], str]] = {
    "Model": model_text,
    "GPUs": hardware_text,
    "Engine": engine_text,
    "Workers x layout": layout_text,
    "Router": router_text,
    "Offload, in all": lambda point: tiers_text(point) or "none",
    "Workload": _workload_text,
}


def facts_of(points: Sequence[Point]) -> dict[str, list[str]]:
    """For each heading, one line, or where the scenarios differ in it, a line for each."""
    scenarios, facts = group(points, lambda point: point.name), {}
    for heading, write in _FACTS.items():
        texts = {name: _joined(list(map(write, members))) for name, members in scenarios.items()}
        lines = [f"{name}: {text}" for name, text in texts.items() if text]
        facts[heading] = (
            list(set(texts.values())) if len(set(texts.values())) == 1 else _cut(lines, _MOST_SCENARIOS)
        )
    specs = [(point.jobs[0].spec, point.jobs[0].driver) for point in points]
    loads = loads_of({"concurrency": s.concurrency, "rate": s.rate, "driver": driver} for s, driver in specs)
    if len(loads) > _MOST_VALUES:
        facts["Load"] = [f"{len(loads)} loads, from {loads[0]} to {loads[-1]}"]
    elif loads:
        facts["Load"] = [at_loads(loads).removeprefix("at ")]
    return {heading: lines for heading, lines in facts.items() if any(lines)}


def _joined(texts: Sequence[str]) -> str:
    return "; ".join(_cut(list(dict.fromkeys(filter(None, texts))), _MOST_VALUES))


def _cut(texts: list[str], most: int) -> list[str]:
    return texts if len(texts) <= most else [*texts[: most - 1], f"and {len(texts) - most + 1} more"]
