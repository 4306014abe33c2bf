"""A `Table` in compiled code. Unlike an array it has no negative indices, so finding a row is one addition."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from kvsim_kernels.jit.state import prefetch

_CACHE_LINE_BYTES = 64


class TableType(types.Type):
    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Table({record._code})")


@register_model(TableType)
class _Model(models.StructModel):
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


@lower_builtin(operator.getitem, TableType, types.int64)
def _row(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    table, index = context.make_helper(builder, signature.args[0], arguments[0]), arguments[1]
    if context.enable_boundscheck:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, table.rows)):
            context.call_conv.return_user_exc(builder, IndexError, ("a row outside its table",))
    return builder.gep(table.first, [index], inbounds=True)


@lower_builtin(len, TableType)
def _length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.make_helper(builder, signature.args[0], arguments[0]).rows


@lower_builtin(prefetch, TableType, types.int64)
def _prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    table, flag = context.make_helper(builder, signature.args[0], arguments[0]), ir.IntType(32)
    address = builder.bitcast(builder.gep(table.first, [arguments[1]]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    intrinsic = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for offset in range(0, signature.args[0].record.size, _CACHE_LINE_BYTES):
        line = builder.gep(address, [flag(offset)])
        builder.call(intrinsic, [line, flag(0), flag(3), flag(1)])  # to read, into every level, as data
    return context.get_dummy_value()
