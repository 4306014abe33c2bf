"""A compiled trace on disk: a zip archive of one JSON header and one .npy file for each column."""

import dataclasses
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from kvsim.trace.trace import Chains, Groups, Origin, Requests, Sessions, Trace
from kvsim.util.errors import InputError
from kvsim.util.files import atomic_path, unreadable

VERSION = 1

_HEADER = "kvsim-trace.json"
_FIRST_NAME_AT = 30  # in any zip archive
_PARTS = {
    "_requests": Requests,
    "_chains": Chains,
    "_groups": Groups,
    "_sessions": Sessions,
    "_origin": Origin,
}


def is_stored_trace(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(_FIRST_NAME_AT + len(_HEADER))[_FIRST_NAME_AT:] == _HEADER.encode()
    except OSError as error:
        raise unreadable(path, error) from None


def write_trace(trace: Trace, path: os.PathLike[str], *, compressed: bool) -> None:
    header: dict[str, Any] = {"version": VERSION}
    columns: dict[str, Any] = {}
    for name, value in vars(trace).items():
        if dataclasses.is_dataclass(value):
            arrays = {key: item for key, item in vars(value).items() if isinstance(item, np.ndarray)}
            columns |= {_member(name, key): array for key, array in arrays.items()}
            value = {key: item for key, item in vars(value).items() if key not in arrays}
        header[name.lstrip("_")] = value
    method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w", method) as archive:
        with archive.open(_HEADER, "w") as member:
            member.write(json.dumps(header, default=int).encode())
        for name, column in columns.items():
            with archive.open(name, "w") as member:
                np.save(member, column, allow_pickle=False)


def _member(part: str, column: str) -> str:
    return f"{part.lstrip('_')}/{column}.npy"


def _read_part(archive: zipfile.ZipFile, part: str, scalars: dict[str, Any] | None) -> Any:
    if scalars is None:
        return None
    values = {key: tuple(item) if isinstance(item, list) else item for key, item in scalars.items()}
    for field in dataclasses.fields(_PARTS[part]):
        if field.name not in values:
            # Reading a member whole makes the archive check its CRC before numpy parses it.
            values[field.name] = np.load(io.BytesIO(archive.read(_member(part, field.name))))
    return _PARTS[part](**values)


def read_trace(path: Path) -> Trace:
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            if header["version"] <= VERSION:
                values = {field.name: header[field.name.lstrip("_")] for field in dataclasses.fields(Trace)}
                return Trace(**values | {part: _read_part(archive, part, values[part]) for part in _PARTS})
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{path}: is a damaged compiled trace. Make it again with kvsim trace convert."
        ) from None
    raise InputError(
        f"{path}: is a compiled trace of format version {header['version']}, and this kvsim reads up to version "
        f"{VERSION}. Upgrade kvsim, or convert the original again."
    )
