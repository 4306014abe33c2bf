"""From a kernel's bytecode to numba's typed form of it, by only those of numba's steps that a kernel needs.

The others are for closures, `with`, array expressions and reference counts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import bytecode, errors, interpreter, ssa, typeinfer
from numba.core.registry import cpu_target
from numba.core.rewrites import static_binop, static_getitem, static_raise
from numba.core.typeconv import Conversion

from kvsim_kernels.jit.extension import declared_result

_REWRITES = (
    static_binop.DetectStaticBinops,
    static_getitem.RewriteConstGetitems,
    static_raise.RewriteConstRaises,
)


class Typed(NamedTuple):
    """Each variable of `code` is assigned once."""

    code: Any
    variables: dict[str, Any]
    calls: dict[Any, Any]


class _Interpreter(interpreter.Interpreter):
    def post_process(self, peepholes: list[Any], code: Any) -> Any:
        return code


def is_plain(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether this is `min`, `max` or `int` of numbers, for each of which numba would compile a function."""
    key = getattr(function, "typing_key", None)
    is_known = key is int if len(arguments) == 1 else key in (min, max)
    return is_known and all(isinstance(each, types.Number | types.Boolean) for each in arguments)


def _plain_signature(function: Any, arguments: tuple[Any, ...]) -> Any:
    result = cpu_target.typing_context.unify_types(*arguments)
    if function.typing_key is int and not isinstance(result, types.Integer):
        result = types.int64
    return result(*arguments)


class _Memory:
    """numba's typing context, which searches its templates anew for each question, with the answers kept."""

    def __init__(self) -> None:
        self._context = cpu_target.typing_context
        self.resolve_getattr = functools.cache(self._context.resolve_getattr)
        self.resolve_setattr = functools.cache(self._context.resolve_setattr)
        self.resolve_setitem = functools.cache(self._context.resolve_setitem)
        self.resolve_static_getitem = functools.cache(self._context.resolve_static_getitem)
        self._resolve_call = functools.cache(self._resolve_call_anew)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def _resolve_call_anew(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        if is_plain(function, arguments):
            return _plain_signature(function, tuple(map(types.unliteral, arguments)))
        return self._context.resolve_function_type(function, arguments, {})

    def resolve_function_type(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if keywords:
            return self._context.resolve_function_type(function, arguments, keywords)
        return self._resolve_call(function, tuple(arguments))


class _Constraints(typeinfer.ConstraintNetwork):
    def propagate(self, inferer: Any) -> list[Exception]:
        """As numba does, without gathering each constraint's warnings."""
        failures: list[Exception] = []
        for constraint in self.constraints:
            try:
                constraint(inferer)
            except errors.TypingError as error:  # a later round may know more
                failures.append(errors.TypingError(str(error), loc=constraint.loc, highlighting=False))
        return failures


_memory = functools.cache(_Memory)


def _instructions(identity: Any) -> Any:
    """Most of Python's are room for its caches, which numba would step through one by one."""
    instructions = bytecode.ByteCode(identity)
    for each in reversed(instructions.table.values()):
        following = instructions.table.get(each.next)
        if following and following.opname == "CACHE" and not each.is_jump:
            each.next = following.next
    return instructions


def _translate(function: Callable[..., Any]) -> Any:
    if function.__code__.co_exceptiontable:
        raise errors.TypingError(f"{function.__name__} has a `try` or a `with`, which a kernel cannot")
    identity = bytecode.FunctionIdentity.from_function(function)
    code = _Interpreter(identity).interpret(_instructions(identity))
    for rewrite in (each(None) for each in _REWRITES):
        for label, block in code.blocks.items():
            if rewrite.match(code, block, None, None):
                code.blocks[label] = rewrite.apply()
    return ssa.reconstruct_ssa(code)


def infer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Typed:
    code = _translate(function)
    inferer = typeinfer.TypeInferer(_memory(), code, None)
    inferer.constraints = _Constraints()
    for at, (name, kind) in enumerate(zip(code.arg_names, arguments, strict=True)):
        inferer.seed_argument(name, at, kind)
    inferer.build_constraint()
    inferer.propagate()
    variables, result, calls = inferer.unify()
    conversion = cpu_target.typing_context.can_convert(result, declared_result(function))
    if conversion is None or conversion > Conversion.safe:
        message = f"{function.__name__} returns {result}, and its annotation says {declared_result(function)}"
        raise errors.TypingError(message, code.loc)
    return Typed(code, variables, calls)
