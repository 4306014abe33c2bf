"""Lowers the statements of a typed kernel, with numba's own code for each operation."""

import functools
import operator
from types import SimpleNamespace
from typing import Any

from numba import types
from numba.core import cgutils, debuginfo, errors, lowering
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.registry import cpu_target
from numba.cpython.builtins import do_minmax

from kvsim_kernels.jit.compiler.convention import Builder, packer, target_context
from kvsim_kernels.jit.compiler.inference import Typed, is_plain
from kvsim_kernels.jit.extension import WORD


@functools.cache
def _implementation(function: Any, signature: Any) -> Any:
    return target_context().get_function(function, signature)


@functools.cache
def _operator(operation: Any, arguments: tuple[Any, ...]) -> Any:
    typing = cpu_target.typing_context
    function = typing.resolve_value_type(operation)
    return _implementation(function, function.get_call_type(typing, arguments, {}))


@functools.cache
def _attribute(owner: Any, name: str) -> tuple[Any, Any]:
    return target_context().get_getattr(owner, name), cpu_target.typing_context.resolve_getattr(owner, name)


def _divide(builder: Any, value: Any, divisor: Any, is_remainder: bool) -> Any:
    """Python's `//` or `%` of int64, and 0 for a divisor of 0, as in numba. Most divisors here are powers of two."""
    zero, mask = WORD(0), builder.sub(divisor, WORD(1))
    result = cgutils.alloca_once(builder, WORD)
    is_zero = builder.icmp_signed("==", divisor, zero)
    is_power = builder.icmp_unsigned(">", builder.xor(divisor, mask), mask)
    with builder.if_else(is_power, likely=True) as (power, other):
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


class Lower(lowering.Lower):
    """Keeps each variable as an LLVM value, where numba gives it a place on the stack."""

    def __init__(self, builder: Builder, typed: Typed) -> None:
        """Not numba's, which would make a module and a context for each function."""
        self.context, self.builder, self.function = target_context(), builder, builder.function
        self.func_ir, self.blocks, self.loc = typed.code, typed.code.blocks, typed.code.loc
        self.fndesc = SimpleNamespace(typemap=typed.variables, calltypes=typed.calls)
        self.debuginfo, self._loc_notify_registry = debuginfo.DummyDIBuilder(None, None, None, None), ()
        self._values: dict[str, Any] = {}

    def lower_body(self, arguments: tuple[Any, ...], result: Any) -> None:
        self.fnargs = packer(arguments).from_arguments(self.builder, self.function.args)
        self._result = result
        order = compute_cfg_from_blocks(self.blocks).topo_order()
        self.blkmap = {label: self.function.append_basic_block() for label in order}
        self.builder.branch(self.blkmap[order[0]])
        self._phis = {label: self._start_block(label) for label in order}
        for label in order:
            self.builder.position_at_end(self.blkmap[label])
            *body, last = self.blocks[label].body[len(self._phis[label]) :]
            for statement in body:
                self._lower_statement(statement)
            for target in last.get_targets():
                self._pass_values(label, target)
            self._lower_statement(last)

    def _start_block(self, label: int) -> list[Any]:
        """Its first statements, which choose a value by the block that came before."""
        self.builder.position_at_end(self.blkmap[label])
        statements = self.blocks[label].find_insts(numba_ir.Assign)
        phis = [
            each for each in statements if isinstance(each.value, numba_ir.Expr) and each.value.op == "phi"
        ]
        for name in (each.target.name for each in phis):
            self._values[name] = self.builder.phi(self.context.get_value_type(self.typeof(name)))
        return phis

    def _pass_values(self, label: int, target: int) -> None:
        for each in self._phis[target]:
            phi = self._values[each.target.name]
            source = each.value.incoming_values[each.value.incoming_blocks.index(label)]
            is_unset = source is numba_ir.UNDEFINED
            value = phi.type(None) if is_unset else self._cast_var(source, self.typeof(each.target.name))
            phi.add_incoming(value, self.builder.block)

    def _lower_statement(self, statement: Any) -> None:
        self.loc = statement.loc
        try:
            if isinstance(statement, numba_ir.Assign):
                name = statement.target.name
                self._values[name] = self.lower_assign(self.typeof(name), statement)
            elif isinstance(statement, numba_ir.Return):
                result = self._cast_var(statement.value, self._result)
                self.builder.ret(self.builder.insert_value(self.function.ftype.return_type(None), result, 1))
            else:
                self.lower_inst(statement)
        except errors.TypingError:  # a callee's
            raise
        except Exception as error:
            raise errors.LoweringError(str(error), self.loc) from error

    def loadvar(self, name: str) -> Any:
        return self._values[name]

    def _operands(self, variables: Any, signature: Any) -> list[Any]:
        return [self._cast_var(*each) for each in zip(variables, signature.args, strict=True)]

    def lower_binop(self, result_type: Any, expression: Any, operation: Any) -> Any:
        if operation is operator.pow:  # numba has code of its own for a constant power
            return super().lower_binop(result_type, expression, operation)
        signature = self.fndesc.calltypes[expression]
        values = self._operands((expression.lhs, expression.rhs), signature)
        if operation in (operator.floordiv, operator.mod) and {*signature.args, result_type} == {types.int64}:
            return _divide(self.builder, values[0], values[1], operation is operator.mod)
        value = _operator(operation, signature.args)(self.builder, values)
        return self.context.cast(self.builder, value, signature.return_type, result_type)

    def lower_getitem(self, result_type: Any, expression: Any, whole: Any, index: Any, signature: Any) -> Any:
        values = self._operands((whole, index), signature)
        value = _operator(operator.getitem, signature.args)(self.builder, values)
        return self.context.cast(self.builder, value, signature.return_type, result_type)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        if expression.op != "getattr" or isinstance(result_type, types.BoundFunction):
            return super().lower_expr(result_type, expression)
        owner = self.typeof(expression.value.name)
        read, kind = _attribute(owner, expression.attr)
        if read is None:
            return self.context.get_dummy_value()
        value = read(self.context, self.builder, owner, self.loadvar(expression.value.name), expression.attr)
        return self.context.cast(self.builder, value, kind, result_type)

    def _lower_call_normal(self, function: Any, expression: Any, signature: Any) -> Any:
        if expression.vararg or expression.kws or signature.pysig or signature.recvr:
            return super()._lower_call_normal(function, expression, signature)
        values = self._operands(expression.args, signature)
        if not is_plain(function, signature.args):
            return _implementation(function, signature)(self.builder, values, self.loc)
        if function.typing_key is int:
            return self.context.cast(self.builder, values[0], signature.args[0], signature.return_type)
        is_better = operator.lt if function.typing_key is min else operator.gt
        return do_minmax(self.context, self.builder, signature.args, values, is_better)
