"""Turns Parquet files and tables into the batches that JSON gives, so every format reads from them too."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kvsim.trace.chains import IdRuns
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.streams import Stream
from kvsim.trace.io.token_batch import VALUE, TokenBatch
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Ints
from kvsim_kernels.scan.state import NO_KEY, Kind

_BATCH_VALUES = 2**21
_VALUE_BYTES = 8
_EXACT_FLOATS = 2**53
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())


def _numpy(array: Any) -> NDArray[Any]:
    return array.to_numpy(zero_copy_only=False)


def _plain(array: Any) -> Any:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


class _Builder:
    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._values: list[NDArray[Any]] = []
        self._runs = [IdRuns.of(np.empty(0, np.int64), np.empty(0, np.int64))]

    def batch(self) -> TokenBatch:
        first_id, length = (
            np.concatenate([getattr(r, name) for r in self._runs]) for name in ("first_id", "length")
        )
        return TokenBatch.of(
            np.concatenate(self._values), first_id, length, self._context.labels, self._context.keys
        )

    def add(self, array: Any, key: str, parents: Ints, rows: Ints) -> None:
        """Add one value for each parent. Nulls under a key are left out, since a table has to fill every cell."""
        array, keys = _plain(array), self._context.keys
        if array.null_count and key:
            given = _numpy(array.is_valid())
            array, parents, rows = array.drop_null(), parents[given], rows[given]
        values = np.zeros(len(array), VALUE)
        values["key"], values["parent"] = keys.codes.get(key, NO_KEY), parents
        values["file"], values["line"] = len(self._context.files) - 1, rows
        places = sum(map(len, self._values)) + np.arange(len(array))
        self._values.append(values)
        if pa.types.is_struct(array.type):
            values["kind"] = Kind.OBJECT
            for field, column in zip(array.type, array.flatten(), strict=True):
                if field.name in keys.codes:
                    self.add(column, field.name, places, rows)
        elif isinstance(array.type, _LISTS):
            counts = _numpy(pc.list_value_length(array).fill_null(0)).astype(np.int64)
            items = _plain(array.flatten())
            values["kind"] = Kind.IDS if key in keys.id_keys else Kind.LIST
            if key in keys.id_keys:
                values["number"], strays = self._add_ids(items, counts)
                owners = np.searchsorted(np.cumsum(counts), strays, side="right")
                items = items.take(strays) if len(strays) else items[:0]
            else:
                owners = np.repeat(np.arange(len(counts)), counts)
            self.add(items, "", places[owners], rows[owners])
        else:
            values["kind"], values["number"] = self._scalars(array)
        if array.null_count:
            values["kind"][_numpy(array.is_null())] = Kind.NULL

    def _add_ids(self, items: Any, counts: Ints) -> tuple[Ints, Ints]:
        """Gives each list's first run, and the items that are no ids."""
        sound = _numpy(items.is_valid())
        if pa.types.is_integer(items.type):
            ids = _numpy(items.fill_null(0)).astype(np.int64, copy=False)
        elif items.type in _TEXTS:
            ids = self._codes(items)
        elif pa.types.is_floating(items.type):
            numbers = _numpy(items)
            sound &= (abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)) & (
                numbers == np.floor(numbers)
            )
            ids = np.where(sound, numbers, 0).astype(np.int64)
        else:
            ids, sound = np.zeros(len(items), np.int64), np.zeros(len(items), bool)
        earlier = sum(len(runs.length) for runs in self._runs)
        self._runs.append(IdRuns.of(ids, counts))
        return earlier + self._runs[-1].first_run[:-1], np.flatnonzero(~sound)

    def _codes(self, array: Any) -> Ints:
        coded = array.cast(pa.large_string()).fill_null("").dictionary_encode()
        codes = [self._context.labels.code(text) for text in coded.dictionary.to_pylist()]
        return np.array(codes, np.int64)[_numpy(coded.indices)]

    def _scalars(self, array: Any) -> tuple[Any, Any]:
        kind = array.type
        if pa.types.is_boolean(kind):
            return np.where(_numpy(array.fill_null(False)), Kind.TRUE, Kind.FALSE), 0
        if pa.types.is_timestamp(kind):
            return Kind.TEXT, self._codes(array.cast(pa.timestamp(kind.unit)))
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            numbers = _numpy(array).astype(np.float64)
            if pa.types.is_floating(kind) or not (abs(numbers) >= _EXACT_FLOATS).any():
                return Kind.NUMBER, numbers
        elif not (kind in _TEXTS or pa.types.is_decimal(kind)):
            return Kind.OTHER, 0
        return Kind.TEXT, self._codes(array)


