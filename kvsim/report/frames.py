"""Rows of metrics as polars tables, and tables as files."""

import os
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import polars as pl

from kvsim.report.csv import write_csv
from kvsim.util.files import write_atomically
from kvsim.util.json import to_json

_EMPTY_TYPES = {"error": pl.String, "concurrency": pl.Int64, "tier_pays": pl.Boolean}
_WARNINGS = "warnings"


def metrics_frame(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, values: list[Any]) -> pl.Series:
    if name == _WARNINGS:
        return pl.Series(name, ["\n".join(texts or ()) or None for texts in values], pl.String)
    kinds = {type(value) for value in values if value is not None}
    if not kinds:
        return pl.Series(name, values, _EMPTY_TYPES.get(name, pl.Float64))
    if kinds == {int, float}:
        return pl.Series(name, values, pl.Float64)
    if kinds in ({int}, {float}, {bool}):
        return pl.Series(name, values)
    # A varied setting can mix kinds, as 64 and "2x" do, or be a list.
    return pl.Series(
        name, [v if v is None or isinstance(v, str) else to_json(v, indent=None) for v in values]
    )


def write_table(table: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    """In the format that the suffix names: .csv, .json, .jsonl, or else Parquet."""
    suffix = Path(path).suffix.lower()
    if suffix == ".csv":
        write_csv(table, path)
    elif suffix in (".json", ".jsonl"):
        write_atomically(path, table.write_json() if suffix == ".json" else table.write_ndjson())
    else:
        # Python writes the bytes, since polars reports a full disk as an error of its own.
        table.write_parquet(buffer := BytesIO())
        write_atomically(path, buffer.getvalue())
