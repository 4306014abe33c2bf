"""Finds out what kind of measurements a path holds, and reads them."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from kvsim.util.errors import InputError
from kvsim.util.files import read_text
from kvsim.validation.points.aiperf import aiperf_csv_point, is_aiperf_csv
from kvsim.validation.points.csv import parse_csv_points
from kvsim.validation.points.exports import json_point
from kvsim.validation.points.point import Point
from kvsim.validation.points.run import AIPERF_SUMMARY
from kvsim.validation.points.scrapes import Scrape, is_scrape, parse_scrape, scrape_point

SHIPPED = "inferencex"
FIXED_LENGTH = "fixed-length"
SHIPPED_PATHS = {name: Path(__file__).parents[1] / "data" / f"{name}.csv" for name in (SHIPPED, FIXED_LENGTH)}
CREDIT = (
    "Measurements by SemiAnalysis InferenceX and its contributors, NVIDIA, "
    "and zetxqx/thunderagent-original-verification."
)
_NOT_SPACE = re.compile(r"\S")

Source = str | os.PathLike[str]
Sources = Source | Sequence[Source]


@cache
def shipped_points(name: str = SHIPPED) -> tuple[Point, ...]:
    return tuple(parse_csv_points(read_text(SHIPPED_PATHS[name]), name))


def read_points(sources: Sources, *, skip_bad: bool = False) -> list[Point]:
    found = [each for source in listed(sources) for each in _read(source, skip_bad)]
    scrapes = [each for each in found if isinstance(each, Scrape)]
    if len(scrapes) % 2:
        raise InputError(
            f"{scrapes[-1].path}: one scrape holds only totals since the server started. "
            "Give two, from before and after the run."
        )
    points = [each for each in found if isinstance(each, Point)]
    return points + [scrape_point(*pair) for pair in zip(scrapes[::2], scrapes[1::2], strict=True)]


def listed(sources: Sources) -> list[Source]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def _read(source: Source, skip_bad: bool) -> Sequence[Point | Scrape]:
    if isinstance(source, str) and source in SHIPPED_PATHS:
        return shipped_points(source)
    path = Path(source).expanduser()
    if path.is_dir():
        return [point for file in _result_files(path) for point in _read(file, skip_bad)]
    if not path.exists():
        raise InputError(
            f"{path}: no such file. Give a CSV of points, a run's result file, `{SHIPPED}` or `{FIXED_LENGTH}`."
        )
    if path.name.startswith("profile_export.jsonl"):
        raise InputError(f"{path}: holds single requests. Give the {AIPERF_SUMMARY}.json beside it.")
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path}: is empty. Save it again.")
    if text.lstrip().startswith(("{", "[")) or {".json", ".jsonl"} & set(path.suffixes[-2:]):
        return _json_points(text, path)
    if is_aiperf_csv(text):
        return [aiperf_csv_point(text, path)]
    if is_scrape(text):
        return [parse_scrape(text, path)]
    return parse_csv_points(text, str(path), skip_bad=skip_bad)


def _json_points(text: str, path: Path) -> list[Point]:
    """The benchmark tools append each run to the file, as a document of its own."""
    runs, end, decoder = [], 0, json.JSONDecoder()
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: is not valid JSON ({error}). Is the file cut short?") from None
        runs += [
            json_point(run, path)
            for run in (document if isinstance(document, list) and document else [document])
        ]
    if len(runs) == 1:
        return runs
    return [replace(run, id=f"{run.id}-{at}", place=f"{path}, run {at}") for at, run in enumerate(runs, 1)]


def _result_files(folder: Path) -> list[Path]:
    """A folder is one aiperf run, a set of those, or a set of other result files."""
    for pattern in (f"{AIPERF_SUMMARY}.json", f"{AIPERF_SUMMARY}.csv", f"*/{AIPERF_SUMMARY}.json", "*.json*"):
        # vLLM can write a second file for each run, in the format of PyTorch's dashboard.
        if files := sorted(
            file
            for file in folder.glob(pattern)
            if not file.name.endswith(".pytorch.json") and not file.name.startswith(".")
        ):
            return files
    raise InputError(
        f"{folder}: holds no {AIPERF_SUMMARY}.json and no other JSON result. Name the files themselves."
    )
