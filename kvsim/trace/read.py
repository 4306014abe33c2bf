"""Detects the format of some files or a table, reads them, and compiles the trace."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kvsim.trace.columns import in_order_of_appearance
from kvsim.trace.formats import FORMATS
from kvsim.trace.formats.agent_logs import assume_reuse
from kvsim.trace.formats.base import Arranged, Columns, Format, join, take
from kvsim.trace.formats.block_size import settle_block_size
from kvsim.trace.formats.fields import BY_FOLDED_NAME, INPUT, folded
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.json import JsonReader
from kvsim.trace.io.look_ahead import FIRST_REQUESTS, expected_requests, listed_requests
from kvsim.trace.io.streams import Stream, open_streams
from kvsim.trace.io.token_batch import ABSENT, BadValues, Field, Keys, TokenBatch
from kvsim.trace.trace import STAND_IN_MODEL, Origin, Requests, Trace, assemble_trace
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.scan.state import Kind

if TYPE_CHECKING:
    from kvsim.trace.formats.csv import Header

_JOINED_ROWS = 2**22  # a column this long goes back to the system once it is freed, and shorter ones do not
_INVISIBLE = re.compile(r"[\s\u200b\ufeff]")
_RESULT_LOG_KEYS = ("metadata", "x_request_id")  # of aiperf's result logs, which are refused by name


def known_keys() -> Keys:
    id_keys = (key for each in FORMATS.values() for key in each.id_keys)
    others = (*(key for each in FORMATS.values() for key in each.keys), *_RESULT_LOG_KEYS)
    return Keys(id_keys, others, lambda name: BY_FOLDED_NAME.get(folded(name), name))


def read_files(files: list[Path], name: str, source: str, block_size: int | None, skip_bad: bool) -> Trace:
    """`source` is what messages call the files together."""
    context = ReadContext(source, block_size, skip_bad, known_keys())
    return _compile(_file_batches(files, context), files, name, context)


def read_table(table: Any, block_size: int | None, skip_bad: bool) -> Trace:
    from kvsim.trace.io.arrow import table_batches

    context = ReadContext("table", block_size, skip_bad, known_keys(), files=["table"], container="table")
    return _compile(table_batches(table, context), [], "table", context)


def _csv_header(stream: Stream) -> "Header | None":
    if stream.ascii_head().lstrip(" \t\r\n?").startswith(("{", "[")):
        return None
    from kvsim.trace.formats.csv import find_header

    return find_header(stream)


def _file_batches(files: list[Path], context: ReadContext) -> Iterator[TokenBatch]:
    json_reader = JsonReader(context)
    for stream in open_streams(files):
        header = None if stream.is_parquet else _csv_header(stream)
        container = "Parquet" if stream.is_parquet else "CSV" if header else "JSON"
        if context.files and container != context.container:
            both = " and ".join(sorted((container, context.container)))
            raise InputError(
                f"{context.source}: holds both {both} ({context.files[0]}, {stream.name}). "
                "Give one file, or a folder with one kind."
            )
        context.files.append(stream.name)
        context.container = container
        if stream.is_parquet:
            from kvsim.trace.io.arrow import parquet_batches

            yield from parquet_batches(stream, context)
        elif header:
            from kvsim.trace.formats.csv import csv_batches

            yield from csv_batches(stream, header, context)
        else:
            yield from json_reader.read(stream.utf8_chunks())
    yield from json_reader.rest()


def _detect(records: Field, context: ReadContext) -> Format:
    if context.container == "CSV":
        from kvsim.trace.formats.csv import CSV

        return CSV
    unclaimed, claims = np.ones(len(records), bool), []
    for candidate in FORMATS.values():
        claimed = candidate.recognise(records) & unclaimed
        unclaimed &= ~claimed
        claims.append(claimed.sum())
    if max(claims):
        return [*FORMATS.values()][int(np.argmax(claims))]
    place = context.place(records.column("file")[0], records.column("line")[0])
    if records["metadata"].only(Kind.OBJECT)["x_request_id"].given.any():
        raise InputError(
            f"{place}: this is an aiperf result log, which has no hash ids. Give the trace that it replayed."
        )
    raise InputError(
        f'{place}: is not a trace that kvsim knows. Give WEKA sessions (with "requests"), requests (with '
        '"input_length" and "hash_ids", or "prompt_token_ids"), a CSV of lengths, a Dynamo request trace, '
        "OpenTelemetry spans, TraceLab rounds, or the logs of Claude Code or Codex."
    )


def _read_batch(batch: TokenBatch, form: Format, context: ReadContext) -> Columns:
    records = batch.records()
    for other in FORMATS.values() if form.is_log else ():
        if other.is_log and other is not form and (strays := records.take(other.recognise(records))):
            place = context.place(strays.column("file")[0], strays.column("line")[0])
            raise InputError(
                f"{place}: is a {other.name} log among {form.name} logs. Give each kind by itself."
            )
    while True:
        try:
            columns = form.read(records, context)
        except BadValues as bad:
            spoilt = np.isin(records.places, batch.record_of(bad.places))
            first = batch.values[bad.places[0]]
            context.drop(int(spoilt.sum()), f"{context.place(first['file'], first['line'])}: {bad}")
            records = records.take(~spoilt)
        else:
            context.records += len(records)
            return columns


def _no_requests(form: Format | None, context: ReadContext) -> InputError:
    if context.skipped:
        return InputError(f"{context.first_fault}. No request is left once the broken records are dropped.")
    if not context.files:
        return InputError(f"{context.source}: holds no .json, .jsonl, .parquet or .csv file. Check the path.")
    if form and form.lack:
        return InputError(f"{context.source}: has no requests, since {form.lack}.")
    return InputError(f"{context.place(0, 1)}: the trace is empty: it has no requests. Check the path.")


def _count(part: Columns, files: list[Path], context: ReadContext) -> None:
    before, rows = context.requests, len(part["file"])
    context.expect(rows)
    context.requests += rows
    if before < FIRST_REQUESTS <= context.requests:
        place = int(part["file"][-1]), int(part["line"][-1])
        total = expected_requests(files, context.requests, *place, limits.MAX_TRACE_REQUESTS)
        key = next(filter(context.field_names.__contains__, INPUT), None)
        if key and context.container == "JSON" and place[1] == 1:
            total = listed_requests(files, key, limits.MAX_TRACE_REQUESTS)
        context.expect(total - context.requests)


def _unify_models(columns: Columns, context: ReadContext) -> None:
    """Names that differ only in letter case, spaces or Unicode form are one model."""
    codes, which = np.unique(columns["model"], return_inverse=True)
    first: dict[str, int] = {}
    unified = codes.copy()
    for at in np.flatnonzero(codes != ABSENT):
        name = unicodedata.normalize("NFKC", context.labels.texts[codes[at]]).casefold()
        unified[at] = first.setdefault(_INVISIBLE.sub("", name), codes[at])
    context.note_count(
        "names taken for another model's, from which they differ only in letter case, spaces or Unicode form",
        (unified != codes).sum(),
    )
    columns["model"] = unified[which]


def _gather(batches: Iterable[TokenBatch], files: list[Path], context: ReadContext) -> tuple[Format, Columns]:
    """The rows of all batches, by file name: an archive then gives what its folder does."""
    form, joined, parts, rows = None, [], [], 0
    for batch in batches:
        form = form or _detect(batch.records(), context)
        parts.append(_read_batch(batch, form, context))
        _count(parts[-1], files, context)
        rows += len(parts[-1]["file"])
        if rows >= _JOINED_ROWS:
            joined.append(join(parts))
            parts, rows = [], 0
    if form is None or not context.requests:
        raise _no_requests(form, context)
    for file in () if form.is_log else context.empty_files:
        context.drop(1, f"{context.place(file, 1)}: the file is empty")
    columns = join(joined + parts)
    if context.files != sorted(context.files):
        rank = np.argsort(np.argsort(context.files, kind="stable"))
        columns = take(columns, np.argsort(rank[columns["file"]], kind="stable"))
    return form, columns


def _compile(batches: Iterable[TokenBatch], files: list[Path], name: str, context: ReadContext) -> Trace:
    form, columns = _gather(batches, files, context)
    if "model" in columns:
        _unify_models(columns, context)
    arranged = form.arrange(columns, context)
    if not len(arranged.columns["file"]):
        raise _no_requests(form, context)
    assume_reuse(arranged, context)
    return _assemble(arranged, form, name, context)


def _assemble(arranged: Arranged, form: Format, name: str, context: ReadContext) -> Trace:
    columns = arranged.columns
    tokens, listed = columns["input_tokens"], columns["listed_blocks"]
    block_size = settle_block_size(columns, form.usual_block_size, context)
    context.note_count(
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
        skipped_records=context.skipped,
        notes=context.all_notes(),
    )
    model_names = [context.labels.texts[code] for code in models[first_rows] if code != ABSENT]
    return assemble_trace(
        name,
        block_size,
        requests,
        context.tree.chains(columns["node"], columns["offset"], listed, hashed_tokens, block_size),
        groups=arranged.groups,
        sessions=arranged.sessions,
        global_ids=arranged.global_ids,
        stand_in=any(text.startswith(STAND_IN_MODEL) for text in model_names),
        origin=origin,
    )
