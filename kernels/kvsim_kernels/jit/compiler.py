"""Compiles an entry and its kernels as one LLVM module.

numba on its own optimises and emits every function together with all of its callees, so compile time grows
with the depth of the call graph times its size. Here each function is only lowered, and the rest is done once.

This is the one file that uses numba's internals. Only the releases in `cache.TRIED_NUMBA` import it.
"""

import gc
import operator
import os
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, config, lowering, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.registry import cpu_target

from kvsim_kernels.jit import progress
from kvsim_kernels.jit.extension import WORD, load_arguments, numba_type, register
from kvsim_kernels.jit.functions import KERNELS, is_set, is_unused
from kvsim_kernels.jit.loader import SYMBOL
from kvsim_kernels.jit.state import State


def _divide(builder: Any, value: Any, divisor: Any, is_remainder: bool) -> Any:
    """Python's `//` or `%` of int64, and 0 for a divisor of 0, as in numba. Most divisors here are powers of two."""
    zero, mask = WORD(0), builder.sub(divisor, WORD(1))
    result = cgutils.alloca_once(builder, WORD)
    is_zero = builder.icmp_signed("==", divisor, zero)
    is_power = builder.icmp_unsigned(">", builder.xor(divisor, mask), mask)
    with builder.if_else(is_power) as (power, other):
        with power:
            shifted = builder.ashr(value, builder.cttz(divisor, cgutils.true_bit))
            builder.store(builder.and_(value, mask) if is_remainder else shifted, result)
        with other:
            divisor = builder.select(is_zero, WORD(1), divisor)
            value = builder.select(is_zero, zero, value)
            rest = builder.srem(value, divisor)
            signs_differ = builder.icmp_signed("<", builder.xor(rest, divisor), zero)
            rounds_up = builder.and_(builder.icmp_signed("!=", rest, zero), signs_differ)
            if is_remainder:
                builder.store(builder.add(rest, builder.select(rounds_up, divisor, zero)), result)
            else:
                builder.store(
                    builder.sub(builder.sdiv(value, divisor), builder.zext(rounds_up, WORD)), result
                )
    return builder.load(result)


class _Lower(lowering.Lower):
    def lower_binop(self, result_type: Any, expression: Any, operation: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        if operation not in (operator.floordiv, operator.mod) or {*signature.args, result_type} != {
            types.int64
        }:
            return super().lower_binop(result_type, expression, operation)
        value, divisor = (
            self.context.cast(self.builder, self.loadvar(each.name), self.typeof(each.name), types.int64)
            for each in (expression.lhs, expression.rhs)
        )
        return _divide(self.builder, value, divisor, operation is operator.mod)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.BaseNativeLowering):
    _name = "kvsim_lowering"
    lowering_class = _Lower


# numba's other passes are for what no kernel has: closures, `with`, array expressions and optional values.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.InlineOverloads,
    typed_passes.IRLegalization,
    _Lowering,
    typed_passes.NoPythonBackend,
)
_OBJECTS_PER_COLLECTION = 100_000  # most of what a compile makes lives to its end


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("kernel")
        for each in _PASSES:
            manager.add_pass(each)
        manager.finalize()
        return [manager]


class _Lowered(JITCodeLibrary):
    """A function's LLVM module, neither optimised nor linked with its callees."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


def _lower(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.error_model = "numpy"
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    context = cpu_target.target_context
    library = _Lowered(context.codegen(), function.__qualname__)
    lowered = compiler.compile_extra(
        cpu_target.typing_context, context, function, arguments, None, flags, {}, library, _Pipeline
    )
    progress.note_lowered(function)
    return lowered


def _exported(lowered: Any) -> Any:
    """A module with the function that `loader.SYMBOL` describes."""
    context, signature = lowered.target_context, lowered.signature
    module, pointer = context.create_module(SYMBOL), ir.IntType(8).as_pointer()
    function = ir.Function(module, ir.FunctionType(pointer, [WORD.as_pointer()]), SYMBOL)
    builder, words = ir.IRBuilder(function.append_basic_block()), function.args[0]
    arguments = load_arguments(context, builder, signature.args, words)
    status, result = context.call_internal_no_propagate(builder, lowered.fndesc, signature, arguments)
    with builder.if_then(status.is_error):
        builder.ret(builder.bitcast(status.excinfoptr, pointer))
    if signature.return_type != types.none:
        builder.store(context.cast(builder, result, signature.return_type, types.int64), words)
    builder.ret(pointer(None))
    return module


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
    for callee in KERNELS:
        register(callee, _lower)
    lowered = _lower(function, tuple(map(numba_type, kinds)))
    codegen = lowered.target_context.codegen()
    whole = JITCodeLibrary(codegen, SYMBOL)
    whole.add_ir_module(_exported(lowered))
    module, libraries = whole._final_module, [lowered.library]
    for library in libraries:
        if isinstance(library, _Lowered):
            libraries += [
                callee for callee in dict.fromkeys(library._linking_libraries) if callee not in libraries
            ]
    # numba's own helpers come last, since the linker keeps only those that are already called for.
    for library in sorted(libraries, key=lambda library: not isinstance(library, _Lowered)):
        is_ours = isinstance(library, _Lowered)
        module.link_in(library._final_module if is_ours else library._get_module_for_linking(), preserve=True)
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
