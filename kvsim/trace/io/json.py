"""Feeds JSON text to the compiled scanner, and gathers its output into batches of whole records."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import VALUE, Keys, TokenBatch
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.util.files import decode_text
from kvsim_kernels.jit import Table, assign
from kvsim_kernels.scan.scan import index_keys, scan
from kvsim_kernels.scan.state import (
    MAX_TOKEN_BYTES,
    NO_KEY,
    Cursor,
    Expect,
    IdRun,
    Kind,
    Level,
    Scanner,
    Status,
    Token,
    Value,
)

ROOM = 2**18
"""Values, and runs, that one call of the scanner may write."""
BATCH_SIZE = 2**18
"""A batch is handed on once its whole records have this many values and runs."""

_SAMPLE_BYTES = 2**20
_EXPECTED = {
    Expect.VALUE: "a value",
    Expect.VALUE_OR_CLOSE: "a value",
    Expect.KEY: "a key in double quotes",
    Expect.KEY_OR_CLOSE: "a key in double quotes",
    Expect.COLON: "a colon",
    Expect.COMMA_OR_CLOSE: "a comma or the matching bracket",
}
_FAULTS = {
    Status.NEEDS_BYTES: "the file ends too soon, so it may be truncated",
    Status.BAD_STRING: "a string is cut short, or has a bad escape or a control character",
    Status.BAD_NUMBER: "a number is malformed",
    Status.TOO_DEEP: f"lists and objects nest beyond the limit of {limits.MAX_NESTING} levels",
}


def _new_scanner(keys: Keys) -> Scanner:
    names = [name.encode() for name in keys.codes]
    key_digests, key_slots = np.zeros(1 + len(names), np.int64), np.full(512, NO_KEY)
    index_keys(
        np.frombuffer(b"".join(names), np.uint8), np.cumsum([0, *map(len, names)]), key_digests, key_slots
    )
    return Scanner(
        data=np.zeros(1, np.uint8),
        key_digests=key_digests,
        key_slots=key_slots,
        levels=Table(Level, limits.MAX_NESTING),
        values=Table(Value, ROOM),
        runs=Table(IdRun, ROOM),
        open_run=IdRun(),
        token=Token(),
        cursor=Cursor(id_keys=len(keys.id_keys), max_record_bytes=limits.MAX_RECORD_BYTES),
    )


class JsonReader:
    """Reads file after file. A batch may hold records of several, so call `rest` after the last."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._scanner = _new_scanner(context.keys)
        self._cursor = self._scanner.cursor
        self._values = [np.empty(0, VALUE)]
        self._runs = {"first_id": [np.empty(0, np.int64)], "length": [np.empty(0, np.int64)]}
        self._values_handed = self._runs_handed = 0
        self._label_of_digest: dict[int, int] = {}

    def read(self, chunks: Iterable[bytes]) -> Iterator[TokenBatch]:
        """Scan the UTF-8 text of the latest of `context.files`."""
        cursor = self._cursor
        assign(cursor, at=0, stop=0, line=1, line_start=0, record_end=0, may_open_list=True)
        self._restart(Expect.VALUE)
        last = b"\n"
        for number, chunk in enumerate(chunks):
            if not number and len(self._context.files) == 1:
                self._context.first_json = chunk[:_SAMPLE_BYTES]
            yield from self._feed(chunk)
            last = chunk[-1:] or last
        # A final line feed ends any number or word, and spoils any open string.
        if last != b"\n":
            yield from self._feed(b"\n", at_end=True)
        while cursor.depth:
            self._recover(Status.NEEDS_BYTES)
            yield from self._feed(b"")
        if cursor.may_open_list:
            self._context.empty_files.append(len(self._context.files) - 1)

    def rest(self) -> Iterator[TokenBatch]:
        if self._cursor.values_whole > self._values_handed:
            yield self._hand_over()

    def _feed(self, chunk: bytes, *, at_end: bool = False) -> Iterator[TokenBatch]:
        cursor = self._cursor
        self._refill(chunk)
        while True:
            status = Status(scan(self._scanner))
            self._drain()
            self._check_limits(status)
            if (
                cursor.values_whole - self._values_handed + cursor.runs_whole - self._runs_handed
                >= BATCH_SIZE
            ):
                yield self._hand_over()
            if status == Status.NEEDS_BYTES:
                return
            if status != Status.NEEDS_ROOM:
                cut_short = at_end and status == Status.BAD_STRING
                self._recover(Status.NEEDS_BYTES if cut_short else status)

    def _refill(self, chunk: bytes) -> None:
        """Drop the bytes that are done with, and append `chunk`."""
        scanner, cursor = self._scanner, self._cursor
        if cursor.stop - cursor.at > 2 * MAX_TOKEN_BYTES:
            self._shorten_open_string()
        may_go_back = self._context.skip_bad and cursor.inner_record >= 0 and not cursor.record_depth
        done = cursor.inner_record if may_go_back else cursor.at
        kept = scanner.data[done : cursor.stop]
        stop = len(kept) + len(chunk)
        if stop >= len(scanner.data):
            scanner.data = np.empty(stop + 1 + len(kept), np.uint8)
            scanner.data[: len(kept)] = kept
        elif done:
            scanner.data[: len(kept)] = kept
        scanner.data[len(kept) : stop] = np.frombuffer(chunk, np.uint8)
        scanner.data[stop] = 0
        cursor.stop = stop
        cursor.at -= done
        cursor.line_start -= done
        cursor.record_end -= done
        cursor.inner_record -= done

    def _shorten_open_string(self) -> None:
        """Swap the part that has been checked for filler that is just too long to keep."""
        data, cursor = self._scanner.data, self._cursor
        shorter = b'"' + b"x" * MAX_TOKEN_BYTES + data[self._scanner.token.stop : cursor.stop].tobytes()
        data[cursor.at : cursor.at + len(shorter)] = np.frombuffer(shorter, np.uint8)
        removed = cursor.stop - cursor.at - len(shorter)
        cursor.stop -= removed
        cursor.line_start -= removed
        cursor.record_end -= removed

    def _drain(self) -> None:
        """Take what the scanner wrote, while the bytes that it points to are still there."""
        scanner, cursor = self._scanner, self._cursor
        if cursor.runs > cursor.runs_taken:
            for name, pieces in self._runs.items():
                pieces.append(scanner.runs.array[name][: cursor.runs - cursor.runs_taken].copy())
        if cursor.values > cursor.values_taken:
            self._values.append(self._convert(scanner.values.array[: cursor.values - cursor.values_taken]))
        cursor.values_taken, cursor.runs_taken = cursor.values, cursor.runs

    def _convert(self, written: NDArray[Any]) -> NDArray[Any]:
        values = np.empty(len(written), VALUE)
        for name in ("kind", "key", "line", "number"):
            values[name] = written[name]
        values["file"] = len(self._context.files) - 1
        values["parent"] = np.where(written["parent"] < 0, -1, written["parent"] - self._values_handed)
        kinds, numbers = values["kind"], values["number"]
        lists, texts = kinds == Kind.IDS, np.flatnonzero(kinds == Kind.TEXT)
        numbers[lists] = written["digest"][lists] - self._runs_handed
        digests, known, labels = (
            written["digest"][texts].tolist(),
            self._label_of_digest,
            self._context.labels,
        )
        if new := sorted(set(digests).difference(known)):
            first = dict(zip(reversed(digests), texts[::-1].tolist(), strict=True))
            listed = b"[%b]" % b",".join(self._tokens(written[[first[hashed] for hashed in new]]))
            names = json.loads(decode_text(listed, self._context.files[-1]))
            known.update(zip(new, map(labels.code, names), strict=True))
        numbers[texts] = [known[hashed] for hashed in digests]
        if len(long := np.flatnonzero(kinds == Kind.DIGITS)):
            tokens = self._tokens(written[long])
            # A long whole number may be a name, so it stays text, which also serves as a number.
            whole = [token.lstrip(b"-").isdigit() for token in tokens]
            kinds[long] = np.where(whole, Kind.TEXT, Kind.NUMBER)
            numbers[long] = [
                labels.code(token.decode()) if is_whole else float(token)
                for token, is_whole in zip(tokens, whole, strict=True)
            ]
        return values

    def _tokens(self, written: NDArray[Any]) -> list[bytes]:
        data = self._scanner.data.data
        return [bytes(data[start:stop]) for start, stop in written[["start", "stop"]].tolist()]

    def _hand_over(self) -> TokenBatch:
        cursor = self._cursor
        runs = cursor.runs_whole - self._runs_handed
        values = _take_front(self._values, cursor.values_whole - self._values_handed)
        first_id, length = (_take_front(pieces, runs) for pieces in self._runs.values())
        (rest,) = self._values
        rest["parent"][rest["parent"] >= 0] -= len(values)
        rest["number"][rest["kind"] == Kind.IDS] -= runs
        self._values_handed, self._runs_handed = cursor.values_whole, cursor.runs_whole
        return TokenBatch.of(values, first_id, length, self._context.labels, self._context.keys)

    def _place(self, line: int) -> str:
        return self._context.place(-1, line)

    def _check_limits(self, status: Status) -> None:
        cursor = self._cursor
        if status == Status.TOO_LONG or cursor.at - cursor.record_end > limits.MAX_RECORD_BYTES:
            limit = f"{limits.MAX_RECORD_BYTES >> 20} MiB"
        elif cursor.values - cursor.values_whole + cursor.runs - cursor.runs_whole > limits.MAX_RECORD_VALUES:
            limit = f"{limits.MAX_RECORD_VALUES:,} values"
        else:
            return
        line = cursor.record_line if cursor.values > cursor.values_whole else cursor.line
        raise InputError(f"{self._place(line)}: a record is over the limit of {limit}. Split it.")

    def _describe(self, status: Status) -> str:
        cursor = self._cursor
        fault = _FAULTS.get(status)
        if fault is None:
            byte = int(self._scanner.data[cursor.at])
            found = repr(chr(byte)) if 32 < byte < 127 else f"byte {byte:#04x}"
            between = cursor.depth == cursor.record_depth and cursor.expect != Expect.COMMA_OR_CLOSE
            expected = "a JSON object" if between else _EXPECTED[Expect(cursor.expect)]
            fault = f"expected {expected} at column {cursor.at - cursor.line_start + 1}, but found {found}"
            if cursor.may_open_list:
                fault += " (a trace is JSON, Parquet, or CSV with a column such as input_tokens)"
        start = cursor.record_line if cursor.depth > cursor.record_depth else cursor.line
        if status == Status.NEEDS_BYTES:
            return f"{self._place(min(start, cursor.line - (cursor.at == cursor.line_start)))}: {fault}"
        if start == cursor.line:
            return f"{self._place(start)}: {fault}"
        return f"{self._place(start)}: the record that starts here is cut short or broken (line {cursor.line}: {fault})"

    def _recover(self, status: Status) -> None:
        """Stop at a fault, or drop its record and find the next."""
        cursor = self._cursor
        if cursor.record_depth:
            raise InputError(
                f"{self._describe(status)}. Mend it: --skip-bad cannot go on inside a list of records."
            )
        self._context.drop(1, self._describe(status))
        _truncate(self._values, cursor.values - cursor.values_whole)
        for pieces in self._runs.values():
            _truncate(pieces, cursor.runs - cursor.runs_whole)
        cursor.values = cursor.values_taken = cursor.values_whole
        cursor.runs = cursor.runs_taken = cursor.runs_whole
        one_line = cursor.depth == 0 or cursor.record_line == cursor.line
        if cursor.inner_record >= 0:
            # A line that was cut short took the next line for a value.
            assign(
                cursor, at=cursor.inner_record, line_start=cursor.inner_record, line=cursor.inner_record_line
            )
        assign(cursor, record_end=cursor.at, may_open_list=False)
        self._restart(Expect.NEXT_LINE if one_line else Expect.NEXT_RECORD)

    def _restart(self, expect: Expect) -> None:
        assign(self._cursor, expect=expect, depth=0, record_depth=0, key=NO_KEY, inner_record=-1)
        self._scanner.open_run.length = 0


def _take_front(pieces: list[NDArray[Any]], count: int) -> NDArray[Any]:
    """Remove the first `count` items, and leave the rest as one piece."""
    joined = np.concatenate(pieces)
    pieces[:] = [joined[count:].copy()]
    return joined[:count]


def _truncate(pieces: list[NDArray[Any]], surplus: int) -> None:
    while surplus > len(pieces[-1]):
        surplus -= len(pieces.pop())
    pieces[-1] = pieces[-1][: len(pieces[-1]) - surplus]
