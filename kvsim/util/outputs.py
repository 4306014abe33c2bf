"""The one rule of all writers.

A command replaces only its own unedited output of the same question, unless it is told to overwrite, and never
one of its inputs. It claims a path before it does its work, and then writes to what the claim gave it.

Outputs stay ordinary files. What made each one is in a hidden record: `.NAME.kvsim` beside a lone file, or
`.kvsim/NAME.kvsim` in an output folder. A record holds digests only, so it gives nothing of the question away.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kvsim.util.errors import InputError
from kvsim.util.files import GuardedPath, unreadable, write_atomically

_SUFFIX = ".kvsim"
_FOLDER_COMMANDS = ("sweep", "plan", "compare", "import")
_CURE = "Choose another name, or replace it with --overwrite (overwrite=True in Python)."


class _Claim(NamedTuple):
    command: str
    question: str | None  # a digest, or None if the command compares questions itself
    inputs: tuple[Path, ...]
    overwrite: bool


class OutputFile(GuardedPath):
    """A path that may be written. Give it, as it is, to `write_atomically`, `atomic_path` or what calls them."""

    def __init__(self, path: Path, record: Path, claim: _Claim) -> None:
        super().__init__(path)
        self._record, self._claim = record, claim

    def check(self, content: str | bytes | None = None) -> str | None:
        """Refuse unless the rule allows replacing what is there. Gives its digest, if that had to be found."""
        if not _has_content(self.path):
            return None
        record = _read_record(self._record)
        self._refuse_input(is_own=record.get("kvsim") == self._claim.command)
        if self._claim.overwrite:
            return None
        digest = file_digest(self.path)
        if content is not None and digest == _digest(content):
            return digest
        command = self._claim.command
        if record.get("kvsim") != command:
            raise InputError(f"{self}: exists, and is not known as the output of `kvsim {command}`. {_CURE}")
        if digest not in record["versions"]:
            raise InputError(f"{self}: has been changed since `kvsim {command}` wrote it. {_CURE}")
        if record["versions"][digest] != self._claim.question:
            raise InputError(
                f"{self}: holds what `kvsim {command}` gave for other inputs or options. {_CURE}"
            )
        return digest

    def remove(self) -> None:
        """Delete an output that no longer applies, unless the user has changed it or it was never kvsim's."""
        if self.path.is_file() and file_digest(self.path) in _read_record(self._record).get("versions", ()):
            self.path.unlink()
            self._record.unlink(missing_ok=True)

    @contextlib.contextmanager
    def replacing(self, finished: Path) -> Iterator[None]:
        new = file_digest(finished)
        # The file may have appeared, or been edited, while the work was done.
        unchanged = _has_content(self.path) and file_digest(self.path) == new
        old = None if unchanged else self.check()
        # Both versions are on record while one replaces the other, so a kill leaves no stranger behind.
        self._write_record([new, old] if old else [new])
        yield
        if old:
            self._write_record([new])

    def _write_record(self, digests: Iterable[str]) -> None:
        record = {"kvsim": self._claim.command, "versions": dict.fromkeys(digests, self._claim.question)}
        with contextlib.suppress(InputError):  # without a record, the file is merely safe from the next run
            write_atomically(self._record, json.dumps(record) + "\n")

    def _refuse_input(self, *, is_own: bool) -> None:
        real = Path(os.path.realpath(self.path))
        for given in self._claim.inputs:
            if os.path.samefile(given, real) or (real.is_relative_to(given) and not is_own):
                raise InputError(f"{self}: is an input of this command. Choose another name for the output.")


class OutputFolder:
    """`folder / "results.csv"` is a file that may be written. What is under `path` alone is not guarded."""

    def __init__(self, path: Path, claim: _Claim) -> None:
        self.path, self._claim = path, claim

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__

    def __truediv__(self, name: str) -> OutputFile:
        return OutputFile(self.path / name, self.path / _SUFFIX / f"{name}{_SUFFIX}", self._claim)

    def recorded(self) -> list[OutputFile]:
        records = self.path / _SUFFIX
        names = (path.relative_to(records).with_suffix("") for path in sorted(records.rglob(f"*{_SUFFIX}")))
        return [self / name.as_posix() for name in names]


