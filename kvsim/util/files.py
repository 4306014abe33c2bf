"""Reading text, TOML and JSON in any ordinary encoding, and writing files that are whole or absent."""

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError, located
from kvsim.util.fields import parse_table
from kvsim.util.limits import MAX_NESTING, MAX_TEXT_BYTES


def cache_folder(name: str) -> Path:
    """Where things of one kind are kept between runs. It may not exist yet, and may not be writable."""
    from kvsim_kernels.jit.folder import cache_root

    return cache_root() / name


def decode_text(data: bytes, name: object) -> str:
    """From UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte-order mark."""
    from charset_normalizer import from_bytes

    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    # Its judgement of how text reads would turn some valid UTF-8, such as "5 €", into Windows-1252. A sample of
    # one character switches that off, and leaves the first encoding in which all the bytes are valid.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(
            f"{name}: is not a text file in an encoding that kvsim reads. Save it as UTF-8 text."
        )
    return str(match)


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
    text = decode_text(data, path)
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save or export it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_document(path: Path) -> Mapping[str, Any]:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # which web pages leave in pasted text
    with located(str(path)):
        try:
            document = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        except RecursionError:
            raise InputError(f"is nested beyond the limit of {MAX_NESTING} levels") from None
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: is not valid JSON ({error.msg})") from None
        except ValueError as error:
            raise InputError(_explain_toml_error(str(error), text)) from None
        if not document:
            raise InputError("is empty")
        _check_nesting(document)
        return parse_table(document)


def _check_nesting(document: object) -> None:
    level = [document]
    for _ in range(MAX_NESTING + 1):
        level = [item for each in level if isinstance(each, Mapping) for item in each.values()] + [
            item for each in level if isinstance(each, list) for item in each
        ]
        if not level:
            return
    raise InputError(f"is nested beyond the limit of {MAX_NESTING} levels")


def _explain_toml_error(message: str, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    place = re.search(r"at line (\d+)", message)
    number = min(int(place[1]), len(lines)) if place else len(lines)
    # The file may be another than was meant, with tokens in it, so only a short plain value is ever shown.
    bare = re.fullmatch(r"([\w.-]{1,40})\s*=\s*([^\"'\[{#=][^#]*?)\s*(#.*)?", lines[number - 1].strip())
    cure = "check its quotes and brackets"
    if bare and message.startswith(("Invalid value", "Expected newline")):
        is_plain = len(bare[2]) <= 24 and not re.search("key|token$|secret|pass|auth|[A-Z]", bare[1])
        cure = f'write {bare[1]} = "{bare[2] if is_plain else "..."}", in quotes'
    return f"line {number}: is not valid TOML ({message.partition(' (at ')[0][:80]}); {cure}"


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
