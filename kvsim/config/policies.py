"""The values of `eviction`: a built-in name, or a function of the user's.

A scenario or a saved sweep holds only a function's name and digest. The function itself comes from the program that
calls kvsim, or from a file that the command line names, so reading data never runs code.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import os
import runpy
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeGuard, get_args

import numpy as np

from kvsim.spec import POLICY_PARAMETERS, EvictionName, UserPolicy
from kvsim.util.errors import InputError, warn
from kvsim.util.fields import fold
from kvsim.util.files import unreadable
from kvsim.util.units import expected

BUILT_IN = get_args(EvictionName)
_CONSTANTS = (bool, int, float, complex, str, bytes, np.generic, type(None))
_LIBRARIES = ("numpy", "numba", "random")  # numba knows their functions by identity

_defined: dict[str, "EvictionPolicy"] = {}  # the latest of each name
_used: dict[str, UserPolicy] = {}  # by `as_plain`, so that plain settings resolve to the same function again
plugin_files: list[str] = []  # of the command that is running, which any command that repeats it needs too


class EvictionPolicy:
    """A function that `kvsim.eviction_policy` has made a value of `eviction`. It can still be called."""

    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *arguments: Any, **named: Any) -> float:
        return self._function(*arguments, **named)

    def __repr__(self) -> str:
        return f"<eviction policy {self._function.__name__}>"

    def _freeze(self) -> UserPolicy:
        """As it is now, with the present values of the variables that it reads."""
        facts: list[object] = []
        function = _detach(self._function, facts, {})
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
        policy = UserPolicy(function.__name__, digest, _parameters_read(function.__code__), function)
        return _used.setdefault(policy.as_plain(), policy)


def eviction_policy(function: Callable[..., float]) -> EvictionPolicy:
    """Make a function usable as `eviction` in `[serving]`, `[prefill]`, `[decode]`, `[host]` or `[disk]`.

    kvsim compiles it with numba, and calls it whenever a range of cached tokens has been used. The range with the
    lowest value leaves first, and among equals the one that was used longest ago.

    Args:
        function: Of `(now_s, created_s, hits, start_token, end_token, hint)`, which docs/guides/policies.md explains.

    Raises:
        InputError: It is no Python function of those six parameters.
    """
    function = _unwrap(function)
    signature = f"({', '.join(POLICY_PARAMETERS)})"
    if not isinstance(function, FunctionType):
        raise expected(f"a Python function of {signature}", function)
    code = function.__code__
    is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount
    names = code.co_varnames[: code.co_argcount]
    is_shuffled = any(
        name in POLICY_PARAMETERS and name != own for name, own in zip(names, POLICY_PARAMETERS, strict=False)
    )
    if is_variadic or is_shuffled or len(names) != len(POLICY_PARAMETERS):
        raise InputError(
            f"the eviction policy {function.__name__} takes {inspect.signature(function)}; make that {signature}"
        )
    _defined[function.__name__] = EvictionPolicy(function)
    return _defined[function.__name__]


def parse_eviction(value: object) -> EvictionName | UserPolicy:
    if isinstance(value, UserPolicy):
        return value
    if callable(value):
        return eviction_policy(value)._freeze()
    if built_in := next((name for name in BUILT_IN if name == fold(value)), None):
        return built_in
    text = str(value).strip()
    name, marked, digest = text.partition("@")
    if text in _used:
        return _used[text]
    if name in _defined:
        policy = _defined[name]._freeze()
        if digest not in ("", "user", policy.digest):
            warn(
                f"the eviction policy {name} has changed since it was recorded as {text}; it runs as it is now."
            )
        return policy
    if marked:
        raise InputError(
            f"{name} is a user's eviction policy, and is not loaded. Pass --plugin FILE with the file that defines "
            "it; in Python, define or import it first."
        )
    raise expected(
        f"one of {', '.join((*BUILT_IN, *_defined))}, or a policy that --plugin FILE defines", value
    )


def short_names(policies: Sequence[str]) -> list[str]:
    """Plain values of `eviction` with no digests, where the names alone tell them from each other and the built-in."""
    names = {text: text.partition("@")[0] for text in policies}
    counts = Counter(names.values())
    return [
        text if counts[names[text]] > 1 or fold(names[text]) in BUILT_IN else names[text] for text in policies
    ]


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a Python file for the policies that it defines."""
    path, before = os.path.expanduser(path), dict(_defined)
    try:
        with open(path, "rb"):
            pass
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        runpy.run_path(path, run_name="kvsim_plugin")
    except (Exception, SystemExit) as error:
        raise InputError(describe_failure(error, path)) from None
    names = [name for name, policy in _defined.items() if policy is not before.get(name)]
    if not names:
        raise InputError(f"{path}: defines no policy. Put @kvsim.eviction_policy above its function.")
    plugin_files.append(path)
    warn(
        *(
            f"{path}: {name} alone means the built-in policy. Write {name}@user for this file's."
            for name in names
            if fold(name) in BUILT_IN
        )
    )


