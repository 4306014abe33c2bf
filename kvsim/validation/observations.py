"""The measurements that a fit learns from, and how much it trusts each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvsim.spec import Vector
from kvsim.timing.borrowing import System
from kvsim.timing.calibration import Calibration
from kvsim.timing.coefficients import log_times
from kvsim.util.errors import InputError
from kvsim.validation.audit import length_conflict
from kvsim.validation.inferencex import follows_recipe, has_unknown_recipe
from kvsim.validation.points.base import Point
from kvsim.validation.predict import Prediction, Predictor
from kvsim.validation.sensitivity import Response

# The standard deviation of ln(predicted / measured) that is left when the coefficients are right.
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
_PACING_NOISE = 0.15
_GUESSED_SETTINGS = 1.5
_USUAL_COMPUTED_ERROR = 0.5  # as a log ratio
_LEAST_COMPUTED = 0.01
_CHEAP_LANES = 256


@dataclass(frozen=True)
class Observation:
    sweep: str
    metric: str
    log_error: float
    noise: float
    log_times: Vector  # of the coefficients that the run was recorded under
    response: Response


@dataclass(frozen=True)
class Recorded:
    """A point, and what its simulation had to say about the coefficients."""

    point: Point
    system: System
    prompt_tokens: float  # the mean
    is_fixed_length: bool
    observations: tuple[Observation, ...]


def record(
    points: Sequence[Point], predictor: Predictor, calibration: Calibration, label: str
) -> tuple[list[Recorded], list[str]]:
    """Simulates the points. Also gives the reason for each that a fit cannot use."""
    recorded, problems = [], []
    predictions = predictor.predict_all(points, label, lambda _: calibration, record=True)
    for point, prediction in zip(points, predictions, strict=True):
        if isinstance(prediction, InputError):
            problems.append(f"{point.place}: {prediction}")
        elif conflict := length_conflict(point, prediction):
            problems.append(f"{point.place}: {conflict}")
        elif found := tuple(_observations(point, prediction)):
            timing, prompt_tokens = prediction.deployed.timing, prediction.metrics["mean_input_tokens"]
            recorded.append(Recorded(point, timing.system, prompt_tokens, bool(timing.prompt_tokens), found))
    if not recorded:
        raise InputError(problems[0] if problems else "no simulated request finished; check the settings")
    return recorded, problems


def cheap_points(points: Sequence[Point]) -> list[Point]:
    """Those with few lanes, and the smallest of each sweep that has none."""
    least = {point.sweep: point.lanes for point in sorted(points, key=lambda point: -point.lanes)}
    return [point for point in points if point.lanes <= max(_CHEAP_LANES, least[point.sweep])]


def longest_prompt(recorded: Sequence[Recorded]) -> int:
    """The longest mean prompt on which both prefill and decode were timed. Throughput can stand for either."""

    def longest(ending: str) -> float:
        timed = (run for run in recorded if any(each.metric.endswith(ending) for each in run.observations))
        return max((run.prompt_tokens for run in timed), default=0)

    return round(sorted(map(longest, ("ttft_s", "itl_s", "tokens_per_s")))[1])


def _observations(point: Point, prediction: Prediction) -> Iterator[Observation]:
    is_fixed = prediction.deployed.timing.prompt_tokens is not None
    noise_factor = _cache_noise_factor(point, prediction)
    if not is_fixed:
        noise_factor *= math.sqrt(1 + _FEW_LANES / (prediction.metrics["concurrency"] or _FEW_LANES))
    if not follows_recipe(point.setup):
        noise_factor *= _GUESSED_SETTINGS
    if has_unknown_recipe(point.setup):
        noise_factor *= _GUESSED_SETTINGS
    # Where the stand-in drew longer or shorter prompts than the run had, the times are off by about as much.
    inputs = point.measured.get("mean_input_tokens"), prediction.metrics["mean_input_tokens"]
    workload_error = math.log(inputs[1] / inputs[0]) if inputs[0] and inputs[1] else 0.0
    for metric, response in prediction.responses.items():
        if (
            is_fixed
            and metric == "total_tokens_per_s"
            and {"mean_itl_s", "mean_ttft_s"} <= point.measured.keys() & prediction.responses.keys()
        ):
            continue  # it follows from those two
        if (measured := point.measured.get(metric)) and (predicted := prediction.metrics[metric]):
            noise = math.hypot(
                NOISE[metric] * noise_factor, workload_error / (1 if "tokens" in metric else 2)
            )
            if "tokens" in metric:  # the more of their time the clients think, the more the workload sets it
                noise = math.hypot(noise, _PACING_NOISE * (1 + response.power))
            yield Observation(
                sweep=point.sweep,
                metric=metric,
                log_error=math.log(predicted / measured),
                noise=noise,
                log_times=log_times(prediction.deployed.timing.coefficients),
                response=response,
            )


def _cache_noise_factor(point: Point, prediction: Prediction) -> float:
    """A run that computed far more or less than its simulation says little about the speed of computing."""
    if "gpu_hit" not in point.measured or not point.has_tier_split or not prediction.responses:
        return 1.0
    measured = 1 - point.measured["gpu_hit"] - point.measured.get("host_hit", prediction.metrics["host_hit"])
    predicted = 1 - prediction.metrics["prefill_avoided"]
    miss = math.log(max(predicted, _LEAST_COMPUTED) / max(measured, _LEAST_COMPUTED))
    return 1 + (miss / _USUAL_COMPUTED_ERROR) ** 2
