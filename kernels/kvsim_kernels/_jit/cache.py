"""Compiled entries in the user's cache folder.

numba's own cache misses a change in a callee's file, and serves unchecked code when bounds checks are on.
This one is keyed on every source file of the unit, that flag, the compiler and the CPU.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from kvsim_kernels._jit.functions import is_set

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size
_announced: set[str] = set()


def _sources(function: Callable[..., Any]) -> list[Path]:
    """An entry outside the package, such as a test's, may call any kernel."""
    source = Path(function.__code__.co_filename)
    package, unit, *_ = (*function.__module__.split("."), "")
    if package != _PACKAGE.name:
        return [source, *sorted(_PACKAGE.rglob("*.py"))]
    return [path for folder in ("_jit", unit) for path in sorted((_PACKAGE / folder).rglob("*.py"))]


def _cache_file(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Path:
    digest = hashlib.sha256()
    for path in _sources(function):
        digest.update(path.read_bytes())
    cpu = (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    digest.update(
        repr((function.__module__, kinds, llvmlite.__version__, cpu, is_set("NUMBA_BOUNDSCHECK"))).encode()
    )
    folder = Path(os.environ.get("KVSIM_CACHE_DIR") or platformdirs.user_cache_dir("kvsim"))
    return folder / "kernels" / f"{function.__name__}-{digest.hexdigest()[:24]}.bin"


def _read(path: Path) -> bytes | None:
    """The cached code, or None if it is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        partial.write_bytes(hashlib.sha256(code).digest() + code)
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


def machine_code(function: Callable[..., Any], kinds: tuple[Any, ...]) -> bytes:
    path = _cache_file(function, kinds)
    if code := _read(path):
        return code
    _announce("kvsim: compiling kernels for this machine. This happens once, and takes about a minute.")
    with _one_compiler(path):
        if code := _read(path):
            return code
        from kvsim_kernels._jit.compiler import compile_entry

        code = compile_entry(function, kinds)
        _write(path, code)
    return code
