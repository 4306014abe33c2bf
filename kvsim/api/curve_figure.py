"""`kvsim.curve_figure`. A curve is a plain table, so it has no `figure` method of its own."""

import os
from typing import TYPE_CHECKING

import polars as pl

from kvsim.report.page import Chart
from kvsim.util.errors import InputError
from kvsim.util.outputs import claim_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("capacity_blocks", "hit_rate", "ceiling_hit_rate", "block_size", "stand_in")


def curve_figure(
    table: pl.DataFrame, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False
) -> "Figure":
    """Draw what `kvsim.curve` returned. With a `path`, also save the figure as .png, .svg or .pdf.

    Only `overwrite` replaces a file that is not the unedited figure of the same curve.
    """
    if not isinstance(table, pl.DataFrame) or not set(_COLUMNS) <= set(table.columns):
        raise InputError(f"give the table that kvsim.curve returns, with its columns {', '.join(_COLUMNS)}")
    needs = None if (table["capacity_blocks"] > 0).any() else "a capacity above 0"
    question = table.select(_COLUMNS).to_dicts()
    file = None if path is None else claim_file(path, "curve", question, overwrite=overwrite)
    return Chart("curve", "", (table,), needs).draw(file)
