"""`kvsim.curve_figure`. A curve is a plain table, so it has no `figure` method of its own."""

import os
from typing import TYPE_CHECKING

import polars as pl

from kvsim._errors import InputError
from kvsim.report._page import Chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("capacity_blocks", "hit_rate", "ceiling_hit_rate", "block_size", "stand_in")


def curve_figure(table: pl.DataFrame, path: str | os.PathLike[str] | None = None) -> "Figure":
    """Draw what `kvsim.curve` returned. With a `path`, also save the figure as .png, .svg or .pdf."""
    if not isinstance(table, pl.DataFrame) or not set(_COLUMNS) <= set(table.columns):
        raise InputError(f"give the table that kvsim.curve returns, with its columns {', '.join(_COLUMNS)}")
    needs = None if (table["capacity_blocks"] > 0).any() else "a capacity above 0"
    return Chart("curve", "", (table,), needs).draw(path)
