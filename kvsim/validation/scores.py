"""Errors of a comparison's table, summed up. docs/guides/compare.md defines them."""

import math
from collections.abc import Sequence

import polars as pl

from kvsim.simulation.uncertainty import SHARES
from kvsim.validation.points.base import PEER, USUAL_THEORETICAL_HIT

LEAST_SCORED_CONCURRENCY = 16  # fewer lanes replay only a few particular sessions
HEADLINE = {
    "gpu_hit": "GPU hit",
    "prefill_avoided": "Prefill avoided",
    "total_tokens_per_s": "Throughput",
    "mean_itl_s": "Mean ITL",
    "p50_ttft_s": "Median TTFT",
}
TITLES = HEADLINE | {"mean_ttft_s": "Mean TTFT"}
GAIN_RANGE = ("predicted_throughput_gain_low", "predicted_throughput_gain_high")
CLIFF_DEPTH = 0.1  # below the theoretical hit rate

_MANY_LANES = (pl.col("concurrency") >= LEAST_SCORED_CONCURRENCY).fill_null(
    True
)  # a rate brings many sessions
IS_FIXED_LENGTH = pl.col("workload").eq_missing("synthetic")
GROUPS = {  # of the points that replay a trace
    "all": _MANY_LANES,
    "under_pressure": _MANY_LANES & pl.col("under_pressure"),
    "low_concurrency": ~_MANY_LANES,
}


def error(metric: str, prefix: str = "predicted") -> pl.Expr:
    """Signed: a difference for a share, else relative to the measurement. Null where it is not scored."""
    predicted, measured = pl.col(f"{prefix}_{metric}"), pl.col(metric)
    if metric in SHARES:
        return pl.when("hits_scored").then(predicted - measured)
    return pl.when(measured > 0).then(predicted / measured - 1)


def scores(table: pl.DataFrame, prefix: str = "predicted") -> pl.DataFrame:
    """A row for each group of points and headline metric: shares by their mean error, the rest by their median."""
    table = _scored(table)
    is_fixed = IS_FIXED_LENGTH if "workload" in table.columns else pl.lit(False)
    parts = [(group, table.filter(chosen & ~is_fixed), tuple(HEADLINE)) for group, chosen in GROUPS.items()]
    if len(fixed := table.filter(is_fixed)):
        parts.append(("fixed_length", fixed, tuple(shown_metrics(fixed))))
    rows = []
    for group, points, metrics in parts:
        for metric in metrics:
            errors = points.select(error(metric, prefix)).to_series().drop_nulls()
            average = pl.Series.mean if metric in SHARES else pl.Series.median
            rows.append((group, metric, len(errors), average(errors.abs()), average(errors)))
    schema = {
        "group": pl.String,
        "metric": pl.String,
        "points": pl.Int64,
        "error": pl.Float64,
        "bias": pl.Float64,
    }
    return pl.DataFrame(rows, schema, orient="row")


def _scored(table: pl.DataFrame) -> pl.DataFrame:
    return table.filter("scored") if "scored" in table.columns else table


def is_all_fixed_length(table: pl.DataFrame) -> bool:
    return bool(table.drop_nulls("workload").select(IS_FIXED_LENGTH.all()).item())


def shown_metrics(table: pl.DataFrame) -> list[str]:
    """The headline metrics. Fixed-length runs seldom have hits, and some sources give only the mean TTFT."""
    is_fixed = is_all_fixed_length(table)
    has_hits = not is_fixed or table.select((pl.col("gpu_hit") > 0).any()).item()
    metrics = [metric for metric in HEADLINE if has_hits or metric not in SHARES]
    if is_fixed or (table["mean_ttft_s"].count() and not table["p50_ttft_s"].count()):
        metrics[metrics.index("p50_ttft_s")] = "mean_ttft_s"
    return metrics


