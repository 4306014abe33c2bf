"""Lowers an entry's kernels, callees first, and groups them into parts that LLVM can work on apart."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba.core import errors

from kvsim_kernels.jit import progress
from kvsim_kernels.jit.compiler import lowering
from kvsim_kernels.jit.compiler.machine_code import Part

# In LLVM's instructions before it optimises them. None depends on the number of cores, so neither does the code.
_MOST_INLINED = 2_500
_MOST_INLINED_IF_SHARED = 800  # of a function that has several callers
_PART_SIZE = 9_000


@dataclass(eq=False)
class _Version:
    """A kernel for one set of argument types."""

    function: Callable[..., Any]
    code: lowering.Code
    callees: list["_Version"]
    is_shared: bool = False

    @functools.cached_property
    def inlined(self) -> list["_Version"]:
        return [each for each in self.callees if not each.stands_alone]

    @functools.cached_property
    def size(self) -> int:
        return self.code.instructions + sum(each.size for each in self.inlined)

    @property
    def stands_alone(self) -> bool:
        """Then one part exports it. Any other version is copied into each part that calls it, to be inlined."""
        return self.size > (_MOST_INLINED_IF_SHARED if self.is_shared else _MOST_INLINED)


class Program:
    """Its user holds numba's lock. `send` takes a part, and what to call once that is built."""

    def __init__(
        self, kernels: list[Callable[..., Any]], send: Callable[[Part, Callable[[], None]], None]
    ) -> None:
        self._mentions = Counter(name for each in kernels for name in each.__code__.co_names)
        self._send_part = send
        self._versions: dict[tuple[Any, ...], _Version | None] = {}  # None while it is being lowered
        self._unsent: list[_Version] = []

    def add_entry(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        lowering.prepare()
        callees = [self._version(function, arguments)]
        self._unsent.append(_Version(function, lowering.lower_export(function, arguments), callees))
        self._send()

    def _version(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Version:
        if (function, arguments) not in self._versions:
            self._versions[function, arguments] = None
            self._versions[function, arguments] = self._lower(function, arguments)
        if version := self._versions[function, arguments]:
            return version
        raise errors.TypingError(f"{function.__name__} calls itself, which a kernel cannot do")

    def _lower(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Version:
        callees = []

        def code_of(callee: Callable[..., Any], its_arguments: tuple[Any, ...]) -> lowering.Code:
            callees.append(self._version(callee, its_arguments))
            return callees[-1].code

        code = lowering.lower_kernel(function, arguments, code_of)
        version = _Version(function, code, callees, is_shared=self._mentions[function.__name__] > 1)
        progress.note([function], progress.LOWERED)
        if sum(each.size for each in self._unsent) > _PART_SIZE:
            self._send()
        if version.stands_alone:
            self._unsent.append(version)
        return version

    def _send(self) -> None:
        members, self._unsent = self._unsent, []
        exported = [each.code.symbol for each in members]
        for member in members:
            members += [each for each in dict.fromkeys(member.inlined) if each not in members]
        # numba's helpers come last, since the linker keeps only those that are already called for.
        helpers = dict.fromkeys(text for each in members for text in each.code.helpers)
        modules = [*(each.code.text for each in members), *helpers]
        part = Part(modules=modules, exported=exported, target=lowering.target_options())
        self._send_part(
            part, functools.partial(progress.note, [each.function for each in members], progress.BUILT)
        )
