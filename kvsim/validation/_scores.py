"""Errors of a comparison's table, summed up. docs/compare.md defines them."""

import polars as pl

from kvsim.simulation._expected_errors import SHARES

LEAST_SCORED_CONCURRENCY = 16  # fewer lanes replay only a few particular sessions
HEADLINE = {
    "gpu_hit": "GPU hit",
    "prefill_avoided": "Prefill avoided",
    "total_tokens_per_s": "Throughput",
    "mean_itl_s": "Mean ITL",
    "p50_ttft_s": "Median TTFT",
}
_MANY_LANES = pl.col("concurrency") >= LEAST_SCORED_CONCURRENCY
GROUPS = {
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
    rows = []
    if "scored" in table.columns:
        table = table.filter("scored")
    for group, chosen in GROUPS.items():
        for metric in HEADLINE:
            errors = table.filter(chosen).select(error(metric, prefix)).to_series().drop_nulls()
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


def format_error(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{100 * value:{sign}z.1f} pt" if metric in SHARES else f"{value:{sign}z.1%}"