def claim_file(
    path: str | os.PathLike[str],
    command: str,
    question: object,
    *,
    inputs: Iterable[object] = (),
    overwrite: bool = False,
    content: str | bytes | None = None,
) -> OutputFile:
    """Refuse now if `command` may not write to `path`. Nothing is made yet.

    Args:
        question: The options that decide the output, as plain data. Paths belong in `inputs`.
        inputs: The files and folders that are read. Their names are a part of the question. Whatever is no
            path, such as None or a DataFrame, is passed over.
        content: What will be written, if it is known already. A file that equals it is never in the way.
    """
    path = Path(path).expanduser()
    real = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path}: is not an ordinary file. Give the name of a file to write.")
    _check_writable(path, real.parent)
    file = OutputFile(path, _record_beside(real), _claim(real.parent, command, question, inputs, overwrite))
    file.check(content)
    return file


def claim_folder(
    path: str | os.PathLike[str],
    command: str,
    question: object,
    *,
    inputs: Iterable[object] = (),
    overwrite: bool = False,
    names: Iterable[str] = (),
) -> OutputFolder:
    """As `claim_file`, for a folder that is new, empty or the output of `command`. It is made and marked.

    Files that the user has added to it stay. No folder of other files is taken over, even with `overwrite`.

    Args:
        question: None if the caller itself decides whether the folder holds the same question.
        names: Files that will be written, so that a stranger of the same name is refused before the work.
    """
    path = Path(path).expanduser()
    real = Path(os.path.realpath(path))
    is_marked = _is_marked(path, command)
    if not is_marked and (others := _visible_names(path)):
        raise InputError(
            f"{path}: holds other files, such as {others[0]}, and is not the output of "
            f"`kvsim {command}`. Name a new or empty folder."
        )
    _check_writable(path, real)
    folder = OutputFolder(path, _claim(real, command, question, inputs, overwrite))
    for file in (*folder.recorded(), *(folder / name for name in names)):
        file.check()
    if not is_marked:
        write_atomically(path / f"{command}.json", json.dumps({"kvsim": command}) + "\n")
    return folder


def is_output_folder(folder: Path) -> bool:
    return any(_is_marked(folder, command) for command in _FOLDER_COMMANDS)


def written_by(path: Path) -> str | None:
    """The command whose unedited output a lone file is."""
    record = _read_record(_record_beside(Path(os.path.realpath(path))))
    return record["kvsim"] if record and file_digest(path) in record["versions"] else None


def _claim(place: Path, command: str, question: object, inputs: Iterable[object], overwrite: bool) -> _Claim:
    names = [os.path.expanduser(given) for given in inputs if isinstance(given, str | os.PathLike)]
    found = {name: Path(os.path.realpath(name)) for name in names if os.path.exists(name)}
    # As seen from the output, so that the two can move together.
    asked = [question, [os.path.relpath(found[name], place) if name in found else name for name in names]]
    digest = None if question is None else _digest(json.dumps(_canonical(asked)))
    return _Claim(command, digest, tuple(found.values()), overwrite)


def _canonical(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple | range):
        return [_canonical(item) for item in value]
    return None if value is None else str(value)  # the command line's "8" is Python's 8


def _record_beside(real: Path) -> Path:
    return real.parent / f".{real.name}{_SUFFIX}"


def _read_record(path: Path) -> dict[str, Any]:
    record = _read_object(path)
    return record if "kvsim" in record and isinstance(record.get("versions"), dict) else {}


def _is_marked(folder: Path, command: str) -> bool:
    return _read_object(folder / f"{command}.json").get("kvsim") == command


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _visible_names(folder: Path) -> list[str]:
    """Hidden files are a file manager's, git's, or the remains of an interrupted write."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []
    except NotADirectoryError:
        raise InputError(f"{folder}: is not a folder. Name a new or empty folder.") from None
    except OSError as error:
        raise unreadable(folder, error) from None


def _check_writable(path: Path, folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not nearest.is_dir():
        raise InputError(f"{path}: cannot be written ({nearest} is not a folder). Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{path}: cannot be written (Permission denied). Choose another place.")


def _has_content(path: Path) -> bool:
    """An empty file, such as `mktemp` makes, has nothing to lose."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None
