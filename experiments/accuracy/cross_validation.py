"""Predicts each measured point with coefficients that were fitted without it."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from experiments.accuracy.shipped import fit_recorded
from kvsim.simulation.uncertainty import COVERAGE, RATIOS, SHARES, figure_ranges, padding_key, ratio_range
from kvsim.validation.compare import comparison_table
from kvsim.validation.observations import Recorded
from kvsim.validation.points.base import Point
from kvsim.validation.predict import Prediction, Predictor
from kvsim.validation.row_scenario import row_scenario
from kvsim.validation.scores import HEADLINE, LEAST_SCORED_CONCURRENCY, tier_gains

BASES = ("calibrated", "borrowed", "roofline")
_FEWEST_ERRORS = 25  # fewer give no percentile, so a basis takes the errors of all, or else their largest
_POINTS_OF_A_UNIT = 8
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
            needed[padding_key(name, prediction.metrics)] = _shortfall(real, value, ends, scale)
    return needed


def _shortfall(
    real: float, value: float, ends: tuple[float, float], scale: Callable[[float], float]
) -> float:
    miss, reach = (scale(each) - scale(value) for each in (real, ends[real > value]))
    return math.sqrt(max(miss**2 - reach**2, 0))


def _needed_for_gains(results: HeldOut) -> dict[str, float]:
    """By the id of the run with the tier."""
    points, predictions = zip(*results, strict=True)
    members = {point.id: prediction.members for point, prediction in results}
    pairs = tier_gains(comparison_table(points, predictions, [()] * len(points)))
    return {
        tiered: _shortfall(
            real, gain, ratio_range(gain, members[tiered], members[bare], "total_tokens_per_s"), math.log
        )
        for tiered, bare, real, gain in pairs.select("id", "id_without", "gain", "predicted_gain").iter_rows()
    }


def paddings(*all_results: HeldOut) -> Callable[[Callable[[Point], bool]], Paddings]:
    """From a choice of points to the padding, by basis and metric, that makes `COVERAGE` of their ranges hold.

    A model that was left out errs alike at all its points, so however many it has, they count as a few.
    """
    needed = []
    for results in all_results:
        gains = _needed_for_gains(results)
        for point, each in results:
            pads = _needed_padding(point, each) | (
                {"throughput_gain": gains[point.id]} if point.id in gains else {}
            )
            basis, timing = each.deployed.timing_basis, each.deployed.timing
            needed.append((point, basis, point.sweep if basis == "calibrated" else timing.system.model, pads))

    def percentile(rows: Sequence[tuple[str, str, float]]) -> float:
        if len(rows) < _FEWEST_ERRORS:
            return max(pad for *_, pad in rows)
        alike = Counter((basis, unit) for basis, unit, _ in rows)
        weights = [1 / max(alike[basis, unit], _POINTS_OF_A_UNIT) for basis, unit, _ in rows]
        return float(np.quantile([pad for *_, pad in rows], COVERAGE, weights=weights, method="inverted_cdf"))

    def table(is_chosen: Callable[[Point], bool]) -> Paddings:
        found: Paddings = {basis: {} for basis in BASES}
        chosen = [row for row in needed if is_chosen(row[0])]
        for key in sorted({key for *_, pads in chosen for key in pads}):
            rows, width = [(basis, unit, pads[key]) for _, basis, unit, pads in chosen if key in pads], 0.0
            for basis in BASES:  # a weaker basis never gets less
                own = [row for row in rows if row[0] == basis]
                width = max(width, percentile(own if len(own) >= _FEWEST_ERRORS else rows))
                found[basis][key] = round(width, 4)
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
