"""What the readers of result files share."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvsim.util.cells import parse_cell
from kvsim.util.fields import located
from kvsim.util.units import parse_number
from kvsim.validation.points.base import COLUMNS, MEASURED, Lengths, Point, Setup

AIPERF_SUMMARY = "profile_export_aiperf"
_MOST_FAILED = 0.01

Values = dict[str, Any]
"""By the name of a column. None is unknown."""


def dig(document: object, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def figure(document: object, path: str, scale: float = 1) -> float | None:
    with located(path):
        return None if (value := dig(document, path)) is None else parse_number(value) * scale


def hit_shares(gpu: float, host: float, computed: float) -> Values:
    prompt = gpu + host + computed
    return {"gpu_hit": gpu / prompt, "host_hit": host / prompt} if prompt else {}


def uniform_lengths(inputs: float, spread: float, outputs: float) -> Values:
    """The uniform lengths with these means, and as nearly as they can the inputs' standard deviation."""
    half_width = min(math.sqrt(3) * spread / inputs, 1) if inputs else 0
    return {
        "input_tokens": max(round(inputs * (1 + half_width)), 1),
        "output_tokens": max(round(outputs * (1 + half_width)), 1),
        "length_ratio": max((1 - half_width) / (1 + half_width), 0.001),
    }


def gamma_cv(shape: object) -> float:
    """Of gaps with this shape, which vLLM calls burstiness and aiperf smoothness."""
    if str(shape).lower() in ("inf", "infinity"):
        return 0.0
    with located("burstiness"):
        return round(float(max(parse_number(shape), 1e-9) ** -0.5), 6)


def failures(completed: float, failed: float) -> str | None:
    if not completed:
        return "none of its requests finished; repeat the run"
    if failed > _MOST_FAILED * (completed + failed):
        return f"{failed:,.0f} of its {completed + failed:,.0f} requests failed; repeat the run"
    return None


def run_point(
    path: Path,
    values: Mapping[str, Any],
    other: Mapping[str, Any],
    flags: Iterable[str] = (),
    obstacle: str | None = None,
) -> Point:
    parsed = {}
    for column, value in values.items():
        if value is not None:
            with located(column):
                parsed[column] = parse_cell(str(value), COLUMNS[column], ".")
    measured = {column: parsed.pop(column) for column in MEASURED if column in parsed}
    settings = {key: str(value) for key, value in other.items() if value not in (None, "")}
    setup = Setup(parsed, settings, frozenset(flags), Lengths.of(measured), obstacle=obstacle)
    name = path.resolve().parent.name if path.stem == AIPERF_SUMMARY else path.stem
    return Point(name, str(path), "runs", setup, measured)
