"""Arithmetic on columns that hold many lists end to end. A *run* is one such list: consecutive rows."""

import numpy as np
from numpy.typing import NDArray

from kvsim_kernels.jit import Floats, Ints


def offsets_of(counts: Ints) -> Ints:
    """Where each of several consecutive lists starts, and then their total length."""
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def run_numbers(starts: Ints) -> Ints:
    """The run of each row."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def run_starts(*columns: NDArray[np.generic]) -> Ints:
    """Where each run of equal rows starts, and then the number of rows."""
    opens = np.zeros(len(columns[0]) + 1, bool)
    opens[[0, -1]] = True
    for column in columns:
        opens[1:-1] |= column[1:] != column[:-1]
    return np.flatnonzero(opens)


def run_heads(starts: Ints) -> Ints:
    """For each row, the first row of its run."""
    return np.repeat(starts[:-1], np.diff(starts))


def order_within(group: Ints, *keys: Ints | Floats) -> Ints:
    """The rows by `group`, then by each key in turn, and then as they stand. No value may pass 2**53.

    `np.lexsort` sorts each key across all groups, which takes several times as long where they are nearly in order.
    """
    order, pairs = np.arange(len(group)), np.empty(len(group), complex)  # which sort by their real part first
    for key in reversed(keys):
        pairs.real, pairs.imag = group[order], key[order]
        order = order[np.argsort(pairs, kind="stable")]
    return order


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` for each pair, end to end."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def in_order_of_appearance(keys: Ints) -> tuple[Ints, Ints]:
    """Number the distinct keys as they first appear. Gives each row's number, and each number's first row."""
    _, first_rows, which = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    return np.argsort(order)[which], first_rows[order]
