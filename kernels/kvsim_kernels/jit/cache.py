"""Finds an entry's machine code in the cache, or picks a compiler for it.

numba's own cache misses a change in a callee's file, and serves unchecked code when bounds checks are on.
This one is keyed on every source file of the unit as it was imported, the compiler, its settings and the target.
Code is kept only if it is certain to be what its key says.
"""

import contextlib
import functools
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

from kvsim_kernels.jit import folder, progress
from kvsim_kernels.jit.functions import is_set, kernels_under
from kvsim_kernels.jit.loader import load
from kvsim_kernels.jit.sources import Sources

TRIED_NUMBA = ("0.68",)
"""The releases whose internals `compiler` is known to fit. All others get `stock`."""

# All of numba's other variables count, so that one which a later release adds cannot be missed.
_NOT_KEYED = tuple(
    f"NUMBA_{name}" for name in ("BOUNDSCHECK", "CACHE", "CUDA", "DISABLE_JIT", "NUM_THREADS", "THREADING")
)
_MANY_KERNELS = 100  # only a simulator has as many. Any other entry compiles in about a second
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


def _path(function: Callable[..., Any], kinds: tuple[Any, ...], sources: Sources) -> Path:
    return folder.private_folder() / f"{function.__name__}-{_key(function, kinds, sources)}.bin"


def _is_numba_tried() -> bool:
    from importlib.metadata import version

    return ".".join(version("numba").split(".")[:2]) in TRIED_NUMBA


@functools.cache
def start_entry(entry: Any, kinds: tuple[Any, ...]) -> None:
    """Begin to compile what `load_entry` will not find."""
    try:
        path = entry.sources and _path(entry.__wrapped__, kinds, entry.sources)
    except OSError:  # which `load_entry` reports
        return
    if path and not path.exists() and _is_numba_tried():
        from kvsim_kernels.jit import ahead

        ahead.start(path, functools.partial(load_entry, entry, kinds))


def load_entry(entry: Any, kinds: tuple[Any, ...]) -> Callable[[list[int]], int]:
    """The entry as a function of two words for each argument."""
    function, sources, path = entry.__wrapped__, entry.sources, None
    if sources is None:
        _announce("kvsim: compiling kernels for this process, since their files changed after it started.")
    else:
        try:
            path = _path(function, kinds, sources)
        except OSError as error:
            _cannot_keep(error)
    if path and (code := folder.read(path)):
        return load(code)
    if not _is_numba_tried():
        return _load_stock(function, kinds, sources, path)
    kernels = kernels_under(function, kinds)
    if len(kernels) < _MANY_KERNELS:
        return load(_compile(function, kinds, sources, path))
    from kvsim_kernels.jit import ahead

    with progress.compiling(kernels):
        if path:
            _announce("kvsim: compiling the simulator for this machine, once. That takes about 10 seconds.")
            for share in ahead.follow(path):
                progress.note(kernels, share)
        return load(_compile(function, kinds, sources, path))


def _compile(
    function: Callable[..., Any], kinds: tuple[Any, ...], sources: Sources | None, path: Path | None
) -> bytes:
    if not (path and sources):
        from kvsim_kernels.jit.compiler import compile_entry

        return compile_entry(function, kinds)
    with folder.one_compiler(path):
        if code := folder.read(path):
            return code
        from kvsim_kernels.jit.compiler import compile_entry, follows_environment

        code = compile_entry(function, kinds)
        if follows_environment() and sources.are_what_runs():
            try:
                folder.write(path, code)
            except OSError as error:
                _cannot_keep(error)
    return code


def _load_stock(
    function: Callable[..., Any], kinds: tuple[Any, ...], sources: Sources | None, path: Path | None
) -> Callable[[list[int]], int]:
    import numba

    from kvsim_kernels.jit import stock

    # numba's cache tells targets apart by itself, but not bounds checks that a program turned on.
    is_as_keyed = bool(numba.config.BOUNDSCHECK) == is_set("NUMBA_BOUNDSCHECK")
    caller = path.with_suffix(".py") if path and sources and is_as_keyed and sources.are_what_runs() else None
    if not (caller and folder.kept_by_numba(caller)):
        _announce(
            f"kvsim: compiling kernels for this machine. With numba {numba.__version__} that takes several "
            f"minutes, and with numba {TRIED_NUMBA[-1]} about 10 seconds."
        )
    if caller:
        try:
            with folder.one_compiler(caller):
                loaded = stock.load_entry(function, kinds, caller)
                folder.mark_used(caller)
                return loaded
        except OSError as error:
            _cannot_keep(error)
    return stock.load_entry(function, kinds, None)
