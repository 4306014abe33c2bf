"""A user's eviction policy as machine code that the kernels call by its address, and what to say when it fails."""

import math
import re
import threading
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from kvsim.config.policies import describe_failure, is_helper
from kvsim.spec import POLICY_PARAMETERS, Deployment, UserPolicy
from kvsim.util.errors import InputError
from kvsim_kernels.jit.functions import is_set
from kvsim_kernels.jit.state import PolicyFunction
from kvsim_kernels.sim.loop import Sim

_SIGNATURE = "float64(float64, float64, int64, int64, int64, float64)"

_lock = threading.Lock()
_compiled: dict[
    str, tuple[int, object] | str
] = {}  # by digest: the address and what owns it, or why there is none


def address_of(policy: UserPolicy) -> int:
    """Each process compiles a policy once."""
    with _lock:
        if policy.digest not in _compiled:
            _compiled[policy.digest] = _compile(policy)
    compiled = _compiled[policy.digest]
    if isinstance(compiled, str):
        raise InputError(compiled)
    return compiled[0]


def failure_of(deployment: Deployment, s: Sim) -> InputError:
    """Compiled code only says that there was no number, so the same call is made again in Python, to see why."""
    call = s.policing
    levels = [*deployment.roles, *(role.host for role in deployment.roles if role.host), *deployment.tiers]
    policy = next(
        each
        for each in (level.eviction.policy for level in levels)  # type: ignore[attr-defined]
        if isinstance(each, UserPolicy) and address_of(each) == s.policies[call.policy].address
    )
    arguments = [getattr(call, name) for name in POLICY_PARAMETERS]
    path, line = policy.function.__code__.co_filename, policy.function.__code__.co_firstlineno
    try:
        value = policy.function(*arguments)
        fault = f"{path}, line {line}: it returned {'NaN' if value is not None else None}"
    except Exception as error:
        fault = describe_failure(error, path)
    shown = ", ".join(f"{name}={getattr(call, name):g}" for name in POLICY_PARAMETERS if name in policy.reads)
    return InputError(
        f"the eviction policy {policy.name} failed{f' at {shown}' if shown else ''}: {fault.rstrip('.')}. "
        "Make it return a number for every range."
    )


def _guarded(function: Callable[..., float]) -> Callable[..., float]:
    """An exception cannot cross a C call, and would be lost."""

    def call(
        now_s: float, created_s: float, hits: int, start_token: int, end_token: int, hint: float
    ) -> float:
        try:
            return float(function(now_s, created_s, hits, start_token, end_token, hint))
        except Exception:
            return math.nan

    return call


def _compile(policy: UserPolicy) -> tuple[int, object] | str:
    if is_set("NUMBA_DISABLE_JIT"):
        import ctypes

        callback = PolicyFunction(_guarded(policy.function))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0, callback
    import numba

    try:
        function = _jitted(policy.function, {})
        function.compile(_SIGNATURE)
        function.disable_compile()
        compiled = numba.cfunc(_SIGNATURE)(_guarded(function))
    except Exception as error:  # numba raises errors of many kinds
        return _describe_compile_error(policy, error)
    return compiled.address, compiled


def _jitted(function: Any, done: dict[FunctionType, Any]) -> Any:
    """With the plain functions that it calls compiled too."""
    import numba

    if not is_helper(function):
        return function
    if function not in done:
        cells, scope = tuple(CellType() for _ in function.__closure__ or ()), dict[str, Any]()
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells or None)
        done[function] = numba.njit(boundscheck=True)(copy)
        scope |= {name: _jitted(value, done) for name, value in function.__globals__.items()}
        for cell, source in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = _jitted(source.cell_contents, done)
    return done[function]


def _describe_compile_error(policy: UserPolicy, error: Exception) -> str:
    code, text = policy.function.__code__, re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    place = re.search(rf'{re.escape(code.co_filename.rpartition("/")[2])}", line (\d+)', text)
    reason = (
        " ".join(lines[:2]) if lines and lines[0].endswith(":") else next(iter(lines), type(error).__name__)
    )
    return (
        f"the eviction policy {policy.name} does not compile: {code.co_filename}, line "
        f"{place[1] if place else code.co_firstlineno}: {reason.rstrip('.')}. It has to return one number, and can "
        "use arithmetic, math, numpy, constants, and functions that do the same."
    )
