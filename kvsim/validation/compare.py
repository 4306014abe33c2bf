"""Sets predictions beside measurements, as one table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from kvsim.simulation.uncertainty import RATIOS, SHARES, gain_range, padding
from kvsim.util.errors import InputError
from kvsim.validation.audit import audit, length_conflict
from kvsim.validation.points.base import MEASURED, PEER, Point
from kvsim.validation.points.read import CREDIT, SHIPPED_PATHS, shipped_points
from kvsim.validation.predict import Prediction, Predictor
from kvsim.validation.scores import GAIN_RANGE
from kvsim.workload import generator_of

_MOST_RANGED_LANES = 1024
_METRICS = ("gpu_hit", "host_hit", "prefill_avoided", *(name for name in MEASURED if name not in SHARES))
_RANGES = [f"{name}_{end}" for name in (*SHARES, *RATIOS) for end in ("std", "low", "high")]
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("id", "sweep", "pair", "model", "gpu", "engine", "host_backend"), pl.String),
    "concurrency": pl.Int64,
    "rate": pl.Float64,
    **{f"{prefix}{name}": pl.Float64 for name in _METRICS for prefix in ("", "predicted_")},
    **{f"predicted_{name}": pl.Float64 for name in _RANGES},
    **dict.fromkeys(GAIN_RANGE, pl.Float64),
    **{f"peer_{name}": pl.Float64 for name in PEER.values()},
    **dict.fromkeys(
        ("under_pressure", "hits_scored", "scored", "near_cliff", "valid", "overloaded"), pl.Boolean
    ),
    "seeds": pl.Int64,
    **dict.fromkeys(("workload", "timing", "assumed", "ignored", "warnings", "audit", "error"), pl.String),
}


@dataclass(frozen=True)
class ComparisonRecord:
    table: pl.DataFrame  # a row for each point
    credit: str = ""  # for the measurements, if any is a shipped one


def compare_points(points: Sequence[Point], predictor: Predictor, *, ranges_all: bool) -> ComparisonRecord:
    """Without `ranges_all` the largest points get no ranges, which would take most of the time."""
    predictions = _predict(points, predictor, math.inf if ranges_all else _MOST_RANGED_LANES)
    if all(isinstance(each, InputError) for each in predictions):
        raise InputError(f"{points[0].place}: {predictions[0]}")
    audits = [
        [] if isinstance(prediction, InputError) else audit(point, prediction, points, predictor)
        for point, prediction in zip(points, predictions, strict=True)
    ]
    shipped = {point.id for name in SHIPPED_PATHS for point in shipped_points(name)}
    is_shipped = any(point.id in shipped for point in points)
    return ComparisonRecord(comparison_table(points, predictions, audits), CREDIT if is_shipped else "")


def _predict(
    points: Sequence[Point], predictor: Predictor, most_ranged_lanes: float
) -> list[Prediction | InputError]:
    large = [point for point in points if point.lanes > most_ranged_lanes]
    small = [point for point in points if point.lanes <= most_ranged_lanes]
    ranged = iter(predictor.predict_all(small, "Predicting") if small else ())
    plain = iter(predictor.overriding({}).predict_all(large, "Predicting the largest") if large else ())
    return [next(plain if point.lanes > most_ranged_lanes else ranged) for point in points]


def comparison_table(
    points: Sequence[Point], predictions: Sequence[Prediction | InputError], audits: Sequence[Sequence[str]]
) -> pl.DataFrame:
    rows = [_row(*each) for each in zip(points, predictions, audits, strict=True)]
    predicted = [
        (row, each) for row, each in zip(rows, predictions, strict=True) if isinstance(each, Prediction)
    ]
    without_tier = {row["pair"]: prediction for row, prediction in predicted if row["host_backend"] == "none"}
    for row, prediction in predicted:
        if row["host_backend"] != "none" and row["pair"] in without_tier:
            row |= _gain_range(prediction, without_tier[row["pair"]])
    return pl.DataFrame(rows, _SCHEMA)


def _gain_range(tiered: Prediction, bare: Prediction) -> dict[str, float]:
    with_tier, without = (each.metrics["total_tokens_per_s"] for each in (tiered, bare))
    if not (with_tier and without and tiered.members and bare.members):
        return {}
    ends = gain_range(
        with_tier / without, tiered.members, bare.members, padding(tiered.deployed.timing_basis)
    )
    return dict(zip(GAIN_RANGE, ends, strict=True))


def _row(point: Point, prediction: Prediction | InputError, findings: Sequence[str]) -> dict[str, Any]:
    row = {
        "id": point.id,
        "sweep": point.sweep,
        **{name: value for name, value in point.setup.columns.items() if name in _SCHEMA},
        **point.measured,
        **{f"peer_{name}": value for name, value in point.peer.items()},
        "prefill_avoided": point.prefill_avoided,
        "under_pressure": point.is_under_pressure,
        "hits_scored": point.has_tier_split,
    }
    if isinstance(prediction, InputError):
        return row | {"error": str(prediction), "scored": False}
    scenario, metrics = prediction.row.scenario, prediction.metrics
    notes = {"assumed": prediction.row.assumed, "ignored": prediction.row.ignored, "audit": findings}
    notes["warnings"] = prediction.deployed.warnings
    return row | {
        "pair": prediction.row.pair,
        "model": scenario.model.name,
        "gpu": scenario.gpu.name,
        "engine": scenario.engine,
        "host_backend": scenario.host.backend,
        "concurrency": scenario.concurrency,
        "rate": scenario.rate,
        **{f"predicted_{name}": metrics[name] for name in (*_METRICS, *_RANGES)},
        "scored": not length_conflict(point, prediction),
        "near_cliff": metrics["near_cliff"],
        "valid": metrics["valid"],
        "overloaded": metrics["overloaded"],
        "seeds": prediction.seeds,
        "workload": _workload_kind(prediction),
        "timing": prediction.deployed.timing_basis,
        **{name: " | ".join(items) or None for name, items in notes.items()},
    }


def _workload_kind(prediction: Prediction) -> str:
    if generator := generator_of(prediction.row.scenario):
        return generator.kind
    return "stand-in" if prediction.is_stand_in else "real"
