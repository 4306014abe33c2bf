"""Sets the replays beside the published figures."""

import warnings
from pathlib import Path

import polars as pl

import kvsim
from experiments.offload_studies.studies import STUDIES

MEASURED = Path(__file__).with_name("measured.csv")
BASELINES = ("gpu", "recompute")
RATES = ("throughput", "input_throughput")
# A tier's gain is taken from the first of these that an experiment reports.
_GAIN_METRICS = ("speedup", *RATES, "duration", "mean_latency", "mean_ttft")


def replay(name: str) -> pl.DataFrame:
    """The experiment's published figures, each with `predicted` or with the reason that it is `left_out`."""
    study, rows = STUDIES[name], []
    for (variant,), published in (
        pl.read_csv(MEASURED).filter(experiment=name).group_by("variant", maintain_order=True)
    ):
        whole = None if variant in study.variants else study.left_out[variant]
        reasons = {load: whole or study.left_out.get(f"{variant} {load}") for load in published["load"]}
        values = {load: _value(load) for load, reason in reasons.items() if not reason}
        found = {}
        if values:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", kvsim.KvsimWarning)
                loads = [value for value in values.values() if value is not None]
                found = dict(study.replay({**study.scenario, **study.variants[variant]}, loads))
        for row in published.to_dicts():
            reason = reasons[row["load"]]
            predicted = None if reason else float(found[values[row["load"]]][row["metric"]])
            rows.append(row | {"predicted": predicted, "left_out": reason})
    return pl.DataFrame(rows, schema_overrides={"predicted": pl.Float64, "left_out": pl.String})


def _value(load: str) -> float | None:
    return None if load == "all" else float(load.partition("=")[2])


def with_errors(rows: pl.DataFrame) -> pl.DataFrame:
    """In percentage points for a hit rate, and otherwise in percent of the measured figure."""
    predicted, measured = pl.col("predicted"), pl.col("measured")
    is_hit_rate = pl.col("metric") == "hit_rate"
    return rows.with_columns(
        error=pl.when(is_hit_rate).then(predicted - measured).otherwise(100 * (predicted / measured - 1))
    )


def gains(rows: pl.DataFrame) -> pl.DataFrame:
    """How many times better each tier of one experiment is than the GPU alone, at each load that both have."""
    rows = rows.drop_nulls("predicted")
    metric = next((name for name in _GAIN_METRICS if name in rows["metric"]), None)
    rows, is_baseline = rows.filter(pl.col("metric").eq_missing(metric)), pl.col("variant").is_in(BASELINES)
    tiers = rows.filter(~is_baseline)
    if metric != "speedup":
        power = 1 if metric in RATES else -1
        tiers = tiers.join(
            rows.filter(is_baseline), on="load", suffix="_alone", maintain_order="left"
        ).with_columns(
            (pl.col(name) / pl.col(f"{name}_alone")) ** power for name in ("measured", "predicted")
        )
    return with_errors(tiers.select(rows.columns))
