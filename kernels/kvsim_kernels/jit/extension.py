"""Teaches numba about states, tables and kernels. Both compilers build on it.

Every numba release must run this file, so it keeps to the low-level extension interface that other libraries use.
"""

import functools
import hashlib
import operator
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

import numpy as np
from llvmlite import ir
from numba import from_dtype, typeof, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from kvsim_kernels.jit.functions import is_unused
from kvsim_kernels.jit.state import Record, State, call_address, prefetch

WORD = ir.IntType(64)
_CACHE_LINE_BYTES = 64

EmitCall = Callable[[Callable[..., Any], Any, Any, Any, Any], Any]
"""From a kernel, and numba's context, builder, signature and arguments, to the result of a call."""


class RecordType(types.Type):
    """A pointer to a record.

    Unlike with numba's own, LLVM is told that a write to one field changes no other, of this or any kind of record.
    It can then keep what it has read in registers.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.layout: dict[str, Any] = dict(dtype.fields or {})
        self.size = dtype.itemsize
        digest = hashlib.sha256(str(dtype).encode()).hexdigest()[:8]
        super().__init__(f"Record_{next(reversed(self.layout), '')}_{digest}")

    def field(self, name: str) -> Any:
        return from_dtype(self.layout[name][0])


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record_type: RecordType) -> None:
        super().__init__(manager, record_type, ir.ArrayType(ir.IntType(8), record_type.size).as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record_type: RecordType, name: str) -> Any:
        return _widen(record_type.field(name)) if name in record_type.layout else None


def _field_address(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    address = builder.gep(record, [WORD(0), WORD(record_type.layout[name][1])], inbounds=True)
    return builder.bitcast(address, context.get_data_type(record_type.field(name)).as_pointer())


@functools.lru_cache(1024)
def _tag(module: Any, field: str) -> Any:
    kind = module.add_metadata([field, module.add_metadata(["records"]), WORD(0)])
    return module.add_metadata([kind, kind, WORD(0)])


@lower_getattr_generic(RecordType)
def _read_field(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    value = builder.load(_field_address(context, builder, record_type, record, name))
    value.set_metadata("tbaa", _tag(builder.module, f"{record_type}.{name}"))
    kind = record_type.field(name)
    if kind == types.boolean:
        return builder.icmp_unsigned("!=", value, value.type(0))
    return context.cast(builder, value, kind, _widen(kind))


@lower_setattr_generic(RecordType)
def _write_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    record_type, kind = signature.args[0], signature.args[0].field(name)
    value = context.cast(builder, arguments[1], signature.args[1], kind)
    if kind == types.boolean:
        value = builder.zext(value, context.get_data_type(kind))
    store = builder.store(value, _field_address(context, builder, record_type, arguments[0], name))
    store.set_metadata("tbaa", _tag(builder.module, f"{record_type}.{name}"))


class TableType(types.Type):
    """Unlike an array a table has no negative indices, so finding a row is one addition."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Table({record})")

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return "Table", (self.record,)


_FIRST, _ROWS = range(2)


@register_model(TableType)
class _TableModel(models.StructModel):
    def __init__(self, manager: Any, table_type: TableType) -> None:
        super().__init__(manager, table_type, [("first", table_type.record), ("rows", types.int64)])


@infer_global(operator.getitem)
class _RowTemplate(AbstractTemplate):
    def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        table, index = arguments
        if isinstance(table, TableType) and isinstance(index, types.Integer | types.IntEnumMember):
            return table.record(table, types.int64)
        return None


@infer_global(len)
class _LengthTemplate(AbstractTemplate):
    def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return types.int64(*arguments) if isinstance(arguments[0], TableType) else None


@infer_global(prefetch)
class _PrefetchTemplate(AbstractTemplate):
    def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return types.none(arguments[0], types.int64) if isinstance(arguments[0], TableType) else None


_CALLED = (*[types.float64] * 2, *[types.int64] * 3, types.float64)


@infer_global(call_address)
class _CallTemplate(AbstractTemplate):
    def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return types.float64(types.int64, *_CALLED)


@lower_builtin(call_address, types.int64, *_CALLED)
def _call_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = ir.FunctionType(ir.DoubleType(), [each.type for each in arguments[1:]])
    return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])


@lower_builtin(operator.getitem, TableType, types.int64)
def _row(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    table, index = arguments
    if context.enable_boundscheck:
        with cgutils.if_unlikely(
            builder, builder.icmp_unsigned(">=", index, builder.extract_value(table, _ROWS))
        ):
            context.call_conv.return_user_exc(builder, IndexError, ("a row outside its table",))
    return builder.gep(builder.extract_value(table, _FIRST), [index], inbounds=True)


@lower_builtin(len, TableType)
def _length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], _ROWS)


