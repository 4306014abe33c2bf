"""Fits a user's own systems to their measured points."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import polars as pl

from kvsim.spec import PARTS, Vector
from kvsim.timing.borrowing import DIRECTIONS, STEPS, SWEEP_EFFECT, Effect, System
from kvsim.timing.calibration import Calibration, Measured, part_covariance, shipped_calibration
from kvsim.timing.coefficients import from_log_times, log_times
from kvsim.util.errors import InputError, warn
from kvsim.util.grouping import group
from kvsim.validation.fit import Fit, Group
from kvsim.validation.next_runs import next_runs
from kvsim.validation.observations import NOISE, Recorded, cheap_points, longest_prompt, record
from kvsim.validation.points.base import Point
from kvsim.validation.predict import Predictor

ERROR_KINDS = {"throughput": "tokens_per_s", "itl": "itl_s", "ttft": "ttft_s"}
_TITLES = {"throughput": "throughput", "itl": "ITL", "ttft": "TTFT"}
_MOST_ERRORS = {"throughput": 0.3, "itl": 0.3, "ttft": 0.5}  # that a fit may be left with
_MOST_NOISES = 3.5  # or this many times the points' own noise, up to 3 times those errors
_MOST_FACTOR = 10.0
_PASSES = 4
_RESTRAINT = 0.1
# Of the shipped calibration. Where it misses by more, the fit's prior is that much wider.
_USUAL_MISS = 0.15
# The share of what is unknown of a system that it has in common with its relatives, and its own.
_SHARES = {("engine", "gpu_family"): 0.35, ("architecture", "engine", "vendor"): 0.45, ("system",): 0.82}
_ONE_OF_PART = [int(np.argmax(DIRECTIONS[part])) for part in PARTS]
_OTHER_LAYOUTS = 0.25  # the share of the variance between a build's sweeps that no calibration removes


@dataclass(frozen=True)
class _Runs:
    """Those of one system."""

    system: System
    recorded: Sequence[Recorded]

    def errors(self) -> dict[str, float | None]:
        """By kind of figure, the median factor by which a prediction misses, less 1."""
        found = [each for run in self.recorded for each in run.observations]
        misses = {
            kind: [abs(each.log_error) for each in found if each.metric.endswith(ending)]
            for kind, ending in ERROR_KINDS.items()
        }
        return {kind: math.expm1(median(each)) if each else None for kind, each in misses.items()}

    def most_error(self, kind: str) -> float:
        found = (each for run in self.recorded for each in run.observations)
        noise = median(each.noise for each in found if each.metric.endswith(ERROR_KINDS[kind]))
        return min(max(math.expm1(_MOST_NOISES * noise), _MOST_ERRORS[kind]), 3 * _MOST_ERRORS[kind])


def fit_systems(points: Sequence[Point], predictor: Predictor) -> tuple[Calibration, pl.DataFrame]:
    """The calibration, and a row for each system that says how the fit went."""
    timed = [point for point in points if any(point.measured.get(metric) for metric in NOISE)]
    if not timed:
        raise InputError(f"no point has a time to fit to; fill in one of {', '.join(NOISE)}")
    recorded, problems = record(timed, predictor, shipped_calibration(), "Before")
    for problem in problems:
        warn(f"left out of the fit: {problem}")
    before, used = _by_system(recorded), [run.point for run in recorded]
    prior_scales = {system: _prior_scale(runs) for system, runs in before.items()}
    calibration = _fit(before, prior_scales)
    for number in range(2, _PASSES + 1):
        chosen = used if number == _PASSES else cheap_points(used)
        recorded, _ = record(chosen, predictor, calibration, f"Pass {number} of {_PASSES}")
        calibration = _fit(_by_system(recorded), prior_scales)
    after = _by_system(record(used, predictor, calibration, "After")[0])
    entries = (_checked(each, after.get((*each.name, each.precision))) for each in calibration.systems)
    calibration = replace(calibration, systems=list(entries))
    rows = [_row(before[system], runs, calibration, predictor) for system, runs in after.items()]
    errors = {f"{kind}_error_{when}": pl.Float64 for kind in ERROR_KINDS for when in ("before", "after")}
    lists = dict.fromkeys(("identified", "next_runs"), pl.List(pl.String))
    return calibration, pl.DataFrame(rows, schema_overrides=errors | lists)


def _by_system(recorded: Sequence[Recorded]) -> dict[tuple[str, ...], _Runs]:
    found = group(recorded, lambda run: (*run.system.name, run.system.precision))
    return {key: _Runs(runs[-1].system, runs) for key, runs in found.items()}


def _prior_scale(runs: _Runs) -> float:
    misses = [
        math.log1p(error) / (3 if kind == "ttft" else 1) for kind, error in runs.errors().items() if error
    ]
    return max(1.0, max(misses, default=0.0) / _USUAL_MISS)


def _fit(
    systems: Mapping[tuple[str, ...], _Runs], prior_scales: Mapping[tuple[str, ...], float]
) -> Calibration:
    base = shipped_calibration()

    def fit_from(starts: Sequence[Vector], scales: Sequence[float]) -> Fit:
        groups, unknown = [], {}
        for (key, runs), start, scale in zip(systems.items(), starts, scales, strict=True):
            observations = [each for run in runs.recorded for each in run.observations]
            groups.append(Group(runs.system.labels | {"system": repr(key)}, start, observations))
            unknown[repr(key)] = {name: scale * each for name, each in base.unknown(runs.system).items()}

        def deviations(effect: Effect, fitted: Group) -> dict[str, float]:
            own = unknown[fitted.labels["system"]]
            return {name: _SHARES[effect.labels] * each for name, each in own.items()}

        return Fit(
            groups, [Effect(labels, {}, has_outliers=False) for labels in _SHARES], deviations, _RESTRAINT
        )

    fit = fit_from(
        [base.log_times(runs.system) for runs in systems.values()], [prior_scales[key] for key in systems]
    )
    # The wide prior was only for finding the system.
    # Around it, the parts are as uncertain as any build's, less what was seen.
    around = fit_from(list(map(fit.log_times, range(len(systems)))), [1.0] * len(systems))
    entries = []
    for at, runs in enumerate(systems.values()):
        covariance = around.covariance(at, _ONE_OF_PART)
        covariance += _OTHER_LAYOUTS * part_covariance(SWEEP_EFFECT.deviations)
        entries.append(
            Measured(
                *runs.system.name,
                prompt_tokens=longest_prompt(runs.recorded),
                precision=runs.system.precision,
                parallelism=runs.system.parallelism,
                workload=runs.system.workload,
                coefficients=from_log_times(fit.log_times(at)),
                covariance=tuple(map(tuple, covariance.tolist())),
            )
        )
    factors = {where: each for where, each in fit.factors.items() if where[0][0] != "system"}
    return Calibration(factors=factors, systems=entries, base=base)


def _checked(entry: Measured, runs: _Runs | None) -> Measured:
    """A system whose runs the fit explains only in part is not called calibrated."""
    if runs is None:
        return replace(entry, prompt_tokens=0)
    for kind, error in runs.errors().items():
        if error and _MOST_ERRORS[kind] < error <= runs.most_error(kind):
            warn(
                f"{' '.join(entry.name)}: {_TITLES[kind]} is still {error:.0%} off, so results will not be called "
                "calibrated. The runs' workload may differ from the one replayed; `kvsim compare` shows each point."
            )
            return replace(entry, prompt_tokens=0)
    return entry


def _row(before: _Runs, after: _Runs, calibration: Calibration, predictor: Predictor) -> dict[str, Any]:
    system, base = after.system, shipped_calibration()
    coefficients = calibration.coefficients(system)
    moved = log_times(coefficients) - log_times(base.coefficients(system))
    factors = {part: math.exp(np.median(moved[DIRECTIONS[part] > 0])) for part in PARTS}
    errors = before.errors(), after.errors()
    _refuse_if_far_off(after, errors, factors)
    unknown = base.unknown(system)
    # A part is identified where the runs lean on it enough to tell its own deviation from their noise.
    found = [each for run in after.recorded for each in run.observations]
    signals = {
        part: sum(
            (each.response.power * each.response.shares @ DIRECTIONS[part] / each.noise) ** 2
            for each in found
        )
        for part in PARTS
    }
    return {
        **dict(zip(("model", "gpu", "engine"), system.name, strict=True)),
        "precision": system.precision,
        "points": len(after.recorded),
        "timing": calibration.basis(system),
        **{
            f"{kind}_error_{when}": each[kind]
            for kind in ERROR_KINDS
            for when, each in zip(("before", "after"), errors, strict=True)
        },
        **{f"{part}_factor": factor for part, factor in factors.items()},
        "identified": [
            part for part in PARTS if signals[part] * (unknown[part] ** 2 + unknown[STEPS] ** 2) > 0.5
        ],
        "next_runs": next_runs(after.recorded, predictor, calibration),
        **coefficients,
    }


def _refuse_if_far_off(
    runs: _Runs, errors: Sequence[Mapping[str, float | None]], factors: Mapping[str, float]
) -> None:
    before, after = errors
    reasons = [
        f"{_TITLES[kind]} is still {error:.0%} off ({before[kind] or 0:.0%} before the fit)"
        for kind, error in after.items()
        if error and error > runs.most_error(kind)
    ]
    reasons += [
        f"{part.replace('_', ' ')} would take {factor:.2g} times the usual time"
        for part, factor in factors.items()
        if part not in ("front_end", "launches") and not 1 / _MOST_FACTOR < factor < _MOST_FACTOR
    ]
    if reasons:
        raise InputError(
            f"{runs.recorded[0].point.place}: no plausible step times explain "
            f"the runs of {' '.join(runs.system.name)}: "
            f"{'; '.join(reasons)}. Nothing was saved. Check that times are in seconds, and that the workload, "
            "layout and pool are those of the runs; `kvsim compare` shows each point."
        )
