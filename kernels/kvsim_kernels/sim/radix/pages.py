"""Rounding to pages. A page is nearly always a power of two, which spares a division."""

from kvsim_kernels.jit import kernel


@kernel
def round_down(tokens: int, page: int) -> int:
    return tokens & -page if page & (page - 1) == 0 else tokens // page * page


@kernel
def round_up(tokens: int, page: int) -> int:
    return round_down(tokens + page - 1, page)
