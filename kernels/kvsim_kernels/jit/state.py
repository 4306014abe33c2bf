"""Mutable state that reads the same in compiled code and in Python: records, tables and their bundle."""

import contextlib
import ctypes
import functools
import inspect
import mmap
import struct
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

Int32 = Annotated[int, "int32"]
Ints = NDArray[np.int64]
Ints32 = NDArray[np.int32]
Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]

_FIELD_CODES: dict[Any, str] = {int: "q", Int32: "i", float: "d", bool: "?"}
_ARRAY_DTYPES: dict[Any, Any] = {Ints: np.int64, Ints32: np.int32, Floats: np.float64, Bytes: np.uint8}


_SMALL_BYTES = 2**16
_LARGE_BYTES = 2**26  # numpy asks for huge pages itself, and can reuse what the process has freed
_SMALL_PAGES_BYTES = 2**19  # at the start of an array


def zeros(rows: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that fills from its start: a short run clears only the small pages that it touches, and a long one
    goes on in huge pages, which spare it misses in the processor's page tables."""
    size_bytes = rows * dtype.itemsize
    if not _SMALL_BYTES < size_bytes < _LARGE_BYTES:
        return np.zeros(rows, dtype)
    try:
        pages = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError from error
    if size_bytes > _SMALL_PAGES_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, _SMALL_PAGES_BYTES)
    return np.frombuffer(pages, dtype)


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if len(buffer) else 0


def _hints(kind: type) -> dict[str, Any]:
    """`typing.get_type_hints` takes several times as long, at every start."""
    each_base = (inspect.get_annotations(base, eval_str=True) for base in reversed(kind.__mro__))
    return {name: hint for hints in each_base for name, hint in hints.items()}


def _field(code: str, offset: int) -> property:
    packing = struct.Struct(code)
    return property(
        lambda row: packing.unpack_from(row._buffer, row._offset + offset)[0],
        lambda row, value: packing.pack_into(row._buffer, row._offset + offset, value),
    )


class Record:
    """A row of `int`, `Int32`, `float` and `bool` fields, declared by annotation, and zero until set.

    An instance is a view: writing a field writes the table that it came from.
    """

    dtype: ClassVar[np.dtype[Any]]

    def __init_subclass__(cls) -> None:
        codes = {name: _FIELD_CODES[hint] for name, hint in _hints(cls).items() if name != "dtype"}
        cls.dtype = np.dtype(list(codes.items()), align=True)
        for name, (_, offset, *_) in (cls.dtype.fields or {}).items():
            setattr(cls, name, _field(codes[name], offset))

    def __init__(self, **values: float) -> None:
        """A record of its own, outside any table."""
        self._buffer = memoryview(bytearray(self.dtype.itemsize))
        self._offset = 0
        assign(self, **values)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)}" for name in self.dtype.names or ())
        return f"{type(self).__name__}({fields})"


def assign(record: Record, **values: float) -> None:
    """Set several fields by name, from Python."""
    for name, value in values.items():
        if name not in (record.dtype.fields or ()):
            raise AttributeError(f"{type(record).__name__} has no field {name!r}")
        setattr(record, name, value)


R = TypeVar("R", bound=Record)


class Table(Generic[R]):
    """A fixed number of zeroed records. Rows that are never touched take no memory.

    Python reaches whole columns through `array`.
    """

    def __init__(self, record: type[R], rows: int) -> None:
        self._record = record
        self.array = zeros(rows, record.dtype)
        self._buffer = np.frombuffer(self.array, np.uint8).data

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> R:
        if not 0 <= index < len(self.array):
            raise IndexError(f"{self._record.__name__} {index} of {len(self.array)}")
        row = object.__new__(self._record)
        row._buffer = self._buffer
        row._offset = int(index) * self.array.itemsize
        return row

    def __iter__(self) -> Iterator[R]:
        return (self[index] for index in range(len(self)))

    @classmethod
    def of(cls, record: type[R], rows: list[R]) -> Self:
        """A table that holds copies of `rows`."""
        table = cls(record, len(rows))
        size = record.dtype.itemsize
        table._buffer[:] = b"".join(row._buffer[row._offset : row._offset + size] for row in rows)
        return table


def prefetch(table: Table[R], index: int) -> None:
    """Have compiled code start to read a row from memory, and go on meanwhile. The row need not exist."""


PolicyFunction = ctypes.CFUNCTYPE(*[ctypes.c_double] * 3, *[ctypes.c_int64] * 3, ctypes.c_double)


def call_address(address: int, *arguments: float) -> float:
    """Call a `PolicyFunction` that was compiled apart, so that the kernels' own machine code stays as it is."""
    return float(PolicyFunction(address)(*arguments))


class State:
    """Named tables, records and one-dimensional arrays, which kernels receive as a single pointer.

    Declare the members by annotation. A subclass extends its bases, so a kernel can name just the part that
    it uses. Python may replace a member between calls; compiled code may only write into one.
    """

    layout: ClassVar[dict[str, tuple[np.dtype[Any], bool]]]
    """For each member, its item type and whether it is a single record."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Packages whose kernels are never called with this state, and so are not compiled for it."""
    _makers: ClassVar[dict[str, Callable[[], Any]]]

    def __init_subclass__(cls) -> None:
        cls.layout, cls._makers = {}, {}
        for name, hint in _hints(cls).items():
            if get_origin(hint) is Table:
                cls.layout[name] = (get_args(hint)[0].dtype, False)
                cls._makers[name] = functools.partial(Table, get_args(hint)[0], 0)
            elif hint in _ARRAY_DTYPES:
                cls.layout[name] = (np.dtype(_ARRAY_DTYPES[hint]), False)
                cls._makers[name] = functools.partial(np.zeros, 0, _ARRAY_DTYPES[hint])
            elif get_origin(hint) is not ClassVar:
                cls.layout[name] = (hint.dtype, True)
                cls._makers[name] = hint

    def __init__(self, **members: Any) -> None:
        if members.keys() != self.layout.keys():
            raise TypeError(f"{type(self).__name__}: wrong members {members.keys() ^ self.layout.keys()}")
        self.__dict__.update(members)

    def __setattr__(self, name: str, member: Any) -> None:
        self.__dict__[name] = member
        self.__dict__.pop("addresses", None)

    @functools.cached_property
    def addresses(self) -> Ints:
        """The address and the length of each member, in declaration order."""
        words = []
        for name, (dtype, _) in self.layout.items():
            member = getattr(self, name)
            if isinstance(member, Record) and member.dtype is dtype:
                words += [_address(member._buffer) + member._offset, 1]
            elif isinstance(member, Table) and member._record.dtype is dtype:
                words += [_address(member._buffer), len(member)]
            elif (
                isinstance(member, np.ndarray)
                and (member.dtype, member.ndim) == (dtype, 1)
                and member.flags.c_contiguous
            ):
                words += [member.ctypes.data, len(member)]
            else:
                raise TypeError(f"{type(self).__name__}.{name} must be contiguous, and of {dtype}")
        return np.array(words, np.int64)

    @classmethod
    def blank_members(cls) -> dict[str, Any]:
        """Zeroed records, and empty tables and arrays."""
        return {name: make() for name, make in cls._makers.items()}
