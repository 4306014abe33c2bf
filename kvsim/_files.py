"""Reading text in any ordinary encoding, and writing files that are whole or absent."""

import codecs
import contextlib
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from kvsim._errors import InputError
from kvsim._limits import MAX_TEXT_BYTES

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ZERO_BYTES = {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}


def cache_folder(name: str) -> Path:
    """Where things of one kind are kept between runs. It may not exist yet, and may not be writable."""
    import platformdirs

    return Path(os.environ.get("KVSIM_CACHE_DIR") or platformdirs.user_cache_dir("kvsim")) / name


def detect_encoding(head: bytes) -> str:
    """The codec for text that starts with `head`, from its byte-order mark or its zero bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    return _ZERO_BYTES.get("".join("x" if byte else "0" for byte in head[:4]), "utf-8")


def decode_utf8(data: bytes) -> str:
    """Bytes that are not valid UTF-8 are taken for Windows-1252, which spreadsheets write."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="backslashreplace")


def unreadable(path: str | os.PathLike[str], error: OSError) -> InputError:
    return InputError(
        f"{path}: cannot be read ({error.strerror or error}). Check the path and its permissions."
    )


def read_text(path: str | os.PathLike[str]) -> str:
    """A small text file, without its byte-order mark and with every line ending as a line feed."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Is it the right file?")
    encoding = detect_encoding(data)
    try:
        text = decode_utf8(data) if encoding == "utf-8" else data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not valid {encoding}. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save or export it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class GuardedPath(ABC):
    """A path that has a say in whether its file is replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self.suffix = path, path.suffix

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__

    @abstractmethod
    def replacing(self, finished: Path) -> contextlib.AbstractContextManager[None]:
        """Surrounds the moment at which `finished` takes the file's place, and may refuse it."""


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path with the same suffix, which replaces `path` only if the block ends well.

    Missing folders are made. A failure to write, such as a full disk, becomes an `InputError`.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    partial = target.parent / f".partial-{secrets.token_hex(6)}{Path(path).suffix}"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: is not an ordinary file. Give the name of a file to write.")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        with path.replacing(partial) if isinstance(path, GuardedPath) else contextlib.nullcontext():
            partial.replace(target)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror or error}). Free some space or choose another place."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
