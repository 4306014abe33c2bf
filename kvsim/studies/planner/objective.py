"""What a plan must meet."""

import math
from dataclasses import dataclass, replace
from typing import Self

from kvsim.simulation.metrics import Metrics
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.format import number, seconds
from kvsim.util.units import parse_number, parse_seconds

DEFAULT_TTFT_S = 5.0
# With a cap on running requests, a queue can grow for ever at no cost in interactivity.
PATIENT_TTFT_S = 60.0
READABLE_TOKENS_PER_S = 20.0  # people read about a third of this, and skim code and lists faster
BASIS = ("trace", "workload", "driver", "timing", "seeds")  # the labels that an answer of "no" has too
_OVERLOAD_SHORTFALL = 2.0  # at least: its waits would pass any target in a longer run


@dataclass(frozen=True)
class Targets:
    p90_ttft_s: float
    p90_interactivity: float | None
    is_speed_assumed: bool = False  # nobody asked for one, so it gives way if nothing reaches it

    @classmethod
    def parse(cls, ttft: object, interactivity: object) -> Self:
        with located("--p90-interactivity"):
            speed = READABLE_TOKENS_PER_S if interactivity is None else parse_number(interactivity)
        if ttft is None:
            ttft = PATIENT_TTFT_S if interactivity is not None and speed else DEFAULT_TTFT_S
        with located("--p90-ttft"):
            if not (wait_s := parse_seconds(ttft)):
                raise InputError("expected a target above 0")
        return cls(wait_s, speed or None, interactivity is None)

    def at_any_speed(self) -> Self:
        return replace(self, p90_interactivity=None)

    @property
    def warnings(self) -> list[str]:
        waived = (
            f"nothing that meets the TTFT target reaches a readable {READABLE_TOKENS_PER_S:g} tokens/s, so this plan "
            "has no target for output speed. Give --p90-interactivity to set one."
        )
        return [waived] * (self.is_speed_assumed and not self.p90_interactivity)

    def misses(self, metrics: Metrics) -> list[str]:
        """Each way in which a run falls short."""
        if not metrics["valid"]:
            return ["too many requests are rejected" if metrics["rejected"] else "no request finishes"]
        missed = ["the queue keeps growing"] if metrics["overloaded"] else []
        if metrics["p90_ttft_s"] > self.p90_ttft_s:
            missed.append(f"p90 TTFT is {seconds(metrics['p90_ttft_s'])}")
        elif metrics["p90_wait_s"] > self.p90_ttft_s:
            missed.append(
                f"p90 TTFT is {seconds(metrics['p90_wait_s'])} with the requests that starve or never finish"
            )
        if self.speed_shortfall(metrics) > 1:
            missed.append(f"p90 interactivity is {number(metrics['p90_interactivity'])} tokens/s")
        return missed

    def wait_shortfall(self, metrics: Metrics) -> float:
        return float(max(metrics["p90_ttft_s"], metrics["p90_wait_s"]) / self.p90_ttft_s)

    def speed_shortfall(self, metrics: Metrics) -> float:
        return float((self.p90_interactivity or 0) / (metrics["p90_interactivity"] or math.inf))

    def shortfall(self, metrics: Metrics) -> float:
        """The factor by which a run is off its worst target."""
        if not metrics["valid"]:
            return math.inf
        least = _OVERLOAD_SHORTFALL if metrics["overloaded"] else 0.0
        return max(self.wait_shortfall(metrics), self.speed_shortfall(metrics), least)

    def __str__(self) -> str:
        wait = f"p90 TTFT at most {self.p90_ttft_s:g} s"
        rate = self.p90_interactivity
        return f"{wait} and p90 interactivity at least {rate:g} tokens/s" if rate else wait


def members_needed(members: int) -> int:
    """Those of an ensemble that must hold for a load to be safe: as many as it takes to reach the top of a range."""
    return math.ceil(members * (1 + COVERAGE) / 2 - 1e-9)
