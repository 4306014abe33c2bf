"""The measurements that a fit learns from, and how much it trusts each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kvsim.simulation._borrowing import System
from kvsim.simulation._efficiencies import Vector
from kvsim.validation._point import Point
from kvsim.validation._predict import Prediction
from kvsim.validation._work import Response

# The standard deviation of ln(predicted / measured) that is left when the efficiencies are right.
NOISE = {
    "total_tokens_per_s": 0.06,
    "mean_itl_s": 0.07,
    "p50_itl_s": 0.15,
    "p90_itl_s": 0.2,
    "mean_ttft_s": 0.35,
    "p50_ttft_s": 0.15,
    "p90_ttft_s": 0.35,
}
_FEW_LANES = 8  # at this concurrency, which sessions were drawn doubles the variance
_GUESSED_SETTINGS = 1.5
_USUAL_COMPUTED_ERROR = 0.5  # as a log ratio
_LEAST_COMPUTED = 0.01


@dataclass(frozen=True)
class Observation:
    system: System
    sweep: str
    metric: str
    log_error: float
    noise: float
    log_times: Vector  # of the efficiencies that the run was recorded under
    response: Response


def observations(point: Point, prediction: Prediction) -> Iterator[Observation]:
    doubt = math.sqrt(1 + _FEW_LANES / prediction.metrics["concurrency"]) * _cache_doubt(point, prediction)
    if point.setup.columns.get("settings_basis") == "unknown":
        doubt *= _GUESSED_SETTINGS
    # Where the stand-in drew longer or shorter prompts than the run had, the times are off by about as much.
    inputs = point.measured.get("mean_input_tokens"), prediction.metrics["mean_input_tokens"]
    workload_error = math.log(inputs[1] / inputs[0]) if inputs[0] and inputs[1] else 0.0
    for metric, response in prediction.responses.items():
        if (measured := point.measured.get(metric)) and (predicted := prediction.metrics[metric]):
            yield Observation(
                system=prediction.system,
                sweep=point.sweep,
                metric=metric,
                log_error=math.log(predicted / measured),
                noise=math.hypot(NOISE[metric] * doubt, workload_error / (1 if "tokens" in metric else 2)),
                log_times=prediction.efficiencies.log_times(),
                response=response,
            )


def _cache_doubt(point: Point, prediction: Prediction) -> float:
    """A run that computed far more or less than its simulation says little about the speed of computing."""
    if "gpu_hit" not in point.measured or not point.has_tier_split or not prediction.responses:
        return 1.0
    measured = 1 - point.measured["gpu_hit"] - point.measured.get("host_hit", prediction.metrics["host_hit"])
    predicted = 1 - prediction.metrics["prefill_avoided"]
    miss = math.log(max(predicted, _LEAST_COMPUTED) / max(measured, _LEAST_COMPUTED))
    return 1 + (miss / _USUAL_COMPUTED_ERROR) ** 2
