"""Results as data for other programs: polars tables, Parquet, JSON, CSV and JUnit XML."""

import os
import re
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import polars as pl
import polars.selectors as cs

from kvsim.report.text.check import describe_drift
from kvsim.simulation.metrics import METRICS
from kvsim.studies.check import CheckRecord
from kvsim.util.fields import to_json
from kvsim.util.files import write_atomically
from kvsim.util.units import Size

_LISTS_OF_TEXT = ("warnings", "skipped")

# A spreadsheet runs a cell that starts like this. A leading apostrophe makes it text.
_FORMULA = r"^([\t\r]|\s*[=+\-@])"


_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def metrics_frame(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, values: list[Any]) -> pl.Series:
    if name in _LISTS_OF_TEXT:
        return pl.Series(name, ["\n".join(texts or ()) or None for texts in values], pl.String)
    if name == "settings" and (keys := dict.fromkeys(key for table in values for key in table or ())):
        members = pl.DataFrame([_column(key, [(table or {}).get(key) for table in values]) for key in keys])
        has_table = pl.Series([table is not None for table in values])
        return members.select(pl.when(has_table).then(pl.struct(pl.all())).alias(name)).to_series()
    kinds = {int if isinstance(value, Size) else type(value) for value in values if value is not None}
    if not kinds:
        dtype: Any = METRICS[name].unit.dtype if name in METRICS else float
        return pl.Series(name, values, dtype)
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


def write_csv(table: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    """Safe to open in a spreadsheet."""
    table = table.with_columns(cs.struct().struct.json_encode())
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    safe = table.with_columns(text.str.replace(_FORMULA, "'$1"))
    safe = safe.rename(lambda name: re.sub(_FORMULA, r"'\1", name))
    write_atomically(path, safe.write_csv())


def junit_xml(check: CheckRecord) -> str:
    """A test case for each point, which CI servers display."""
    counts = {
        "tests": str(len(check.points)),
        "failures": str(len(check.failed)),
        "errors": "0",
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name="kvsim check")
    for point in check.points:
        case = SubElement(suite, "testcase", classname=point.cell.name, name=str(point.cell))
        if lines := [*point.faults, *map(describe_drift, point.drifts)]:
            SubElement(case, "failure", message=lines[0]).text = "\n".join([*lines, *point.changes])
    indent(root)
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n{_NOT_XML.sub("?", tostring(root, encoding="unicode"))}\n'
    )
