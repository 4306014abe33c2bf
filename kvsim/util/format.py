"""Figures as people read them. None, a figure that the run does not define, is a dash."""

import math
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from kvsim.util.units import Size, format_bytes

MISSING = "-"
_BYTE_KEYS = ("size", "size_per_rank", "kv_pool", "weights_per_gpu")


def _or_missing(write: Callable[[float], str]) -> Callable[[float | None], str]:
    @wraps(write)
    def checked(value: float | None) -> str:
        return MISSING if value is None or math.isnan(value) else write(value)

    return checked


@_or_missing
def number(value: float) -> str:
    """Three significant digits, or all of the whole part: `0.0421`, `4.20`, `42,100`."""
    rounded = abs(float(f"{value:.3g}"))
    places = 2 - math.floor(math.log10(rounded)) if 0 < rounded < 100 else 0
    return f"{value:,.{places}f}"


@_or_missing
def count(value: float) -> str:
    return f"{value:,.0f}"


@_or_missing
def compact(value: float) -> str:
    """`950`, `42.1k`, `1.20M`."""
    for power, prefix in ((9, "G"), (6, "M"), (3, "k")):
        if abs(value) >= 0.9995 * 10**power:
            return number(value / 10**power) + prefix
    return count(value) if value == int(value) else number(value)


@_or_missing
def rate(per_s: float) -> str:
    """As it was typed, where that was short: `2.5`, `40`, `0.1157`."""
    return f"{float(f'{per_s:.4g}'):,g}"


@_or_missing
def percent(share: float) -> str:
    return f"{share:z.1%}"


@_or_missing
def seconds(time_s: float) -> str:
    return f"{time_s * 1e3:.3g} ms" if 0 < time_s < 0.9995 else f"{number(time_s)} s"


@_or_missing
def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 9.995 else f"{number(ratio)}x"


@_or_missing
def dollars(amount: float) -> str:
    return f"${number(amount)}" if 0 < amount < 0.1 else f"${amount:,.2f}"


@_or_missing
def dram(size_bytes: float) -> str:
    if not size_bytes:
        return "none"
    return size_bytes.text if isinstance(size_bytes, Size) else format_bytes(size_bytes)


def span(row: Mapping[str, Any], name: str, write: Callable[[Any], str], joint: str = " to ") -> str:
    """The range of a figure, or nothing if it has none."""
    low, high = (row.get(f"{name}_{end}") for end in ("low", "high"))
    return "" if low is None else joint.join(dict.fromkeys((write(low), write(high))))


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def sessions(concurrency: int | None) -> str:
    return "the trace's own load" if concurrency is None else counted(concurrency, "session")


def setting(key: str, value: Any) -> str:
    """A setting in canonical form, where sizes are bytes, as a user would write it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and value and key.endswith("bandwidth"):
        return f"{format_bytes(value)}/s"
    if isinstance(value, int) and value and key.endswith(_BYTE_KEYS) and not key.endswith("block_size"):
        return dram(value)
    if isinstance(value, list | tuple):
        return "+".join(map(str, value))
    return MISSING if value is None else f"{value:g}" if isinstance(value, float) else str(value)
