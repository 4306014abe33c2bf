"""Detects the format of some tapes, reads them, and compiles the trace."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kvsim.trace.formats.base import Arranged, Columns, Format, in_order_of_appearance, take
from kvsim.trace.formats.block_size import settle_block_size
from kvsim.trace.formats.calls import assume_reuse
from kvsim.trace.formats.claude_code import CLAUDE_CODE
from kvsim.trace.formats.codex import CODEX
from kvsim.trace.formats.dynamo import DYNAMO
from kvsim.trace.formats.mooncake import BAILIAN, CSV, MOONCAKE
from kvsim.trace.formats.weka import WEKA
from kvsim.trace.io.context import Reading
from kvsim.trace.io.json import JsonTapes
from kvsim.trace.io.streams import Stream, open_streams
from kvsim.trace.io.token_batch import ABSENT, BadValues, Field, Tape
from kvsim.trace.trace import STAND_IN_MODEL, Origin, Requests, Trace, assemble_trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.scan.state import Kind

if TYPE_CHECKING:
    from kvsim.trace.formats.csv import Header

_FORMATS = (
    WEKA,
    DYNAMO,
    CLAUDE_CODE,
    CODEX,
    BAILIAN,
    MOONCAKE,
)  # a record counts for the first that knows it
_PARQUET_MAGIC = b"PAR1"


def read_files(files: list[Path], name: str, reading: Reading) -> Trace:
    return _compile(_file_tapes(files, reading), name, reading)


def read_table(table: Any, name: str, reading: Reading) -> Trace:
    from kvsim.trace.io.arrow import table_tapes

    reading.files, reading.container = [reading.source], "table"
    return _compile(table_tapes(table, reading), name, reading)


def _csv_header(stream: Stream) -> "Header | None":
    if stream.ascii_head().lstrip(" \t\r\n?").startswith(("{", "[")):
        return None
    from kvsim.trace.formats.csv import find_header

    return find_header(stream)


def _file_tapes(files: list[Path], reading: Reading) -> Iterator[Tape]:
    json_tapes = JsonTapes(reading)
    for stream in open_streams(files):
        is_parquet = stream.head.startswith(_PARQUET_MAGIC)
        header = None if is_parquet else _csv_header(stream)
        container = "Parquet" if is_parquet else "CSV" if header else "JSON"
        if reading.files and container != reading.container:
            both = " and ".join(sorted((container, reading.container)))
            raise InputError(
                f"{reading.source}: holds both {both} ({reading.files[0]}, {stream.name}). "
                "Give one file, or a folder with one kind."
            )
        reading.files.append(stream.name)
        reading.container = container
        if is_parquet:
            from kvsim.trace.io.arrow import parquet_tapes

            yield from parquet_tapes(stream, reading)
        elif header:
            from kvsim.trace.formats.csv import csv_tapes

            yield from csv_tapes(stream, header, reading)
        else:
            yield from json_tapes.read(stream.utf8_chunks())
    yield from json_tapes.rest()


def _detect(records: Field, reading: Reading) -> Format:
    if reading.container == "CSV":
        return CSV
    unclaimed, claims = np.ones(len(records), bool), []
    for candidate in _FORMATS:
        claimed = candidate.recognise(records) & unclaimed
        unclaimed &= ~claimed
        claims.append(claimed.sum())
    if max(claims):
        return _FORMATS[int(np.argmax(claims))]
    place = reading.place(records.column("file")[0], records.column("line")[0])
    if records["metadata"].only(Kind.OBJECT)["x_request_id"].given.any():
        raise InputError(
            f"{place}: this is an aiperf result log, which has no hash ids. Give the trace that it replayed."
        )
    raise InputError(
        f'{place}: is not a trace that kvsim knows. Give WEKA sessions (with "requests"), Mooncake or Bailian '
        'requests (with "input_length" and "hash_ids"), a CSV of lengths, a Dynamo request trace, '
        "or the logs of Claude Code or Codex."
    )


def _read_tape(tape: Tape, form: Format, reading: Reading) -> Columns:
    records = tape.records()
    for other in _FORMATS if form.is_log else ():
        if other.is_log and other is not form and (strays := records.take(other.recognise(records))):
            place = reading.place(strays.column("file")[0], strays.column("line")[0])
            raise InputError(
                f"{place}: is a {other.name} log among {form.name} logs. Give each kind by itself."
            )
    while True:
        try:
            columns = form.read(records, reading)
        except BadValues as bad:
            spoilt = np.isin(records.places, tape.record_of(bad.places))
            first = tape.values[bad.places[0]]
            reading.drop(int(spoilt.sum()), f"{reading.place(first['file'], first['line'])}: {bad}")
            records = records.take(~spoilt)
        else:
            reading.records += len(records)
            return columns


def _no_requests(reading: Reading) -> InputError:
    if reading.skipped:
        return InputError(f"{reading.first_fault}. No request is left once the broken records are dropped.")
    if not reading.files:
        return InputError(f"{reading.source}: holds no .json, .jsonl, .parquet or .csv file. Check the path.")
    return InputError(f"{reading.place(0, 1)}: the trace is empty: it has no requests. Check the path.")


def _gather(tapes: Iterable[Tape], reading: Reading) -> tuple[Format, Columns]:
    """The rows of all tapes, by file name: an archive then gives what its folder does."""
    form, parts, rows = None, [], 0
    for tape in tapes:
        form = form or _detect(tape.records(), reading)
        parts.append(_read_tape(tape, form, reading))
        rows += len(parts[-1]["file"])
        if rows > limits.MAX_TRACE_REQUESTS:
            raise InputError(
                f"{reading.source}: is over the limit of {limits.MAX_TRACE_REQUESTS:,} requests. Use a part of it."
            )
    if form is None or not rows:
        raise _no_requests(reading)
    for file in () if form.is_log else reading.empty_files:
        reading.drop(1, f"{reading.place(file, 1)}: the file is empty")
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    if reading.files != sorted(reading.files):
        rank = np.argsort(np.argsort(reading.files, kind="stable"))
        columns = take(columns, np.argsort(rank[columns["file"]], kind="stable"))
    return form, columns


def _compile(tapes: Iterable[Tape], name: str, reading: Reading) -> Trace:
    form, columns = _gather(tapes, reading)
    arranged = form.arrange(columns, reading)
    if not len(arranged.columns["file"]):
        raise _no_requests(reading)
    if not form.is_log:
        assume_reuse(arranged, reading)
    return _assemble(arranged, form, name, reading)


def _assemble(arranged: Arranged, form: Format, name: str, reading: Reading) -> Trace:
    columns = arranged.columns
    tokens, listed = columns["input_tokens"], columns["listed_blocks"]
    block_size = settle_block_size(columns, form.usual_block_size, reading)
    reading.tally(
        "requests with no hash ids, which can never hit", ((listed == 0) & (tokens >= block_size)).sum()
    )
    hashable = tokens if form.hashes_partial_block else tokens // block_size * block_size
    hashed_tokens = np.minimum(listed * block_size, hashable)
    models = columns.get("model", np.full(len(tokens), ABSENT))
    model, first_rows = in_order_of_appearance(models)
    requests = Requests(
        start_s=columns["start_s"],
        api_time_s=columns.get("api_time_s", np.zeros(len(tokens))),
        input_tokens=tokens,
        output_tokens=columns["output_tokens"],
        listed_blocks=listed,
        model=model,
        outer=columns.get("outer", np.arange(len(tokens))),
        group=columns.get("group", np.full(len(tokens), -1)),
    )
    origin = Origin(
        form.name,
        think_time_s=columns.get("think_time_s", np.empty(0)),
        id_runs=columns.get("id_runs", np.empty(0, np.int64)),
        skipped_records=reading.skipped,
        notes=reading.all_notes(),
    )
    model_names = [reading.labels.texts[code] for code in models[first_rows] if code != ABSENT]
    return assemble_trace(
        name,
        block_size,
        requests,
        reading.tree.chains(columns["node"], columns["offset"], listed, hashed_tokens, block_size),
        groups=arranged.groups,
        sessions=arranged.sessions,
        global_ids=arranged.global_ids,
        stand_in=any(text.startswith(STAND_IN_MODEL) for text in model_names),
        origin=origin,
    )
