"""The grammar: a sequence of objects, or one list of them. Each is a *record*."""

from kvsim_kernels.jit import Bytes, Ints, entry, kernel
from kvsim_kernels.scan.state import MAX_TOKEN_BYTES, NO_KEY, Expect, Kind, Scanner, Status, Value
from kvsim_kernels.scan.tokens import (
    CLOSE_LIST,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    EXACT_DIGITS,
    LINE_FEED,
    NINE,
    OPEN_LIST,
    OPEN_OBJECT,
    QUOTE,
    RETURN,
    SPACE,
    TAB,
    WORD_BYTES,
    ZERO,
    byte_at,
    digest,
    digits_end,
    id_of_text,
    long_id,
    read_number_or_word,
    read_string,
    word_at,
)

_BYTE_ORDER_MARK = tuple("\ufeff".encode())


@kernel
def _key_slot(key_digests: Ints, key_slots: Ints, hashed: int) -> int:
    """The slot of the key with this digest, or the empty one where it belongs."""
    slot = (hashed >> 32) & (len(key_slots) - 1)
    while key_slots[slot] != NO_KEY and key_digests[key_slots[slot]] != hashed:
        slot = (slot + 1) & (len(key_slots) - 1)
    return slot


@entry
def index_keys(names: Bytes, ends: Ints, key_digests: Ints, key_slots: Ints) -> None:
    """Fill a `Scanner`'s tables of keys, whose names lie end to end. Key 0 has none."""
    for key in range(1, len(ends)):
        key_digests[key] = digest(names, ends[key - 1], ends[key])
        key_slots[_key_slot(key_digests, key_slots, key_digests[key])] = key


@kernel
def _has_room(s: Scanner) -> bool:
    cursor = s.cursor
    return cursor.values - cursor.values_taken < len(s.values) and cursor.runs - cursor.runs_taken < len(
        s.runs
    )


@kernel
def _write_value(s: Scanner, kind: int, parent: int) -> Value:
    cursor = s.cursor
    value = s.values[cursor.values - cursor.values_taken]
    value.kind, value.key, value.parent, value.line = kind, cursor.key, parent, cursor.line
    cursor.values += 1
    return value


@kernel
def _end_run(s: Scanner) -> None:
    if s.open_run.length:
        run = s.runs[s.cursor.runs - s.cursor.runs_taken]
        run.first_id, run.length = s.open_run.first_id, s.open_run.length
        s.cursor.runs += 1
        s.open_run.length = 0


@kernel
def _add_id(s: Scanner, block_id: int) -> None:
    if s.open_run.length == 0 or block_id != s.open_run.first_id + s.open_run.length:
        _end_run(s)
        s.open_run.first_id = block_id
    s.open_run.length += 1


@kernel
def _counted_on(s: Scanner, start: int, width: int, block_id: int) -> int:
    """How many ids count on from `block_id`, whose text is these bytes with the comma, and keep its hundreds.

    Their text is known beforehand, so each takes one comparison.
    """
    room = s.cursor.stop - start - WORD_BYTES
    if width > WORD_BYTES or block_id < 10 or room < 0:
        return 0
    mask, one = -1 if width == WORD_BYTES else (1 << 8 * width) - 1, 1 << 8 * (width - 2)
    text, units = word_at(s.data, start) & mask, block_id % 10
    most = 99 - block_id % 100
    if most * width > room:
        most = room // width
    for count in range(most):
        text += one if units < 9 else (one >> 8) - 9 * one
        units = units + 1 if units < 9 else 0
        start += width
        if word_at(s.data, start) & mask != text:
            return count
    return most


@kernel
def _plain_ids(s: Scanner) -> None:
    """A short cut through ids that are plain digits and have a comma after them: nearly all of a trace."""
    data, run = s.data, s.open_run
    done, wanted = s.cursor.at, run.first_id + run.length
    while True:
        start = at = done + 1 if byte_at(data, done) == SPACE else done
        block_id = 0
        byte = byte_at(data, at)
        if not ZERO < byte <= NINE:
            break
        while ZERO <= byte <= NINE and at - start < EXACT_DIGITS:
            block_id = 10 * block_id + byte - ZERO
            at += 1
            byte = byte_at(data, at)
        if byte != COMMA or block_id != wanted:
            rest, at = at, digits_end(data, at)
            if byte_at(data, at) != COMMA or at - start > MAX_TOKEN_BYTES or not _has_room(s):
                break
            block_id = long_id(data, block_id, rest, at) if at > rest else block_id
            run.length = wanted - run.first_id
            _add_id(s, block_id)
        width = at + 1 - done
        taken = 1 + _counted_on(s, done, width, block_id)
        done, wanted = done + taken * width, block_id + taken
    s.cursor.at, run.length = done, wanted - run.first_id


@kernel
def _kept_under(s: Scanner) -> int:
    """The parent of the value that starts here, or -1 if it is not kept."""
    level = s.levels[s.cursor.depth - 1]
    return -1 if level.kind == Kind.OBJECT and s.cursor.key == NO_KEY else level.value


