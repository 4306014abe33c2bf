"""Fit the shipped calibration, cross-validate it, and write the error bars and the tables of docs/accuracy.md.

    python -m experiments.accuracy [--figures-only]

The fit is that of `kvsim calibrate inferencex`. The held-out predictions are kept in experiments/accuracy/results.
"""

import argparse
from pathlib import Path

import polars as pl
import tomli_w

from experiments.accuracy.cross_validation import by_model, error_table, held_out
from experiments.accuracy.figures import PAGE, fill_page, sections
from kvsim._files import write_atomically
from kvsim.simulation._calibration import SHIPPED
from kvsim.simulation._expected_errors import ERRORS
from kvsim.validation._calibrate import cheap_points, fit_points
from kvsim.validation._comparison import Comparison
from kvsim.validation._predict import Predictor
from kvsim.validation._read import CREDIT, shipped_points
from kvsim.validation._row_scenario import table_context
from kvsim.validation._scores import LEAST_SCORED_CONCURRENCY

RESULTS = Path(__file__).parent / "results"
_NAMES = ("sweeps_held_out.csv", "models_held_out.csv")
_NOTES = ("assumed", "ignored", "warnings", "audit")
_ERRORS_HEADER = "# Half-widths of the error bars, written by `python -m experiments.accuracy`.\n"


def simulate() -> None:
    points = shipped_points()
    predictor = Predictor(table_context(points))
    calibration, recorded = fit_points(points, predictor, None)
    write_atomically(SHIPPED, calibration.to_toml())
    observations = [each for point in recorded for each in point]
    scored = [point for point in cheap_points(points) if point.lanes >= LEAST_SCORED_CONCURRENCY]
    tables = held_out(points, observations, predictor), held_out(scored, observations, predictor, by_model)
    for name, table in zip(_NAMES, tables, strict=True):
        kept = table.drop(*_NOTES, "^.*_(std|low|high)$")
        write_atomically(RESULTS / name, kept.with_columns(pl.col(pl.Float64).round_sig_figs(5)).write_csv())


def publish() -> None:
    sweeps_out, models_out = (pl.read_csv(RESULTS / name, infer_schema_length=None) for name in _NAMES)
    models_out = models_out.cast(dict(sweeps_out.schema))
    write_atomically(ERRORS, _ERRORS_HEADER + tomli_w.dumps(error_table(sweeps_out, models_out)))
    filled = sections(shipped_points(), sweeps_out, models_out)
    fill_page(filled)
    unnoted = sweeps_out.with_columns(pl.lit(None, pl.String).alias(name) for name in _NOTES)
    Comparison(unnoted, CREDIT).figure("accuracy", PAGE.parent / "figures" / "accuracy.png")
    print(filled["headline"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--figures-only", action="store_true", help="reuse the saved held-out predictions")
    if not parser.parse_args().figures_only:
        simulate()
    publish()