@lower_builtin(prefetch, TableType, types.int64)
def _prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    first, flag = builder.extract_value(arguments[0], _FIRST), ir.IntType(32)
    address = builder.bitcast(builder.gep(first, [arguments[1]]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    intrinsic = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for offset in range(0, signature.args[0].record.size, _CACHE_LINE_BYTES):
        line = builder.gep(address, [flag(offset)])
        builder.call(intrinsic, [line, flag(0), flag(3), flag(1)])  # to read, into every level, as data
    return context.get_dummy_value()


class StateType(types.Type):
    """A pointer to the address and the length of each member."""

    def __init__(self, state: type[State]) -> None:
        self.state = state
        super().__init__(f"{state.__module__}.{state.__qualname__}")

    def member(self, name: str) -> Any:
        return _member_type(*self.state.layout[name])


@functools.cache
def _member_type(dtype: np.dtype[Any], single: bool) -> Any:
    if dtype.names is None:
        return numba_type(dtype)
    return RecordType(dtype) if single else TableType(RecordType(dtype))


@register_model(StateType)
class _StateModel(models.PrimitiveModel):
    def __init__(self, manager: Any, state_type: StateType) -> None:
        super().__init__(manager, state_type, WORD.as_pointer())


@infer_getattr
class _Members(AttributeTemplate):
    key = StateType

    def generic_resolve(self, state_type: StateType, name: str) -> Any:
        return state_type.member(name) if name in state_type.state.layout else None


@lower_getattr_generic(StateType)
def _member(context: Any, builder: Any, state_type: StateType, block: Any, name: str) -> Any:
    def word(index: int) -> Any:
        load = builder.load(builder.gep(block, [WORD(index)]))
        load.set_metadata("invariant.load", builder.module.add_metadata([]))
        return load

    at = 2 * list(state_type.state.layout).index(name)
    return _from_words(context, builder, state_type.member(name), word(at), word(at + 1))


def _from_words(context: Any, builder: Any, kind: Any, address: Any, length: Any) -> Any:
    """A value over memory that Python owns. An int stands in the place of the address."""
    if kind == types.int64:
        return address
    if isinstance(kind, RecordType | StateType):
        return builder.inttoptr(address, context.get_value_type(kind))
    if isinstance(kind, TableType):
        first = builder.inttoptr(address, context.get_value_type(kind.record))
        return cgutils.make_anonymous_struct(builder, [first, length])
    model, size = context.data_model_manager[kind], WORD(kind.dtype.bitwidth // 8)
    data = builder.inttoptr(address, context.get_data_type(kind.dtype).as_pointer())
    shape, strides = (cgutils.pack_array(builder, [each]) for each in (length, size))
    array = context.get_constant_null(kind)
    for name, value in {
        "nitems": length,
        "itemsize": size,
        "data": data,
        "shape": shape,
        "strides": strides,
    }.items():
        array = model.set(builder, array, value, name)
    return array


def numba_type(kind: Any) -> Any:
    """Of an entry's argument, whose kind is a vector's dtype, `int` or a class of state."""
    if isinstance(kind, np.dtype):
        return types.Array(from_dtype(kind), 1, "C")
    return types.int64 if kind is int else StateType(kind)


def load_arguments(context: Any, builder: Any, kinds: tuple[Any, ...], words: Any) -> list[Any]:
    """An entry's arguments, from a pointer to two words for each."""
    loaded = [builder.load(builder.gep(words, [WORD(at)])) for at in range(2 * len(kinds))]
    return [
        _from_words(context, builder, *each) for each in zip(kinds, loaded[::2], loaded[1::2], strict=True)
    ]


def _widen(argument: Any) -> Any:
    """One version of a kernel serves every signed or narrow integer, literal or not."""
    argument = types.unliteral(argument)
    if isinstance(argument, types.IntEnumMember):
        return types.int64
    return types.int64 if isinstance(argument, types.Integer) and argument != types.uint64 else argument


def _is_left_out(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    return any(isinstance(each, StateType) and is_unused(function, each.state) for each in arguments)


def _hinted_type(hint: Any) -> Any:
    if parts := get_args(hint):
        return types.Tuple([_hinted_type(part) for part in parts])
    return RecordType(hint.dtype) if issubclass(hint, Record) else typeof(hint())


@functools.cache
def declared_result(function: Callable[..., Any]) -> Any:
    """A kernel returns nothing, a number, a record or a tuple of these, so its callers need not wait for its code."""
    return _hinted_type(get_type_hints(function)["return"])


@functools.cache
def register(function: Callable[..., Any], emit_call: EmitCall) -> None:
    """Let compiled code call `function`, which has a version for each set of argument types."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if keywords or len(arguments) != function.__code__.co_argcount:
                return None
            return declared_result(function)(*map(_widen, arguments))

    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _is_left_out(function, signature.args):
            return emit_call(function, context, builder, signature, arguments)
        with builder.if_then(cgutils.true_bit):
            message = f"{function.__name__} is not compiled for this state"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))
        return context.get_constant_null(signature.return_type)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(call)