def describe_failure(error: BaseException, path: str) -> str:
    """An exception of a user's code, with the last line of `path` that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f"{path}, line {lines[-1]}" if lines else path
    return (
        f"{place}: {error}" if isinstance(error, InputError) else f"{place}: {type(error).__name__}: {error}"
    )


def is_helper(value: object) -> TypeGuard[FunctionType]:
    """Whether it is a Python function that has to be compiled with the policy that calls it."""
    return isinstance(value, FunctionType) and (value.__module__ or "").partition(".")[0] not in _LIBRARIES


def _unwrap(value: Any) -> Any:
    """The Python function under kvsim's decorator, or numba's."""
    return value._function if isinstance(value, EvictionPolicy) else getattr(value, "py_func", value)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _parameters_read(code: CodeType) -> tuple[str, ...]:
    """The core keeps no history that a policy never reads, which spares it most of the work."""
    names = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        operand = instruction.argval
        if "FAST" in instruction.opname:
            names.update(operand if isinstance(operand, tuple) else [operand])
    return tuple(own for name, own in zip(code.co_varnames, POLICY_PARAMETERS, strict=False) if name in names)


def _detach(
    function: FunctionType, facts: list[object], done: dict[FunctionType, FunctionType]
) -> FunctionType:
    """A copy that needs nothing of its module, so it pickles by value. `facts` gets all that its result depends on."""
    if function in done:
        return done[function]
    code, scope = function.__code__, dict[str, Any](__name__="kvsim_policy")
    cells = tuple(CellType() for _ in code.co_freevars)
    copy = done[function] = FunctionType(code, scope, function.__name__, function.__defaults__, cells or None)
    names = list(dict.fromkeys(name for each in _codes(code) for name in each.co_names))
    with contextlib.suppress(OSError, SyntaxError):  # a function that was typed at a prompt has no file
        facts.append(inspect.getsource(code))
    # That file may have changed since it was run, and two lambdas can share a line.
    for each in _codes(code):
        facts += [
            each.co_code,
            [value for value in each.co_consts if isinstance(value, (*_CONSTANTS, tuple))],
        ]
    facts += [names, function.__defaults__]

    def frozen(value: Any) -> Any:
        value = _unwrap(value)
        if is_helper(value):
            return _detach(value, facts, done)
        if isinstance(value, np.ndarray):
            facts.append((value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest()))
            return value.copy()
        if isinstance(value, ModuleType):
            members = (vars(value).get(name) for name in names)
            facts.append(
                (value.__name__, [each for each in members if isinstance(each, (*_CONSTANTS, tuple))])
            )
        else:
            facts.append(
                value if isinstance(value, (*_CONSTANTS, tuple)) else getattr(value, "__name__", type(value))
            )
        return value

    scope |= {name: frozen(function.__globals__[name]) for name in names if name in function.__globals__}
    for cell, source in zip(cells, function.__closure__ or (), strict=True):
        cell.cell_contents = frozen(source.cell_contents)
    return copy
