"""CSV that is safe to open in a spreadsheet."""

import os
import re

import polars as pl

from kvsim.util.files import write_atomically

# A spreadsheet runs a cell that starts like this. A leading apostrophe makes it text.
_FORMULA = r"^([\t\r]|\s*[=+\-@])"


def write_csv(table: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    safe = table.with_columns(text.str.replace(_FORMULA, "'$1"))
    safe = safe.rename(lambda name: re.sub(_FORMULA, r"'\1", name))
    write_atomically(path, safe.write_csv())
