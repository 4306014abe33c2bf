"""How kernels are declared, compiled and cached.

`@entry` marks a function that Python calls, and `@kernel` one that only compiled code calls. An entry and
all the kernels under it are compiled together, once, and cached under a hash of their *unit*: the
subpackage of `kvsim_kernels` that holds the entry. A unit therefore imports from no other unit.

Neither can allocate arrays. That spares them all reference counting, and makes their machine code
self-contained, so that only compiling imports numba. Both take positional arguments only. A kernel called
from Python, and an entry under `NUMBA_DISABLE_JIT=1`, runs as plain Python.

`compiler` does this through numba's internals. On a release that it has not been tried with, `stock` uses `njit`.
"""

from kvsim_kernels.jit.functions import compile_ahead, entry, kernel
from kvsim_kernels.jit.state import (
    Bytes,
    Floats,
    Int32,
    Ints,
    Ints32,
    Record,
    State,
    Table,
    assign,
    call_address,
    prefetch,
    zeros,
)

__all__ = [
    "Bytes",
    "Floats",
    "Int32",
    "Ints",
    "Ints32",
    "Record",
    "State",
    "Table",
    "assign",
    "call_address",
    "compile_ahead",
    "entry",
    "kernel",
    "prefetch",
    "zeros",
]
