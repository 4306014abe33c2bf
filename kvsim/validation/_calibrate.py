"""Fits step-time efficiencies to measured points."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import polars as pl

from kvsim._errors import InputError, warn
from kvsim._files import write_atomically
from kvsim.scenario._layers import Source
from kvsim.simulation._calibration import Calibration, check_replaceable, shipped_calibration
from kvsim.validation._fit import fit
from kvsim.validation._observations import NOISE, Observation, observations
from kvsim.validation._point import Point
from kvsim.validation._predict import Predictor
from kvsim.validation._read import SHIPPED, Sources, read_points
from kvsim.validation._row_scenario import table_context

_ROUGH_PASSES = 4  # each simulates the cheap points once, before one pass over all
_CHEAP_LANES = 256
_RESTRAINT = 0.5


def calibrate(
    points: Sources,
    *,
    out: str | os.PathLike[str],
    scenario: Source | None = None,
    trace: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    skip_bad: bool = False,
) -> pl.DataFrame:
    """Fit eight efficiencies for each model, GPU and engine among the points, and write them to `out`.

    The fit starts from the shipped calibration and departs from it as far as the points demand. `"inferencex"`
    starts from the bare roofline instead, and gives the shipped calibration. The other arguments are those of
    `compare`. Name `out` in a scenario's `timing.calibration` to use it.

    Returns:
        One row for each model, GPU and engine, with its efficiencies and the number of points behind them.
    """
    check_replaceable(out)
    found = read_points(points, skip_bad=skip_bad)
    predictor = Predictor(table_context(found, scenario, trace, settings), seeds)
    is_shipped = points in (SHIPPED, [SHIPPED])
    calibration, used = fit_points(found, predictor, None if is_shipped else shipped_calibration())
    write_atomically(out, calibration.to_toml())
    counts = Counter(each[0].system for each in used)
    return pl.DataFrame(
        {"model": system.model, "gpu": system.gpu, "engine": system.engine, "points": counts[system]}
        | asdict(efficiencies)
        for system, efficiencies in calibration.systems.items()
    )


def fit_points(
    points: Sequence[Point], predictor: Predictor, fallback: Calibration | None
) -> tuple[Calibration, list[list[Observation]]]:
    """The calibration, and for each point that it used, what the last simulation recorded."""
    timed = [point for point in points if any(point.measured.get(metric) for metric in NOISE)]
    if not timed:
        raise InputError(f"no point has a time to fit to; fill in one of {', '.join(NOISE)}")
    passes = [(cheap_points(timed), predictor.with_one_seed())] * _ROUGH_PASSES + [(timed, predictor)]
    calibration = Calibration({}, fallback)
    for number, (chosen, each_predictor) in enumerate(passes, 1):
        recorded = _record(chosen, each_predictor, calibration, f"Pass {number} of {len(passes)}")
        calibration = fit([each for point in recorded for each in point], fallback, _RESTRAINT)
    return calibration, recorded


def cheap_points(points: Sequence[Point]) -> list[Point]:
    """Those with few lanes, and the smallest of each sweep that has none."""
    least = {point.sweep: point.lanes for point in sorted(points, key=lambda point: -point.lanes)}
    return [point for point in points if point.lanes <= max(_CHEAP_LANES, least[point.sweep])]


def _record(
    points: Sequence[Point], predictor: Predictor, calibration: Calibration, label: str
) -> list[list[Observation]]:
    recorded, problems = [], []
    predictions = predictor.predict_all(points, label, lambda _: calibration, record=True)
    for point, prediction in zip(points, predictions, strict=True):
        if isinstance(prediction, InputError):
            problems.append(f"{point.place}: {prediction}")
        elif found := list(observations(point, prediction)):
            recorded.append(found)
    if not recorded:
        raise InputError(problems[0] if problems else "no simulated request finished; check the settings")
    for problem in problems:
        warn(f"left out of the fit: {problem}")
    return recorded
