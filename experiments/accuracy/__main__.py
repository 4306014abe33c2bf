"""Fit the shipped calibration, cross-validate it, and write the ranges' padding and the accuracy tables in docs/.

    python -m experiments.accuracy [--kernel-tables FOLDER] [--fit-only | --figures-only | --print-only]

The held-out predictions are kept in experiments/accuracy/results, and the worst of them are printed.
"""

import argparse
from functools import cache
from pathlib import Path

import polars as pl
import tomli_w

from docs.tables import DOCS, fill_page
from experiments.accuracy.cross_validation import by_label, by_sweep, held_out, paddings, results_table
from experiments.accuracy.figures import PAGE, coefficient_table, sections, worst_misses
from experiments.accuracy.kernels import fit_kernels
from experiments.accuracy.shipped import KERNELS, fit_points
from kvsim.api.compare import Comparison
from kvsim.report.text.progress import progress_bar
from kvsim.simulation.point import DEFAULT_MEMBERS
from kvsim.simulation.uncertainty import PADDING, shipped_padding
from kvsim.timing.calibration import SHIPPED
from kvsim.util.files import write_atomically
from kvsim.validation.compare import ComparisonRecord
from kvsim.validation.observations import cheap_points
from kvsim.validation.points.read import CREDIT, FIXED_LENGTH, shipped_points
from kvsim.validation.predict import Predictor
from kvsim.validation.row_scenario import table_context
from kvsim.validation.scores import IS_FIXED_LENGTH, LEAST_SCORED_CONCURRENCY

RESULTS = Path(__file__).parent / "results"
_LEFT_OUT = ("sweeps", "models", "gpus")
_NOTES = ("assumed", "ignored", "warnings", "audit")
_PADDING_HEADER = "# The padding of the ranges, written by `python -m experiments.accuracy`.\n"


def simulate(fit_only: bool) -> None:
    points = [*shipped_points(), *shipped_points(FIXED_LENGTH)]
    predictor = Predictor(table_context(points), ensemble=DEFAULT_MEMBERS, progress=progress_bar)
    calibration, recorded = fit_points(points, predictor.overriding({}))
    write_atomically(SHIPPED, calibration.to_json())
    if fit_only:
        return
    fewer = [
        point
        for point in cheap_points(points)
        if point.lanes >= LEAST_SCORED_CONCURRENCY and not point.setup.is_fixed_length
    ]
    fewer += [point for point in points if point.setup.is_fixed_length]
    folds = by_sweep(points, predictor)
    sweeps = held_out(points, recorded, predictor, folds)
    models = held_out(fewer, recorded, predictor, by_label(recorded, "architecture"))
    gpus = held_out(fewer, recorded, predictor.overriding({}), by_label(recorded, "gpu"))

    padding = paddings(sweeps, models)
    write_atomically(PADDING, _PADDING_HEADER + tomli_w.dumps(padding(lambda _: True)))
    shipped_padding.cache_clear()
    without = cache(lambda fold: padding(lambda point: folds[point.sweep] != fold))
    for name, results in zip(_LEFT_OUT, (sweeps, models, gpus), strict=True):
        table = results_table(results, lambda point: without(folds[point.sweep])).drop(*_NOTES, "^.*_std$")
        write_atomically(
            _result_file(name), table.with_columns(pl.col(pl.Float64).round_sig_figs(4)).write_csv()
        )


def _result_file(left_out: str) -> Path:
    return RESULTS / f"{left_out}_held_out.csv"


def publish(print_only: bool) -> None:
    flags = {"overloaded": pl.Boolean}  # empty in closed loops
    sweeps = pl.read_csv(_result_file("sweeps"), infer_schema_length=None, schema_overrides=flags)
    tables = {name: pl.read_csv(_result_file(name), schema=sweeps.schema) for name in _LEFT_OUT}
    filled = sections(**tables)
    print(*filled.values(), worst_misses(sweeps), sep="\n")
    if print_only:
        return
    fill_page(PAGE, filled)
    fill_page(DOCS / "reference" / "coefficients.md", {"coefficients": coefficient_table()})
    unnoted = sweeps.filter(~IS_FIXED_LENGTH).with_columns(
        pl.lit(None, pl.String).alias(name) for name in _NOTES
    )
    Comparison(ComparisonRecord(unnoted, CREDIT)).figure(
        "accuracy", DOCS / "figures" / "accuracy.png", overwrite=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--kernel-tables",
        type=Path,
        help="renew kernels.csv from aisimulate_core/systems/data, unpacked here",
    )
    parser.add_argument("--fit-only", action="store_true", help="do not cross-validate")
    parser.add_argument("--figures-only", action="store_true", help="reuse the saved held-out predictions")
    parser.add_argument("--print-only", action="store_true", help="print the saved errors, and write nothing")
    arguments = parser.parse_args()
    if arguments.kernel_tables:
        write_atomically(KERNELS, fit_kernels(arguments.kernel_tables).write_csv())
    if not (arguments.figures_only or arguments.print_only):
        simulate(arguments.fit_only)
    if not arguments.fit_only:
        publish(arguments.print_only)
