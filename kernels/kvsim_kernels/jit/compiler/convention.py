"""How kernels call each other.

A kernel returns a pair: numba's record of the exception that it raised, or null, and its result. numba's own
functions write both through pointers, which leaves LLVM far more to clear away.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import callconv
from numba.core.cpu import CPUContext
from numba.core.registry import cpu_target

from kvsim_kernels.jit.extension import declared_result

_NO_EXCEPTION = callconv.excinfo_ptr_t(None)


class Builder(ir.IRBuilder):
    """Of a kernel's function."""

    can_raise = False

    def leave(self, exception: Any) -> None:
        self.can_raise = True
        self.ret(self.insert_value(self.function.ftype.return_type(ir.Undefined), exception, 0))

    def leave_if_raised(self, exception: Any) -> None:
        with self.if_then(self.icmp_unsigned("!=", exception, _NO_EXCEPTION), likely=False):
            self.leave(exception)


class _Convention(callconv.CPUCallConv):
    def return_user_exc(self, builder: Any, exc: Any, exc_args: Any = None, *_: Any, **__: Any) -> None:
        builder.leave(self.context.get_python_api(builder).serialize_object((exc, exc_args, None)))

    def return_status_propagate(self, builder: Any, status: Any) -> None:
        builder.leave(status.excinfoptr)


class _Context(CPUContext):
    """numba's own, with no reference counts and no error for a division by zero."""

    def __init__(self) -> None:
        usual = cpu_target.target_context
        usual.refresh()
        self._usual = usual.subtarget(
            enable_nrt=False, error_model=callconv.create_error_model("numpy", usual)
        )
        self.__dict__ |= vars(self._usual)

    @functools.cached_property
    def call_conv(self) -> _Convention:
        return _Convention(self._usual)

    def refresh(self) -> None:
        self._usual.refresh()

    def compile_subroutine(self, *arguments: Any, **keywords: Any) -> Any:
        """One of numba's helpers, which keeps numba's convention."""
        return self._usual.compile_subroutine(*arguments, **keywords)


target_context = functools.cache(_Context)


@functools.cache
def _symbol(function: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
    digest = hashlib.sha256(ascii((function.__code__.co_firstlineno, arguments)).encode())
    return f"{function.__module__}.{function.__qualname__}.{digest.hexdigest()[:8]}"


def declare(module: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    name, context = _symbol(function, arguments), target_context()
    if name not in module.globals:
        pair = ir.LiteralStructType([_NO_EXCEPTION.type, context.get_value_type(declared_result(function))])
        ir.Function(module, ir.FunctionType(pair, packer(arguments).argument_types), name)
    return module.globals[name]


def call(
    builder: Any, function: Callable[..., Any], arguments: tuple[Any, ...], values: Any
) -> tuple[Any, Any]:
    """The exception and the result."""
    callee = declare(builder.module, function, arguments)
    pair = builder.call(callee, packer(arguments).as_arguments(builder, values))
    return builder.extract_value(pair, 0), builder.extract_value(pair, 1)


@functools.cache
def packer(arguments: tuple[Any, ...]) -> Any:
    return target_context().get_arg_packer(arguments)
