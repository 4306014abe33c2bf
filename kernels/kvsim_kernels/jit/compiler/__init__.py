"""Compiles an entry and its kernels as one LLVM module.

numba on its own optimises and emits every function together with all of its callees, so compile time grows
with the depth of the call graph times its size. Here each function is only lowered, and the rest is done once.

This is the one package that uses numba's internals. Only the releases in `cache.TRIED_NUMBA` import it.
"""

import gc
import os
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba.core import config
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kvsim_kernels.jit import progress
from kvsim_kernels.jit.compiler.part import Part
from kvsim_kernels.jit.extension import numba_type
from kvsim_kernels.jit.functions import KERNELS, is_set, is_unused
from kvsim_kernels.jit.loader import SYMBOL
from kvsim_kernels.jit.state import State

_OBJECTS_PER_COLLECTION = 100_000  # most of what a compile makes lives to its end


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
    """An object file that needs nothing beyond the C library."""
    unit = function.__module__.split(".")[:2]
    states = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, State)]
    callees = [each for each in KERNELS if each.__module__.split(".")[:2] == unit]
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        with progress.compiling(
            each for each in callees if not any(is_unused(each, state) for state in states)
        ):
            return _emit(function, kinds)
    finally:
        gc.set_threshold(*thresholds)


def _emit(function: Callable[..., Any], kinds: tuple[Any, ...]) -> bytes:
    config.reload_config()
    part, versions = Part(), [(function, tuple(map(numba_type, kinds)))]
    part.export(versions[0])
    for version in versions:
        versions += [each for each in part.lower(version) if each not in versions]
        progress.note_lowered(version[0])
    module, codegen = part.finish(), cpu_target.target_context.codegen()
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != SYMBOL:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(codegen._tm, options)
    builder.getModulePassManager().run(module, builder)
    missing = [callee.name for callee in module.functions if callee.is_declaration]
    if missing := [name for name in missing if name.lstrip("_").startswith(("numba", "NRT", "Py", "ZN"))]:
        raise TypeError(f"{function.__name__} needs numba's runtime, for {missing}")
    return codegen._tm.emit_object(module)
