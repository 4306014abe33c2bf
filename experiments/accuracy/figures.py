"""The tables of docs/validation/accuracy.md, from the held-out predictions, and of docs/reference/coefficients.md."""

from collections.abc import Mapping
from itertools import product

import polars as pl

from docs.tables import DOCS, markdown
from kvsim.engines import ENGINES
from kvsim.simulation.uncertainty import SHARES
from kvsim.timing.calibration import shipped_calibration
from kvsim.timing.coefficients import COEFFICIENTS
from kvsim.util import format as formats
from kvsim.validation.scores import (
    GAIN_RANGE,
    GROUPS,
    HEADLINE,
    IS_FIXED_LENGTH,
    cliff_positions,
    error,
    format_error,
    peer_scores,
    scores,
    tier_gains,
)

PAGE = DOCS / "validation" / "accuracy.md"
_GROUP_TITLES = {"all": "All", "under_pressure": "Under pressure"}
_RANGED = HEADLINE | {"p90_ttft_s": "p90 TTFT"}
_WORST = 15


def sections(sweeps: pl.DataFrame, models: pl.DataFrame, gpus: pl.DataFrame) -> dict[str, str]:
    left_out = {"Its sweep": sweeps, "Its model": models, "Its GPU": gpus}
    by_model = {model: rows for (model,), rows in sorted(sweeps.group_by("model"), key=lambda pair: pair[0])}
    return {
        "headline": _headline(sweeps),
        "left-out": _breakdown(
            "Left out of the fit", {"Its sweep": sweeps, **_by_commonest(models), "Its GPU": gpus}
        ),
        "models": _breakdown("Model", by_model),
        "fixed": _fixed_length(left_out),
        "pairs": _pairs(sweeps, models),
        "cliffs": _cliffs(sweeps),
        "ranges": _ranges({"Its sweep": sweeps, **_by_commonest(models)}),
    }


