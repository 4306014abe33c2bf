"""Keeps compiled traces in the user's cache folder, so that a large file is read only once."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import kvsim_kernels
from kvsim.trace.stored import read_trace, write_trace
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.util.files import cache_folder, unreadable

MAX_CACHED_TRACES = 200
MAX_CACHED_BYTES = 4 * 2**30

_SAMPLES = 16
_SAMPLE_BYTES = 4096


def file_identity(path: Path) -> tuple[object, ...]:
    """Its place, size and times, and a hash of pieces spread over it."""
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            last = max(status.st_size - _SAMPLE_BYTES, 0)
            for start in (*range(0, last, max(last // _SAMPLES, _SAMPLE_BYTES)), last):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise unreadable(path, error) from None
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest.digest()


def _reader_digest() -> bytes:
    """A trace compiled by other code is never served."""
    here, kernels = Path(__file__).parent, Path(kvsim_kernels.__file__).parent
    sources = [here.parent / "util" / name for name in ("cells.py", "files.py", "units.py")]
    for folder in (here, kernels / "scan", kernels / "tree"):
        sources += sorted(folder.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


_READER_DIGEST = _reader_digest()  # as imported, not as some later edit leaves it


def _prune(folder: Path) -> None:
    """Remove the traces that were used longest ago, but never the latest."""
    entries = sorted(
        ((path.stat(), path) for path in folder.glob("*.kvtrace")), key=lambda e: -e[0].st_mtime_ns
    )
    total_bytes = 0
    for newer, (status, path) in enumerate(entries):
        total_bytes += status.st_size
        if newer >= MAX_CACHED_TRACES or (newer and total_bytes > MAX_CACHED_BYTES):
            path.unlink()


def cached(key: object, build: Callable[[], Trace]) -> Trace:
    """The trace kept under `repr(key)`. One that is absent or damaged is built, and kept if that is possible."""
    digest = hashlib.sha256(_READER_DIGEST + ascii(key).encode())
    path = cache_folder("traces") / f"{digest.hexdigest()[:32]}.kvtrace"
    try:
        trace = read_trace(path)
    except InputError:
        pass
    else:
        with contextlib.suppress(OSError):
            os.utime(path)
        return trace
    trace = build()
    with contextlib.suppress(InputError, OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.chmod(0o700)  # a trace holds the names of its sessions and files
        write_trace(trace, path, compressed=False)
        _prune(path.parent)
    return trace