def _batches(record_batches: Iterable[Any], context: ReadContext) -> Iterator[TokenBatch]:
    rows = 0
    for record_batch in record_batches:
        if len(record_batch):
            builder, keys = _Builder(context), context.keys.of_columns(record_batch.schema.names)
            builder.add(
                record_batch.rename_columns(keys).to_struct_array(),
                "",
                np.full(len(record_batch), -1),
                rows + 1 + np.arange(len(record_batch)),
            )
            rows += len(record_batch)
            yield builder.batch()


def columns_batch(columns: Mapping[str, Sequence[Any]], lines: list[int], context: ReadContext) -> TokenBatch:
    builder = _Builder(context)
    builder.add(pa.record_batch(columns).to_struct_array(), "", np.full(len(lines), -1), np.array(lines))
    return builder.batch()


def _batch_rows(names: list[str]) -> int:
    """A row may be a whole session, with millions of ids."""
    return 4 if "requests" in names else 4096


@contextlib.contextmanager
def _parquet(stream: Stream) -> Iterator[Any]:
    try:
        yield pq.ParquetFile(stream.seekable())
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{stream.name}: is a truncated or damaged Parquet file ({reason}). Copy or download it again."
        ) from None


def parquet_rows(stream: Stream) -> int:
    with _parquet(stream) as file:
        return int(file.metadata.num_rows)


def _values_in_a_row(footer: Any, columns: list[str], stream: Stream, context: ReadContext) -> int:
    """The mean of the fullest row group. The footer also shows a file that is over a limit, before it is read."""
    context.expect(footer.num_rows)
    values: Counter[str] = Counter()
    most = 1
    for group in map(footer.row_group, range(footer.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        own = {each.path_in_schema: each.num_values for each in chunks}
        own = {path: count for path, count in own.items() if path.partition(".")[0] in columns}
        values.update(own)
        most = max(most, sum(own.values()) // max(group.num_rows, 1))
    context.expect(max((count for path, count in values.items() if path.endswith(".in")), default=0))
    if most > limits.MAX_RECORD_VALUES:
        raise InputError(
            f"{stream.name}: a record is over the limit of {limits.MAX_RECORD_VALUES:,} values. Split it."
        )
    if values.total() * _VALUE_BYTES > limits.MAX_DECOMPRESSED_BYTES:
        raise InputError(
            f"{stream.name}: its values unpack to more than the limit of "
            f"{limits.MAX_DECOMPRESSED_BYTES / 2**30:g} GiB. Split it into several files."
        )
    return most


def _known_columns(names: list[str], context: ReadContext) -> list[str]:
    keys = context.keys.of_columns(names)
    context.field_names = context.field_names or keys
    return [name for name, key in zip(names, keys, strict=True) if key in context.keys.codes] or names


def parquet_batches(stream: Stream, context: ReadContext) -> Iterator[TokenBatch]:
    with _parquet(stream) as file:
        columns = _known_columns(file.schema_arrow.names, context)
        rows = max(_BATCH_VALUES // _values_in_a_row(file.metadata, columns, stream, context), 1)
        yield from _batches(file.iter_batches(min(rows, _batch_rows(columns)), columns=columns), context)


def table_batches(table: Any, context: ReadContext) -> Iterator[TokenBatch]:
    table = table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table)
    context.expect(len(table))
    return _batches(table.to_batches(_batch_rows(_known_columns(table.column_names, context))), context)