def peer_scores(table: pl.DataFrame) -> pl.DataFrame:
    """The mean and median size of kvsim's errors and of the peer's, on the points that both predict."""
    rows = []
    for metric in PEER.values():
        errors = _scored(table).select(kvsim=error(metric), peer=error(metric, "peer")).drop_nulls()
        if len(errors):
            sizes = (errors[name].abs() for name in errors.columns)
            rows.append(
                (metric, len(errors), *(each for size in sizes for each in (size.mean(), size.median())))
            )
    return pl.DataFrame(
        rows, ["metric", "points", "mean", "median", "peer_mean", "peer_median"], orient="row"
    )


def tier_gains(table: pl.DataFrame) -> pl.DataFrame:
    """A row for each pair of runs that differ in the tier alone, with its gain in throughput and the gain's error."""
    table = _scored(table).drop_nulls("pair")
    has_tier = pl.col("host_backend") != "none"
    pairs = table.filter(has_tier).join(
        table.filter(~has_tier), on="pair", suffix="_without", maintain_order="left"
    )

    def ratio(column: str) -> pl.Expr:
        return pl.when(pl.col(f"{column}_without") > 0).then(pl.col(column) / pl.col(f"{column}_without"))

    has_totals = ratio("total_tokens_per_s").is_not_null()
    gains = {
        f"{prefix}gain": pl.when(has_totals)
        .then(ratio(f"{prefix}total_tokens_per_s"))
        .otherwise(ratio(f"{prefix}output_tokens_per_s"))
        for prefix in ("", "predicted_")
    }
    pairs = pairs.select(
        "id",
        "id_without",
        "concurrency",
        *(name for name in ("rate", *GAIN_RANGE) if name in table.columns),
        **gains,
    )
    return pairs.with_columns(error=error("gain")).drop_nulls("error")


def cliff_positions(table: pl.DataFrame, metric: str = "gpu_hit") -> pl.DataFrame:
    """For each sweep, the concurrency at which `metric` first falls 10 points below the theoretical hit rate.

    An `error` above 0 is a cliff predicted too late. Where one side's cliff lies outside the sweep, the sweep's end
    stands for it and the error `is_bound`: the true one is larger. Sweeps where both lie beyond one end are left out.
    """
    shortfalls = {
        "measured": pl.col("theoretical_hit").fill_null(USUAL_THEORETICAL_HIT) - pl.col(metric),
        "predicted": pl.col("predicted_theoretical_hit") - pl.col(f"predicted_{metric}"),
    }
    points = (
        _scored(table).filter("hits_scored", ~IS_FIXED_LENGTH).select("sweep", "concurrency", **shortfalls)
    )
    means = points.drop_nulls().group_by("sweep", "concurrency").mean().sort("sweep", "concurrency")
    rows = []
    for (sweep,), loads in means.group_by("sweep", maintain_order=True):
        lanes = loads["concurrency"].to_list()
        found = [_crossing(lanes, loads[side].to_list()) for side in shortfalls]
        if len(lanes) > 1 and not (found[0] == found[1] and found[0] in (0, math.inf)):
            measured, predicted = (min(max(each, lanes[0]), lanes[-1]) for each in found)
            is_bound = any(each in (0, math.inf) for each in found)
            rows.append((sweep, float(measured), float(predicted), predicted / measured - 1, is_bound))
    return pl.DataFrame(rows, ["sweep", "cliff", "predicted_cliff", "error", "is_bound"], orient="row")


def _crossing(lanes: Sequence[int], shortfalls: Sequence[float]) -> float:
    """Interpolated on a scale of doublings. 0 if the first point is past the cliff, and infinite if none is."""
    at = next((at for at, shortfall in enumerate(shortfalls) if shortfall >= CLIFF_DEPTH), None)
    if not at:
        return math.inf if at is None else 0
    share = (CLIFF_DEPTH - shortfalls[at - 1]) / (shortfalls[at] - shortfalls[at - 1])
    return float(lanes[at - 1] * (lanes[at] / lanes[at - 1]) ** share)


def format_error(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{100 * value:{sign}z.1f} pt" if metric in SHARES else f"{value:{sign}z.1%}"
