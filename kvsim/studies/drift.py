"""Which figures of a point have moved by more than their tolerance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kvsim.simulation.metrics import METRICS, Tolerance
from kvsim.simulation.uncertainty import UNCERTAINTY_SUFFIXES
from kvsim.util.errors import InputError
from kvsim.util.fields import located, suggest
from kvsim.util.units import parse_fraction

SHARE_TOLERANCE = 0.005
RELATIVE_TOLERANCE = 0.01

_ANY = "any"
_FIRST = ("valid", "gpu_hit", "host_hit", "total_tokens_per_s", "p90_ttft_s", "p90_interactivity")


@dataclass(frozen=True)
class Drift:
    metric: str
    saved: Any
    now: Any
    tolerance: float | None  # None where the two must be equal

    @property
    def is_share(self) -> bool:
        return _is_share(self.metric)


@dataclass(frozen=True)
class Tolerances:
    """A share, such as a hit rate, may move by its tolerance; any other figure by that part of its saved value."""

    by_metric: dict[str, float]  # "" stands for every metric

    @classmethod
    def parse(cls, tolerance: object, row: Mapping[str, Any]) -> Self:
        listed = tolerance if isinstance(tolerance, Mapping) else {} if tolerance is None else {"": tolerance}
        with located("--tolerance"):
            if unknown := listed.keys() - {"", *compared(row)}:
                cure = suggest(min(unknown), compared(row), "docs/reference/metrics.md lists them")
                raise InputError(f"unknown metric {min(unknown)}; {cure}")
            return cls(
                {name: math.inf if value == _ANY else parse_fraction(value) for name, value in listed.items()}
            )

    def of(self, metric: str) -> float:
        default = SHARE_TOLERANCE if _is_share(metric) else RELATIVE_TOLERANCE
        return self.by_metric.get(metric, self.by_metric.get("", default))

    def drifts(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[Drift]:
        """The headline figures first. One that only a later kvsim reports cannot have drifted."""
        names = [name for name in dict.fromkeys([*_FIRST, *compared(now)]) if name in saved]
        return [drift for name in names if (drift := self._drift(name, saved[name], now[name]))]

    def _drift(self, name: str, saved: Any, now: Any) -> Drift | None:
        is_label = _tolerance(name) is Tolerance.EXACT
        if saved == now or (self.of(name) == math.inf and not is_label):
            return None
        if is_label or not (is_figure(saved) and is_figure(now)):
            return Drift(name, saved, now, None)
        allowed = self.of(name) * (1 if _is_share(name) else abs(saved))
        return None if abs(now - saved) <= allowed else Drift(name, saved, now, self.of(name))

    def __str__(self) -> str:
        def write(tolerance: float, unit: str) -> str:
            return _ANY if tolerance == math.inf else f"{tolerance * 100:g}{unit}"

        shares, others = (
            self.by_metric.get("", default) for default in (SHARE_TOLERANCE, RELATIVE_TOLERANCE)
        )
        named = [
            f"{name} {write(value, ' points' if _is_share(name) else '%')}"
            for name, value in self.by_metric.items()
            if name
        ]
        return ", ".join(
            [*named, f"hit rates {write(shares, ' points')}", f"other figures {write(others, '%')}"]
        )


def compared(row: Mapping[str, Any]) -> list[str]:
    return [name for name in row if _tolerance(name) is not Tolerance.UNCHECKED]


def _tolerance(name: str) -> Tolerance:
    """A row also has spreads, ranges and varied settings, which the table does not list."""
    if name in METRICS:
        return METRICS[name].tolerance
    return Tolerance.UNCHECKED if name.endswith(UNCERTAINTY_SUFFIXES) else Tolerance.RELATIVE


def _is_share(name: str) -> bool:
    return _tolerance(name) is Tolerance.POINTS


def is_figure(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
