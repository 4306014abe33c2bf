"""Rounding and hashing of integers. All stays within int64, so that compiled code and Python agree."""

from kvsim_kernels.jit import kernel

_LOW = 2**31 - 1


@kernel
def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@kernel
def round_down(tokens: int, page: int) -> int:
    """A page is nearly always a power of two, which spares a division."""
    return tokens & -page if page & (page - 1) == 0 else tokens // page * page


@kernel
def round_up(tokens: int, page: int) -> int:
    return round_down(tokens + page - 1, page)


@kernel
def scatter(value: int) -> int:
    """A hash in one multiplication, whose low 24 bits are good enough for an index."""
    return (value & _LOW) * 0x9E3779B1 >> 24


@kernel
def mix(first: int, second: int) -> int:
    """31 well-mixed bits of two integers."""
    value = (first & _LOW) * 0x5BD1E995 + ((first >> 31) & _LOW) * 0x2C1B3C6D + (second & _LOW) * 0x297A2D39
    value = ((value ^ (value >> 29)) & _LOW) * 0x7FEB352D
    return (value ^ (value >> 27)) & _LOW
