"""Predicts each measured point with efficiencies that were fitted without it."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import polars as pl

from kvsim.simulation._expected_errors import COVERAGE, RATIOS, SHARES
from kvsim.validation._comparison import comparison_table
from kvsim.validation._fit import fit
from kvsim.validation._observations import Observation
from kvsim.validation._point import Point
from kvsim.validation._predict import Predictor
from kvsim.validation._scores import GROUPS, HEADLINE

BASES = ("calibrated", "borrowed", "roofline")
_FEWEST_ERRORS = 10  # fewer give no percentile, so such a class takes the errors of every basis

ErrorTable = dict[str, dict[str, dict[str, float]]]


def by_sweep(point: Point) -> str:
    return point.sweep


def by_model(point: Point) -> str:
    return point.setup.columns["model"]


def held_out(
    points: Sequence[Point],
    observations: Sequence[Observation],
    predictor: Predictor,
    fold_of: Callable[[Point], Hashable] = by_sweep,
) -> pl.DataFrame:
    """A comparison's table. Each point is simulated anew, under a fit from the bare roofline to the other folds."""
    folds = {point.sweep: fold_of(point) for point in points}
    fits = {
        fold: fit([each for each in observations if folds.get(each.sweep) != fold], None)
        for fold in set(folds.values())
    }
    predictions = predictor.predict_all(points, "Held out", lambda point: fits[fold_of(point)])
    table = comparison_table(points, predictions, [()] * len(points))
    return table.with_columns(
        settings_basis=pl.Series([point.setup.columns.get("settings_basis") for point in points]),
        **{
            f"baseline_{metric}": pl.Series(_nearest(points, metric), dtype=pl.Float64) for metric in HEADLINE
        },
    )


def _nearest(points: Sequence[Point], metric: str) -> list[float | None]:
    """The baseline: for each point, the figure of the most similar point of another sweep."""

    def figure(point: Point) -> float | None:
        if metric in SHARES and not point.has_tier_split:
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

    def copied(point: Point) -> float | None:
        others = [other for other in points if other.sweep != point.sweep and figure(other) is not None]
        return figure(min(others, key=lambda other: distance(point, other))) if others else None

    return list(map(copied, points))


def _miss(metric: str) -> pl.Expr:
    predicted, measured = pl.col(f"predicted_{metric}"), pl.col(metric)
    if metric in SHARES:
        return pl.when("hits_scored").then((predicted - measured).abs())
    return (predicted / measured).log().abs()


def _classified(table: pl.DataFrame) -> pl.DataFrame:
    """Error bars go by the pressure that a prediction shows, since a user has no measurement."""
    shortfall = pl.col("predicted_theoretical_hit") - pl.col("predicted_gpu_hit")
    is_pressed = (pl.col("predicted_host_hit") > 0.01) | (shortfall > 0.03)
    pressure = pl.when(is_pressed).then(pl.lit("under_pressure")).otherwise(pl.lit("roomy"))
    return table.filter(GROUPS["all"]).with_columns(pressure=pressure)


def error_table(sweeps_out: pl.DataFrame, models_out: pl.DataFrame) -> ErrorTable:
    """The half-width of the error bars by basis, pressure and metric. A weaker basis never gets a narrower one."""
    both = _classified(pl.concat([sweeps_out.filter(pl.col("timing") != "roofline"), models_out]))
    widths: ErrorTable = {basis: {"roomy": {}, "under_pressure": {}} for basis in BASES}
    for pressure in ("roomy", "under_pressure"):
        rows = both.filter(pressure=pressure)
        for metric in (*SHARES, *RATIOS):
            width = 0.0
            for basis in BASES:
                misses = rows.filter(timing=basis).select(_miss(metric)).to_series().drop_nulls()
                if len(misses) < _FEWEST_ERRORS:
                    misses = rows.select(_miss(metric)).to_series().drop_nulls()
                width = max(width, float(np.quantile(misses.to_numpy(), COVERAGE)))
                widths[basis][pressure][metric] = round(width, 4)
    return widths


def inside_bars(sweeps_out: pl.DataFrame, models_out: pl.DataFrame) -> dict[str, list[bool]]:
    """By metric, whether each point is inside bars that were sized without its sweep, before the seeds' spread."""
    inside: dict[str, list[bool]] = {metric: [] for metric in HEADLINE}
    for (sweep,), rows in _classified(sweeps_out).group_by("sweep"):
        others = pl.col("sweep") != sweep
        widths = error_table(sweeps_out.filter(others), models_out.filter(others))
        for metric, found in inside.items():
            misses = rows.select("timing", "pressure", miss=_miss(metric)).drop_nulls()
            found += [miss <= widths[basis][pressure][metric] for basis, pressure, miss in misses.iter_rows()]
    return inside
