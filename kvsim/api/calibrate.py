"""`kvsim.calibrate`."""

import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from kvsim.report.text.progress import progress_bar
from kvsim.scenario.sources import Source
from kvsim.timing.calibration_file import calibration_text
from kvsim.util.files import write_atomically
from kvsim.util.outputs import claim_file
from kvsim.validation.calibration import fit_systems
from kvsim.validation.points.read import Sources, listed, read_points
from kvsim.validation.predict import Predictor
from kvsim.validation.row_scenario import table_context


def calibrate(
    points: Sources,
    *,
    out: str | os.PathLike[str],
    scenario: Source | None = None,
    trace: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> pl.DataFrame:
    """Fit the step times of each model, GPU and engine among the points, and write them to `out`.

    The fit starts from the shipped calibration and departs from it as far as the points demand. The other arguments
    are those of `compare`. Name `out` in a scenario's `timing.calibration` to use it.

    Returns:
        One row for each system: its errors before and after, the factor on each part of the time, the parts that
        the points identified, the runs that would narrow its ranges most, and its coefficients.

    Raises:
        InputError: The input is broken, or no plausible step times explain the points. Nothing is written then.
    """
    inputs = [*listed(points), scenario, trace]
    file = claim_file(out, "calibrate", [settings, seeds, skip_bad], inputs=inputs, overwrite=overwrite)
    found = read_points(points, skip_bad=skip_bad)
    predictor = Predictor(table_context(found, scenario, trace, settings), seeds, progress=progress_bar)
    calibration, table = fit_systems(found, predictor)
    write_atomically(file, calibration_text(calibration))
    return table
