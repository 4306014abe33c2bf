"""What a plan must meet, and what it costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kvsim.simulation.metrics import Metrics
from kvsim.studies.evaluate import PointResult
from kvsim.util.errors import InputError
from kvsim.util.fields import Parser, fold, located
from kvsim.util.format import number, seconds
from kvsim.util.units import parse_number, parse_seconds

DEFAULT_TTFT_S = 5.0
# With a cap on running requests, a queue can grow for ever at no cost in interactivity.
PATIENT_TTFT_S = 60.0
DRAM_DOLLARS_PER_TB_HOUR = 0.30  # an assumption: about $10 a GB, written off over four years


@dataclass(frozen=True)
class Targets:
    p90_ttft_s: float
    p90_interactivity: float | None

    @classmethod
    def parse(cls, ttft: object, interactivity: object) -> Self:
        if ttft is None:
            ttft = DEFAULT_TTFT_S if interactivity is None else PATIENT_TTFT_S
        least = (
            None if interactivity is None else _positive("--p90-interactivity", parse_number, interactivity)
        )
        return cls(_positive("--p90-ttft", parse_seconds, ttft), least)

    def misses(self, metrics: Metrics) -> list[str]:
        """Each way in which a run falls short."""
        if not metrics["valid"]:
            return ["too many requests are rejected" if metrics["rejected"] else "no request finishes"]
        missed = []
        if metrics["p90_ttft_s"] > self.p90_ttft_s:
            missed.append(f"p90 TTFT is {seconds(metrics['p90_ttft_s'])}")
        elif metrics["p90_wait_s"] > self.p90_ttft_s:
            missed.append(f"p90 TTFT is {seconds(metrics['p90_wait_s'])} with the unfinished requests")
        reached = metrics["p90_interactivity"]
        if self.p90_interactivity and reached is not None and reached < self.p90_interactivity:
            missed.append(f"p90 interactivity is {number(reached)} tokens/s")
        return missed

    def shortfall(self, metrics: Metrics) -> float:
        """The factor by which a run is off its worst target."""
        if not metrics["valid"]:
            return math.inf
        wait = max(metrics["p90_ttft_s"], metrics["p90_wait_s"]) / self.p90_ttft_s
        return float(max(wait, (self.p90_interactivity or 0) / (metrics["p90_interactivity"] or math.inf)))

    def __str__(self) -> str:
        wait = f"p90 TTFT at most {self.p90_ttft_s:g} s"
        rate = self.p90_interactivity
        return f"{wait} and p90 interactivity at least {rate:g} tokens/s" if rate else wait


@dataclass(frozen=True)
class Prices:
    gpu_hour: dict[str, float]  # by folded name; "" stands for any GPU
    dram_tb_hour: float

    @classmethod
    def parse(cls, gpu: object, dram: object) -> Self:
        with located("--gpu-price"):
            listed = gpu if isinstance(gpu, Mapping) else {} if gpu is None else {"": gpu}
            gpu_hour = {fold(name): _dollars(price) for name, price in listed.items()}
        with located("--dram-price"):
            return cls(gpu_hour, DRAM_DOLLARS_PER_TB_HOUR if dram is None else _dollars(dram))

    def check_names(self, gpus: set[str]) -> None:
        if unused := self.gpu_hour.keys() - {"", *map(fold, gpus)}:
            raise InputError(
                f"--gpu-price: the plan has no {min(unused)}; its GPUs are {', '.join(sorted(gpus))}"
            )

    def costs(self, result: PointResult) -> dict[str, Any]:
        metrics, gpu = result.metrics, result.point.scenario.gpu
        price = self.gpu_hour.get(fold(gpu.name), self.gpu_hour.get("", gpu.dollars_per_hour))
        hourly = (
            None
            if price is None
            else metrics["gpus"] * price + metrics["host_bytes"] / 1e12 * self.dram_tb_hour
        )

        def per_million(tokens_per_s: float) -> float | None:
            return None if hourly is None else hourly / (tokens_per_s * 3600) * 1e6

        return {
            "dollars_per_gpu_hour": price,
            "dollars_per_hour": hourly,
            "dollars_per_million_tokens": per_million(metrics["total_tokens_per_s"]),
            "dollars_per_million_output_tokens": per_million(metrics["output_tokens_per_s"]),
        }


def _dollars(value: object) -> float:
    return parse_number(value.strip().removeprefix("$") if isinstance(value, str) else value)


def _positive(option: str, parse: Parser, value: object) -> float:
    with located(option):
        if not (parsed := parse(value)):
            raise InputError("expected a target above 0")
    return float(parsed)