@kernel
def _open(s: Scanner, byte: int) -> int:
    cursor = s.cursor
    if cursor.depth == len(s.levels):
        return Status.TOO_DEEP.value
    level = s.levels[cursor.depth]
    level.kind, level.value = Kind.OBJECT.value if byte == OPEN_OBJECT else Kind.LIST.value, -1
    if cursor.depth > cursor.record_depth:
        if byte == OPEN_OBJECT and cursor.at == cursor.line_start and cursor.inner_record < 0:
            cursor.inner_record, cursor.inner_record_line = cursor.at, cursor.line
        parent = _kept_under(s)
        if parent >= 0:
            if byte == OPEN_LIST and NO_KEY < cursor.key <= cursor.id_keys:
                _end_run(s)
                level.kind = Kind.IDS.value
            level.value = cursor.values
            _write_value(s, level.kind, parent).digest = cursor.runs
    elif byte == OPEN_OBJECT:
        level.value, cursor.record_line = cursor.values, cursor.line
        _write_value(s, level.kind, -1)
    elif cursor.may_open_list:
        cursor.record_depth = 1
    else:
        return Status.UNEXPECTED.value
    cursor.expect = Expect.KEY_OR_CLOSE.value if byte == OPEN_OBJECT else Expect.VALUE_OR_CLOSE.value
    cursor.may_open_list, cursor.key = False, NO_KEY
    cursor.depth += 1
    cursor.at += 1
    return Status.OK.value


@kernel
def _close(s: Scanner, byte: int) -> int:
    cursor = s.cursor
    if (byte == CLOSE_OBJECT) != (s.levels[cursor.depth - 1].kind == Kind.OBJECT):
        return Status.UNEXPECTED.value
    _end_run(s)
    cursor.at += 1
    cursor.depth -= 1
    cursor.expect = Expect.COMMA_OR_CLOSE.value if cursor.depth else Expect.VALUE.value
    cursor.key = NO_KEY
    if cursor.depth <= cursor.record_depth:
        if cursor.at - cursor.record_end > cursor.max_record_bytes:
            return Status.TOO_LONG.value
        cursor.values_whole, cursor.runs_whole = cursor.values, cursor.runs
        cursor.record_depth, cursor.record_end, cursor.inner_record = cursor.depth, cursor.at, -1
    return Status.OK.value


@kernel
def _scalar(s: Scanner, byte: int) -> int:
    cursor, token, start = s.cursor, s.token, s.cursor.at
    if cursor.depth == cursor.record_depth:
        return Status.UNEXPECTED.value
    status = read_string(s, start) if byte == QUOTE else read_number_or_word(s, start)
    if status != Status.OK:
        return status
    parent = _kept_under(s)
    if parent >= 0:
        is_text = token.kind == Kind.TEXT
        if token.is_id and s.levels[cursor.depth - 1].kind == Kind.IDS:
            _add_id(s, id_of_text(s.data, start + 1, token.stop - 1) if is_text else token.id)
        else:
            if is_text:
                token.id = digest(s.data, start + 1, token.stop - 1)
            value = _write_value(s, token.kind, parent)
            value.start, value.stop, value.digest, value.number = start, token.stop, token.id, token.number
    cursor.at, cursor.expect, cursor.key = token.stop, Expect.COMMA_OR_CLOSE.value, NO_KEY
    return Status.OK.value


@kernel
def _key(s: Scanner) -> int:
    cursor, token = s.cursor, s.token
    status = read_string(s, cursor.at)
    if status == Status.OK:
        if token.kind == Kind.TEXT and s.levels[cursor.depth - 1].value >= 0:
            hashed = digest(s.data, cursor.at + 1, token.stop - 1)
            cursor.key = int(s.key_slots[_key_slot(s.key_digests, s.key_slots, hashed)])
        cursor.at, cursor.expect = token.stop, Expect.COLON.value
    return status


@kernel
def _step(s: Scanner, byte: int) -> int:
    """Take the token that starts with `byte`, or leave everything as it was."""
    cursor, expect = s.cursor, s.cursor.expect
    if byte in (CLOSE_LIST, CLOSE_OBJECT):
        if (
            expect == Expect.COMMA_OR_CLOSE
            or expect == Expect.KEY_OR_CLOSE
            or expect == Expect.VALUE_OR_CLOSE
        ):
            return _close(s, byte)
    elif expect <= Expect.VALUE_OR_CLOSE:
        return _open(s, byte) if byte in (OPEN_LIST, OPEN_OBJECT) else _scalar(s, byte)
    elif expect <= Expect.KEY_OR_CLOSE and byte == QUOTE:
        return _key(s)
    elif expect == Expect.COLON and byte == COLON:
        cursor.at, cursor.expect = cursor.at + 1, Expect.VALUE.value
        return Status.OK.value
    elif expect == Expect.COMMA_OR_CLOSE and byte == COMMA:
        kind = s.levels[cursor.depth - 1].kind
        cursor.at, cursor.expect = (
            cursor.at + 1,
            Expect.KEY.value if kind == Kind.OBJECT else Expect.VALUE.value,
        )
        if kind == Kind.IDS:
            _plain_ids(s)
        return Status.OK.value
    return Status.UNEXPECTED.value


@entry
def scan(s: Scanner) -> int:
    """Go on until bytes or room run out, or up to a fault. The cursor is left at the token that was not taken."""
    cursor = s.cursor
    while cursor.at < cursor.stop:
        byte = byte_at(s.data, cursor.at)
        if cursor.expect == Expect.NEXT_RECORD and byte == OPEN_OBJECT and cursor.at == cursor.line_start:
            cursor.expect = Expect.VALUE.value
        if byte == LINE_FEED:
            cursor.line_start = cursor.at = cursor.at + 1
            cursor.line += 1
            if cursor.expect == Expect.NEXT_LINE:
                cursor.expect = Expect.VALUE.value
        elif byte in (SPACE, TAB, RETURN) or cursor.expect >= Expect.NEXT_LINE:
            cursor.at += 1
        elif cursor.depth == 0 and byte in _BYTE_ORDER_MARK:
            cursor.at += 1  # files that were joined have one before each
        elif not _has_room(s):
            return Status.NEEDS_ROOM.value
        else:
            status = _step(s, byte)
            if status != Status.OK:
                return status
    return Status.NEEDS_BYTES.value
