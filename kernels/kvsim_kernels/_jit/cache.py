"""Compiled entries in the user's cache folder.

numba's own cache misses a change in a callee's file, and serves unchecked code when bounds checks are on.
This one is keyed on every source file of the unit, that flag, and the versions of Python, numba and the CPU.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from kvsim_kernels._jit.state_type import StateType

_SCALARS = {bool: numba.boolean, int: numba.int64, float: numba.float64}
_DIGEST_BYTES = hashlib.sha256().digest_size
_alive: list[Any] = []  # a result owns the machine code behind its entry point
_announced: set[str] = set()


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return numba.types.Array(numba.from_dtype(kind[0]), kind[1], "C")
    return _SCALARS.get(kind) or StateType(kind)


def _unit(function: Callable[..., Any]) -> Path:
    """The unit's folder, or the function's own file if it is in none."""
    source = Path(function.__code__.co_filename)
    package = Path(__file__).parents[1]
    return package / source.relative_to(package).parts[0] if source.is_relative_to(package) else source


def _cache_file(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Path:
    unit = _unit(function)
    # An entry outside the package, such as a test's, may call any kernel.
    roots = [Path(__file__).parent, unit] if unit.is_dir() else [Path(__file__).parents[1]]
    sources = [path for root in roots for path in sorted(root.rglob("*.py"))]
    digest = hashlib.sha256()
    for path in sources if unit.is_dir() else [unit, *sources]:
        digest.update(path.read_bytes())
    machine = cpu_target.target_context.codegen().magic_tuple()
    versions = (sys.version, numba.__version__, machine, bool(numba.config.BOUNDSCHECK))
    digest.update(repr((function.__module__, arguments, versions)).encode())
    folder = Path(os.environ.get("KVSIM_CACHE_DIR") or platformdirs.user_cache_dir("kvsim"))
    return folder / "kernels" / f"{function.__name__}-{digest.hexdigest()[:24]}.bin"


def _load(path: Path) -> Any:
    """The cached result, or None if it is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != stored[:_DIGEST_BYTES]:
        return None
    rtsys.initialize(cpu_target.target_context)
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def _save(path: Path, result: Any) -> None:
    payload = serialize.dumps(result._reduce())
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        partial.write_bytes(hashlib.sha256(payload).digest() + payload)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        _announce(
            f"kvsim: cannot keep compiled kernels in {path.parent} ({error.strerror}), so each run compiles "
            "again. Set KVSIM_CACHE_DIR to a writable folder."
        )


def _announce(message: str) -> None:
    if message not in _announced:
        _announced.add(message)
        logging.getLogger("kvsim").warning(message)


@contextlib.contextmanager
def _one_compiler(path: Path) -> Iterator[None]:
    """Make a second process wait for the first one's result, where the folder allows a lock."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def load_or_compile(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Callable[..., Any]:
    arguments = tuple(map(_numba_type, kinds))
    with global_compiler_lock:
        path = _cache_file(function, arguments)
        result = _load(path)
        if result is None:
            _announce(
                "kvsim: compiling kernels for this machine. This happens once and takes a minute or two."
            )
            with _one_compiler(path):
                result = _load(path)
                if result is None:
                    from kvsim_kernels._jit.compiler import compile_entry

                    result = compile_entry(function, arguments)
                    _save(path, result)
    _alive.append(result)
    return result.entry_point
