"""Finds out what kind of measurements a path holds, and reads them."""

import json
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kvsim._errors import InputError
from kvsim._files import read_text
from kvsim.validation._csv_points import parse_csv_points
from kvsim.validation._exports import AIPERF_SUMMARY, aiperf_csv_point, is_aiperf_csv, json_point
from kvsim.validation._point import Point

SHIPPED = "inferencex"
FIXED_LENGTH = "fixed-length"
SHIPPED_PATHS = {name: Path(__file__).parent / "data" / f"{name}.csv" for name in (SHIPPED, FIXED_LENGTH)}
SHIPPED_PATH = SHIPPED_PATHS[SHIPPED]
CREDIT = (
    "Measurements by SemiAnalysis InferenceX and its contributors, NVIDIA, "
    "and zetxqx/thunderagent-original-verification."
)

Source = str | os.PathLike[str]
Sources = Source | Sequence[Source]


@cache
def shipped_points(name: str = SHIPPED) -> tuple[Point, ...]:
    return tuple(parse_csv_points(read_text(SHIPPED_PATHS[name]), name))


def read_points(sources: Sources, *, skip_bad: bool = False) -> list[Point]:
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    return [point for source in sources for point in _read(source, skip_bad)]


def _read(source: Source, skip_bad: bool) -> Sequence[Point]:
    if isinstance(source, str) and source in SHIPPED_PATHS:
        return shipped_points(source)
    path = Path(source)
    if path.is_dir():
        return [point for file in _result_files(path) for point in _read(file, skip_bad)]
    if not path.exists():
        raise InputError(
            f"{path}: no such file. Give a CSV of points, a run's result file, `{SHIPPED}` or `{FIXED_LENGTH}`."
        )
    if ".jsonl" in path.suffixes:
        raise InputError(f"{path}: holds single requests. Give the {AIPERF_SUMMARY}.json beside it.")
    text = read_text(path)
    if is_aiperf_csv(text):
        return [aiperf_csv_point(text, path)]
    if not text.lstrip().startswith(("{", "[")):
        return parse_csv_points(text, str(path), skip_bad=skip_bad)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Is the file cut short?") from None
    runs = document if isinstance(document, list) and document else [document]
    return [json_point(run, path) for run in runs]


def _result_files(folder: Path) -> list[Path]:
    """A folder is one aiperf run, a set of those, or a set of aggregates."""
    for pattern in (f"{AIPERF_SUMMARY}.json", f"{AIPERF_SUMMARY}.csv", f"*/{AIPERF_SUMMARY}.json", "*.json"):
        if files := sorted(folder.glob(pattern)):
            return files
    raise InputError(f"{folder}: holds no {AIPERF_SUMMARY}.json and no aggregate JSON. Name the file itself.")
