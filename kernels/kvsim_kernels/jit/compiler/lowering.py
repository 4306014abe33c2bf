"""From a kernel to the text of an LLVM module."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import compiler, config, targetconfig

from kvsim_kernels.jit.compiler import convention
from kvsim_kernels.jit.compiler.convention import target_context
from kvsim_kernels.jit.compiler.inference import infer
from kvsim_kernels.jit.compiler.statements import Lower
from kvsim_kernels.jit.extension import WORD, declared_result, load_arguments, register
from kvsim_kernels.jit.functions import KERNELS
from kvsim_kernels.jit.loader import SYMBOL


class Code(NamedTuple):
    symbol: str
    text: str
    instructions: int = 0
    can_raise: bool = True
    helpers: tuple[str, ...] = ()  # the modules of numba's own functions that it calls


CodeOf = Callable[[Callable[..., Any], tuple[Any, ...]], Code]
"""Gives a callee's code for the types of its arguments. It is asked once for each call."""


class _Builder(convention.Builder):
    def __init__(self, function: Any, code_of: CodeOf) -> None:
        super().__init__(function.append_basic_block())
        self.code_of = code_of


def _emit_call(
    function: Callable[..., Any], context: Any, builder: _Builder, signature: Any, values: Any
) -> Any:
    exception, result = convention.call(builder, function, signature.args, values)
    if builder.code_of(function, signature.args).can_raise:
        builder.leave_if_raised(exception)
    return result


def prepare() -> None:
    """Have numba know every kernel that has been imported."""
    for function in KERNELS:
        register(function, _emit_call)
    target_context().refresh()


def target_options() -> dict[str, Any]:
    """Those with which numba makes its own target machine."""
    options = {"opt": int(config.OPT)}
    target_context().codegen()._customize_tm_options(options)
    return options


@functools.cache
def _helper_text(library: Any) -> str:
    return str(library._get_module_for_linking())


def lower_kernel(function: Callable[..., Any], arguments: tuple[Any, ...], code_of: CodeOf) -> Code:
    context, flags = target_context(), compiler.Flags()
    flags.error_model, flags.nrt = "numpy", False
    module, libraries = context.create_module(function.__name__), list[Any]()
    builder = _Builder(convention.declare(module, function, arguments), code_of)
    library = SimpleNamespace(add_linking_library=libraries.append)
    with targetconfig.ConfigStack().enter(flags), context.push_code_library(library):
        Lower(builder, infer(function, arguments)).lower_body(arguments, declared_result(function))
    instructions = sum(len(block.instructions) for block in builder.function.blocks)
    helpers = tuple(map(_helper_text, libraries))
    return Code(builder.function.name, str(module), instructions, builder.can_raise, helpers)


def lower_export(entry: Callable[..., Any], arguments: tuple[Any, ...]) -> Code:
    """The function that `loader.SYMBOL` describes."""
    context, pointer, result_type = target_context(), ir.IntType(8).as_pointer(), declared_result(entry)
    function = ir.Function(
        context.create_module(SYMBOL), ir.FunctionType(pointer, [WORD.as_pointer()]), SYMBOL
    )
    builder, words = ir.IRBuilder(function.append_basic_block()), function.args[0]
    values = load_arguments(context, builder, arguments, words)
    exception, result = convention.call(builder, entry, arguments, values)
    if result_type != types.none:
        builder.store(context.cast(builder, result, result_type, types.int64), words)
    builder.ret(builder.bitcast(exception, pointer))
    return Code(SYMBOL, str(function.module))
