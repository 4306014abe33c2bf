"""Compiles an entry with numba's own `njit`, on a release that `compiler` has not been tried with.

The results are the same. Compiling takes several times as long, and every process imports numba.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from kvsim_kernels.jit.extension import declared_result, load_arguments, numba_type, register
from kvsim_kernels.jit.functions import KERNELS

# numba's cache goes beside a function's file, and notices a change in that file alone. So each entry gets a caller
# whose file is in kvsim's cache and is named by kvsim's key. So is the caller, since symbols must not clash.
_CALLER = "def {name}(words):\n    return entry(*arguments(words))\n"


@functools.cache
def _compile(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit([declared_result(function)(*arguments)], **options)(function).overloads[arguments]


def _emit_call(function: Callable[..., Any], context: Any, builder: Any, signature: Any, values: Any) -> Any:
    version = _compile(function, signature.args)
    context.add_linking_libs([version.library])
    return context.call_internal(builder, version.fndesc, signature, values)


def _unpacker(kinds: tuple[Any, ...]) -> Any:
    def unpack(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = context.make_array(signature.args[0])(context, builder, values[0]).data
        return context.make_tuple(
            builder, signature.return_type, load_arguments(context, builder, kinds, words)
        )

    return intrinsic(lambda typing_context, words: (types.Tuple(kinds)(words), unpack))


def load_entry(
    function: Callable[..., Any], kinds: tuple[Any, ...], path: Path | None
) -> Callable[[list[int]], int]:
    """What `loader.load` gives. `path` is the caller's file, or None to keep nothing."""
    for callee in (*KERNELS, function):
        register(callee, _emit_call)
    name = path.stem.replace("-", "_") if path else function.__name__
    source = _CALLER.format(name=name)
    if path and not path.exists():
        path.write_text(source)
    scope = {"__name__": __name__, "entry": function, "arguments": _unpacker(tuple(map(numba_type, kinds)))}
    exec(compile(source, path or "<entry>", "exec"), scope)
    caller = numba.njit([(types.int64[::1],)], nogil=True, cache=bool(path))(scope[name])
    return lambda words: caller(np.array(words, np.int64))
