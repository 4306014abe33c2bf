"""Compiles an entry and its kernels.

numba on its own optimises and emits every function together with all of its callees, so compile time grows
with the depth of the call graph times its size. Here numba only types and lowers each kernel. LLVM then gets them in
a few parts, on other cores while the next are lowered.

This is the one package that uses numba's internals. Only the releases in `cache.TRIED_NUMBA` import it.
"""

import gc
import os
import pickle
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba.core import config
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kvsim_kernels.jit.compiler.builders import Builders
from kvsim_kernels.jit.compiler.program import Program
from kvsim_kernels.jit.extension import numba_type
from kvsim_kernels.jit.functions import is_set, kernels_under

_OBJECTS_PER_COLLECTION = 5_000  # with far more, or with no collection until the end, it takes longer


def follows_environment() -> bool:
    """Whether numba compiles as its variables now say. It fixes its target once, and a program can set its own."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    usual_features = "" if name.lower() == "generic" else get_host_cpu_features()
    target = (name, os.environ.get("NUMBA_CPU_FEATURES", usual_features))
    is_checked = is_set("NUMBA_BOUNDSCHECK")
    return (
        cpu_target.target_context.codegen().magic_tuple()[1:] == target
        and bool(config.BOUNDSCHECK) == is_checked
    )


@global_compiler_lock
def compile_entry(function: Callable[..., Any], kinds: tuple[Any, ...]) -> bytes:
    """What `loader.load` takes."""
    config.reload_config()
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        with Builders() as builders:
            program = Program(kernels_under(function, kinds), builders.add)
            program.add_entry(function, tuple(map(numba_type, kinds)))
            return pickle.dumps(builders.finish())
    finally:
        gc.set_threshold(*thresholds)
