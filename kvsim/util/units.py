"""Numbers, sizes, rates and times as people write them. GB is 10^9 bytes and GiB is 2^30.

Each parser raises `InputError` with what it expected; its caller adds the file and the key.
"""

import math
import re
import unicodedata
from decimal import Decimal

from kvsim.util.errors import InputError

GIB = 2**30
MIB = 2**20

_PREFIXES = {"": 1} | {
    letter + binary: (1024 if binary else 1000) ** power
    for power, letter in enumerate("kmgtp", 1)
    for binary in ("", "i")
}
_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-6": "us μs",
        "1e-3": "ms",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
    }.items()
    for name in names.split()
}
# Commas are taken only in groups of three, so a decimal comma is never read as a separator.
_QUANTITY = re.compile(
    r"([+-]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*([^\d,.].*)?",
    re.ASCII,
)
# No tier or link is this small, so such a figure has lost its unit.
_LEAST_BYTES = 10**6
_LARGEST = 10**18


class Size(int):
    """Bytes, and the prefix of the unit that they were given in, so that a report can give them back in it."""

    prefix: str

    def __new__(cls, size_bytes: int, prefix: str = "") -> "Size":
        size = super().__new__(cls, size_bytes)
        size.prefix = prefix
        return size

    @property
    def text(self) -> str:
        value = self / _PREFIXES[self.prefix]
        if not self.prefix or not 0.01 <= value < 10**5:
            return format_bytes(self)
        digits = 6 if len(f"{value:.9g}") <= 7 else 4  # all of a figure that was typed
        return f"{float(f'{value:.{digits}g}'):,g} {self.prefix.capitalize()}B"


def expected(what: str, value: object) -> InputError:
    shown = str(value).lower() if isinstance(value, bool) else repr(value)
    return InputError(f"expected {what}, not {shown if len(shown) <= 60 else shown[:57] + '...'}")


def split_quantity(value: object, what: str) -> tuple[Decimal, str]:
    """A number that is not negative, and the unit after it."""
    if isinstance(value, int) and abs(value) > _LARGEST:
        raise InputError(f"expected {what}, not a number of more than 18 digits")
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(value)).strip())
    if not match:
        raise expected(what, value)
    digits, unit = match[1], match[2] or ""
    number = Decimal(digits.replace(",", ""))
    # "1,500 TB" is 1.5 TB in half the world.
    could_be_decimal = digits.count(",") == 1 and "." not in digits and unit.lower() in ("tb", "tib")
    if could_be_decimal or not 0 <= number <= _LARGEST:
        raise expected(what, value)
    return number, unit


def parse_number(value: object) -> float:
    number, unit = split_quantity(value, what := "a number, 0 or more")
    if unit:
        raise expected(what, value)
    return float(number)


def parse_whole(value: object, least: int = 0, most: int = _LARGEST) -> int:
    what = f"a whole number from {least:,}" + (f" to {most:,}" if most < _LARGEST else " up")
    number, unit = split_quantity(value, what)
    if unit or number % 1 or not least <= number <= most:
        raise expected(what, value)
    return int(number)


def parse_fraction(value: object) -> float:
    number, unit = split_quantity(value, what := "a fraction from 0 to 1, such as 0.93 or 93%")
    if unit == "%":
        number /= 100
    if unit not in ("", "%") or number > 1:
        raise expected(what, value)
    return float(number)


def parse_bytes(value: object) -> int:
    """`1.5TB`, `1500 gb`, `45.2GiB`, a count of bytes, or 0."""
    if isinstance(value, Size):
        return value
    number, unit = split_quantity(value, what := "a size with its unit, such as 1.5TB or 180GiB")
    prefix = re.sub(r"b(ytes?)?$", "", unit.lower())
    if prefix not in _PREFIXES or (prefix and prefix == unit.lower() and not prefix.endswith("i")):
        raise expected(what, value)
    size = number * _PREFIXES[prefix]
    if 0 < size < _LEAST_BYTES or size > _LARGEST:
        raise expected(f"{what} (from 1MB to 1000PB)" if unit else what, value)
    return Size(int(size), prefix)


def parse_bytes_per_s(value: object) -> float:
    """`52GB/s`, or bits as in `400Gb/s`, `400Gbps` and `400Gbit/s`, or a count of bytes a second."""
    number, unit = split_quantity(value, what := "a bandwidth with its unit, such as 52GB/s or 400Gb/s")
    match = re.fullmatch(r"(?:([kmgtp]i?)?(bit|b) ?(/ ?s|ps)?)?", unit, re.IGNORECASE)
    if not match:
        raise expected(what, value)
    prefix, kind, per = match.groups("")
    is_bits = kind.lower() == "bit" or (kind == "b" and (per == "ps" or prefix[:1].isupper()))
    rate = float(number * _PREFIXES[prefix.lower()]) / (8 if is_bits else 1)
    if rate < _LEAST_BYTES:
        raise expected(f"{what} (1MB/s or more)" if unit else what, value)
    return rate


def parse_seconds(value: object) -> float:
    """`5s`, `250ms`, `10min`, `1h`, or a count of seconds."""
    number, unit = split_quantity(value, what := "a time, such as 250ms, 900s or 1h")
    scale = _SECONDS.get(unit.lower() or "s")
    if scale is None:
        raise expected(what, value)
    return float(number * scale)


def format_bytes(size_bytes: float) -> str:
    """In decimal units, as DRAM is quoted: `1.5 TB`."""
    power = min(int(math.log10(abs(size_bytes))) // 3, 5) if abs(size_bytes) >= 1 else 0
    return f"{size_bytes / 1000**power:.4g} {('', 'k', 'M', 'G', 'T', 'P')[power]}B"


def format_gib(size_bytes: float) -> str:
    """As the engines log GPU memory: `45.20 GiB`."""
    return f"{size_bytes / GIB:,.2f} GiB"
