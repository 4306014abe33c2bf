"""How far off a prediction is likely to be, from the cross-validation in experiments/accuracy."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from kvsim.timing.calibration import Basis

PADDING = Path(__file__).parent / "data" / "padding.toml"
COVERAGE = 0.8

# What puts a point under pressure, whether measured or predicted.
HOST_HIT_FLOOR = 0.01
ROOMY_SHORTFALL = 0.03  # a pool with room to spare still stays this far below the theoretical hit rate

SHARES = ("gpu_hit", "host_hit", "prefill_avoided")  # errors are differences
RATIOS = ("total_tokens_per_s", "p50_ttft_s", "p90_ttft_s", "mean_itl_s")  # errors are |ln(ratio)|


def padding_key(name: str, metrics: Mapping[str, Any]) -> str:
    """Hit rates err far more where the prediction itself shows pressure, so those have a padding of their own."""
    if name not in SHARES:
        return name
    shortfall = (metrics["theoretical_hit"] or 0) - metrics["gpu_hit"]
    is_pressed = metrics["host_hit"] > HOST_HIT_FLOOR or shortfall > ROOMY_SHORTFALL
    return (
        f"{name}_under_pressure"
        if is_pressed and metrics["evicted_miss_tokens"] + metrics["host_hit_tokens"]
        else name
    )


@cache
def shipped_padding() -> dict[str, dict[str, float]]:
    return tomllib.loads(PADDING.read_text(encoding="utf-8"))


def padding(basis: Basis) -> dict[str, float]:
    """By metric, the half-width that is added in quadrature to the members', for what no input explains."""
    return dict(shipped_padding()[basis])
