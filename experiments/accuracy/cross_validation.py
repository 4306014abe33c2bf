"""Predicts each measured point with coefficients that were fitted without it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from experiments.accuracy.shipped import fit_recorded
from kvsim.simulation._expected_errors import COVERAGE, RATIOS, SHARES
from kvsim.simulation._ranges import figure_ranges
from kvsim.validation._comparison import comparison_table
from kvsim.validation._observations import Recorded
from kvsim.validation._point import Point
from kvsim.validation._predict import Prediction, Predictor
from kvsim.validation._row_scenario import row_scenario
from kvsim.validation._scores import HEADLINE, LEAST_SCORED_CONCURRENCY

BASES = ("calibrated", "borrowed", "roofline")
_FEWEST_ERRORS = 25  # fewer give no percentile, so such a basis takes the errors of all
_MOST_RANGED_LANES = 700  # larger runs take minutes with their members

Folds = Mapping[str, Hashable]  # by sweep
HeldOut = list[tuple[Point, Prediction]]
Paddings = dict[str, dict[str, float]]


def by_sweep(points: Sequence[Point], predictor: Predictor) -> Folds:
    """Each AgentX sweep alone, or with those that hold the other sides of its pairs.

    The fixed-length sweeps, which are many, are dealt over the same folds.
    """
    folds = {point.sweep: point.sweep for point in points if not point.setup.is_fixed_length}
    first_of_pair: dict[str, str] = {}
    for point in points:
        if point.sweep in folds:
            other = first_of_pair.setdefault(row_scenario(point.setup, predictor.context).pair, point.sweep)
            joined = folds[point.sweep]
            folds = {sweep: folds[other] if fold == joined else fold for sweep, fold in folds.items()}
    fixed = sorted({point.sweep for point in points} - set(folds))
    names = sorted(set(folds.values())) or fixed
    return folds | {sweep: names[at % len(names)] for at, sweep in enumerate(fixed)}


def by_label(recorded: Sequence[Recorded], label: str) -> Folds:
    return {run.point.sweep: run.system.labels[label] for run in recorded}


def held_out(
    points: Sequence[Point], recorded: Sequence[Recorded], predictor: Predictor, folds: Folds
) -> HeldOut:
    """Each point is simulated anew, under a fit that saw nothing of its fold. Kernel timings stay in."""
    points = [point for point in points if point.sweep in folds]
    fits = {
        fold: fit_recorded([run for run in recorded if folds[run.point.sweep] != fold])
        for fold in {folds[point.sweep] for point in points}
    }
    found = []
    for ranged, each_predictor in ((True, predictor), (False, predictor.overriding({}))):
        chosen = [point for point in points if _is_ranged(point) == ranged]
        predictions = each_predictor.predict_all(chosen, "Held out", lambda point: fits[folds[point.sweep]])
        for point, prediction in zip(chosen, predictions, strict=True):
            if not isinstance(prediction, Prediction):
                raise prediction
            found.append((point, prediction))
    return found


def _is_ranged(point: Point) -> bool:
    return not point.setup.is_fixed_length and LEAST_SCORED_CONCURRENCY <= point.lanes <= _MOST_RANGED_LANES


def _needed_padding(point: Point, prediction: Prediction) -> dict[str, float]:
    """By metric, the least padding with which the point's range holds its measurement."""
    measured = {**point.measured, "prefill_avoided": point.prefill_avoided}
    needed = {}
    for name, ends in figure_ranges(prediction.metrics, prediction.members, {}).items():
        real, value = measured.get(name), prediction.metrics[name]
        if real and ((name in SHARES and point.has_tier_split) or (name in RATIOS and all(ends))):
            scale: Callable[[float], float] = float if name in SHARES else math.log
            miss, reach = (scale(each) - scale(value) for each in (real, ends[real > value]))
            needed[name] = math.sqrt(max(miss**2 - reach**2, 0))
    return needed


def paddings(results: HeldOut) -> Callable[[Callable[[Point], bool]], Paddings]:
    """From a choice of points to the padding, by basis and metric, that makes `COVERAGE` of their ranges hold."""
    needed = [(point, each.deployed.timing_basis, _needed_padding(point, each)) for point, each in results]

    def table(is_chosen: Callable[[Point], bool]) -> Paddings:
        found: Paddings = {basis: {} for basis in BASES}
        for metric in (*SHARES, *RATIOS):
            pads = [
                (basis, each[metric]) for point, basis, each in needed if metric in each and is_chosen(point)
            ]
            width = 0.0
            for basis in BASES:  # a weaker basis never gets less
                own = [pad for each, pad in pads if each == basis]
                chosen = own if len(own) >= _FEWEST_ERRORS else [pad for _, pad in pads]
                width = max(width, float(np.quantile(chosen or [0], COVERAGE)))
                found[basis][metric] = round(width, 4)
        return found

    return table


def results_table(results: HeldOut, padding_of: Callable[[Point], Paddings]) -> pl.DataFrame:
    """A comparison's table, with ranges under each point's own padding, and the baseline."""
    points, predictions = [point for point, _ in results], []
    for point, prediction in results:
        pads = padding_of(point)[prediction.deployed.timing_basis] if prediction.members else {}
        ends = {
            f"{name}_{side}": end
            for name, both in figure_ranges(prediction.metrics, prediction.members, pads).items()
            for side, end in zip(("low", "high"), both, strict=True)
        }
        predictions.append(replace(prediction, metrics=prediction.metrics | ends))
    table = comparison_table(points, predictions, [()] * len(points))
    baseline = {
        f"baseline_{metric}": pl.Series(_nearest(points, metric), dtype=pl.Float64) for metric in HEADLINE
    }
    return table.with_columns(**baseline).sort("id")


def _nearest(points: Sequence[Point], metric: str) -> list[float | None]:
    """The baseline of the AgentX points: the figure of the most similar point of another sweep."""

    def figure(point: Point) -> float | None:
        if point.setup.is_fixed_length or (metric in SHARES and not point.has_tier_split):
            return None
        return point.prefill_avoided if metric == "prefill_avoided" else point.measured.get(metric)

    def distance(one: Point, other: Point) -> float:
        left, right = one.setup.columns, other.setup.columns
        weights = {"model": 8, "gpu": 1, "engine": 0.5, "host_backend": 0.5, "decode_workers": 1, "dp": 0.25}
        unlike = sum(weight for name, weight in weights.items() if left.get(name) != right.get(name))
        return (
            unlike
            + 2 * abs(math.log2(one.lanes / other.lanes))
            + abs(math.log2(left["gpus"] / right["gpus"]))
        )

    known = [point for point in points if figure(point) is not None]

    def copied(point: Point) -> float | None:
        others = [other for other in known if other.sweep != point.sweep]
        if point.setup.is_fixed_length or not others:
            return None
        return figure(min(others, key=lambda other: distance(point, other)))

    return list(map(copied, points))
