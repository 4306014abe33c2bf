"""Finds an entry's machine code in the cache, or compiles it.

numba's own cache misses a change in a callee's file, and serves unchecked code when bounds checks are on.
This one is keyed on every source file of the unit as it was imported, the compiler, its settings and the target.
Code is kept only if it is certain to be what its key says.
"""

import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from kvsim_kernels.jit import folder
from kvsim_kernels.jit.functions import is_set
from kvsim_kernels.jit.sources import Sources

# All of numba's other variables count, so that one which a later release adds cannot be missed.
_NOT_KEYED = tuple(
    f"NUMBA_{name}" for name in ("BOUNDSCHECK", "CACHE", "CUDA", "DISABLE_JIT", "NUM_THREADS", "THREADING")
)
_announced: set[str] = set()


def _numba_files() -> list[bytes]:
    """What states numba's version, and its file of settings. Importing it would take longer than most runs."""
    spec, contents = find_spec("numba"), []
    package = Path(spec.origin).parent if spec and spec.origin else Path()
    for path in (package / "_version.py", Path(".numba_config.yaml")):
        with contextlib.suppress(OSError):
            contents.append(path.read_bytes())
    return contents


def _key(function: Callable[..., Any], kinds: tuple[Any, ...], sources: Sources) -> str:
    versions = (sys.implementation.cache_tag, np.__version__, llvmlite.__version__, _numba_files())
    host = (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    names = sorted(name for name in os.environ if name.startswith("NUMBA_"))
    settings = {name: os.environ[name] for name in names if not name.startswith(_NOT_KEYED)}
    facts = (function.__module__, kinds, versions, host, settings, is_set("NUMBA_BOUNDSCHECK"))
    return hashlib.sha256(sources.digest + ascii(facts).encode()).hexdigest()[:24]


def _announce(message: str) -> None:
    if message not in _announced:
        _announced.add(message)
        logging.getLogger("kvsim").warning(message)


def _cannot_keep(error: OSError) -> None:
    _announce(
        f"kvsim: cannot keep compiled kernels in {str(folder.cache_root())!r} ({error.strerror}), so each run "
        "compiles again. Set KVSIM_CACHE_DIR to a writable folder of your own."
    )


def _compile(function: Callable[..., Any], kinds: tuple[Any, ...]) -> bytes:
    from kvsim_kernels.jit.compiler import compile_entry

    return compile_entry(function, kinds)


def machine_code(function: Callable[..., Any], kinds: tuple[Any, ...], sources: Sources | None) -> bytes:
    if sources is None:
        _announce("kvsim: compiling kernels for this process, since their files changed after it started.")
        return _compile(function, kinds)
    try:
        path = folder.private_folder() / f"{function.__name__}-{_key(function, kinds, sources)}.bin"
    except OSError as error:
        _cannot_keep(error)
        return _compile(function, kinds)
    if code := folder.read(path):
        return code
    _announce("kvsim: compiling kernels for this machine. This happens once, and takes about a minute.")
    with folder.one_compiler(path):
        if code := folder.read(path):
            return code
        from kvsim_kernels.jit.compiler import follows_environment

        code = _compile(function, kinds)
        if follows_environment() and sources.are_what_runs():
            try:
                folder.write(path, code)
            except OSError as error:
                _cannot_keep(error)
    return code
