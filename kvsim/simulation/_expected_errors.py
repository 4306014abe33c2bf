"""How far off a prediction is likely to be, from the cross-validation in experiments/accuracy."""

import tomllib
from functools import cache
from pathlib import Path

from kvsim.simulation._calibration import Basis

PADDING = Path(__file__).parent / "data" / "padding.toml"
COVERAGE = 0.8

# What puts a point under pressure, whether measured or predicted.
HOST_HIT_FLOOR = 0.01
ROOMY_SHORTFALL = 0.03  # a pool with room to spare still stays this far below the theoretical hit rate

SHARES = ("gpu_hit", "host_hit", "prefill_avoided")  # errors are differences
RATIOS = ("total_tokens_per_s", "p50_ttft_s", "p90_ttft_s", "mean_itl_s")  # errors are |ln(ratio)|


@cache
def _table() -> dict[str, dict[str, float]]:
    return tomllib.loads(PADDING.read_text(encoding="utf-8"))


def padding(basis: Basis) -> dict[str, float]:
    """By metric, the half-width that is added in quadrature to the members', for what no input explains."""
    return dict(_table()[basis])
