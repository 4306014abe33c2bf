"""A `State` in compiled code: a pointer to the address and length of each member."""

from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from kvsim_kernels.jit.state import State
from kvsim_kernels.jit.table_type import TableType

WORD = ir.IntType(64)


class StateType(types.Type):
    def __init__(self, state: type[State]) -> None:
        self.state = state
        super().__init__(f"{state.__module__}.{state.__qualname__}")

    def member(self, name: str) -> Any:
        dtype, single = self.state.layout[name]
        if dtype.names is None:
            return types.Array(from_dtype(dtype), 1, "C")
        return from_dtype(dtype) if single else TableType(from_dtype(dtype))


@register_model(StateType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, state_type: StateType) -> None:
        super().__init__(manager, state_type, WORD.as_pointer())


@infer_getattr
class _Members(AttributeTemplate):
    key = StateType

    def generic_resolve(self, state_type: StateType, name: str) -> Any:
        return state_type.member(name) if name in state_type.state.layout else None


def vector(context: Any, builder: Any, kind: Any, address: Any, length: Any) -> Any:
    """An array over memory that Python owns."""
    array = context.make_array(kind)(context, builder)
    size = WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return array._getvalue()


@lower_getattr_generic(StateType)
def _member(context: Any, builder: Any, state_type: StateType, block: Any, name: str) -> Any:
    def word(index: int) -> Any:
        load = builder.load(builder.gep(block, [WORD(index)]))
        load.set_metadata("invariant.load", builder.module.add_metadata([]))
        return load

    at = 2 * list(state_type.state.layout).index(name)
    member = state_type.member(name)
    if isinstance(member, types.Record):
        return builder.inttoptr(word(at), context.get_value_type(member))
    if isinstance(member, TableType):
        table = context.make_helper(builder, member)
        table.first, table.rows = builder.inttoptr(word(at), table.first.type), word(at + 1)
        return table._getvalue()
    return vector(context, builder, member, word(at), word(at + 1))
