"""What the scanner reads, remembers between calls, and writes."""

from enum import IntEnum

from kvsim_kernels.jit import Bytes, Int32, Ints, Record, State, Table

MAX_TOKEN_BYTES = 4096
"""A longer string is checked but not kept, and a longer number is a fault."""
NO_KEY = 0


class Kind(IntEnum):
    NULL = 0
    NUMBER = 1
    TEXT = 2
    OBJECT = 3
    LIST = 4
    IDS = 5  # a list under one of the id keys: ids go to `runs`, and any other item becomes a value
    FALSE = 6
    TRUE = 7
    OTHER = 8  # such as a very long string
    DIGITS = 9  # a number that one float operation cannot convert exactly


class Expect(IntEnum):
    VALUE = 0
    VALUE_OR_CLOSE = 1
    KEY = 2
    KEY_OR_CLOSE = 3
    COLON = 4
    COMMA_OR_CLOSE = 5
    NEXT_LINE = 6  # after a fault: pass over the rest of the line
    NEXT_RECORD = 7  # after a fault: pass over all until a line starts with a brace


class Status(IntEnum):
    OK = 0
    NEEDS_BYTES = 1
    NEEDS_ROOM = 2
    UNEXPECTED = 3
    BAD_STRING = 4
    BAD_NUMBER = 5
    TOO_DEEP = 6
    TOO_LONG = 7


class Value(Record):
    kind: Int32
    key: Int32
    parent: int  # counted like `Cursor.values`; -1 for a record
    line: int
    start: int  # TEXT and DIGITS: the token's place in `data`
    stop: int
    digest: int  # TEXT: a hash of the content. IDS: its first run, counted like `Cursor.runs`
    number: float


class IdRun(Record):
    """Consecutive block ids."""

    first_id: int
    length: int


class Level(Record):
    """An open list or object."""

    kind: int
    value: int  # -1 if it is not kept


class Token(Record):
    """The latest string, number or word."""

    kind: int
    stop: int  # if a string ran out of bytes: up to where it is sound
    number: float
    is_id: bool
    id: int


class Cursor(Record):
    at: int
    stop: int  # `data[stop]` is 0, which ends every loop over bytes
    line: int
    line_start: int
    expect: int
    depth: int
    key: int
    id_keys: int  # keys 1 to this hold lists of ids
    may_open_list: bool  # records may stand in one list, which must open the file
    record_depth: int  # 1 inside that list
    record_line: int
    record_end: int  # of the last whole record
    max_record_bytes: int
    inner_record: int  # the open record's first object that starts a line, or -1
    inner_record_line: int
    values: int  # written since the scan began, of which the caller has taken `values_taken`
    values_taken: int
    values_whole: int  # those in whole records
    runs: int
    runs_taken: int
    runs_whole: int


class Scanner(State):
    data: Bytes
    key_digests: Ints  # by key, from 1
    key_slots: Ints  # open addressing from a digest to its key; a power of two, never full
    levels: Table[Level]
    values: Table[Value]
    runs: Table[IdRun]
    open_run: IdRun
    token: Token
    cursor: Cursor
