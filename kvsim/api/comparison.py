"""Predictions beside measurements, as a table."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from kvsim.api.reportable import Reportable
from kvsim.report.page import Page
from kvsim.simulation.uncertainty import RATIOS, SHARES, gain_range, padding
from kvsim.util.errors import InputError
from kvsim.validation.audit import length_conflict
from kvsim.validation.points.point import MEASURED, PEER, Point
from kvsim.validation.predict import Prediction
from kvsim.validation.scores import GAIN_RANGE, cliff_positions, scores, tier_gains
from kvsim.workload import generator_of

_METRICS = ("gpu_hit", "host_hit", "prefill_avoided", *(name for name in MEASURED if name not in SHARES))
_RANGES = [f"{name}_{end}" for name in (*SHARES, *RATIOS) for end in ("std", "low", "high")]
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("id", "sweep", "pair", "model", "gpu", "engine", "host_backend"), pl.String),
    "concurrency": pl.Int64,
    **{f"{prefix}{name}": pl.Float64 for name in _METRICS for prefix in ("", "predicted_")},
    **{f"predicted_{name}": pl.Float64 for name in _RANGES},
    **dict.fromkeys(GAIN_RANGE, pl.Float64),
    **{f"peer_{name}": pl.Float64 for name in PEER.values()},
    **dict.fromkeys(("under_pressure", "hits_scored", "scored", "near_cliff", "valid"), pl.Boolean),
    "seeds": pl.Int64,
    **dict.fromkeys(("workload", "timing", "assumed", "ignored", "warnings", "audit", "error"), pl.String),
}


class Comparison(Reportable):
    """What `kvsim.compare` returns.

    Attributes:
        table: One row for each point: `<metric>` as measured, `predicted_<metric>`, and the notes `assumed`,
            `ignored`, `warnings`, `audit` and `error`, which are null where there is nothing to say.
    """

    def __init__(self, table: pl.DataFrame, credit: str = "", inputs: Sequence[object] = ()) -> None:
        self.table = table
        self._credit, self._read = credit, inputs

    def _inputs(self) -> Sequence[object]:
        return self._read

    @property
    def scores(self) -> pl.DataFrame:
        """The errors of the headline metrics: on all points, on those under pressure, and at low concurrency."""
        return scores(self.table)

    @property
    def gains(self) -> pl.DataFrame:
        """For each pair of runs that differ in the tier alone: `gain` in throughput, `predicted_gain`, `error`."""
        return tier_gains(self.table)

    @property
    def cliffs(self) -> pl.DataFrame:
        """For each sweep: the concurrency at which GPU hits first fall 10 points below the theoretical rate."""
        return cliff_positions(self.table)

    def _page(self) -> Page:
        from kvsim.report.html.comparison import comparison_page

        return comparison_page(self)

    def __str__(self) -> str:
        from kvsim.report.text.comparison import print_comparison
        from kvsim.report.text.console import as_text

        return as_text(print_comparison, self)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.table)} points>"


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
        **{f"predicted_{name}": metrics[name] for name in (*_METRICS, *_RANGES)},
        "scored": not length_conflict(point, prediction),
        "near_cliff": metrics["near_cliff"],
        "valid": metrics["valid"],
        "seeds": prediction.seeds,
        "workload": _workload_kind(prediction),
        "timing": prediction.deployed.timing_basis,
        **{name: " | ".join(items) or None for name, items in notes.items()},
    }


def _workload_kind(prediction: Prediction) -> str:
    if generator := generator_of(prediction.row.scenario):
        return generator.kind
    return "stand-in" if prediction.is_stand_in else "real"
