"""The folder of compiled entries. What it holds gets executed, so it is the user's alone."""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs

MAX_BYTES = 64 * 2**20
MAX_UNUSED_S = 30 * 86_400

_MAX_LEFTOVER_S = 86_400
_NUMBA_FOLDER = "__pycache__"  # where numba keeps what `stock` compiles
_CODE_SUFFIXES = (".bin", ".py", ".nbi", ".nbc")
_DIGEST_BYTES = hashlib.sha256().digest_size
_USER = os.geteuid() if hasattr(os, "geteuid") else None  # Windows keeps a profile private by other means


def _is_own(status: os.stat_result) -> bool:
    return _USER is None or status.st_uid == _USER


def _others_can_write(status: os.stat_result) -> bool:
    return _USER is not None and bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def cache_root() -> Path:
    return Path(os.environ.get("KVSIM_CACHE_DIR") or platformdirs.user_cache_dir("kvsim"))


def private_folder() -> Path:
    """Make the folder, or close it to others. Raises `OSError` if it cannot be the user's alone."""
    folder = cache_root() / "kernels"
    if folder.exists() and not _is_own(folder.stat()):
        folder = folder.with_name(f"kernels-{_USER}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if _is_own(status) and status.st_mode & 0o077:
        with contextlib.suppress(OSError):
            folder.chmod(0o700)
        if _others_can_write(status):  # nothing from that time can be trusted
            for path in (*folder.glob("*.bin"), *folder.glob("*.py")):
                path.unlink(missing_ok=True)
            if os.path.lexists(folder / _NUMBA_FOLDER):
                shutil.rmtree(folder / _NUMBA_FOLDER)
        status = folder.stat()
    if not _is_own(status) or _others_can_write(status):
        raise PermissionError(0, "other users can write there")
    return folder


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def read(path: Path) -> bytes | None:
    """The cached code, or None if it is absent or damaged, or if another user could have written it."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if not _is_own(status) or _others_can_write(status):
                return None
            checksum, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code if _checksum(path, code) == checksum else None


def write(path: Path, code: bytes) -> None:
    handle, partial = tempfile.mkstemp(".tmp", path.stem, path.parent)  # for the user alone
    try:
        with open(handle, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        _prune(path.parent)


def kept_by_numba(caller: Path) -> list[Path]:
    """The files in which numba has cached the function in `caller`."""
    return list((caller.parent / _NUMBA_FOLDER).glob(f"{caller.stem}.*"))


def mark_used(caller: Path) -> None:
    with contextlib.suppress(OSError):
        for path in kept_by_numba(caller):
            os.utime(path)
        _prune(caller.parent)


def _prune(folder: Path) -> None:
    """Several versions of kvsim may share the folder, so only disuse or a lack of room removes code."""
    now, total_bytes = time.time(), 0
    suffixes = (*_CODE_SUFFIXES, ".lock", ".tmp")
    files = [(path.stat(), path) for path in folder.rglob("*") if path.suffix in suffixes]
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        is_code, unused_s = path.suffix in _CODE_SUFFIXES, now - status.st_mtime
        total_bytes += status.st_size
        if path.suffix == ".py" and kept_by_numba(path):  # touching it would void numba's cache
            continue
        if unused_s > (MAX_UNUSED_S if is_code else _MAX_LEFTOVER_S) or (is_code and total_bytes > MAX_BYTES):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def one_compiler(path: Path) -> Iterator[None]:
    """Make a second process wait for the first one's result, where the folder allows a lock."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), mode=0o600))
        yield
