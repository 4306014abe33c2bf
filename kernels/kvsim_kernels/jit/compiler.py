"""Compiles an entry and its kernels as one LLVM module.

numba on its own optimises and emits every function together with all of its callees, so compile time grows
with the depth of the call graph times its size. Here each function is only lowered, and the rest is done once.
"""

import os
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import compiler, config
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from kvsim_kernels.jit.functions import KERNELS, is_set
from kvsim_kernels.jit.loader import SYMBOL
from kvsim_kernels.jit.state_type import WORD, StateType, vector

_registered: set[Callable[..., Any]] = set()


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
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, arguments, None, flags, {}, library=library
    )


def _widen(argument: Any) -> Any:
    """One version of a kernel serves every signed or narrow integer, literal or not."""
    argument = types.unliteral(argument)
    if isinstance(argument, types.IntEnumMember):
        return types.int64
    return types.int64 if isinstance(argument, types.Integer) and argument != types.uint64 else argument


def _register(function: Callable[..., Any]) -> None:
    versions: dict[tuple[Any, ...], Any] = {}

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if keywords or len(arguments) != function.__code__.co_argcount:
                return None
            arguments = tuple(map(_widen, arguments))
            if arguments not in versions:
                try:
                    versions[arguments] = _lower(function, arguments)
                except Exception as error:
                    # numba retries a failed call at every level of the call graph.
                    versions[arguments] = error
            if isinstance(versions[arguments], Exception):
                raise versions[arguments]
            return versions[arguments].signature

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        version = versions[signature.args]
        context.add_linking_libs([version.library])
        return context.call_internal(builder, version.fndesc, signature, arguments)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(lower)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return types.Array(from_dtype(kind), 1, "C")
    return types.int64 if kind is int else StateType(kind)


def _exported(lowered: Any) -> Any:
    """A module with the function that `loader.SYMBOL` describes."""
    context, signature = lowered.target_context, lowered.signature
    module, pointer = context.create_module(SYMBOL), ir.IntType(8).as_pointer()
    function = ir.Function(module, ir.FunctionType(pointer, [WORD.as_pointer()]), SYMBOL)
    builder, words = ir.IRBuilder(function.append_basic_block()), function.args[0]
    arguments = []
    for at, kind in enumerate(signature.args):
        value, length = (builder.load(builder.gep(words, [WORD(2 * at + half)])) for half in (0, 1))
        if isinstance(kind, types.Array):
            value = vector(context, builder, kind, value, length)
        elif isinstance(kind, StateType):
            value = builder.inttoptr(value, WORD.as_pointer())
        arguments.append(value)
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
    for callee in KERNELS:
        if callee not in _registered:
            _registered.add(callee)
            _register(callee)
    lowered = _lower(function, tuple(map(_numba_type, kinds)))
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
