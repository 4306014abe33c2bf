"""Hashes whose products stay within int64, so that compiled code and Python agree."""

from kvsim_kernels._jit import kernel

_LOW = 2**31 - 1


@kernel
def mix(first: int, second: int) -> int:
    """31 well-mixed bits of two integers."""
    value = (first & _LOW) * 0x5BD1E995 + ((first >> 31) & _LOW) * 0x2C1B3C6D + (second & _LOW) * 0x297A2D39
    value = ((value ^ (value >> 29)) & _LOW) * 0x7FEB352D
    return (value ^ (value >> 27)) & _LOW
