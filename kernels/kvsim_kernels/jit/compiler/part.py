"""The kernels that one process lowers for an entry, as one LLVM module."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import compiler, errors, targetconfig
from numba.core.typeconv import Conversion

from kvsim_kernels.jit.compiler import lowering
from kvsim_kernels.jit.compiler.inference import infer
from kvsim_kernels.jit.extension import WORD, declared_result, load_arguments, register
from kvsim_kernels.jit.functions import KERNELS
from kvsim_kernels.jit.loader import SYMBOL

Version = tuple[Callable[..., Any], tuple[Any, ...]]
"""A kernel and numba's types of its arguments."""

_called: list[Version] = []  # by the kernel that is being lowered


def _emit_call(function: Callable[..., Any], context: Any, builder: Any, signature: Any, values: Any) -> Any:
    _called.append((function, signature.args))
    exception, result = lowering.call(builder, function, signature.args, values)
    with builder.if_then(lowering.is_raised(builder, exception), likely=False):
        context.call_conv.leave(builder, exception)
    return result


class Part:
    """Its user holds numba's lock."""

    def __init__(self) -> None:
        for function in KERNELS:
            register(function, _emit_call)
        self._context = lowering.target_context()
        self._context.refresh()
        self._module = self._context.create_module(SYMBOL)
        self._helpers = self._context.codegen().create_library("helpers")  # gathers numba's own functions
        self._flags = compiler.Flags()
        self._flags.error_model, self._flags.nrt = "numpy", False

    def lower(self, version: Version) -> list[Version]:
        """Add a kernel, and return those that it calls."""
        function, arguments = version
        _called.clear()
        with targetconfig.ConfigStack().enter(self._flags), self._context.push_code_library(self._helpers):
            typed, declared = infer(function, arguments), declared_result(function)
            conversion = self._context.typing_context.can_convert(typed.result, declared)
            if conversion is None or conversion > Conversion.safe:
                message = f"{function.__name__} returns {typed.result}, and its annotation says {declared}"
                raise errors.TypingError(message, typed.code.loc)
            lowering.Lower(lowering.declare(self._module, *version), typed).lower_kernel(arguments, declared)
        return list(dict.fromkeys(_called))

    def export(self, entry: Version) -> None:
        """Add the function that `loader.SYMBOL` describes."""
        pointer, result_type = ir.IntType(8).as_pointer(), declared_result(entry[0])
        function = ir.Function(self._module, ir.FunctionType(pointer, [WORD.as_pointer()]), SYMBOL)
        builder, words = ir.IRBuilder(function.append_basic_block()), function.args[0]
        values = load_arguments(self._context, builder, entry[1], words)
        exception, result = lowering.call(builder, *entry, values)
        if result_type != types.none:
            builder.store(self._context.cast(builder, result, result_type, types.int64), words)
        builder.ret(builder.bitcast(exception, pointer))

    def finish(self) -> Any:
        module = llvm.parse_assembly(str(self._module))
        module.verify()
        for library in dict.fromkeys(self._helpers._linking_libraries):
            module.link_in(library._get_module_for_linking(), preserve=True)
        return module
