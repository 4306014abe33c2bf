"""Sets predictions beside measurements."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from kvsim.api.comparison import Comparison, comparison_table
from kvsim.report.export import write_csv
from kvsim.scenario.sources import Source
from kvsim.studies.grid import parse_ensemble
from kvsim.util.errors import InputError
from kvsim.util.outputs import claim_folder
from kvsim.validation.audit import audit
from kvsim.validation.points.point import Point
from kvsim.validation.points.read import CREDIT, SHIPPED_PATHS, Sources, listed, read_points, shipped_points
from kvsim.validation.predict import Prediction, Predictor
from kvsim.validation.row_scenario import table_context

_KEYS_OF_FILES = ("model", "gpu", "workload.trace", "timing.calibration")
_MOST_RANGED_LANES = 1024
_OUTPUTS = ("points.csv", "scores.csv", "report.html")


def compare(
    points: Sources,
    *,
    scenario: Source | None = None,
    trace: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    ensemble: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> Comparison:
    """Predict each measured point from its settings alone, and audit its labels.

    Args:
        points: A CSV of points; result files of `vllm bench serve`, `bench_serving`, aiperf or InferenceX; pairs of
            Prometheus scrapes; or `"inferencex"` or `"fixed-length"` for a shipped table.
        scenario: The settings that the points do not give. Result files need one.
        trace: A workload in place of each point's `corpus`.
        settings: Scenario keys that win over every point's, such as `{"timing.calibration": "mine.toml"}`.
        seeds: Runs of each point. By default, 1 to 8 draws of the stand-in: more where there are few sessions.
        ensemble: The perturbed runs behind each range; 0 gives no ranges. By default 8, and none above
            concurrency 1,024, where they would take most of the time.
        out: A folder for `points.csv`, `scores.csv` and `report.html`.
        overwrite: Replace files in `out` that were edited, or that answer another question.
        skip_bad: Drop rows that cannot be read, instead of stopping at the first.

    Raises:
        InputError: The input is broken, or no point can be predicted. Otherwise a point that cannot be has
            its reason in the table's `error`.
    """
    found = read_points(points, skip_bad=skip_bad)
    predictor = Predictor(table_context(found, scenario, trace, settings), seeds, parse_ensemble(ensemble))
    folder = None
    overrides = predictor.context.overrides
    inputs = [*listed(points), scenario, *(overrides.get(key) for key in _KEYS_OF_FILES)]
    if out is not None:
        question = [scenario if isinstance(scenario, Mapping) else None, overrides, seeds, ensemble, skip_bad]
        folder = claim_folder(out, "compare", question, inputs=inputs, overwrite=overwrite, names=_OUTPUTS)
    predictions = _predict(found, predictor, _MOST_RANGED_LANES if ensemble is None else math.inf)
    if all(isinstance(each, InputError) for each in predictions):
        raise InputError(f"{found[0].place}: {predictions[0]}")
    audits = [
        [] if isinstance(prediction, InputError) else audit(point, prediction, found, predictor)
        for point, prediction in zip(found, predictions, strict=True)
    ]
    shipped = {point.id for name in SHIPPED_PATHS for point in shipped_points(name)}
    is_shipped = any(point.id in shipped for point in found)
    comparison = Comparison(
        comparison_table(found, predictions, audits), CREDIT if is_shipped else "", inputs
    )
    if folder:
        from kvsim.report.html.render import write_report_folder

        write_csv(comparison.table, folder / "points.csv")
        write_csv(comparison.scores, folder / "scores.csv")
        write_report_folder(comparison._page(), folder)
    return comparison


def _predict(
    points: Sequence[Point], predictor: Predictor, most_ranged_lanes: float
) -> list[Prediction | InputError]:
    large = [point for point in points if point.lanes > most_ranged_lanes]
    small = [point for point in points if point.lanes <= most_ranged_lanes]
    ranged = iter(predictor.predict_all(small, "Predicting") if small else ())
    plain = iter(predictor.overriding({}).predict_all(large, "Predicting the largest") if large else ())
    return [next(plain if point.lanes > most_ranged_lanes else ranged) for point in points]
