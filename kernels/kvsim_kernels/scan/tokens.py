"""Strings, numbers and words, by the grammar of Python's `json`. Each is read whole or not at all."""

import math

import numpy as np

from kvsim_kernels.jit import Bytes, kernel
from kvsim_kernels.scan.state import MAX_TOKEN_BYTES, Kind, Scanner, Status, Token

TAB, LINE_FEED, RETURN, SPACE, QUOTE, PLUS, COMMA, MINUS, POINT, ZERO, NINE = b'\t\n\r "+,-.09'
COLON, OPEN_LIST, BACKSLASH, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT = b":[\\]{}"
WORD_BYTES = 8
EXACT_DIGITS = 18
"""An id of more digits, or a string that is no number, stands as a hash of its text, above all the exact ids."""

_A, _E, _F, _U = b"aefu"
_LOWER_CASE = 0x20
_SHORT_ESCAPES = tuple(b'"\\/bfnrt')
_WORDS = np.frombuffer(b"null true false NaN Infinity -Infinity ", np.uint8)
_WORD_STARTS = (0, 5, 10, 16, 20, 29)
_WORD_KINDS = tuple(map(int, (Kind.NULL, Kind.TRUE, Kind.FALSE, Kind.NUMBER, Kind.NUMBER, Kind.NUMBER)))
_WORD_NUMBERS = (0.0, 0.0, 0.0, math.nan, math.inf, -math.inf)
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all that a float holds exactly
_EXACT_FLOATS = 2**53
_HASHED = 2**62
_MIX = np.uint64(0x2545F4914F6CDD1D)  # unsigned, since signed overflow is undefined in compiled code


@kernel
def byte_at(data: Bytes, at: int) -> int:
    # An unsigned index spares the test for a negative one.
    return int(np.int64(data[np.uint64(at)]))


@kernel
def _placed(data: Bytes, at: int, place: int) -> np.uint64:
    return np.uint64(data[np.uint64(at) + np.uint64(place)]) << np.uint64(8 * place)


@kernel
def word_at(data: Bytes, at: int) -> int:
    """`WORD_BYTES` bytes, the first of them lowest. The compiler makes one load of this, but not of a loop."""
    low = _placed(data, at, 0) | _placed(data, at, 1) | _placed(data, at, 2) | _placed(data, at, 3)
    high = _placed(data, at, 4) | _placed(data, at, 5) | _placed(data, at, 6) | _placed(data, at, 7)
    return int(np.int64(low | high))


@kernel
def _code_unit(data: Bytes, at: int) -> int:
    """Four hexadecimal digits, or -1 - the number of good digits."""
    unit = 0
    for place in range(4):
        byte = byte_at(data, at + place)
        if ZERO <= byte <= NINE:
            unit = 16 * unit + byte - ZERO
        elif _A <= byte | _LOWER_CASE <= _F:
            unit = 16 * unit + (byte | _LOWER_CASE) - _A + 10
        else:
            return -1 - place
    return unit


@kernel
def _fold(hashed: int, byte: int) -> int:
    product = np.multiply(np.uint64(hashed ^ (hashed >> 29)), _MIX)
    return int(np.int64(product >> np.uint64(2))) ^ byte


@kernel
def long_id(data: Bytes, leading: int, start: int, stop: int) -> int:
    """The id of a number whose first `EXACT_DIGITS` digits are `leading`, and whose others are these."""
    hashed = _fold(abs(leading), 1 if leading < 0 else 0)
    for at in range(start, stop):
        hashed = _fold(hashed, byte_at(data, at))
    return _fold(hashed, 0) | _HASHED


@kernel
def digest(data: Bytes, start: int, stop: int) -> int:
    """A hash of sound text, in which an ASCII character and its \\u escape count as the same."""
    hashed = 1
    at = start
    while at < stop:
        byte = byte_at(data, at)
        at += 1
        if byte == BACKSLASH:
            unit = _code_unit(data, at + 1) if byte_at(data, at) == _U else -1
            is_ascii = 0 <= unit < 128
            byte = unit if is_ascii else 256 + byte_at(data, at)
            at += 5 if is_ascii else 1
        hashed = _fold(hashed, byte)
    return _fold(hashed, 0) | _HASHED


@kernel
def _ran_out_or(s: Scanner, at: int, fault: int) -> int:
    return Status.NEEDS_BYTES.value if at == s.cursor.stop else fault


