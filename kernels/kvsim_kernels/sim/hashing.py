"""Chained hash tables, and hashes that stay within int64 so that compiled code and Python agree."""

from typing import TypeVar

from kvsim_kernels.jit import Int32, Ints32, Record, Table, kernel

_LOW = 2**31 - 1


class Chained(Record):
    key: int
    next: Int32  # in its bucket, or among the free rows


C = TypeVar("C", bound=Chained)


@kernel
def mix(first: int, second: int) -> int:
    """31 well-mixed bits of two integers."""
    value = (first & _LOW) * 0x5BD1E995 + ((first >> 31) & _LOW) * 0x2C1B3C6D + (second & _LOW) * 0x297A2D39
    value = ((value ^ (value >> 29)) & _LOW) * 0x7FEB352D
    return (value ^ (value >> 27)) & _LOW


@kernel
def unchain(buckets: Ints32, bucket: int, rows: Table[C], index: int) -> None:
    before = buckets[bucket]
    if before == index:
        buckets[bucket] = rows[index].next
    else:
        while rows[before].next != index:
            before = rows[before].next
        rows[before].next = rows[index].next
