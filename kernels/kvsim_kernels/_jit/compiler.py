"""Compiles an entry and its kernels as one LLVM module.

numba on its own optimises and emits every function together with all of its callees, so compile time grows
with the depth of the call graph times its size. Here a kernel is only lowered, and the entry does the rest.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from kvsim_kernels._jit.functions import KERNELS

_registered: set[Callable[..., Any]] = set()


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


class _EntryLibrary(JITCodeLibrary):
    def finalize(self) -> None:
        pending = list(self._linking_libraries)
        self._linking_libraries: list[Any] = []
        seen, private = set(), []
        while pending:
            library = pending.pop()
            if library in seen:
                continue
            seen.add(library)
            if isinstance(library, _KernelLibrary):
                module = library._final_module
                private += [function.name for function in module.functions if not function.is_declaration]
                self._final_module.link_in(module, preserve=True)
                pending += library._linking_libraries
            else:
                self._linking_libraries.append(library)
        for function in self._final_module.functions:
            if function.name in private:
                function.linkage = "internal"
        super().finalize()


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], is_entry: bool) -> Any:
    flags = compiler.Flags()
    flags.error_model = "numpy"
    flags.no_cfunc_wrapper = True
    flags.nrt = flags.release_gil = is_entry
    flags.no_compile = flags.no_cpython_wrapper = not is_entry
    context = cpu_target.target_context
    library = (_EntryLibrary if is_entry else _KernelLibrary)(context.codegen(), function.__qualname__)
    library.enable_object_caching()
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
                    versions[arguments] = _compile(function, arguments, False)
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


def compile_entry(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    for callee in KERNELS:
        if callee not in _registered:
            _registered.add(callee)
            _register(callee)
    return _compile(function, arguments, True)
