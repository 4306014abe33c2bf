"""The kinds of value that only scenarios have."""

import re
from dataclasses import dataclass
from typing import Literal

from kvsim.util.errors import InputError
from kvsim.util.fields import fold
from kvsim.util.limits import MAX_DURATION_S
from kvsim.util.units import expected, parse_bytes, parse_seconds, parse_whole, split_quantity

PoolUnit = Literal["bytes", "blocks", "tokens", "logged tokens"]
_POOL_UNITS: dict[str, PoolUnit] = {"block": "blocks", "token": "tokens", "loggedtoken": "logged tokens"}
# A bare number below this could as well be tokens or blocks.
_LEAST_BARE_POOL_BYTES = 10**9


@dataclass(frozen=True)
class PoolSize:
    amount: int
    unit: PoolUnit

    @staticmethod
    def parse(value: object) -> "PoolSize":
        what = 'a pool such as "45.2GiB", "2285 blocks", "250000 tokens" or "21564193 logged tokens"'
        number, unit = split_quantity(value, what)
        counted = _POOL_UNITS.get(fold(unit).removesuffix("s"))
        if number == 0 or (counted and number % 1) or (not unit and number < _LEAST_BARE_POOL_BYTES):
            raise expected(what, value)
        try:
            return PoolSize(int(number), counted) if counted else PoolSize(parse_bytes(value), "bytes")
        except InputError:
            raise expected(what, value) from None

    def as_plain(self) -> int | str:
        is_bare = self.unit == "bytes" and self.amount >= _LEAST_BARE_POOL_BYTES
        return self.amount if is_bare else f"{self.amount} {self.unit}"


@dataclass(frozen=True)
class RequestLimit:
    """A number of requests, or a multiple of the concurrency."""

    amount: float
    is_multiple: bool

    @staticmethod
    def parse(value: object) -> "RequestLimit":
        number, unit = split_quantity(value, 'a number, or a multiple of the concurrency such as "2x"')
        if unit.lower() in ("x", "\N{MULTIPLICATION SIGN}") and 0 < number <= 2**10:
            return RequestLimit(float(number), is_multiple=True)
        return RequestLimit(parse_whole(value, least=1, most=2**20), is_multiple=False)

    def as_plain(self) -> int | str:
        return f"{self.amount}x".replace(".0x", "x") if self.is_multiple else int(self.amount)


def parse_retention(value: object) -> int | Literal["all"]:
    if fold(value) in ("all", "none", "unset"):
        return "all"
    try:
        return parse_whole(value, most=2**30)
    except InputError:
        raise expected('a number of tokens, 0 for prompt ends and forks only, or "all"', value) from None


def parse_duration(value: object) -> float:
    seconds = parse_seconds(value)
    if not 0 < seconds <= MAX_DURATION_S:
        raise expected(f"a time above 0, up to the limit of {MAX_DURATION_S // 86_400} days", value)
    return seconds


def parse_version(value: object) -> str:
    """`0.27`, from `v0.27.1` too. SGLang's 0.5 series keeps its third number, as its rules change within it."""
    match = re.match(r"v?(\d{1,4})(?:\.(\d{1,4})(?:\.(\d{1,4}))?)?(?![\d,])", str(value).strip().lower())
    if not match:
        raise expected('a version such as "0.35"', value)
    series = f"{int(match[1])}.{int(match[2] or 0)}"
    return f"{series}.{int(match[3])}" if series == "0.5" and match[3] else series