@kernel
def read_string(s: Scanner, start: int) -> int:
    data, token = s.data, s.token
    at = start + 1
    while True:
        byte = byte_at(data, at)
        while byte >= SPACE and byte != QUOTE and byte != BACKSLASH:
            at += 1
            byte = byte_at(data, at)
        token.stop = at
        if byte == QUOTE:
            token.stop = at + 1
            token.is_id = at - start <= MAX_TOKEN_BYTES
            token.kind = Kind.TEXT.value if token.is_id else Kind.OTHER.value
            return Status.OK.value
        if byte != BACKSLASH:
            return _ran_out_or(s, at, Status.BAD_STRING)
        if byte_at(data, at + 1) == _U:
            unit = _code_unit(data, at + 2)
            if unit < 0:
                return _ran_out_or(s, at + 1 - unit, Status.BAD_STRING)
            at += 6
        elif byte_at(data, at + 1) in _SHORT_ESCAPES:
            at += 2
        else:
            return _ran_out_or(s, at + 1, Status.BAD_STRING)


@kernel
def _read_word(s: Scanner, start: int) -> int:
    for word in range(len(_WORD_STARTS)):
        at, letter = start, _WORD_STARTS[word]
        while _WORDS[letter] != SPACE and byte_at(s.data, at) == _WORDS[letter]:
            at, letter = at + 1, letter + 1
        if _WORDS[letter] == SPACE:
            token = s.token
            token.kind, token.number, token.stop, token.is_id = (
                _WORD_KINDS[word],
                _WORD_NUMBERS[word],
                at,
                False,
            )
            return Status.OK.value
        if at == s.cursor.stop:
            return Status.NEEDS_BYTES.value
    return Status.UNEXPECTED.value


@kernel
def digits_end(data: Bytes, at: int) -> int:
    while ZERO <= byte_at(data, at) <= NINE:
        at += 1
    return at


@kernel
def _whole(data: Bytes, start: int, stop: int) -> int:
    """These digits as one number, passing over a point; -1 if they are too many."""
    value = 0
    for at in range(start, stop):
        if byte_at(data, at) != POINT:
            if value >= 10 ** (EXACT_DIGITS - 1):
                return -1
            value = 10 * value + byte_at(data, at) - ZERO
    return value


@kernel
def _convert(token: Token, sign: int, mantissa: int, power: int) -> None:
    """One operation on two exact floats rounds correctly. The caller converts any other number."""
    token.kind, token.is_id = Kind.DIGITS.value, False
    if 0 <= mantissa <= _EXACT_FLOATS and abs(power) < len(_POWERS_OF_TEN):
        scale = _POWERS_OF_TEN[abs(power)]
        size = mantissa * scale if power >= 0 else mantissa / scale
        token.kind, token.number = Kind.NUMBER.value, sign * size
        if size < _EXACT_FLOATS and size == int(size):
            token.is_id, token.id = True, sign * int(size)


@kernel
def read_number_or_word(s: Scanner, start: int) -> int:
    data, token = s.data, s.token
    first = start + 1 if byte_at(data, start) == MINUS else start
    whole_end = at = digits_end(data, first)
    if at == first:
        return _read_word(s, start)
    sound = byte_at(data, first) != ZERO or at == first + 1
    power = 0
    if byte_at(data, at) == POINT:
        at = digits_end(data, at + 1)
        power = whole_end + 1 - at
        sound = sound and power < 0
    mantissa = _whole(data, first, at)
    if byte_at(data, at) | _LOWER_CASE == _E:
        sign = byte_at(data, at + 1)
        digits = at + 2 if sign in (PLUS, MINUS) else at + 1
        at = digits_end(data, digits)
        exponent = _whole(data, digits, at)
        sound = sound and at > digits
        power += -exponent if sign == MINUS else exponent
        mantissa = -1 if exponent < 0 else mantissa
    if at - start > MAX_TOKEN_BYTES:
        return Status.BAD_NUMBER.value
    if at == s.cursor.stop or not sound:
        return _ran_out_or(s, at, Status.BAD_NUMBER)
    sign = -1 if first > start else 1
    token.stop = at
    _convert(token, sign, mantissa, power)
    if at == whole_end:
        token.is_id = True
        token.id = sign * mantissa if mantissa >= 0 else _id_of_digits(data, sign, first, at)
    return Status.OK.value


@kernel
def _id_of_digits(data: Bytes, sign: int, start: int, stop: int) -> int:
    rest = min(start + EXACT_DIGITS, stop)
    leading = sign * _whole(data, start, rest)
    return long_id(data, leading, rest, stop) if rest < stop else leading


@kernel
def id_of_text(data: Bytes, start: int, stop: int) -> int:
    """A whole number in quotes is the same id as without them. "007" and "-0" stay text."""
    first = start + 1 if byte_at(data, start) == MINUS else start
    if first < stop == digits_end(data, first) and (byte_at(data, first) != ZERO or stop == start + 1):
        return _id_of_digits(data, -1 if first > start else 1, first, stop)
    return digest(data, start, stop)
