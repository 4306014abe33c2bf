"""Finds out what kind of measurements a path holds, and reads them."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError, located
from kvsim.util.files import read_text
from kvsim.validation.points import aggregate, aiperf, bench_serving, prometheus, table
from kvsim.validation.points.base import Entry, Point, Reader
from kvsim.validation.points.results import AIPERF_SUMMARY

# The first that recognises an entry reads it. A table takes any text, so it stands last.
READERS = {
    "inferencex-aggregate": aggregate.READER,
    "aiperf-json": aiperf.JSON_READER,
    "aiperf-csv": aiperf.CSV_READER,
    "bench-serving": bench_serving.READER,
    "prometheus": prometheus.READER,
    "table": table.READER,
}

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
    return tuple(table.parse_csv_points(read_text(SHIPPED_PATHS[name]), name))


def read_points(sources: Sources, *, skip_bad: bool = False) -> list[Point]:
    """In the order of the sources. Points that take several files come last."""
    points: list[Point] = []
    parts: dict[Reader, list[Any]] = {}
    for source in listed(sources):
        if isinstance(source, str) and source in SHIPPED_PATHS:
            points += shipped_points(source)
            continue
        for path in _files(Path(source).expanduser()):
            points += _read_file(path, skip_bad, parts)
    for reader, found in parts.items():
        points += reader.join(found) if reader.join else ()
    return points


def _read_file(path: Path, skip_bad: bool, parts: dict[Reader, list[Any]]) -> list[Point]:
    """Its whole points. It adds to `parts` what is only a part of one."""
    entries, points = _entries(path, skip_bad), list[Point]()
    for entry in entries:
        reader = _reader_of(entry)
        # A reader of text names the file itself, with the line.
        with nullcontext() if entry.text else located(path):
            (parts.setdefault(reader, []) if reader.join else points).extend(reader.read(entry))
    if len(entries) == 1:
        return points
    return [replace(run, id=f"{run.id}-{at}", place=f"{path}, run {at}") for at, run in enumerate(points, 1)]


def listed(sources: Sources) -> list[Source]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def _entries(path: Path, skip_bad: bool) -> list[Entry]:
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
        return [
            Entry(path, document=each if isinstance(each, Mapping) else {}) for each in _documents(text, path)
        ]
    return [Entry(path, text, skip_bad=skip_bad)]


def _documents(text: str, path: Path) -> Iterator[object]:
    """The benchmark tools append each run to the file, as a document of its own."""
    end, decoder = 0, json.JSONDecoder()
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: is not valid JSON ({error}). Is the file cut short?") from None
        yield from document if isinstance(document, list) and document else [document]


def _reader_of(entry: Entry) -> Reader:
    for reader in READERS.values():
        if reader.recognises(entry):
            return reader
    raise InputError(
        f"{entry.path}: is not a result of `vllm bench serve` or SGLang's `bench_serving`, an InferenceX aggregate, "
        f"or aiperf's {AIPERF_SUMMARY}.json. Requests and traces go in --trace."
    )


def _files(path: Path) -> list[Path]:
    return [file for each in _result_files(path) for file in _files(each)] if path.is_dir() else [path]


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