def _by_commonest(models: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Most AgentX points are of one model, which would hide the others."""
    name = models.filter(~IS_FIXED_LENGTH)["model"].mode()[0]
    return {
        f"Its model, {name}": models.filter(model=name),
        "Its model, any other": models.filter(pl.col("model") != name),
    }


def coefficient_table() -> str:
    shared = shipped_calibration().shared
    rows = [
        (
            f"`{name}`",
            f"{shared[name]:.3g}",
            (each.part or "").replace("_", " "),
            each.meaning if each.deviation else f"{each.meaning} (not fitted)",
        )
        for name, each in COEFFICIENTS.items()
    ]
    return markdown(("Coefficient", "Shared value", "Part", "Meaning"), rows)


def _headline(table: pl.DataFrame) -> str:
    ours, baseline = scores(table), scores(table.filter(~IS_FIXED_LENGTH), "baseline")
    rows = []
    for group, metric in product(_GROUP_TITLES, HEADLINE):
        points, value, bias = ours.filter(group=group, metric=metric).select("points", "error", "bias").row(0)
        copied = baseline.filter(group=group, metric=metric)["error"].item()
        figures = (
            f"**{format_error(metric, value)}**",
            format_error(metric, bias, "+"),
            format_error(metric, copied),
        )
        rows.append((_GROUP_TITLES[group], HEADLINE[metric], points, *figures))
    low = ours.filter(group="low_concurrency").select("metric", "points", "error", "bias").rows()
    rows += [
        (
            "Below 16 sessions",
            HEADLINE[metric],
            points,
            format_error(metric, value),
            format_error(metric, bias, "+"),
            "",
        )
        for metric, points, value, bias in low
        if metric not in SHARES
    ]
    return markdown(("Points", "Figure", "Count", "Error", "Bias", "Nearest point"), rows)


def _breakdown(title: str, tables: Mapping[str, pl.DataFrame]) -> str:
    rows = []
    for name, table in tables.items():
        found = scores(table).filter(group="all").select("metric", "error", "points").rows()
        if any(points for *_, points in found):
            rows.append(
                (name, *(f"{format_error(*each)} ({points})" if points else "-" for *each, points in found))
            )
    return markdown((title, *HEADLINE.values()), rows)


def _fixed_length(tables: Mapping[str, pl.DataFrame]) -> str:
    rows = []
    for name, table in tables.items():
        fixed = table.filter(IS_FIXED_LENGTH)
        tpot, ttft = (
            fixed.select(error(metric).abs()).to_series() for metric in ("mean_itl_s", "mean_ttft_s")
        )
        shared = peer_scores(fixed).filter(metric="mean_itl_s").row(0, named=True)
        figures = tpot.median(), tpot.mean(), ttft.median(), shared["mean"]
        rows.append((name, *(f"{each:.1%}" for each in figures)))
    header = (
        "Left out of the fit",
        "TPOT, median",
        "TPOT, mean",
        "Mean TTFT, median",
        "TPOT, mean, on aisimulate's points",
    )
    return (
        f"{markdown(header, rows)}\n{_by_engine(tables)}\n"
        f"There are {len(fixed)} points. NVIDIA's aisimulate predicts {shared['points']} of "
        f"them, with a mean TPOT error of {shared['peer_mean']:.1%}.\n"
    )


def _by_engine(tables: Mapping[str, pl.DataFrame]) -> str:
    errors = {
        name: dict(
            table.filter(IS_FIXED_LENGTH).group_by("engine").agg(error("mean_itl_s").abs().mean()).rows()
        )
        for name, table in tables.items()
    }
    rows = [(name, *(f"{each[engine]:.1%}" for engine in ENGINES)) for name, each in errors.items()]
    return markdown(("Mean TPOT error, by engine", *(each.title for each in ENGINES.values())), rows)


def _pairs(sweeps: pl.DataFrame, models: pl.DataFrame) -> str:
    unseen = dict(tier_gains(models).select("id", "predicted_gain").iter_rows())
    rows = []
    for pair in tier_gains(sweeps).iter_rows(named=True):
        measured, predicted, low, high = (
            formats.number(pair[name]) for name in ("gain", "predicted_gain", *GAIN_RANGE)
        )
        rows.append(
            (
                f"`{pair['id']}`",
                f"{measured}x",
                f"{predicted}x",
                f"{low}x to {high}x",
                f"{formats.number(unseen[pair['id']])}x",
            )
        )
    return markdown(
        ("The run with the tier", "Measured", "Sweep left out", "Its range", "Model left out"), rows
    )


def _cliffs(table: pl.DataFrame) -> str:
    found = cliff_positions(table)
    rows = [
        (
            f"`{sweep}`",
            f"{measured:.1f}",
            f"{predicted:.1f}",
            f"{round(miss, 2) + 0:+.0%}" + " or more" * is_bound,
        )
        for sweep, measured, predicted, miss, is_bound in found.iter_rows()
    ]
    errors = found["error"]
    return (
        f"{markdown(('Sweep', 'Measured', 'Predicted', 'Error'), rows)}\nThe median error is "
        f"{errors.abs().median():.0%}, "
        f"and the bias is {round(errors.median(), 2) + 0:+.0%}; above 0 is too late. "
        '"Or more" marks a cliff that lies outside the loads of its sweep.\n'
    )


def _ranges(tables: Mapping[str, pl.DataFrame]) -> str:
    rows = []
    for (name, table), (group, title) in product(tables.items(), _GROUP_TITLES.items()):
        cells = []
        for metric in _RANGED:
            low, high = (pl.col(f"predicted_{metric}_{side}") for side in ("low", "high"))
            scored = table.filter(GROUPS[group], error(metric).is_not_null(), low.is_not_null())
            width = high - low if metric in SHARES else high / low
            inside, middle = scored.select(
                inside=pl.col(metric).is_between(low, high).mean(), width=width.median()
            ).row(0)
            cells.append(
                f"{inside:.0%} in " + (format_error(metric, middle) if metric in SHARES else f"{middle:.2f}x")
            )
        rows.append((name, title, *cells))
    return markdown(("Left out", "Points", *_RANGED.values()), rows)


def worst_misses(table: pl.DataFrame) -> str:
    """By the error in throughput."""
    rows = table.filter(GROUPS["all"], ~IS_FIXED_LENGTH).with_columns(
        miss=(1 + error("total_tokens_per_s")).log().abs()
    )
    cells = [
        (
            row["id"],
            *(f"{row[metric] or 0:.3g} / {row[f'predicted_{metric}'] or 0:.3g}" for metric in HEADLINE),
        )
        for row in rows.drop_nulls("miss").sort("miss", descending=True).head(_WORST).iter_rows(named=True)
    ]
    return markdown(("Point, measured / predicted", *HEADLINE.values()), cells)
